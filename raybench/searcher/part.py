"""The race's scores on all its documents, or on those of one task, and what the model believes of them."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from raybench.analysis.belief import Belief, believe
from raybench.searcher.evidence import Floats

SAFE_IN_A_RACE = 0.95
"""The chance that a race asks of a safe case. It sees most cases on few documents, where the model is too sure of
itself: asking only for the promised 90% gave answers that held less often than that."""


@dataclass(frozen=True)
class Part:
    scores: dict[int, Floats]
    """Of each usable case that has seen any of these documents."""
    documents: int
    speed: Floats
    """Of every case."""

    def belief(self, base: int, *, is_reference: bool, on_new_documents: bool = False) -> Belief:
        """NaN for the cases without scores, and for all if the base has none."""
        cases = list(self.scores) if base in self.scores else []
        whole = Belief.unknown(len(self.speed))
        if cases:
            documents = np.inf if on_new_documents else self.documents
            scores, speed = list(self.scores.values()), self.speed[cases]
            found = believe(scores, speed, cases.index(base), is_reference=is_reference, documents=documents)
            for column, own in zip(whole, found, strict=True):
                column[cases] = own
        return whole

    def turns_out_safe(self, belief: Belief, margin: float) -> Floats:
        """Each case's chance that, once it has seen all these documents, the belief about new ones calls it safe."""
        to_see = np.array([self.documents - len(self.scores.get(case, ())) for case in range(len(self.speed))])
        _, variance = belief.summary()
        with np.errstate(divide="ignore", invalid="ignore"):
            left = 1 / (1 / variance + to_see / belief.noise)
        # The mean has yet to move by all of the variance but what will be left.
        moving = belief._replace(variance=(belief.variance - left[:, None]).clip(0))
        return moving.reaches((ndtri(SAFE_IN_A_RACE) * np.sqrt(left) - margin)[:, None])
