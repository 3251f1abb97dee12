"""The progress display: live on a terminal, and plain lines elsewhere."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from raybench.cli.console import errors, harmless, say

if TYPE_CHECKING:
    from raybench.runner.progress import Progress

_LINE_EVERY_S = 10.0


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02d}m" if hours else f"{minutes}m{seconds:02d}s" if minutes else f"{seconds}s"


def _line(progress: "Progress") -> str:
    failed = f" ({progress.cases_failed} with errors)" if progress.cases_failed else ""
    starting = f" (+{progress.engines_starting} starting)" if progress.engines_starting else ""
    left = "?" if progress.left_s is None else duration(progress.left_s)
    return (
        f"cases {progress.cases_done:,}/{progress.cases:,}{failed}  "
        f"samples {progress.samples_done:,}/{progress.samples:,}  engines {progress.engines}{starting}  left {left}"
    )


@contextlib.contextmanager
def display() -> Iterator[Callable[["Progress"], None]]:
    # Ray prints news of dead workers on standard output, which is for the rows alone.
    with _display() as update, contextlib.redirect_stdout(sys.stderr):
        yield update


@contextlib.contextmanager
def _display() -> Iterator[Callable[["Progress"], None]]:
    if errors().is_terminal:
        with Live(Text("checking the sweep"), console=errors(), transient=True, redirect_stdout=False) as live:
            yield lambda progress: live.update(
                Group(
                    ProgressBar(max(1, progress.samples), progress.samples_done, width=72),
                    Text(),
                    Text(harmless(f"{_line(progress)}\n{progress.note}".strip())),
                )
            )
        return
    due = 0.0

    def print_line(progress: "Progress") -> None:
        nonlocal due
        if time.monotonic() >= due and progress.samples:
            due = time.monotonic() + _LINE_EVERY_S
            say(f"{_line(progress)}  {progress.note}".strip())

    yield print_line
