"""The race: plain logic that asks a source for documents of cases, in rounds, until its question is answered.

A decision depends only on the answers that the race itself asked for, so it is the same on any number of engines,
from a full store or an empty one, and for a replayed table.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from raybench.searcher.evidence import Answers, Evidence
from raybench.searcher.questions import Question, Standings
from raybench.searcher.view import View

RACE_VERSION = 4
"""Raise it with any change to the samples that a race asks for."""
GROWTH = 1.4
_REFERENCE_AHEAD = 8
"""Every case is compared with the reference, so its documents are worth the most."""
_LEADERS_AHEAD = 2
"""In rungs. Without a reference, cases are compared with the leaders, which must see all the documents anyway."""


class OutOfTime(Exception):
    """The source has used up its device time."""


class AnswerSource(Protocol):
    def fetch(self, wanted: Mapping[int, range]) -> dict[int, Answers | None]:
        """For each case, its answers at these places of the shared order, or None if it failed."""


@dataclass(frozen=True)
class RaceLimits:
    samples: float = math.inf
    forwards: float = math.inf


class Round(NamedTuple):
    """How things stood after a round. The costs are running totals."""

    samples: int
    forwards: float
    racing: int
    leaders: list[int]


class Race:
    def __init__(
        self,
        source: AnswerSource,
        question: Question,
        documents: int,
        *,
        held_out: int = 0,
        limits: RaceLimits | None = None,
        growth: float = GROWTH,
        is_shared: bool = False,
    ) -> None:
        """The last `held_out` of the `documents` are kept for `confirm`.

        `is_shared` says that the cases of a round share blocks. One more case on a document then costs little, and
        coming back to a document costs a whole case.
        """
        self.question = question
        self.evidence = Evidence(documents - held_out, growth, is_shared=is_shared)
        self.standings: Standings | None = None
        self.history: list[Round] = []
        self.samples, self.forwards = 0, 0.0
        self.ran_out: str | None = None
        """The budget that ended the race."""
        self.on_round: Callable[[], None] = lambda: None
        self.held_out = range(documents - held_out, documents)
        self.limits = limits or RaceLimits()
        self._source = source

    @property
    def view(self) -> View | None:
        return self.standings.view if self.standings else None

    @property
    def is_decided(self) -> bool:
        evidence, standings = self.evidence, self.standings
        if standings is None or not standings.leaders:
            return False
        return not standings.racing.any() and bool((evidence.usable | evidence.failed).all())

    @property
    def finalists(self) -> list[int]:
        """The leaders, and the reference that they are measured against."""
        cases = [*self.standings.leaders, self.standings.reference] if self.standings else []
        return [case for case in dict.fromkeys(cases) if case is not None]

    def run(self, cases: int, *, most: float = math.inf) -> None:
        """Race the source's first `cases`. With `most`, only the reference goes beyond that many documents."""
        evidence = self.evidence
        evidence.grow(cases)
        highest = min(int(evidence.lengths.searchsorted(most)), len(evidence.lengths) - 1)
        while self.ran_out is None and (steps := self._steps(highest)):
            wanted = self._affordable(steps)
            try:
                evidence.add(self._fetch(wanted))
            except OutOfTime:
                self.ran_out = "device_s"
            self.standings = self.question.judge(evidence) if evidence.usable.any() else None
            if wanted and self.ran_out is None:
                racing, leaders = (
                    (int(self.standings.racing.sum()), self.standings.leaders) if self.standings else (0, [])
                )
                self.history.append(Round(self.samples, self.forwards, racing, leaders))
            self.on_round()

    def _steps(self, highest: int) -> dict[int, int]:
        """The rung that each case of the next round goes to."""
        evidence, standings = self.evidence, self.standings
        rung, lengths = evidence.rung, evidence.lengths
        unseen = np.flatnonzero((rung < 0) & ~evidence.failed)
        if len(unseen) or standings is None:
            return dict.fromkeys(unseen.tolist(), 0)
        racing = np.flatnonzero(standings.racing).tolist()
        if set(racing) <= set(self.finalists):
            return {case: highest for case in racing if rung[case] < highest}
        steps = {case: int(rung[case]) + 1 for case in standings.next.tolist() if rung[case] < highest}
        reference = standings.reference
        if steps and evidence.is_shared:
            # Only the hindmost move, so those that return to the race gather, and then all go on together.
            hindmost = min(steps.values())
            if reference is not None and rung[reference] < hindmost:
                steps[reference] = hindmost
            return {case: step for case, step in steps.items() if step == hindmost}
        if steps and reference is not None and standings.is_reference_known:
            ahead = min(int(lengths.searchsorted(_REFERENCE_AHEAD * lengths[max(steps.values())])), len(lengths) - 1)
            if ahead > rung[reference]:
                return {reference: ahead} | {case: step for case, step in steps.items() if case != reference}
        if steps and reference is None:
            ahead = min(min(steps.values()) + _LEADERS_AHEAD, highest)
            steps |= {case: max(steps[case], ahead) for case in standings.leaders if case in steps}
        return steps

    def _costs(self) -> np.ndarray:
        """The forwards of one more document, for each case. An unseen one is taken for as slow as the slowest."""
        seen = self.evidence.seen
        costs = np.nan_to_num(self.evidence.forwards) / np.maximum(seen, 1)
        return np.where(seen > 0, costs, costs.max())

    def _affordable(self, steps: dict[int, int]) -> dict[int, range]:
        seen, costs, finalists = self.evidence.seen, self._costs(), self.finalists
        held = len(self.held_out)
        share = held / self.held_out.stop
        limits = self.limits
        # Enough is kept back to confirm the answer, but no more of the budget than its share of the documents.
        samples = limits.samples - self.samples - min(held * len(finalists), limits.samples * share if held else 0)
        forwards = limits.forwards - self.forwards
        forwards -= min(held * costs[finalists].sum(), limits.forwards * share if held else 0)
        wanted, short_of = {}, None
        for case, rung in steps.items():
            places = range(seen[case], self.evidence.lengths[rung])
            if len(places) > samples or len(places) * costs[case] > forwards:
                short_of = "samples" if len(places) > samples else "forwards"
                continue
            wanted[case] = places
            samples -= len(places)
            forwards -= len(places) * costs[case]
            if not seen.any() and limits.forwards < math.inf:
                break  # the first case shows what a document costs
        self.ran_out = None if wanted else short_of
        return wanted

    def _fetch(self, wanted: Mapping[int, range]) -> dict[int, Answers | None]:
        found = self._source.fetch(wanted) if wanted else {}
        for answers in filter(None, found.values()):
            self.samples += len(answers.score)
            self.forwards += float(np.nansum(answers.nfe))
        return found

    def confirm(self) -> dict[int, Answers | None]:
        """The finalists on the documents that the race never saw, or on as many of them as the budget leaves."""
        cases = self.finalists
        if not cases:
            return {}
        cost = max(1e-9, self._costs()[cases].sum())
        count = min((self.limits.samples - self.samples) / len(cases), (self.limits.forwards - self.forwards) / cost)
        places = self.held_out[: int(max(0, min(len(self.held_out), count)))]
        try:
            return self._fetch(dict.fromkeys(cases, places) if places else {})
        except OutOfTime:
            return {}
