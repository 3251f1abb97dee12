"""Choosing the cases to ship, and those that are worth timing."""

import logging
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace

from raybench.analysis import ranking, timings
from raybench.analysis.advice import Advice
from raybench.analysis.front import check_margin
from raybench.analysis.groups import Group
from raybench.analysis.outlook import Outlooks
from raybench.analysis.pick import Pick
from raybench.analysis.query import Query, flag_of
from raybench.analysis.references import Baseline, baselines
from raybench.analysis.rows import CaseRow
from raybench.analysis.source import Source
from raybench.config.fields import is_number

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Goal:
    """What makes a case good enough."""

    within: float
    each_task: bool = False
    safe: bool = True
    across_models: bool = False
    """Whether all models are held against the best of their references."""

    def __post_init__(self) -> None:
        check_margin(self.within)


def choose(source: Source, query: Query, goal: Goal) -> list[Advice]:
    """The answers of `raybench best`."""
    return best(source, _groups(source, query, goal), goal)


def worth_timing(source: Source, query: Query, goal: Goal) -> list[CaseRow]:
    """The references, and the cases that could be the answer by the clock."""
    return [
        row
        for group in _groups(source, query, goal)
        for baseline in baselines(source, group, across_models=goal.across_models)
        for row in _Contest(source, baseline, goal).finalists()
    ]


def timing_command(store: str, sweep: str | None, query: Query, goal: Goal) -> str:
    """What to type for the timings that an answer with these options lacks."""
    options = asdict(query) | {"sweep": sweep, "each_task": goal.each_task, "across_models": goal.across_models}
    words = ["raybench", "time", store, "--within", f"{goal.within:g}"]
    for name, value in options.items():
        if not value or name in ("x", "minimize"):
            continue
        for each in value if isinstance(value, list) else [value]:
            words += [flag_of(name)] if each is True else [flag_of(name), str(each)]
    return shlex.join(words)


def _groups(source: Source, query: Query, goal: Goal) -> list[Group]:
    """A setting that must hold on each task is ranked by its mean speed."""
    return ranking.rank(source, replace(query, average=True) if goal.each_task and source.task_column else query)


def best(source: Source, groups: Sequence[Group], goal: Goal, *, by_model: bool = False) -> list[Advice]:
    """For each reference in these groups, and each concurrency at which it was timed."""
    found = []
    for group in groups:
        for baseline in baselines(source, group, by_model=by_model, across_models=goal.across_models):
            if baseline.warning:
                log.warning(baseline.warning)
            contest = _Contest(source, baseline, goal)
            for ranked in baseline.by_the_clock():
                if advice := contest.advise(ranked):
                    found.append(advice)
                else:
                    where = ranked.group.title or source.label
                    log.warning(f"nothing in {where} is within {goal.within:g} points of the reference.")
    are_shares = not source.documents and all(0 <= row[group.y] <= 1 for group in groups for row in group.rows)
    if are_shares and goal.within >= 1:
        hint = f"Try {goal.within / 100:g}."
        log.warning(f"in a table a point is the column's own unit, and no score here is over 1. {hint}")
    return found


class _Contest:
    """The cases of one reference. They are judged by the same scores, whichever speed ranks them."""

    def __init__(self, source: Source, baseline: Baseline, goal: Goal) -> None:
        self._documents, self._baseline, self._goal = source.documents, baseline, goal
        self._outlooks = Outlooks(source.documents, baseline, goal.within) if source.documents else None

    def advise(self, ranked: Baseline) -> Advice | None:
        passing = list(self._passing(ranked))
        if not passing:
            return None
        safe = next((pick for pick in passing if pick.is_safe), None) if passing[0].outlook else None
        return Advice(passing[0], safe, self._goal.safe, self._needs_timing(ranked, passing))

    def finalists(self) -> list[CaseRow]:
        """Among cases whose forwards cost the same, TPF ranks as the clock does, so only its winners are left."""
        fastest: dict[str, CaseRow] = {}
        safe: dict[str, CaseRow] = {}
        for pick in self._passing(self._baseline):
            shape = timings.shape_of(pick.row)
            fastest.setdefault(shape, pick.row)
            if shape not in safe and pick.is_safe:
                safe[shape] = pick.row
        return [self._baseline.row, *safe.values(), *fastest.values()]

    def _needs_timing(self, ranked: Baseline, passing: list[Pick]) -> bool:
        if ranked.untimed:
            return not all(is_number(row[ranked.group.x]) for row in self.finalists())
        if self._documents is None or ranked.group.x != "tpf":
            return False
        shape = timings.shape_of(ranked.row)
        return any(timings.shape_of(pick.row) != shape for pick in passing)

    def _passing(self, ranked: Baseline) -> Iterator[Pick]:
        """The fastest first. Ties go to the higher score, and then to the earlier row."""
        group, goal = ranked.group, self._goal
        for _, row in sorted(zip(group.pairs(), group.rows, strict=True), key=lambda item: item[0], reverse=True):
            pick = Pick(ranked, goal.within, row, self._documents, self._outlooks, goal.each_task)
            if pick.passes:
                yield pick
