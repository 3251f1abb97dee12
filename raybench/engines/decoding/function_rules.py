"""Rules that are functions of a `Block`: the built-in ones, and those from a user's file."""

import contextlib
import json
import math
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from raybench.config import fields
from raybench.config.strategies import is_on_a_canvas
from raybench.engines import python_source
from raybench.engines.decoding import hidden_state, rule_watch
from raybench.engines.decoding.acceptance import BUILT_IN, THRESHOLD, Rule, RuleError, Threshold, Verdict
from raybench.engines.decoding.block import Block, Choice, LacksMeasure
from raybench.engines.decoding.history import History
from raybench.engines.decoding.schedule import SCHEDULE, schedule_of
from raybench.engines.decoding.scores import Scores
from raybench.engines.protocol import Request
from raybench.keys import text_key

NO_FILES = "which is not in the key of its samples. Put the values in rule_args, or in the rule's own file."
_FIRST_CALLS, _THEN_EVERY = 32, 512
"""Which calls of a user's rule are made twice, to see that they agree."""


def rule_of(request: Request, threshold: float) -> Rule:
    name = request.settings["accept_rule"]
    if name == THRESHOLD:
        # On a canvas a confidence that equals the threshold passes, and in Diffulex it does not.
        return _threshold(math.nextafter(threshold, -1) if is_on_a_canvas(request.settings) else threshold)
    if name == SCHEDULE:
        return schedule_of(request.settings)
    return _function_rule(name, request.rule_source, json.dumps(request.settings.family("rule_args"), sort_keys=True))


_threshold = cache(Threshold)


@cache
def _function_rule(name: str, source: str | None, arguments: str) -> Rule:
    given = json.loads(arguments)
    if source is not None:
        return _UsersRule(name, source, given)
    kinds = BUILT_IN[name].__annotations__
    return _FunctionRule(name, {key: fields.checked(kinds[key], value, key, name) for key, value in given.items()})


class _FunctionRule(Rule):
    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        super().__init__()
        self._file, _, self._name = name.rpartition(":")
        self._arguments = arguments

    def choose(self, scores: Scores, masks: Sequence[int], places: range, history: History) -> Verdict:
        return self._verdict(BUILT_IN[self._name], Block(scores, masks, places, history), len(masks))

    def _verdict(self, function: Callable[..., Any], block: Block, masks: int) -> Verdict:
        try:
            result = function(block, **self._arguments)
        except LacksMeasure as lack:
            self.measures.add(lack.args[0])
            raise
        accept, remask = (result.accept, result.remask) if isinstance(result, Choice) else (result, ())
        accepted = _among(accept, range(masks))
        if accepted is None:
            fix = f"for {masks} masks. Return one boolean for each, or indices from 0 to {masks - 1}."
            raise self._nonsense(function, accept, fix)
        if isinstance(remask, tuple) and not remask:
            return Verdict(accepted, (), block.is_personal)
        filled = block.filled.position.tolist()
        if (hidden := _among(remask, filled)) is None:
            fix = f"as remask. Give some of block.filled.position, here {filled}, or one boolean for each."
            raise self._nonsense(function, remask, fix)
        return Verdict(accepted, hidden, is_personal=True)

    def _nonsense(self, function: Callable[..., Any], result: Any, fix: str) -> RuleError:
        return self._error(function, f"returned {' '.join(repr(result).split())[:80]} {fix}")

    def _error(self, function: Callable[..., Any], complaint: str) -> RuleError:
        line = getattr(getattr(function, "__code__", None), "co_firstlineno", 1)
        return RuleError(f"{self._file}:{line}: the rule {self._name} {complaint}")


