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
    """Estimates the time that is left, from when the first engine gets work, so that its load does not count.

    The first sample is no good as a start: those of a batch come together, long after the work on them began.
    """

    def __init__(self) -> None:
        self._since: float | None = None

    def left_s(self, done: int, wanted: int, *, in_flight: int) -> float | None:
        now = time.monotonic()
        if self._since is None:
            self._since = now if in_flight else None
            return None
        if not done or 2 * done < in_flight:
            return None  # most of the time so far went into samples that have not finished
        return max(0, wanted - done) * (now - self._since) / done
