"""The progress display: live on a terminal, and plain lines elsewhere."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.text import Text

from raybench.cli.console import errors, harmless, say

if TYPE_CHECKING:
    from raybench.api import Progress

Show = Callable[[list[RenderableType], str], None]
"""Shows some words. On a terminal, they come below what it is given first."""
_LINE_EVERY_S = 10.0


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02d}m" if hours else f"{minutes}m{seconds:02d}s" if minutes else f"{seconds}s"


def _line(progress: "Progress") -> str:
    """It leads with the samples. Cases that share engines and documents all finish near the end."""
    ended = {"done": progress.cases_done, "with errors": progress.cases_failed}
    counts = ", ".join(f"{number:,} {name}" for name, number in ended.items() if number)
    parts = [
        f"{100 * progress.samples_done // max(1, progress.samples)}%",
        f"samples {progress.samples_done:,}/{progress.samples:,}",
        f"cases {progress.cases:,}" + (f" ({counts})" if counts else ""),
        f"engines {progress.engines}"
        + (f" (+{progress.engines_starting} loading)" if progress.engines_starting else ""),
    ]
    return "  ".join(parts if progress.left_s is None else [*parts, f"left {duration(progress.left_s)}"])


def bar(total: int, done: int) -> list[RenderableType]:
    """Nothing where the total is not known."""
    return [ProgressBar(total, done, width=72), Text()] if total else []


@contextlib.contextmanager
def display() -> Iterator[Callable[["Progress"], None]]:
    # Standard output is for the rows alone, whatever a library may print meanwhile.
    with showing("checking the sweep") as show, contextlib.redirect_stdout(sys.stderr):

        def update(progress: "Progress") -> None:
            if progress.samples:
                show(bar(progress.samples, progress.samples_done), f"{_line(progress)}\n{progress.note}".strip())
            elif errors().is_terminal:
                show([], progress.note)

        yield update


def showing(first_words: str) -> contextlib.AbstractContextManager[Show]:
    return _live(first_words) if errors().is_terminal else _lines()


@contextlib.contextmanager
def _live(first_words: str) -> Iterator[Show]:
    spinner = Spinner("line", Text(first_words))

    def draw(above: list[RenderableType], words: str) -> None:
        spinner.update(text=Text(harmless(words)))
        live.update(Group(*above, spinner))

    live = Live(spinner, console=errors(), transient=True, redirect_stdout=False)
    live.start()
    try:
        yield draw
    finally:
        with contextlib.suppress(OSError):  # the terminal was closed
            live.stop()


@contextlib.contextmanager
def _lines() -> Iterator[Show]:
    due = 0.0

    def print_line(_: list[RenderableType], words: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _LINE_EVERY_S
            say(words.replace("\n", "  "))

    yield print_line
