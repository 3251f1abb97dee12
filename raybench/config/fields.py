"""The table of settings: their names as users write them, their roles, and the check of one value."""

import dataclasses
import math
import re
from collections.abc import Callable
from functools import cache
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from raybench.config import schema
from raybench.config.diffulex_source import installed_fields
from raybench.config.schema import Role
from raybench.config.yaml_reader import plain
from raybench.errors import ConfigError, suggest


def _names(*groups: type) -> tuple[str, ...]:
    return tuple(field.name for group in groups for field in dataclasses.fields(group))


_ENGINE = (schema.BenchEngine, schema.Thresholds, schema.DiffulexExtras, schema.OwnEngine)
_EVAL = (schema.BenchEval, schema.OwnEval)
_FIELDS = {field.name: field for group in _ENGINE + _EVAL for field in dataclasses.fields(group)}

TYPES: dict[str, Any] = {name: field.type for name, field in _FIELDS.items()}
DEFAULTS: dict[str, Any] = {n: f.default for n, f in _FIELDS.items() if f.default is not dataclasses.MISSING}
EVAL = frozenset(_names(*_EVAL))
THRESHOLDS = _names(schema.Thresholds)
BENCH_ENGINE = _names(schema.BenchEngine)
OWN = frozenset(_names(schema.OwnEngine, schema.OwnEval))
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
SERVING = frozenset(_having(Role.SERVING))
SHAPES_TASK = frozenset(_having(Role.SHAPES_TASK))
LOAD = _having(Role.LOAD)
TARGET = _having(Role.TARGET)

ALIASES = {"diffusion_block_size": "block_size"}
_STRATEGY_ALIASES = dict.fromkeys(("multi_block_diffusion", "block_diffusion", "fast_dllm"), "multi_bd")
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")


def is_eval(name: str) -> bool:
    return name.partition(".")[0] in EVAL


def field_name(written: str, place: str, *, section: str | None = None) -> str:
    """The bare name of a setting that was written bare, dotted or by an alias."""
    name = written.strip()
    head, _, rest = name.partition(".")
    if head in ("engine", "eval") and rest and section is None:
        section, name = head, rest
    head, _, rest = name.partition(".")
    if head == "decoding_thresholds" and rest:
        if rest not in THRESHOLDS:
            raise ConfigError(f"{place}: unknown threshold {rest!r}. {suggest(rest, THRESHOLDS)}")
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
        raise ConfigError(f"{place}: unknown {section or 'setting'}{' key' * bool(section)} {name!r}. "
                          f"{suggest(name, names)}")  # fmt: skip
    home = "eval" if is_eval(name) else "engine"
    if section and section != home:
        raise ConfigError(f"{place}: {name!r} is an {home} setting. Move it under `{home}`.")
    return name


def field_value(name: str, value: Any, place: str) -> Any:
    """The value in its one canonical form, so that equal meanings give equal case ids."""
    if name not in TYPES:
        return _untyped(plain(value))
    if value is None and name in DEFAULTS:
        return DEFAULTS[name]
    if name == "serve_cmd":
        return arguments(value, name, place)
    if name == "base_url" and not isinstance(value, str):
        raise ConfigError(f"{place}: base_url must be one address. To try several, list them under `grid`.")
    value = checked(TYPES[name], value, name, place)
    if name in ("request_rate", "baseline", "threshold"):
        return _untyped(value)  # the nightly export gives whole numbers as they were written
    return _STRATEGY_ALIASES.get(value, value) if name == "decoding_strategy" else value


def arguments(value: Any, name: str, place: str) -> list[str]:
    """A command line. The error does not show it, since it can hold secrets."""
    if not isinstance(value, list) or not value or not all(isinstance(item, str | int | float) for item in value):
        raise ConfigError(
            f"{place}: {name} must be a list of arguments, such as [vllm, serve, MODEL]: no shell splits it. "
            'Quote an argument that has braces, such as "{port}". In a grid, list such lists.'
        )
    return [
        str(item).lower() if isinstance(item, bool) else item if isinstance(item, str) else str(item) for item in value
    ]


def checked(kind: Any, value: Any, name: str, place: str) -> Any:
    """`value` as the annotated type `kind`, or an error that says what would fit."""
    try:
        result = _validator(kind)(plain(value))
    except ValidationError as error:
        problems = dict.fromkeys(item["msg"].removeprefix("Input should be ") for item in error.errors())
        wanted = " or ".join(problem.split(", unable to")[0].split(", got a")[0] for problem in problems)
        if isinstance(value, str) and re.fullmatch(r"\d+,\d+", value):
            wanted += ". Write decimals with a point"
        elif isinstance(value, list):
            wanted += ". To try several values, list them under `grid`"
        raise ConfigError(f"{place}: {name} is {plain(value)!r}, but must be {wanted}.") from None
    if isinstance(value, bool) and not isinstance(result, bool):
        raise ConfigError(f"{place}: {name} is {str(value).lower()}, but must be a number.")
    if isinstance(result, float):
        if not math.isfinite(result):
            raise ConfigError(f"{place}: {name} is {value!r}, but must be a finite number.")
        return result + 0.0  # -0.0 becomes 0.0
    return result


def is_float(name: str) -> bool:
    return isinstance(DEFAULTS.get(name), float)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def number(value: Any) -> Any:
    """A quoted number as a number; anything else as it is."""
    return _untyped(float(value)) if isinstance(value, str) and _NUMBER.fullmatch(value) else value


def _untyped(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


@cache
def _validator(kind: Any) -> Callable[[Any], Any]:
    return TypeAdapter(kind).validate_python
