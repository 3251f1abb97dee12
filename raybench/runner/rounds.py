"""Spending a budget evenly. In each round every case gets the same next documents, and then the cost is looked at.

Nothing else can keep the cases level when they take turns on the devices. A round may have to load engines again, so
there are few: one document to learn the cost, and then each time as many as will safely fit.
"""

import logging
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raybench.errors import RunError
from raybench.runner.budget import KINDS
from raybench.runner.job import ANSWERED, AWAITED, MISSING, QUEUED, UNKNOWN, Job
from raybench.runner.session import Session
from raybench.store.schema import COUNTS

Amounts = NDArray[np.float64]
_SLICES = 16
"""A round is queued in this many slices of documents, so that its cases stay about level if it is cut short."""
_LOADS_WORTH_A_ROUND = 2
"""Another round is planned for only if it could work this many times as long as its engines load."""
_UNSPENT_IN_FLIGHT = 0.75
"""The part of a sample's cost that is taken to be still to come while an engine has it."""
log = logging.getLogger(__name__)


class Forecast(NamedTuple):
    """What the missing samples are expected to cost, in one measure."""

    by_document: Amounts
    """For the first document of every case, for the second, and so on."""
    starts: float = 0.0
    """For the engines that must be loaded before any."""
    seen: float = math.inf
    """The documents of each case on which it rests."""


class Reach(NamedTuple):
    """How many of the waiting documents a budget allows."""

    in_all: int
    now: int
    """In the next round."""


