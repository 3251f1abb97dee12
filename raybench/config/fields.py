"""The table of settings: their names as users write them, their roles, and the check of one value."""

import dataclasses
import json
import math
import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from raybench.config import schema, secrets, serving
from raybench.config.diffulex_source import installed_fields
from raybench.config.schema import Role
from raybench.config.yaml_reader import as_typed, plain, with_places
from raybench.errors import ConfigError, suggest


def _names(*groups: type) -> tuple[str, ...]:
    return tuple(field.name for group in groups for field in dataclasses.fields(group))


_ENGINE = (schema.BenchEngine, schema.Thresholds, schema.DiffulexExtras, schema.OwnEngine, serving.ServerSettings)
_EVAL = (schema.BenchEval, schema.OwnEval)
_FIELDS = {field.name: field for group in _ENGINE + _EVAL for field in dataclasses.fields(group)}

TYPES: dict[str, Any] = {name: field.type for name, field in _FIELDS.items()}
DEFAULTS: dict[str, Any] = {n: f.default for n, f in _FIELDS.items() if f.default is not dataclasses.MISSING}
EVAL = frozenset(_names(*_EVAL))
THRESHOLDS = _names(schema.Thresholds)
BENCH_ENGINE = _names(schema.BenchEngine)
SERVING = frozenset(_names(serving.ServerSettings))
OWN = SERVING | frozenset(_names(schema.OwnEngine, schema.OwnEval))
FAMILIES = frozenset(name for name in OWN if name not in DEFAULTS)
"""Mappings whose items are settings in their own right, named like `task_args.seed`."""


def _having(*roles: Role) -> tuple[str, ...]:
    return tuple(name for name, kind in TYPES.items() if any(role in get_args(kind) for role in roles))


# The settings of each role. `schema.Role` says what the roles mean.
SAMPLING = _having(Role.SAMPLING)
PER_REQUEST = frozenset(_having(Role.PER_REQUEST, Role.SAMPLING))
WEIGHTS = frozenset(_having(Role.WEIGHTS))
PATHS = frozenset(_having(Role.PATH))
ALLOTTED = frozenset(_having(Role.ALLOTTED))
INCIDENTAL = frozenset(_having(Role.OUTSIDE_ID, Role.ALLOTTED))
CAPACITY = frozenset(_having(Role.CAPACITY, Role.ALLOTTED))
KERNELS = frozenset(_having(Role.KERNEL))
SHAPES_TASK = frozenset(_having(Role.SHAPES_TASK))
LOAD = _having(Role.LOAD)
TARGET = _having(Role.TARGET)

MAX_SETTING_CHARACTERS = 1_000_000
_FREE_TEXT = ("label", "system_instruction", "think_end_token", "job_name", "benchmark_name")
ALIASES = {"diffusion_block_size": "block_size"}
_ELSEWHERE = {
    **dict.fromkeys(("gen_length", "max_new_tokens", "max_gen_toks"), "eval.max_tokens"),
    **dict.fromkeys(("block_length", "bd_size"), "engine.block_size"),
    **dict.fromkeys(("steps", "diffusion_steps"), "engine.rule_args.steps, with accept_rule: schedule"),
    **dict.fromkeys(("remasking", "alg"), "engine.rule_args.by, with accept_rule: schedule"),
    **dict.fromkeys(("confidence_threshold", "skip_threshold"), "engine.accept_threshold"),
    "block_add_threshold": "engine.add_block_threshold",
    "decoded_token_threshold": "engine.semi_complete_threshold",
    "mask_id": "engine.mask_token_id",
    "limit": "eval.dataset_limit",
}
"""What LLaDA, Dream, Fast-dLLM, D2F and lm-eval call our settings."""
OF_THE_DECODER = "If you mean the decoder's threshold, that is engine.accept_threshold."
_STRATEGY_ALIASES = dict.fromkeys(("multi_block_diffusion", "block_diffusion", "fast_dllm"), "multi_bd")
_as_json = json.JSONEncoder(ensure_ascii=False, skipkeys=True, default=str).encode
_NO_TEXT = re.compile(r"[\ud800-\udfff]")
_NUMBER = re.compile(r"\s*[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?\s*")


def is_eval(name: str) -> bool:
    return name.partition(".")[0] in EVAL


def is_for_a_server(name: str) -> bool:
    return name.partition(".")[0] in SERVING or name == "backend_args.extra_body"


def task_names(written: str | list[str]) -> list[str]:
    """The names in a `dataset_name`."""
    parts = (part.strip() for item in ([written] if isinstance(written, str) else written) for part in item.split(","))
    return list(dict.fromkeys(filter(None, parts)))


