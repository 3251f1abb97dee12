"""Natural order, in which `step-500` comes before `step-4500`."""

import re
from typing import Any

from raybench.config.fields import is_number


def natural(value: Any) -> tuple[Any, ...]:
    """A sort key for values of any type: numbers first, then text, then what is missing."""
    if is_number(value):
        return 0, value
    if value is None:
        return (2,)
    parts = re.split(r"(\d{1,100})", str(value))
    return 1, [int(part) if index % 2 else part for index, part in enumerate(parts)], str(value)
