"""What a run tells its display."""

import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    cases: int = 0
    cases_done: int = 0
    cases_failed: int = 0
    samples: int = 0
    """Those that this run has to generate."""
    samples_done: int = 0
    engines: int = 0
    engines_starting: int = 0
    left_s: float | None = None
    note: str = ""


class Pace:
    """Estimates the time that is left, from the first sample on, so that a model's load does not count."""

    def __init__(self) -> None:
        self._first: tuple[float, int] | None = None

    def left_s(self, done: int, wanted: int) -> float | None:
        now = time.monotonic()
        if self._first is None and done:
            self._first = now, done
        if self._first is None or done == self._first[1]:
            return None
        since, before = self._first
        return max(0, wanted - done) * (now - since) / (done - before)