def field_name(written: str, place: str, *, section: str | None = None) -> str:
    """The bare name of a setting that was written bare, dotted or by an alias."""
    name = written.strip()
    head, _, rest = name.partition(".")
    if head in ("engine", "eval") and rest and section is None:
        section, name = head, rest
    head, _, rest = name.partition(".")
    if head == "decoding_thresholds" and rest:
        if rest not in THRESHOLDS:
            hint = OF_THE_DECODER if rest == "threshold" else advice_for(rest, THRESHOLDS)
            raise ConfigError(f"{place}: unknown threshold {rest!r}. {hint}")
        return rest
    if head == "extra_engine_kwargs" and rest:
        # The way to name a field of a Diffulex that only the workers have. They check it.
        return rest
    name = ALIASES.get(name, name)
    known = name in TYPES or name in ("decoding_thresholds", "extra_engine_kwargs") or (head in FAMILIES and rest)
    if not known and name not in (installed_fields() or ()):
        if name.isdigit():
            raise ConfigError(f"{place}: stray {name!r}. If a number has a decimal comma, write it with a point.")
        names = {*TYPES, "decoding_thresholds", *(installed_fields() or ())}
        kind = f"{section} key" if section else "setting"
        raise ConfigError(f"{place}: unknown {kind} {name!r}. {advice_for(name, names)}")
    home = "eval" if is_eval(name) else "engine"
    if section and section != home:
        namesake = f" It is the margin of a target. {OF_THE_DECODER}" if name == "threshold" else ""
        raise ConfigError(f"{place}: {name!r} is an {home} setting. Move it under `{home}`.{namesake}")
    return name


def advice_for(name: str, known: Iterable[str]) -> str:
    """The sentence that follows the name of an unknown setting."""
    return f"Here that is {_ELSEWHERE[name]}." if name in _ELSEWHERE else suggest(name, known)


def field_value(name: str, value: Any, place: str) -> Any:
    """The value in its one canonical form, so that equal meanings give equal case ids."""
    if isinstance(value, str | list | dict) and len(str(value)) > MAX_SETTING_CHARACTERS:
        raise ConfigError(f"{place}: {name} is longer than the limit of {MAX_SETTING_CHARACTERS:,} characters. Cut it.")
    if isinstance(value, str | list | dict) and _NO_TEXT.search(_as_json(value)):
        raise ConfigError(f"{place}: {name} holds bytes that are not UTF-8 text. Type it again.")
    if serving.is_typed(name) and value is not None:
        return serving.typed(name, value, place)
    if name not in TYPES:
        return whole(plain(value))
    if value is None and name in DEFAULTS:
        return DEFAULTS[name]
    if name == "until" and not isinstance(value, dict):
        stops = with_places(value if isinstance(value, list) else [value], place)
        value = [stop if isinstance(stop, list | dict | None) else as_typed(stop, at) for stop, at in stops] or None
    elif name in _FREE_TEXT and not isinstance(value, list | dict):
        value = as_typed(value, place)
    elif name == "score_metric" and isinstance(value, str):
        value = ",".join(part.strip() for part in value.split(","))
    value = checked(TYPES[name], value, name, place)
    if name in ("request_rate", "baseline", "threshold"):
        return whole(value)  # the nightly export gives whole numbers as they were written
    return _STRATEGY_ALIASES.get(value, value) if name == "decoding_strategy" else value


def checked(kind: Any, value: Any, name: str, place: str) -> Any:
    """`value` as the annotated type `kind`, or an error that says what would fit."""
    try:
        result = _validator(kind)(plain(value))
    except ValidationError as error:
        problems = dict.fromkeys(item["msg"].removeprefix("Input should be ") for item in error.errors())
        wanted = " or ".join(problem.split(", unable to")[0].split(", got a")[0] for problem in problems)
        if any(item["type"] == "less_than_equal" and item["ctx"]["le"] > 1 for item in error.errors()):
            wanted += ", the limit of this setting"
        elif isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", value):
            wanted += ". Write it with no comma, and decimals with a point"
        elif isinstance(value, str) and re.fullmatch(r"\d+,\d+", value):
            wanted += ". Write decimals with a point"
        elif isinstance(value, list) and name != "until":
            wanted += ". To try several values, list them under `grid`"
        raise ConfigError(f"{place}: {name} is {secrets.seal(plain(value))!r}, but must be {wanted}.") from None
    if isinstance(value, bool) and not isinstance(result, bool):
        raise ConfigError(f"{place}: {name} is {str(value).lower()}, but must be a number.")
    if isinstance(result, float):
        if not math.isfinite(result):
            raise ConfigError(f"{place}: {name} is {value!r}, but must be a finite number.")
        return result + 0.0  # -0.0 becomes 0.0
    return result


def is_float(name: str) -> bool:
    return isinstance(DEFAULTS.get(name), float)


def takes_fractions(name: str) -> bool:
    return name in TYPES and _mentions(TYPES[name], float)


def takes_text(name: str) -> bool:
    return serving.is_typed(name) or (name in TYPES and _mentions(TYPES[name], str))


def takes_lists(name: str) -> bool:
    return not name.startswith("envs.") and (name not in TYPES or _mentions(TYPES[name], list, dict))


def _mentions(kind: Any, *wanted: type) -> bool:
    return kind in wanted or get_origin(kind) in wanted or any(_mentions(part, *wanted) for part in get_args(kind))


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def number(value: Any) -> Any:
    """A quoted number as a number; anything else as it is."""
    return whole(float(value)) if isinstance(value, str) and _NUMBER.fullmatch(value) else value


def whole(value: Any) -> Any:
    """2.0 as 2; anything else as it is."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


@cache
def _validator(kind: Any) -> Callable[[Any], Any]:
    return TypeAdapter(kind).validate_python
