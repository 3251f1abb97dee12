"""Timing two long sides that are within a few percent of each other, on a machine whose speed drifts by more.

The sides take turns: one runs for a moment while every process of the other is stopped.
"""

import contextlib
import os
import select
import subprocess
import time
from typing import Any

import psutil

from benchmarks.common import ROOT, call_command

_TURN_S = 3.0
"""Longer than the timers of a side, which all come due while it is stopped."""
_MARK = b"@mark "


def mark(name: str) -> None:
    """For a side: its clock runs from its first mark, and is read at each later one."""
    os.write(1, b"\n" + _MARK + name.encode() + b"\n")


class Side:
    def __init__(self, function: Any, *arguments: Any, env: dict[str, str]) -> None:
        """Returns when the function has made its first mark, and is stopped there."""
        self.marks: dict[str, float] = {}
        self._clock_s = 0.0
        self._process = subprocess.Popen(
            call_command(function, *arguments), stdout=subprocess.PIPE, bufsize=0, cwd=ROOT, env=env
        )
        while not self._next_mark():
            pass
        self._stop()

    def _next_mark(self) -> str | None:
        line = self._process.stdout.readline()
        if not line:
            raise RuntimeError(f"a side ended early, with status {self._process.wait()}")
        return line.removeprefix(_MARK).decode().strip() if line.startswith(_MARK) else None

    def _stop(self) -> None:
        root = psutil.Process(self._process.pid)
        self._stopped = [root, *root.children(recursive=True)]
        self._signal(psutil.Process.suspend)

    def _signal(self, action: Any) -> None:
        for process in self._stopped:
            with contextlib.suppress(psutil.NoSuchProcess):
                action(process)

    def take_turn(self) -> None:
        self._signal(psutil.Process.resume)
        start = time.perf_counter()
        if select.select([self._process.stdout], [], [], _TURN_S)[0] and (name := self._next_mark()):
            self.marks[name] = self._clock_s + time.perf_counter() - start
        self._stop()
        self._clock_s += time.perf_counter() - start

    def finish(self) -> None:
        self._signal(psutil.Process.resume)
        self._process.communicate()
        if self._process.returncode:
            raise RuntimeError(f"a side ended with status {self._process.returncode}")


def alternate(*sides: Side) -> None:
    """Until each has made the mark "end"."""
    try:
        while running := [side for side in sides if "end" not in side.marks]:
            for side in running:
                side.take_turn()
    finally:
        for side in sides:
            side.finish()
