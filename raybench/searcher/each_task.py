"""For `--each-task`: the race's one order of documents, taken apart by task."""

from dataclasses import dataclass

import numpy as np

from raybench.searcher.evidence import Answers, Floats, Ints
from raybench.searcher.part import Part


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

    def parts(self, whole: Part) -> list[Part]:
        """One for each task that has documents in the race."""
        tasks = self.task_at[: whole.documents]
        found = []
        for task in np.unique(tasks):
            on_task = {case: scores[tasks[: len(scores)] == task] for case, scores in whole.scores.items()}
            scores = {case: some / self.weights[task] for case, some in on_task.items() if len(some)}
            found.append(Part(scores, int((tasks == task).sum()), whole.speed))
        return found
