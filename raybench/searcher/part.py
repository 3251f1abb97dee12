"""The race's scores on all its documents, or on those of one task, and what the model believes of them."""

from dataclasses import dataclass

import numpy as np

from raybench.analysis.belief import Belief, believe
from raybench.analysis.stats import paired
from raybench.searcher.evidence import Floats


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
            whole.put(cases, believe(scores, speed, cases.index(base), is_reference=is_reference, documents=documents))
        return whole

    def loss_bound(self, case: int, base: int) -> float:
        """The loss that the documents rule out at 95%, one-sided. Both must have seen them all."""
        return paired(self.scores[base], self.scores[case], scale=100).loss_bound()
