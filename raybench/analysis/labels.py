"""Short names for the values of settings, for legends and the rows of a table."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from raybench.config import fields

_NAMED = 5
_HEADINGS = {"model_path": "model", "lora_path": "adapter", "accept_rule": "rule", "dataset_name": "task"}


def heading(name: str) -> str:
    return _HEADINGS.get(name) or name.removeprefix("rule_args.").removeprefix("task_args.")


def spelt(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def points_in_words(number: float) -> str:
    return f"{number:g} point{'' if number == 1 else 's'}"


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else "")


def short_names(name: str, values: Iterable[Any]) -> dict[str, str]:
    """By each value as it is `spelt`. A path keeps as much of its end as tells it apart, and a rule its function."""
    texts = set(map(spelt, values))
    if name not in fields.WEIGHTS | fields.PATHS | {"accept_rule"}:
        return {text: text for text in texts}
    parts = parts_to_tell_apart(texts, 0 if name == "accept_rule" else 1)
    return {text: path_end(text, parts) or "none" for text in texts}


def path_end(text: str, parts: int) -> str:
    """With no parts, the function that a rule's path ends in."""
    return "/".join(text.split("/")[-parts:]) if parts else text.rpartition(":")[2]


def parts_to_tell_apart(texts: set[str], parts: int = 1) -> int:
    while len({path_end(text, parts) for text in texts}) < len(texts):
        parts += 1
    return parts
