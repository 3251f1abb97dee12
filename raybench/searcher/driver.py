"""A whole search: propose and screen in batches, race to the end, and confirm."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from raybench.cluster.pool import Pool
from raybench.errors import ConfigError
from raybench.results import Results
from raybench.runner.progress import Progress
from raybench.runner.session import RunOptions, Session
from raybench.searcher import outcome, questions
from raybench.searcher.earlier import Earlier, find_earlier
from raybench.searcher.evidence import FIRST_RUNG
from raybench.searcher.live import SessionSource
from raybench.searcher.proposals import Proposals, Values
from raybench.searcher.race import GROWTH, Race, RaceLimits
from raybench.searcher.samplers import Result
from raybench.searcher.settings import Search
from raybench.store.files import Location
from raybench.trackers import OnCase, tracking

_SCREENED_SHARE, _SCREENED_DOCS = 1 / 8, 32
"""How far a batch is raced before the sampler is told about it."""
_GROWTH_WITH_RELOADS = 2.0
"""Where cases need different engines, each round may swap them, so there are fewer rounds."""
log = logging.getLogger(__name__)


class SearchResults(Results):
    def answer(self) -> list[dict[str, Any]]:
        """The row of each case that answers the question, with what the search and the confirmation measured."""
        found = self.record()["search"]
        rows = {row["case_id"]: row for row in self.cases().to_pylist()}
        return [
            rows[case_id] | {"decided": found["decided"], **answer["columns"]}
            for answer in found["answers"]
            for case_id in answer["case_ids"]
        ]

    def summary(self) -> str:
        """The answer in words, with its cost."""
        return "\n".join(self.record()["search"]["summary"])


def run_search(
    search: Search,
    out: Location,
    *,
    pool: Pool,
    fresh: bool,
    shortcuts: bool,
    on_progress: Callable[[Progress], None] | None = None,
    on_case: OnCase | None = None,
    trackers: Sequence[str] = (),
) -> SearchResults:
    search.join_tasks()
    proposals = Proposals(search)
    with tracking(trackers, search.sweep.name, [*proposals.sweep.swept, *proposals.names], on_case) as on_case:
        options = RunOptions(
            "search", pool=pool, fresh=fresh, shortcuts=shortcuts, on_progress=on_progress, on_case=on_case
        )
        return _search(search, proposals, out, options)


def _search(search: Search, proposals: Proposals, out: Location, options: RunOptions) -> SearchResults:
    sweep, earlier = (proposals.sweep, Earlier()) if options.fresh else find_earlier(search, proposals.sweep, out)
    if earlier.is_decided_by_another_race:
        with Session(sweep, out, options, swept=proposals.names) as session:
            session.plan(proposals.given)
            if earlier.still_holds(session, out):
                is_unsafe = search.options.safe and not earlier.found.get("safe")
                way_on = (
                    "It is as measured, and --safe goes on to a safe one" if is_unsafe else "--fresh searches again"
                )
                log.info(f"an earlier release finished this search, and its answer stands. {way_on}.")
                return SearchResults(out, sweep=session.sweep_id)
    with Session(proposals.sweep, out, options, swept=proposals.names) as session:
        session.plan(proposals.first)
        _Driver(search, proposals, session, earlier).run()
    return SearchResults(out, sweep=session.sweep_id)


class _Driver:
    def __init__(self, search: Search, proposals: Proposals, session: Session, earlier: Earlier) -> None:
        self._search, self._proposals, self._session = search, proposals, session
        points = proposals.cases(session.planner)
        self._live = live = SessionSource(session, search, points[0])
        budget = search.budget
        held_out = min(round(search.options.confirm * live.documents), live.documents - 1)
        runs = len({tuple(case.behaviour for case in point) for point in points})
        least = runs * min(FIRST_RUNG, live.documents - held_out)
        for name in ("samples", "forwards"):
            if (getattr(budget, name) or least) < least:
                raise ConfigError(
                    f"{search.section.at('budget')}: a budget of {getattr(budget, name):,} {name} is too small to "
                    f"decide: a first look at the {runs:,} cases alone takes {least:,} samples. Raise it."
                )
        live.enter(points)
        reloads = len({case.engine_key for point in points for case in point}) > 1
        self._race = Race(
            live,
            self._question(),
            live.documents,
            held_out=held_out,
            limits=RaceLimits(budget.samples or math.inf, budget.forwards or math.inf),
            growth=_GROWTH_WITH_RELOADS if reloads else GROWTH,
            is_shared=live.is_shared,
        )
        self._race.on_round = self._show
        self._stopped: set[int] = set()
        self._earlier = earlier
        self._record()

    def _question(self) -> questions.Question:
        options = self._search.options
        if options.within is not None:
            each_task = self._live.each_task if options.each_task else None
            return questions.Within(options.within, self._live.references or None, each_task, safe=options.safe)
        if options.front:
            return questions.Front()
        return questions.Fastest() if options.metric == "tpf" else questions.Best()

    def run(self) -> None:
        session, live, race, proposals = self._session, self._live, self._race, self._proposals
        session.keep_warm = True
        device_s = self._search.budget.device_s or math.inf
        spent_s = self._earlier.device_s
        live.device_s_left = device_s * (1 - len(race.held_out) / live.documents) - spent_s
        while not proposals.is_over:
            race.run(len(live.points), most=max(_SCREENED_DOCS, live.documents * _SCREENED_SHARE))
            spent = (race.samples / race.limits.samples, race.forwards / race.limits.forwards)
            if race.ran_out or max(spent) > 0.5:
                log.info(f"no more is proposed after {proposals.trials:,} trials, to leave budget for the race.")
                break
            if race.standings is not None and not race.standings.leaders:
                break
            proposals.tell(self._result)
            proposals.ask(session.planner)
            live.enter(proposals.cases(session.planner))
            self._record()
            session.publish()
        race.run(len(live.points))
        proposals.tell(self._result)
        live.device_s_left = device_s - spent_s
        session.keep_warm = False
        session.note = "confirming on the documents that the search never saw"
        confirmed = race.confirm()
        session.wait(lambda: True)  # a search that could afford nothing still leaves its record
        session.publish()
        for number in range(len(live.points)):
            live.prune(number, outcome.reason(race, number))
        session.note = ""
        self._record(confirmed)

    def _result(self, values: Values) -> Result | None:
        race = self._race
        number = self._live.number_of(self._session.planner.add(values))
        if race.view is None or race.standings is None or number >= len(race.view.usable):
            return None
        if not race.view.usable[number]:
            return None
        points = float(race.view.score[number])
        tpf = float(np.exp(race.view.speed[number]))
        return Result(float(race.standings.merit[number]), self._live.as_score(points), tpf, points)

    def _show(self) -> None:
        race, live = self._race, self._live
        standings = race.standings
        if standings is not None and standings.leaders:
            stopped = set(np.flatnonzero(race.evidence.usable & ~standings.racing).tolist()) - set(race.finalists)
            for number in stopped ^ self._stopped:
                live.prune(number, outcome.reason(race, number) if number in stopped else None)
            self._stopped = stopped
            leader = f"{len(standings.leaders)} cases on the front"
            if not self._search.options.front:
                leader = f"leader: {self._name(standings.leaders[0])}"
            self._session.note = f"{leader}; {standings.racing.sum():,} of {len(live.points):,} still in the race"
        self._record()

    def _name(self, number: int) -> str:
        case = self._live.points[number][0]
        return ", ".join(f"{name}={value}" for name, value in case.params(self._session.swept).items()) or case.case_id

    def _record(self, confirmed: outcome.Confirmed | None = None) -> None:
        live, earlier = self._live, self._earlier
        rows = outcome.RowCounts(earlier.rows_run + live.rows_run, live.grid_rows or earlier.found.get("grid_rows"))
        record = outcome.record(self._search, self._race, live, self._name, confirmed, rows)
        space = [domain.name for domain in self._search.space]
        self._session.extra["search"] = record | {"space": space, "points": self._proposals.points}
