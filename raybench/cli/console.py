"""Standard error: notices, failures and progress. Model output and labels stay text there."""

import contextlib
import logging
import re
from functools import cache

from rich.console import Console
from rich.text import Text

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_LEVELS = {logging.INFO: ("notice", "dim"), logging.WARNING: ("warning", "yellow"), logging.ERROR: ("error", "red")}


@cache
def errors() -> Console:
    return Console(stderr=True, markup=False, highlight=False, emoji=False)


def harmless(text: str) -> str:
    """The text with its control characters spelt out, so that it cannot steer a terminal."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(message: str, style: str = "") -> None:
    with contextlib.suppress(OSError):  # a closed terminal must not keep a run from ending in order
        errors().print(Text(harmless(message), style), soft_wrap=True)


class ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label, style = _LEVELS.get(record.levelno, _LEVELS[logging.ERROR])
        say(f"{label}: {record.getMessage()}", style)
