"""The work that waits for one kind of engine."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

Unit = tuple[Any, Any]
"""A job, and one of its items: a prompt, or None for a whole timed pass. Both are only hashed here."""
Work = Sequence[tuple[Any, Sequence[Any]]]
"""Jobs, each with the items to run."""


class Backlog:
    """Jobs finish in the order in which they were added."""

    def __init__(self) -> None:
        self.size = 0
        self._size_of: dict[Hashable, int] = {}
        self._fresh: deque[Iterator[Unit]] = deque()
        self._suspects: deque[list[Unit]] = deque()
        self._culprits: deque[list[Unit]] = deque()

    def add(self, work: Work) -> None:
        for job, items in work:
            self._count(job, len(items))
        self._fresh.append((job, item) for job, items in work for item in items)

    def put_back(self, units: list[Unit]) -> None:
        self._recount(units)
        self._fresh.appendleft(iter(list(units)))

    def isolate(self, units: list[Unit], *, last: bool = False) -> None:
        """These will have an engine to themselves: before all fresh work, or with `last` after it."""
        self._recount(units)
        (self._culprits if last else self._suspects).append(units)

    def drop(self, job: Hashable) -> None:
        """Its units stay in the queues, and are skipped when their turn comes."""
        self.size -= self._size_of.pop(job, 0)

    def drop_all(self) -> list[Hashable]:
        jobs = [job for job, count in self._size_of.items() if count]
        self.size, self._size_of = 0, {}
        return jobs

    def take(self, most: int) -> list[Unit]:
        """Up to `most` fresh units."""
        taken: list[Unit] = []
        while self._fresh and len(taken) < most:
            if unit := next(self._fresh[0], None):
                taken += self._claim([unit])
            else:
                self._fresh.popleft()
        return taken

    def take_isolated(self, *, last: bool = False) -> list[Unit]:
        queue = self._culprits if last else self._suspects
        while queue:
            if units := self._claim(queue.popleft()):
                return units
        return []

    def _claim(self, units: list[Unit]) -> list[Unit]:
        kept = [unit for unit in units if unit[0] in self._size_of]
        for job, _ in kept:
            self._size_of[job] -= 1
        self.size -= len(kept)
        return kept

    def _recount(self, units: list[Unit]) -> None:
        for job, _ in units:
            self._count(job, 1)

    def _count(self, job: Hashable, change: int) -> None:
        self._size_of[job] = self._size_of.get(job, 0) + change
        self.size += change


class DocumentBacklog(Backlog):
    """For engines that share work between jobs: a document goes out with every job that waits for it."""

    def __init__(self, document_of: Callable[[Any], Hashable]) -> None:
        super().__init__()
        self.widest = 0
        """The most units that one document has had."""
        self._document_of = document_of
        self._documents: OrderedDict[Hashable, list[tuple[list[Hashable], Any]]] = OrderedDict()
        self._parts: deque[list[Unit]] = deque()
        """What is left of documents that were split."""

    def add(self, work: Work) -> None:
        # Jobs that have nothing stored come with one and the same list, which then needs only one pass.
        jobs_with: dict[int, tuple[list[Hashable], Sequence[Any]]] = {}
        for job, items in work:
            self._count(job, len(items))
            jobs_with.setdefault(id(items), ([], items))[0].append(job)
        for jobs, items in jobs_with.values():
            for item in items:
                self._documents.setdefault(self._document_of(item), []).append((jobs, item))
        widths = (sum(len(jobs) for jobs, _ in entries) for entries in self._documents.values())
        self.widest = max(self.widest, max(widths, default=0))

    def put_back(self, units: list[Unit]) -> None:
        self._recount(units)
        for job, item in units:
            document = self._document_of(item)
            self._documents.setdefault(document, []).append(([job], item))
            self._documents.move_to_end(document, last=False)

    def take_documents(self, most: int, *, is_idle: bool, others_idle: int) -> list[Unit]:
        """Whole documents, about `most` units in all, leaving one for each other idle engine.

        Only where the idle engines outnumber the documents is one split between them.
        """
        taken: list[Unit] = []
        while len(taken) < most and (waiting := len(self._parts) + len(self._documents)):
            if waiting <= others_idle and (taken or not is_idle):
                break
            if not self._parts:
                units = [(job, item) for jobs, item in self._documents.popitem(last=False)[1] for job in jobs]
                size = math.ceil(len(units) / math.ceil((others_idle + 1) / waiting))
                self._parts += (units[start : start + size] for start in range(0, len(units), size))
            taken += self._claim(self._parts.popleft())
        return taken