class Rounds:
    def __init__(self, session: Session, budget: dict[str, float]) -> None:
        self._session = session
        self._budget = budget
        self._limits = {kind: amount * KINDS[kind][1] for kind, amount in budget.items()}
        self._slack = dict.fromkeys(budget, 0.0)
        """The cost of one document of every case. A round that ends this near to the limit is not cut short."""
        self._sample_cost = dict.fromkeys(budget, 0.0)
        self._binding = next(iter(budget))
        """The kind of budget that has held the run back last."""

    def run(self) -> None:
        """Generate until all is done or the budget is spent. In that event the session gets its `shortfall`."""
        session = self._session
        while self._round() or self._timed_round():
            self._prepare_scheduler()
            session.wait(lambda: not session.is_generating or self._is_overdrawn())
            if session.is_generating:
                break
            self._check_forwards_are_counted()
        session.keep_warm, session.samples_to_come = False, 0
        if session.dispatcher is not None:
            session.dispatcher.scheduler.wind_down()
        session.wait()
        self._note_shortfall()

    def _jobs(self) -> list[Job]:
        return [job for job in dict.fromkeys(self._session.jobs.of.values()) if job.failure is None]

    def _spent(self, kind: str) -> float:
        jobs, usage = self._session.jobs, self._session.usage
        spent = {"device_s": usage.device_s, "forwards": jobs.forwards_asked, "samples": jobs.samples_done}
        return spent[KINDS[kind][0]]

    def _left(self, kind: str) -> float:
        return self._limits[kind] - self._spent(kind)

    @property
    def _has_advanced(self) -> bool:
        """No budget ends a run before its first sample, or the same command would never get any further."""
        return self._spent("samples") > 0

    def _is_overdrawn(self) -> bool:
        """What the engines have been given will be finished, so it counts too. Some of its time is spent already."""
        dispatcher = self._session.dispatcher
        if dispatcher is None or not dispatcher.scheduler.has_backlog:
            return False  # there is nothing to hold back
        owed = _UNSPENT_IN_FLIGHT * sum(len(engine.in_flight) for engine in dispatcher.scheduler.engines)
        overdrawn = [
            kind for kind in self._limits if self._left(kind) + self._slack[kind] < owed * self._sample_cost[kind]
        ]
        self._binding = next(iter(overdrawn), self._binding)
        return bool(overdrawn) and self._has_advanced

    def _round(self) -> bool:
        """Request the next documents of the untimed cases. False if there are none, or none that the budget allows."""
        jobs = [job for job in self._jobs() if not job.is_timed and MISSING in job.state]
        if not jobs:
            return False
        samples = _by_document(jobs, [1.0] * len(jobs))
        waiting = np.flatnonzero(samples)
        reach = {kind: self._reach(kind, jobs, samples, waiting) for kind in self._limits}
        self._binding = min(reach, key=lambda kind: reach[kind])
        in_all, now = reach[self._binding].in_all, min(each.now for each in reach.values())
        if not now and self._has_advanced:
            return False
        if not now:
            now, jobs = 1, self._as_many_as_fit(jobs, int(waiting[0]))
        self._session.keep_warm = now < len(waiting)
        self._session.samples_to_come = int(samples[waiting[now:in_all]].sum())
        sizes = {len(job.documents.items) for job in jobs}
        for piece in np.array_split(waiting[:now], min(now, _SLICES)):
            of_size = {size: piece[piece < size].tolist() for size in sizes}
            self._session.request((job.case, of_size[len(job.documents.items)]) for job in jobs)
        return True

    def _reach(self, kind: str, jobs: list[Job], samples: Amounts, waiting: NDArray[np.intp]) -> Reach:
        left = self._left(kind)
        if kind == "samples":
            fitting = int(np.searchsorted(np.cumsum(samples[waiting]), left, side="right"))
            return Reach(in_all=fitting, now=fitting)
        forecast = self._forwards(jobs) if kind == "forwards" else self._device_time(jobs)
        if forecast is None:
            return Reach(in_all=len(waiting), now=1) if left > 0 or not self._has_advanced else Reach(in_all=0, now=0)
        costs = forecast.by_document[waiting]
        self._slack[kind], self._sample_cost[kind] = float(costs[0]), float(costs.sum() / samples.sum())
        left -= forecast.starts
        # A document is taken if most of it fits. The last is taken if any does, since the forecast may be too high.
        needed = np.cumsum(costs) - costs / 2
        needed[-1] -= costs[-1] / 2
        in_all = int(np.searchsorted(needed, left))
        # A round that costs more than its forecast is cut short unevenly, so the less is known, the more is held back.
        safe = left / (1 + 1 / math.sqrt(forecast.seen) + 2 / forecast.seen)
        if left - safe < (1 + _LOADS_WORTH_A_ROUND) * forecast.starts:
            safe = left / (1 + 0.5 / math.sqrt(forecast.seen))
        return Reach(in_all=in_all, now=max(min(1, in_all), int(np.searchsorted(needed, safe))))

    def _forwards(self, jobs: list[Job]) -> Forecast | None:
        """From each case's own samples, stored or new. One that has none is taken to be like the others."""
        counts = [_forwards_of(job) for job in jobs]
        known = [each for each in counts if len(each)]
        if not known:
            return None
        usual = float(np.mean([each.mean() for each in known]))
        seen = min(len(each) for each in known) if len(known) == len(counts) else 1
        return Forecast(_by_document(jobs, [each.mean() if len(each) else usual for each in counts]), seen=seen)

    def _device_time(self, jobs: list[Job]) -> Forecast | None:
        """From this run's engines. A kind that has not worked yet is taken to be like the slowest that has."""
        dispatcher, keys = self._session.dispatcher, [job.case.engine_key for job in jobs]
        costs = {key: cost for key, cost in self._session.usage.costs.items() if cost.samples}
        if dispatcher is None or not costs:
            return None
        sample_s = {key: (cost.work_s + cost.idle_s) / cost.samples for key, cost in costs.items()}
        start_s = {key: cost.start_s / cost.starts for key, cost in costs.items()}
        slowest_sample_s, slowest_start_s = max(sample_s.values()), max(start_s.values())
        return Forecast(
            _by_document(jobs, [sample_s.get(key, slowest_sample_s) for key in keys]),
            starts=sum(start_s.get(key, slowest_start_s) for key in set(keys) if not dispatcher.is_warm(key)),
            seen=max(1, self._spent("samples") / len(jobs)),
        )

    def _as_many_as_fit(self, jobs: list[Job], index: int) -> list[Job]:
        """For a budget that is less than one document of every case. The next run goes on with the other cases."""
        jobs = [job for job in jobs if index < len(job.documents.items) and job.prompts_in(MISSING, [index])]
        return self._within_samples(jobs, [len(job.prompts_in(MISSING, [index])) for job in jobs])

    def _within_samples(self, jobs: list[Job], sizes: list[int]) -> list[Job]:
        left = self._left("samples") if "samples" in self._limits else math.inf
        fitting = int(np.searchsorted(np.cumsum(sizes), left, side="right"))
        if fitting < len(jobs):
            self._binding = "samples"
        return jobs[: fitting if self._has_advanced else max(1, fitting)]

    def _timed_round(self) -> bool:
        """A timed case runs whole or not at all, so these come after all the others."""
        jobs = self._jobs()
        if any(MISSING in job.state for job in jobs if not job.is_timed):
            return False
        jobs = [job for job in jobs if job.is_timed and _undone(job)]
        used_up = [kind for kind in self._limits if self._left(kind) <= 0]
        if used_up and self._has_advanced:
            self._binding = used_up[0]
            return False
        self._session.keep_warm = False
        self._slack, self._sample_cost = dict.fromkeys(self._limits, 0.0), dict.fromkeys(self._limits, 0.0)
        jobs = self._within_samples(jobs, [len(job.state) for job in jobs])
        self._session.request((job.case, None) for job in jobs)
        return self._session.is_generating

    def _prepare_scheduler(self) -> None:
        dispatcher, pool = self._session.dispatcher, self._session.options.pool
        if dispatcher is None or pool is None:
            return
        dispatcher.scheduler.is_thrifty = True
        if "gpu_hours" in self._budget and pool.nodes.device == "cpu":
            message = "the engines run on the CPU, so the budget of gpu_hours counts the hours of their cores."
            self._session.messages.once("gpu_hours", message, logging.INFO)

    def _check_forwards_are_counted(self) -> None:
        if "forwards" not in self._limits:
            return
        for job in self._jobs():
            if MISSING in job.state and ANSWERED in job.state and not len(_forwards_of(job)):
                raise RunError(
                    f"the {job.case.backend.name} backend counts no forwards, so a budget of forwards would never "
                    "run out. What was generated is stored. Give a budget of samples, device_s or gpu_hours."
                )

    def _note_shortfall(self) -> None:
        undone = {job: count for job in self._jobs() if (count := _undone(job))}
        if undone:
            budget = f"{self._binding}={self._budget[self._binding]}"
            cases = sum(len(job.cases) for job in undone)
            self._session.shortfall = {"budget": budget, "samples": sum(undone.values()), "cases": cases}
            log.warning(f"the budget {budget} allows no more, so the run stops before the sweep is finished.")


def _by_document(jobs: list[Job], prices: list[float]) -> Amounts:
    """For each place in the order of documents, the price of the samples that these jobs lack there."""
    total = np.zeros(max(len(job.documents.items) for job in jobs))
    index_of = {documents: np.array(documents.index_of) for documents in {job.documents for job in jobs}}
    for job, price in zip(jobs, prices, strict=True):
        missing = index_of[job.documents][np.frombuffer(job.state, np.uint8) == MISSING]
        total += price * np.bincount(missing, minlength=len(total))
    return total


def _forwards_of(job: Job) -> NDArray[np.int32]:
    counts = np.zeros(0, np.int32) if job.counts is None else job.counts[:, COUNTS.index("nfe")]
    return counts[counts != UNKNOWN]


def _undone(job: Job) -> int:
    """The samples that the next run would generate, apart from those in error."""
    undone = sum(map(job.state.count, (MISSING, QUEUED, AWAITED)))
    return len(job.state) if job.is_timed and (undone or job.timing is None) else undone
