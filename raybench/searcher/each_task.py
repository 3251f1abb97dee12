"""For `--each-task`: the chance that a case is within the points on every task, and not only in the mean."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from raybench.searcher.evidence import Answers, Evidence, Floats, Ints

_LARGE_LOSSES = 2
"""However alike two cases have been so far, their variance counts this many more documents that they differ on."""


@dataclass(frozen=True)
class EachTask:
    task_at: Ints
    """The task of each place in the order of the documents."""
    weights: Floats
    """What each task's points are multiplied by in an answer's score."""

    def differences(self, case: Answers, reference: Answers, start: int = 0) -> list[Floats]:
        """For each task, the case's points less the reference's, on the documents that both have answered."""
        length = min(len(case.score), len(reference.score))
        gaps, tasks = case.score[:length] - reference.score[:length], self.task_at[start : start + length]
        return [gaps[(tasks == task) & ~np.isnan(gaps)] / weight for task, weight in enumerate(self.weights)]

    def chances(self, evidence: Evidence, reference: int, points: float) -> Floats:
        """Each task's mean difference is taken for normal, and is known once all its documents are seen."""
        sizes = np.bincount(self.task_at[: evidence.lengths[-1]], minlength=len(self.weights))
        chances, seen = np.ones(len(evidence)), evidence.seen
        for case in np.flatnonzero(evidence.usable).tolist():
            asked = np.bincount(self.task_at[: min(seen[case], seen[reference])], minlength=len(sizes))
            for task, gaps in enumerate(self.differences(evidence.answers(case), evidence.answers(reference))):
                if len(gaps):
                    noise = (gaps.var() * len(gaps) + _LARGE_LOSSES * 100**2) / (len(gaps) + _LARGE_LOSSES)
                    variance = noise / len(gaps) * (1 - asked[task] / sizes[task])
                    # The slack keeps a complete case that is exactly on the edge within it.
                    chances[case] *= ndtr((gaps.mean() + points + 1e-7) / np.sqrt(variance + 1e-18))
                elif asked[task] < sizes[task]:
                    chances[case] /= 2
        return chances
