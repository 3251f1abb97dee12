"""The estimates that one round of a race is decided on."""

import numpy as np
from scipy.special import ndtr

from raybench.searcher.evidence import Evidence, Flags, Floats
from raybench.searcher.part import Part

FEWEST_DOCS = 16
"""No case stops for its score on fewer. The normal approximation is poor there."""


class View:
    """The estimates of one round. Scores are in points, speeds are logarithms, and unusable cases are NaN."""

    def __init__(self, evidence: Evidence, reference: int | None = None) -> None:
        """`reference` is the one case that the user named, if there is one."""
        self.evidence = evidence
        self.seen, self.usable, self.complete = evidence.seen, evidence.usable, evidence.complete
        self.speed, self.speed_variance = evidence.speed()
        is_named = reference is not None and bool(self.usable[reference])
        base = reference if reference is not None and is_named else int((self.seen * self.usable).argmax())
        scores = {case: evidence.scores(case) for case in np.flatnonzero(self.usable).tolist()}
        self.whole = Part(scores, int(evidence.lengths[-1]), self.speed)
        self._base, self._belief = base, self.whole.belief(base, is_reference=is_named)
        difference, _ = self._belief.summary()
        # Equal results must tie, whatever the order of the sums behind them.
        self.score, self.speed = (scores[base].mean() + difference).round(9), self.speed.round(12)
        self.is_early = (self.seen < FEWEST_DOCS) & ~self.complete

    def reaches(self, other: int, margin: float = 0.0) -> Floats:
        """Each case's chance of scoring at most `margin` below the other, on the documents of the race."""
        belief = self._belief if other == self._base else self.whole.belief(other, is_reference=False)
        return belief.reaches(-margin)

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
