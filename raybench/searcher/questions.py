"""The questions that a search answers. Each says who leads, who could still be the answer, and whom to ask next."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import ndtr

from raybench.analysis.front import front
from raybench.searcher.belief import believe
from raybench.searcher.each_task import EachTask
from raybench.searcher.evidence import Evidence, Flags, Floats, Ints

RISK = 0.004
"""A case stops once its chance of being the answer is below this."""
_FEWEST_DOCS = 16
"""No case stops for its score on fewer. The normal approximation is poor there."""
_SAME_SPEED = math.log(1.04)
"""A case that could be faster than the leader by less than this goes on only while it is likely to qualify."""
_LEADS = 0.95
_NEEDED = 0.6
_NARROWEST, _WIDEST = 3, 256


class View:
    """The estimates of one round. Scores are in points, speeds are logarithms, and unusable cases are NaN."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.seen, self.usable, self.complete = evidence.seen, evidence.usable, evidence.complete
        self.speed, self.speed_variance = evidence.speed()
        self.belief = believe(evidence, self.speed)
        score, self.score_variance = self.belief.summary()
        # Equal results must tie, whatever the order of the sums behind them.
        self.score, self.speed = score.round(9), self.speed.round(12)
        self.is_early = (self.seen < _FEWEST_DOCS) & ~self.complete

    def reaches(self, other: int, margin: float = 0.0) -> Floats:
        """Each case's chance of scoring at most `margin` below the other."""
        return self.belief.reaches(self.score[other] - margin, self.score_variance[other])

    def outruns(self, other: int, by: float = 0.0) -> Floats:
        spread = np.sqrt(self.speed_variance + self.speed_variance[other] + 1e-24)
        return ndtr((self.speed - self.speed[other] - by) / spread)

    def top(self, among: Flags, first: Floats, second: Floats) -> int:
        cases = np.flatnonzero(among)
        return int(cases[np.lexsort((-np.nan_to_num(second[cases]), -first[cases]))[0]])

    def behind(self, case: int, other: int) -> str:
        return f"about {abs(self.score[other] - self.score[case]):.1f} points"

    def slower(self, case: int, leader: int) -> str:
        ours, theirs = np.exp(self.speed[[case, leader]])
        return f"no faster than the leader (TPF about {ours:.2f} against {theirs:.2f})"


@dataclass
class Standings:
    leaders: list[int]
    """The answer so far. Empty if there can be none."""
    racing: Flags
    """The cases that could be the answer and have documents left. The race is over when there are none."""
    next: Ints
    """Those of them that are worth asking now, the most useful first."""
    merit: Floats
    """One number for a sampler to maximise."""
    why: Callable[[int], str]
    """Why a case is neither racing nor leading."""
    reference: int | None = None
    is_reference_known: bool = False


class Question(Protocol):
    def judge(self, view: View) -> Standings: ...


@dataclass
class Best:
    """The highest score."""

    among: Sequence[int] | None = None

    def judge(self, view: View) -> Standings:
        eligible = view.usable & (self.among is None or np.isin(np.arange(len(view.usable)), self.among))
        if not eligible.any():
            return Standings([], eligible, np.flatnonzero(eligible), view.score, lambda _: "the reference failed")
        leader = view.top(eligible, view.score, view.speed)
        chance = view.reaches(leader)
        racing = eligible & ~view.complete & ((chance > RISK) | view.is_early)

        def why(case: int) -> str:
            return f"{view.behind(case, leader)} behind the leader"

        return Standings([leader], racing, _by(racing, chance), view.score, why)


class Fastest:
    """The highest TPF, whatever the score."""

    def judge(self, view: View) -> Standings:
        leader = view.top(view.usable, view.speed, view.score)
        chance = view.outruns(leader)
        racing = view.usable & ~view.complete & (chance > RISK)
        return Standings([leader], racing, _by(racing, chance), view.speed, lambda case: view.slower(case, leader))


class Front:
    """The cases that no other beats in both score and speed."""

    def judge(self, view: View) -> Standings:
        cases = np.flatnonzero(view.usable)
        leaders = cases[front(list(zip(view.speed[cases], view.score[cases], strict=True)))]
        beaten = np.array([(1 - view.reaches(other)) * (1 - view.outruns(other)) for other in leaders])
        chance = 1 - beaten.max(axis=0)
        racing = view.usable & ~view.complete & ((chance > RISK) | view.is_early)
        # How far a case is below the best of those that are at least as fast.
        place = np.searchsorted(view.speed[leaders], np.nan_to_num(view.speed)).clip(max=len(leaders) - 1)
        merit = view.score - view.score[leaders[place]]

        def why(case: int) -> str:
            other = leaders[max(place[case], beaten[:, case].argmax())]
            return f"{view.behind(case, other)} behind a case that is at least as fast"

        return Standings(leaders.tolist(), racing, _by(racing, chance), merit, why)


@dataclass
class Within:
    """The fastest case within some points of the reference, which is the best of `references`, or else of all."""

    points: float
    references: Sequence[int] | None = None
    each_task: EachTask | None = None

    def judge(self, view: View) -> Standings:
        first = Best(self.references).judge(view)
        if not first.leaders:
            return first
        (reference,) = first.leaders
        meets = view.reaches(reference, self.points)
        if self.each_task:
            meets = np.minimum(meets, self.each_task.chances(view.evidence, reference, self.points))
        meets = np.where(view.is_early, meets.clip(5 * RISK, 0.9), meets)
        meets[reference] = 1.0
        leader = view.top(meets >= _LEADS, view.speed, view.score)
        faster, clearly = view.outruns(leader), view.outruns(leader, _SAME_SPEED)
        racing = (meets * clearly > RISK) | (meets * faster > 0.5)
        racing[leader] = True
        racing &= ~view.complete
        asked = self._next(view, racing, meets)
        racing |= first.racing
        is_known = bool(first.racing.sum() == first.racing[reference])

        def why(case: int) -> str:
            if faster[case] < 0.5:
                return view.slower(case, leader)
            if view.score[case] >= view.score[reference] - self.points:
                is_ruled_out = self.each_task and meets[case] < 0.5
                return "too far behind on one task" if is_ruled_out else "hardly faster than the leader, and in doubt"
            return f"{view.behind(case, reference)} behind the reference"

        merit = view.speed + np.log(meets.clip(1e-6))
        return Standings([leader], racing, asked if is_known else first.next, merit, why, reference, is_known)

    def _next(self, view: View, racing: Flags, meets: Floats) -> Ints:
        """A case matters only if every faster one fails. All for which that is likely go on in the same round."""
        cases = _by(racing, view.speed)[:_WIDEST]
        speed, chance = view.speed[cases], meets[cases]
        lead = speed[None] - speed[:, None]
        comes_first = (lead > _SAME_SPEED) | ((lead > -_SAME_SPEED) & (chance[None] > chance[:, None]))
        needed = np.exp(comes_first @ np.log1p(-chance.clip(max=0.999)))
        order = np.argsort(-needed, kind="stable")
        # The first documents cost little, and they are what the trend is fitted to.
        is_worth = needed[order] >= np.where(view.seen[cases[order]] < 2 * _FEWEST_DOCS, 0.05, _NEEDED)
        is_worth[:_NARROWEST] |= needed[order[:_NARROWEST]] >= _NEEDED / 2
        is_worth[:1] = True
        return cases[order[is_worth]]


def _by(flags: Flags, value: Floats) -> Ints:
    cases = np.flatnonzero(flags)
    return cases[np.argsort(-value[cases], kind="stable")]
