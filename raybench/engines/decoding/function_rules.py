"""Rules that are functions of a `Block`: the built-in ones, and those from a user's file."""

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
from raybench.engines.decoding.acceptance import BUILT_IN, THRESHOLD, Block, Rule, Threshold
from raybench.engines.decoding.schedule import SCHEDULE, schedule_of
from raybench.engines.decoding.scores import Scores
from raybench.engines.protocol import Request
from raybench.errors import RunError
from raybench.keys import text_key


class RuleError(RunError):
    """A user's rule raised, or returned nonsense. Only the requests that use it fail."""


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
    return _FunctionRule(name, source, json.loads(arguments))


class _FunctionRule(Rule):
    def __init__(self, name: str, source: str | None, arguments: dict[str, Any]) -> None:
        super().__init__()
        self._file, _, self._name = name.rpartition(":")
        self._source = source
        self._arguments = arguments
        if source is None:
            kinds = BUILT_IN[name].__annotations__
            self._arguments = {key: fields.checked(kinds[key], value, key, name) for key, value in arguments.items()}

    def choose(self, scores: Scores, positions: Sequence[int], step: int) -> Sequence[int]:
        try:
            function: Callable[..., Any] = (
                BUILT_IN[self._name] if self._source is None else getattr(_module(self._file, self._source), self._name)
            )
            result = function(Block(self, scores, positions, step), **self._arguments)
            chosen = _indices(result, len(positions))
        except (Exception, SystemExit) as error:
            lines = [
                frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self._file
            ]
            place = f"{self._file}:{lines[-1]}" if lines else self._file
            raise RuleError(f"{place}: the rule {self._name} raised {type(error).__name__}: {error}") from None
        if chosen is None:
            line = getattr(getattr(function, "__code__", None), "co_firstlineno", 1)
            raise RuleError(
                f"{self._file}:{line}: the rule {self._name} returned {' '.join(repr(result).split())[:80]} for "
                f"{len(positions)} masks. Return one boolean for each, or indices from 0 to {len(positions) - 1}."
            )
        return chosen


def _indices(result: Any, count: int) -> list[int] | None:
    """None if the result is neither a boolean for each mask nor indices of masks."""
    is_from_where = isinstance(result, tuple) and len(result) == 1
    try:
        array = np.asarray(result[0] if is_from_where else result)
    except ValueError:
        return None
    if array.dtype == bool and array.shape == (count,):
        return list(array.nonzero()[0].tolist())
    if array.ndim > 1 or (array.size and array.dtype.kind not in "iu"):
        return None
    indices = sorted(set(array.ravel().tolist()))
    return indices if not indices or (indices[0] >= 0 and indices[-1] < count) else None


@cache
def _module(file: str, source: str) -> ModuleType:
    """The file itself need not exist on this node."""
    module = ModuleType(f"raybench_rules_{text_key(file, source)}")
    module.__file__ = file
    sys.modules[module.__name__] = module  # dataclasses look their module up
    exec(compile(source, file, "exec"), vars(module))
    return module
