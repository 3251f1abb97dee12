"""The work that waits for one kind of engine."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

Unit = tuple[Hashable, Hashable]
"""A job, and one of its items."""
Work = Sequence[tuple[Hashable, Sequence[Hashable]]]
"""Jobs, each with the items to run."""


@dataclass(eq=False)
class Backlog:
    size: int = 0
    _of_job: dict[Hashable, int] = field(default_factory=dict)
    _fresh: deque[Iterator[list[Unit]]] = field(default_factory=deque)
    _suspects: deque[list[Unit]] = field(default_factory=deque)
    _culprits: deque[list[Unit]] = field(default_factory=deque)

    def add(self, work: Work, bundle: int) -> None:
        """Jobs finish in order, `bundle` at a time. Those of a bundle get each item together."""
        for job, items in work:
            self._count(job, len(items))
        self._fresh.append(_pieces(work, bundle))

    def put_back(self, units: list[Unit]) -> None:
        self._recount(units)
        self._fresh.appendleft(iter([[unit] for unit in units]))

    def isolate(self, units: list[Unit], *, last: bool = False) -> None:
        """These will have an engine to themselves: before all fresh work, or with `last` after it."""
        self._recount(units)
        (self._culprits if last else self._suspects).append(units)

    def drop(self, job: Hashable) -> None:
        self.size -= self._of_job.pop(job, 0)

    def drop_all(self) -> list[Hashable]:
        jobs = [job for job, count in self._of_job.items() if count]
        self.size, self._of_job = 0, {}
        for queue in (self._fresh, self._suspects, self._culprits):
            queue.clear()
        return jobs

    def take(self, most: int, *, share: int) -> list[Unit]:
        """About `most` fresh units. The jobs of one item stay together, unless they exceed an engine's `share`."""
        taken: list[Unit] = []
        while self._fresh and len(taken) < most:
            piece = next(self._fresh[0], None)
            if piece is None:
                self._fresh.popleft()
                continue
            if len(piece) > share:
                self._fresh.appendleft(iter([piece[share:]]))
                piece = piece[:share]
            taken += self._claim(piece)
        return taken

    def take_isolated(self, *, last: bool = False) -> list[Unit]:
        queue = self._culprits if last else self._suspects
        while queue:
            if units := self._claim(queue.popleft()):
                return units
        return []

    def _claim(self, units: list[Unit]) -> list[Unit]:
        kept = [unit for unit in units if unit[0] in self._of_job]
        for job, _ in kept:
            self._count(job, -1)
        return kept

    def _recount(self, units: list[Unit]) -> None:
        for job, _ in units:
            self._count(job, 1)

    def _count(self, job: Hashable, change: int) -> None:
        self._of_job[job] = self._of_job.get(job, 0) + change
        self.size += change


def _pieces(work: Work, bundle: int) -> Iterator[list[Unit]]:
    for start in range(0, len(work), bundle):
        jobs_of: dict[Hashable, list[Hashable]] = {}
        for job, items in work[start : start + bundle]:
            for item in items:
                jobs_of.setdefault(item, []).append(job)
        for item, jobs in jobs_of.items():
            yield [(job, item) for job in jobs]
