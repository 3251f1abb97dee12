"""A setting's value may be a list or a mapping, to any depth."""

from collections.abc import Callable
from typing import Any


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """The same lists and mappings, with all else in them changed."""
    if isinstance(value, dict):
        return {key: map_leaves(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(change, item) for item in value]
    return change(value)
