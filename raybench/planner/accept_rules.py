"""Reading the acceptance rules that a sweep names, without running any of a user's code."""

import ast
import inspect
import os
import tokenize
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from raybench.config import fields, strategies
from raybench.config.settings import Settings
from raybench.config.sweep import Sweep
from raybench.engines import python_source
from raybench.engines.decoding.acceptance import BUILT_IN, THRESHOLD
from raybench.engines.decoding.function_rules import NO_FILES
from raybench.engines.decoding.schedule import PARAMETERS, SCHEDULE
from raybench.engines.protocol import SettingError
from raybench.errors import ConfigError, suggest
from raybench.keys import text_key

MOST_SOURCE_CHARACTERS = 1_000_000
_WRITING = frozenset({"w", "wb", "a", "ab"})


@dataclass(frozen=True, kw_only=True)
class AcceptRule:
    name: str
    key: str
    """Stands for the rule in the key of its samples."""
    parameters: dict[str, Any]
    """The type of each of its `rule_args`. None where it is the user's to check."""
    required: frozenset[str] = frozenset()
    takes_any: bool = False
    draws: bool = False
    """Whether it may read `block.random`, which makes `seed` change its answers."""
    source: str | None = None
    """The whole file, for a user's rule."""


class AcceptRules:
    """`sources` has the text of each file. One that is given is not read again."""

    def __init__(self, sweep: Sweep, sources: dict[str, str] | None = None) -> None:
        self.sources = dict(sources or {})
        self._given = set(self.sources)
        self._sweep = sweep
        self._rules: dict[str, AcceptRule] = {}

    def resolve(self, settings: Settings) -> AcceptRule:
        """Check a case's `rule_args`, and take out of its settings what only other rules and strategies read."""
        rule = self._rule(settings["accept_rule"])
        if strategies.is_on_a_canvas(settings):
            for name in strategies.UNREAD_ON_A_CANVAS:
                settings.pop(name, None)
        elif settings["accept_rule"] == SCHEDULE:
            raise SettingError(
                f"the rule schedule is for the strategies {', '.join(strategies.ON_A_CANVAS)}. For one token a forward "
                f"under {settings['decoding_strategy']}, set accept_rule: top_k and rule_args.k: 1.",
                "accept_rule",
            )
        if rule.name != THRESHOLD:
            settings.pop("accept_threshold", None)
        for name, value in settings.family("rule_args").items():
            key = f"rule_args.{name}"
            if value is not None and name in rule.parameters:
                _check_type(rule, name, value)
            elif value is None or not rule.takes_any:
                self._check_is_taken(name, rule)
                del settings[key]
        if missing := sorted(name for name in rule.required if f"rule_args.{name}" not in settings):
            raise SettingError(f"the rule {rule.name} needs rule_args.{missing[0]}. Add it.", "accept_rule")
        return rule

    def _check_is_taken(self, argument: str, rule: AcceptRule) -> None:
        sweep = self._sweep
        names = [point.values.get("accept_rule") for point in (sweep.common, *sweep.include, *sweep.per_task.values())]
        for axis in sweep.axes:
            names += [row[axis.names.index("accept_rule")] for row in axis.rows] if "accept_rule" in axis.names else []
        rules = [rule, *map(self._rule, filter(None, names)), *self._rules.values()]
        known = {name for each in rules for name in each.parameters}
        if argument not in known and not any(each.takes_any for each in rules):
            hint = suggest(argument, known) if known else "Remove it, or set accept_rule."
            raise SettingError(f"no rule of this sweep takes {argument!r}. {hint}", f"rule_args.{argument}")

    def _rule(self, name: str) -> AcceptRule:
        if name not in self._rules:
            self._rules[name] = self._from_file(name) if ":" in name else _built_in(name)
        return self._rules[name]

    def _from_file(self, name: str) -> AcceptRule:
        file, _, function_name = name.rpartition(":")
        if file not in self.sources:
            self.sources[file] = _read(file)
        try:
            module = ast.parse(self.sources[file], file)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            place = f"{file}:{error.lineno}" if isinstance(error, SyntaxError) and error.lineno else file
            raise SettingError(f"{place} is not Python ({getattr(error, 'msg', error)}).", "accept_rule") from None
        functions = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
        if function_name not in functions:
            hint = suggest(function_name, functions) if functions else "Write one with `def`."
            raise SettingError(f"{file} has no function {function_name!r}. {hint}", "accept_rule")
        arguments = functions[function_name].args
        positional = [*arguments.posonlyargs, *arguments.args]
        if not positional:
            line = functions[function_name].lineno
            raise SettingError(f"{file}:{line}: {function_name} must take the block first.", "accept_rule")
        keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
        required = positional[1 : len(positional) - len(arguments.defaults)] + [k for k, d in keywords if d is None]
        used = python_source.used_by(function_name, self.sources[file])
        # A rule that opens a file to write may name the one that an earlier run left.
        if file not in self._given and _WRITING.isdisjoint(texts := python_source.texts(used)):
            _refuse_files(name, texts)
        return AcceptRule(
            name=function_name,
            key=text_key(function_name, python_source.meaning(used)),
            draws=python_source.draws(used),
            parameters=dict.fromkeys(each.arg for each in (*positional[1:], *arguments.kwonlyargs)),
            required=frozenset(each.arg for each in required),
            takes_any=arguments.kwarg is not None,
            source=self.sources[file],
        )


def _built_in(name: str) -> AcceptRule:
    if name == THRESHOLD:
        return AcceptRule(name=name, key=name, parameters={})
    if name == SCHEDULE:
        return AcceptRule(name=name, key=name, parameters=PARAMETERS)
    if name not in BUILT_IN:
        hint = f"{suggest(name, [THRESHOLD, SCHEDULE, *BUILT_IN])} Write a rule of your own as FILE.py:FUNCTION."
        raise SettingError(f"there is no built-in accept_rule {name!r}. {hint}", "accept_rule")
    _, *parameters = inspect.signature(BUILT_IN[name]).parameters.values()
    return AcceptRule(
        name=name,
        key=name,
        parameters={each.name: each.annotation for each in parameters},
        required=frozenset(each.name for each in parameters if each.default is each.empty),
    )


def _check_type(rule: AcceptRule, name: str, value: Any) -> None:
    if rule.parameters[name] is not None:
        try:
            fields.checked(rule.parameters[name], value, f"rule_args.{name}", f"the rule {rule.name}")
        except ConfigError as error:
            raise SettingError(str(error), f"rule_args.{name}") from None


def _read(file: str) -> str:
    try:
        with tokenize.open(file) as stream:
            source = stream.read(MOST_SOURCE_CHARACTERS + 1)
    except OSError as error:
        raise SettingError(f"the rule's file {file} cannot be read ({error.strerror}).", "accept_rule") from None
    except (SyntaxError, UnicodeError):
        raise SettingError(f"the rule's file {file} is not UTF-8. Save it as that.", "accept_rule") from None
    if len(source) > MOST_SOURCE_CHARACTERS:
        raise SettingError(f"{file} is over the limit of {MOST_SOURCE_CHARACTERS:,} characters.", "accept_rule")
    return source


def _refuse_files(name: str, texts: Iterable[Any]) -> None:
    """Engines refuse a rule that opens a file. Where it can be foreseen, no stored sample is served meanwhile."""
    file, _, function_name = name.rpartition(":")
    for text in sorted(text for text in texts if isinstance(text, str) and "." in text):
        if os.path.isfile(path := os.path.join(os.path.dirname(file), text)) and path != file:
            raise SettingError(f"{file}: the rule {function_name} reads {path}, {NO_FILES}", "accept_rule")
