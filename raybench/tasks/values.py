"""Metric values as JSON and back, with their types kept.

Python sums numpy scalars and floats differently, so losing the type would change a standard error's last digits.
"""

import json
from concurrent.futures import Future
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from raybench.records import FUTURE_TAG, NUMPY_TAG, OBJECT_TAG, TUPLE_TAG


class Unstored(NamedTuple):
    """Stands for a value that JSON cannot hold, with what it takes to work it out again."""

    content: str
    answers: list[str]


class _NoJson(Exception):
    pass


def dump(metrics: dict[str, Any], source: Unstored) -> str:
    """A `Future`, such as the call to a judge, is waited for."""
    tagged = {}
    for key, value in metrics.items():
        try:
            tagged[key] = _tag(value)
        except _NoJson:
            tagged[key] = {OBJECT_TAG: source, "value": type(value).__name__}
    return json.dumps(tagged, ensure_ascii=False, separators=(",", ":"))


@lru_cache(maxsize=4096)
def load(text: str) -> dict[str, Any]:
    metrics: dict[str, Any] = json.loads(text, object_hook=_untag)
    return metrics


def as_score(value: Any) -> float | None:
    if isinstance(value, Future):
        return as_score(value.result())
    return float(value) if isinstance(value, bool | int | float | np.number | np.bool_) else None


def _tag(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufU":
        return {NUMPY_TAG: value.dtype.str, "value": value.tolist()}
    if isinstance(value, Future):
        return {FUTURE_TAG: True, "value": _tag(value.result())}
    if type(value) is tuple:
        return {TUPLE_TAG: True, "value": [_tag(item) for item in value]}
    if type(value) is list:
        return [_tag(item) for item in value]
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {key: _tag(item) for key, item in value.items()}
    if isinstance(value, bool | int | float | str | None):
        return value
    raise _NoJson


def _untag(value: dict[str, Any]) -> Any:
    if NUMPY_TAG in value:
        return np.array(value["value"], dtype=value[NUMPY_TAG])[()]
    if FUTURE_TAG in value:
        future: Future[Any] = Future()
        future.set_result(value["value"])
        return future
    if OBJECT_TAG in value:
        return Unstored(*value[OBJECT_TAG])
    return tuple(value["value"]) if TUPLE_TAG in value else value
