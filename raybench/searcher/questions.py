"""The questions that a search answers. Each says who leads, who could still be the answer, and whom to ask next."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from raybench.analysis.belief import SAFE
from raybench.analysis.front import front
from raybench.searcher.each_task import EachTask
from raybench.searcher.evidence import Evidence, Flags, Floats, Ints
from raybench.searcher.part import Part
from raybench.searcher.view import FEWEST_DOCS, View

RISK = 0.004
"""A case stops once its chance of being the answer is below this."""
_SAME_SPEED = math.log(1.04)
"""A case that could be faster than the leader by less than this goes on only while it is likely to qualify."""
_RETURNS = 5 * RISK
"""Where cases share blocks, catching up is dear, so a case that has stopped needs this chance to go on again."""
_SURCHARGE = 0.015
"""A safe answer needs up to this much more chance than `SAFE`, in proportion to the cases that have stopped. A race
stops the worst cases before it sees how bad they are, so it takes the scatter for too small and overrates a chance."""
_LEADS = 0.95
_NEEDED = 0.6
_NARROWEST, _WIDEST = 3, 256


@dataclass
class Standings:
    view: View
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
    def judge(self, evidence: Evidence) -> Standings: ...


@dataclass
class Best:
    """The highest score."""

    among: Sequence[int] | None = None

    def judge(self, evidence: Evidence) -> Standings:
        return self.judge_in(View(evidence))

    def judge_in(self, view: View) -> Standings:
        eligible = view.usable & (self.among is None or np.isin(np.arange(len(view.usable)), self.among))
        if not eligible.any():
            return Standings(view, [], eligible, np.flatnonzero(eligible), view.score, lambda _: "the reference failed")
        leader = view.top(eligible, view.score, view.speed)
        chance = view.reaches(leader)
        racing = eligible & ~view.complete & ((chance > RISK) | view.is_early)

        def why(case: int) -> str:
            return f"{view.behind(case, leader)} behind the leader"

        return Standings(view, [leader], racing, _by(racing, chance), view.score, why)


class Fastest:
    """The highest TPF, whatever the score."""

    def judge(self, evidence: Evidence) -> Standings:
        view = View(evidence)
        leader = view.top(view.usable, view.speed, view.score)
        chance = view.outruns(leader)
        racing = view.usable & ~view.complete & (chance > RISK)
        return Standings(
            view, [leader], racing, _by(racing, chance), view.speed, lambda case: view.slower(case, leader)
        )


class Front:
    """The cases that no other beats in both score and speed."""

    def judge(self, evidence: Evidence) -> Standings:
        view = View(evidence)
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

        return Standings(view, leaders.tolist(), racing, _by(racing, chance), merit, why)


@dataclass
class Within:
    """The fastest case within some points of the reference, which is the best of `references`, or else of all.

    With `safe`, it must also be likely to be so on new documents, and its own documents must bear that out. A race
    knows that chance only to a few points, so it gives up 1% of the speed for each further point of it.
    """

    points: float
    references: Sequence[int] | None = None
    each_task: EachTask | None = None
    safe: bool = False

    def judge(self, evidence: Evidence) -> Standings:
        view = View(evidence, self.references[0] if self.references and len(self.references) == 1 else None)
        first = Best(self.references).judge_in(view)
        if not first.leaders:
            return first
        (reference,) = first.leaders
        meets, safety = self._chances(view, reference)
        meets = np.where(view.is_early, meets.clip(2 * _RETURNS, 0.9), meets)
        meets[reference] = 1.0
        # Rounded as the view's own estimates are, so that equal cases tie.
        leader = view.top(meets >= _LEADS, view.speed + safety.round(9), view.score)
        faster, clearly = view.outruns(leader), view.outruns(leader, _SAME_SPEED)
        has_stopped = (view.seen < view.seen.max()) & evidence.is_shared
        racing = (meets * clearly > np.where(has_stopped, _RETURNS, RISK)) | (meets * faster > 0.5)
        racing[leader] = True
        racing &= ~view.complete
        asked = self._next(view, racing | (first.racing & evidence.is_shared), meets)
        racing |= first.racing
        is_known = bool(first.racing.sum() == first.racing[reference])

        def why(case: int) -> str:
            if faster[case] < 0.5:
                return view.slower(case, leader)
            if view.score[case] >= view.score[reference] - self.points:
                if self.safe and meets[case] < 0.5:
                    return "not surely within the points on new documents"
                is_ruled_out = self.each_task and meets[case] < 0.5
                return "too far behind on one task" if is_ruled_out else "hardly faster than the leader, and in doubt"
            return f"{view.behind(case, reference)} behind the reference"

        merit = view.speed + np.log(meets.clip(1e-6))
        if not (is_known or evidence.is_shared):
            asked = first.next
        return Standings(view, [leader], racing, asked, merit, why, reference, is_known)

    def _chances(self, view: View, reference: int) -> tuple[Floats, Floats]:
        """Each case's chance of qualifying in the end, and of holding on new documents, which is 0 unless `safe`."""
        meets = view.reaches(reference, self.points)
        parts = self.each_task.parts(view.whole) if self.each_task else [view.whole]
        if self.each_task:
            meets = np.minimum(meets, self._chance_on_all(parts, reference, on_new_documents=False))
        if not self.safe:
            return meets, np.zeros_like(meets)
        safety = self._chance_on_all(parts, reference, on_new_documents=True)
        needed = SAFE + _SURCHARGE * np.mean(~view.complete[view.usable])
        is_safe = safety >= needed
        for case in np.flatnonzero(is_safe & view.complete & view.complete[reference]).tolist():
            is_safe[case] = all(part.loss_bound(case, reference) <= self.points for part in parts)
        return np.minimum(meets, np.where(view.complete, is_safe, safety)), safety

    def _chance_on_all(self, parts: Sequence[Part], reference: int, *, on_new_documents: bool) -> Floats:
        """Of being within the points on every part. On one that a case has seen nothing of, its chance is even."""
        is_named = self.references is not None
        beliefs = [part.belief(reference, is_reference=is_named, on_new_documents=on_new_documents) for part in parts]
        chance: Floats = np.nan_to_num([belief.reaches(-self.points) for belief in beliefs], nan=0.5).prod(axis=0)
        return chance

    def _next(self, view: View, racing: Flags, meets: Floats) -> Ints:
        """A case matters only if every faster one fails. All for which that is likely go on in the same round.

        Where cases share blocks, taking one along costs less than the chance of having to come back for it. For a
        safe answer the slower of the racing cases go on too, since they show how much of its score is luck.
        """
        if view.evidence.is_shared or self.safe:
            return _by(racing, view.speed)
        cases = _by(racing, view.speed)[:_WIDEST]
        speed, chance = view.speed[cases], meets[cases]
        lead = speed[None] - speed[:, None]
        comes_first = (lead > _SAME_SPEED) | ((lead > -_SAME_SPEED) & (chance[None] > chance[:, None]))
        needed = np.exp(comes_first @ np.log1p(-chance.clip(max=0.999)))
        order = np.argsort(-needed, kind="stable")
        # The first documents cost little, and they are what the trend is fitted to.
        is_worth = needed[order] >= np.where(view.seen[cases[order]] < 2 * FEWEST_DOCS, 0.05, _NEEDED)
        is_worth[:_NARROWEST] |= needed[order[:_NARROWEST]] >= _NEEDED / 2
        is_worth[:1] = True
        return cases[order[is_worth]]


def _by(flags: Flags, value: Floats) -> Ints:
    cases = np.flatnonzero(flags)
    return cases[np.argsort(-value[cases], kind="stable")]
