"""Metric values as JSON and back, with their types kept.

Python sums numpy scalars and floats differently, so losing the type would change a standard error's last digits.
"""

import json
from functools import lru_cache
from typing import Any

import numpy as np

from raybench.records import NUMPY_TAG, TUPLE_TAG


def dump(metrics: dict[str, Any]) -> str:
    return json.dumps(_tag(metrics), ensure_ascii=False, separators=(",", ":"))


@lru_cache(maxsize=4096)
def load(text: str) -> dict[str, Any]:
    metrics: dict[str, Any] = json.loads(text, object_hook=_untag)
    return metrics


def as_score(value: Any) -> float | None:
    return float(value) if isinstance(value, bool | int | float | np.number | np.bool_) else None


def _tag(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return {NUMPY_TAG: value.dtype.str, "value": value.tolist()}
    if isinstance(value, tuple):
        return {TUPLE_TAG: True, "value": [_tag(item) for item in value]}
    if isinstance(value, list):
        return [_tag(item) for item in value]
    if isinstance(value, dict):
        return {key: _tag(item) for key, item in value.items()}
    return value


def _untag(value: dict[str, Any]) -> Any:
    if NUMPY_TAG in value:
        return np.array(value["value"], dtype=value[NUMPY_TAG])[()]
    return tuple(value["value"]) if TUPLE_TAG in value else value