class _UsersRule(_FunctionRule):
    """It is held to giving the same decision for the same block, whatever else has run in the process."""

    def __init__(self, name: str, source: str, arguments: dict[str, Any]) -> None:
        super().__init__(name, arguments)
        self._accept_rule, self._source = name, source
        self._written_arguments = repr(arguments)
        self._loaded: _Loaded | None = None
        self._calls = self._checked_calls = 0
        self._fault: RuleError | None = None
        """One that every later call would have, or that taints the earlier ones."""

    def choose(self, scores: Scores, masks: Sequence[int], places: range, history: History) -> Verdict:
        if self._fault:
            raise self._fault.with_traceback(None)
        self._calls += 1
        try:
            loaded = self._loaded = self._loaded or _load(self._accept_rule, self._source)
            with rule_watch.Watched(self._accept_rule, rule_watch.CALL_LIMIT_S):
                if self._calls <= _FIRST_CALLS or self._calls % _THEN_EVERY == 0 or loaded.may_draw_globally:
                    verdict = self._twice(loaded.function, scores, masks, places, history)
                else:
                    verdict = self._verdict(loaded.function, Block(scores, masks, places, history), len(masks))
        except RuleError:
            raise
        except (Exception, SystemExit, rule_watch.Overdue, rule_watch.ReadsFile) as error:
            raise self._explained(error) from None
        if verdict.is_personal and history.has_drawn and not loaded.draws:
            raise self._error(loaded.function, "draws from block.random in a package. Pass it on from this file.")
        return verdict

    def check(self) -> None:
        if self._loaded and not self._fault and self._checked_calls < self._calls:
            self._checked_calls, state = self._calls, hidden_state.state_of(self._loaded.module)
            changed = [name for name in state | self._loaded.state if state.get(name) != self._loaded.state.get(name)]
            changed += ["rule_args"] if repr(self._arguments) != self._written_arguments else []
            if changed:
                self._fault = self._error(
                    self._loaded.function,
                    f"keeps state in {changed[0]}, so its answers would depend on the other samples. Keep it in "
                    "block.memory, draw from block.random, or cache a pure function with functools.cache.",
                )
        if self._fault:
            raise self._fault.with_traceback(None)

    def _twice(
        self, function: Callable[..., Any], scores: Scores, masks: Sequence[int], places: range, history: History
    ) -> Verdict:
        """The second call is on a copy of what the sample keeps."""
        twin, generators = None, [hidden_state.global_generators()]
        with contextlib.suppress(TypeError):  # the memory holds something that has no copy
            twin = history.twin()
        verdicts = []
        for each in filter(None, (history, twin)):
            verdicts.append(self._verdict(function, Block(scores, masks, places, each), len(masks)))
            generators.append(hidden_state.global_generators())
        # Another thread may have drawn during one call, but hardly during both.
        if len(set(generators)) == len(generators):
            self._fault = self._error(function, "draws from a global generator. Draw from block.random.")
        self.check()
        if verdicts[0] != verdicts[-1]:
            self._fault = self._error(
                function, "decided in two ways for one block. Draw from block.random, and keep state in block.memory."
            )
            raise self._fault
        return verdicts[0]

    def _explained(self, error: BaseException) -> RuleError:
        frames = traceback.extract_tb(error.__traceback__)
        start = f"{rule_watch.place_in(self._accept_rule, frames)}: the rule {self._name}"
        if isinstance(error, rule_watch.Overdue):
            self._fault = RuleError(rule_watch.hang_message(self._accept_rule, frames))
        elif isinstance(error, rule_watch.ReadsFile):
            self._fault = RuleError(f"{start} reads {error}, {NO_FILES}")
        return self._fault or RuleError(f"{start} raised {type(error).__name__}: {error}")


class _Loaded:
    """A module for one function alone, so that what another rule of the file changes is not held against it."""

    def __init__(self, accept_rule: str, source: str) -> None:
        file, _, name = accept_rule.rpartition(":")
        self.module = ModuleType(f"raybench_rules_{text_key(accept_rule, source)}")
        self.module.__file__ = file  # which need not exist on this node
        sys.modules[self.module.__name__] = self.module  # dataclasses look their module up
        rule_watch.refuse_files()
        with rule_watch.Watched(accept_rule, rule_watch.LOAD_LIMIT_S):
            exec(compile(source, file, "exec"), vars(self.module))
        self.function: Callable[..., Any] = getattr(self.module, name)
        self.state = hidden_state.state_of(self.module)
        used = python_source.used_by(name, source)
        self.draws = python_source.draws(used)
        self.may_draw_globally = python_source.may_draw_globally(used)


_load = cache(_Loaded)


def _among(result: Any, choices: Sequence[int]) -> list[int] | None:
    """The choices that the result names, in order. None unless it is some of them, or a boolean for each."""
    is_from_where = isinstance(result, tuple) and len(result) == 1
    try:
        array = np.asarray(result[0] if is_from_where else result)
    except ValueError:
        return None
    if array.dtype == bool and array.shape == (len(choices),):
        return [choices[index] for index in array.nonzero()[0].tolist()]
    if array.ndim > 1 or (array.size and array.dtype.kind not in "iu"):
        return None
    named = sorted(set(array.ravel().tolist()))
    return named if all(each in choices for each in named) else None
