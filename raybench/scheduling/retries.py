"""Finding out which case or document brings engines down, in a bounded number of restarts."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from raybench.scheduling.backlog import Backlog, DocumentBacklog, Unit

_FREE_RETRIES = 25
"""Even a lost node stops being an excuse: a document could be what takes nodes down."""
_CULPRITS_IN_A_ROW = 3


@dataclass
class Blame:
    units: list[Unit] = field(default_factory=list)
    """Out of retries."""
    job: Hashable | None = None
    """Brings an engine down whatever the document."""


class Retries:
    """What was in flight at a crash runs again: first one job at a time, then one unit at a time."""

    def __init__(self, max_retries: int) -> None:
        self._max_retries = max_retries
        self._strikes: dict[Unit, int] = {}
        self._excuses: dict[Unit, int] = {}
        self._culprits: dict[Hashable, set[Hashable]] = {}

    def succeeded(self, units: list[Unit]) -> None:
        if self._strikes or self._excuses or self._culprits:
            for unit in units:
                self._strikes.pop(unit, None)
                self._excuses.pop(unit, None)
                self._culprits.pop(unit[0], None)

    def excuse(self, units: list[Unit], backlog: Backlog) -> list[Unit]:
        """Put back work that was lost through no fault of its own. Returns what has had too many excuses."""
        for unit in units:
            self._excuses[unit] = self._excuses.get(unit, 0) + 1
        backlog.put_back([unit for unit in units if self._excuses[unit] <= _FREE_RETRIES])
        return [unit for unit in units if self._excuses[unit] > _FREE_RETRIES]

    def blame(self, units: list[Unit], backlog: Backlog, *, would_recur: bool = False) -> Blame:
        """Put back what was in flight at a crash, in smaller batches than before."""
        blame = Blame()
        is_mixed = len({job for job, _ in units}) > 1
        if is_mixed and isinstance(backlog, DocumentBacklog) and self._excuses.keys().isdisjoint(units):
            # Apart, these jobs cost many times as much. So they get one more try together, in case it was chance.
            self.excuse(units, backlog)
            return blame
        first_timers = defaultdict(list)
        for unit in units:
            strikes = self._strikes[unit] = self._strikes.get(unit, 0) + 1
            # A unit is never given up for a crash that may be another job's doing.
            if not is_mixed and (strikes > self._max_retries or (would_recur and len(units) == 1)):
                blame.units.append(unit)
            elif strikes == 1 and (is_mixed or not would_recur):
                first_timers[unit[0]].append(unit)
            else:
                # One that has crashed alone waits for the end, so that it cannot hold up its case.
                backlog.isolate([unit], last=len(units) == 1 and strikes > 2)
        for of_job in first_timers.values():
            backlog.isolate(of_job)
        if len(units) == 1 and (would_recur or self._strikes[units[0]] == min(3, self._max_retries + 1)):
            job, item = units[0]
            self._culprits.setdefault(job, set()).add(item)
            if len(self._culprits[job]) >= _CULPRITS_IN_A_ROW:
                blame.job = job
        return blame
