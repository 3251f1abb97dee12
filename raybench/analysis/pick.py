"""A case against its reference, with what the data say of it."""

from dataclasses import dataclass, replace
from functools import cached_property

from raybench.analysis import front, timings
from raybench.analysis.belief import SAFE
from raybench.analysis.documents import Difference, DocumentReader, difference
from raybench.analysis.groups import Group
from raybench.analysis.labels import points_in_words
from raybench.analysis.outlook import Outlook, Outlooks
from raybench.analysis.references import Baseline
from raybench.analysis.rows import CaseRow, Row
from raybench.analysis.source import TASKS


@dataclass(eq=False)
class Pick:
    baseline: Baseline
    within: float
    row: CaseRow
    documents: DocumentReader | None
    """None for a table."""
    outlooks: Outlooks | None = None
    wants_each_task: bool = False

    @property
    def group(self) -> Group:
        return self.baseline.group

    @property
    def reference(self) -> CaseRow:
        return self.baseline.row

    @property
    def is_reference(self) -> bool:
        """Also true of an equivalent case, which has the very same samples."""
        if self.documents:
            return self.documents.runs(self.row) == self.documents.runs(self.reference)
        return self.row == self.reference

    @property
    def other_model(self) -> str | None:
        """The reference's model, where it is not the row's."""
        return None if self.reference.model == self.row.model else str(self.reference.model)

    @cached_property
    def tasks(self) -> list["Pick"]:
        """For a mean over tasks, the same setting against the reference on each."""
        found = []
        for part, reference in zip(self.row.tasks, self.reference.tasks, strict=True):
            group = replace(self.group, rows=[part], scale=self.group.scale or part.scale)
            found.append(Pick(Baseline(group, reference), self.within, part, self.documents))
        return found

    @property
    def each_task(self) -> bool:
        return self.wants_each_task and bool(self.tasks)

    @property
    def _held(self) -> list["Pick"]:
        """What is held to the margin."""
        return self.tasks if self.each_task else [self]

    @property
    def allowance(self) -> str:
        return points_in_words(self.within) + (" on each task" if self.each_task else "")

    @property
    def passes(self) -> bool:
        """Whether it is within the margin on the documents at hand."""
        if self.each_task:
            return all(task.passes for task in self.tasks)
        score, bar = (self.group.y_sign * row[self.group.y] for row in (self.row, self.reference))
        return front.is_within(score, bar, self.within * self.group.point)

    @cached_property
    def against(self) -> Difference | None:
        """None without scores for single documents."""
        if self.is_reference or not self.documents or self.group.y not in ("score", self.row.get("metric")):
            return None
        self.documents.load([self.row, self.reference])
        return difference(self.documents.scores(self.reference), self.documents.scores(self.row), self.row)

    @cached_property
    def outlook(self) -> Outlook | None:
        if self.outlooks is None:
            return None
        return self.outlooks.on_each_task(self.row) if self.each_task else self.outlooks.of(self.row)

    @property
    def loss_bound(self) -> float:
        """The loss that its own documents rule out at 95%, one-sided. It needs the scores of single documents."""
        sign = self.group.y_sign
        bounds = (each.against.paired.loss_bound(sign) / each.group.point for each in self._held if each.against)
        return max(bounds, default=0.0)

    @property
    def is_safe(self) -> bool:
        """The model can take a small loss of all cases for the reference's luck, which the case's own bound cannot."""
        if self.outlooks is None or self.outlooks.chance(self.row, each_task=self.each_task) < SAFE:
            return False
        return self.loss_bound <= self.within

    @property
    def documents_needed(self) -> int:
        """In all, with those at hand, for an even chance of deciding whether it is within the margin."""
        assert self.outlook is not None
        subject = next((task for task in self.tasks if task.task == self.outlook.task), self)
        return self.outlook.documents_beyond(subject.against.paired.n if subject.against else 0)

    @property
    def points(self) -> float:
        return self.baseline.points(self.row)

    @property
    def speedup(self) -> float | None:
        return self.baseline.speedup(self.row)

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.against is None:
            return None
        return self.against.paired.low / self.group.point, self.against.paired.high / self.group.point

    @property
    def task(self) -> str:
        return next((str(self.row[name]) for name in TASKS if self.row.get(name) is not None), "")

    @property
    def worst_task(self) -> "Pick | None":
        return min(self.tasks, key=lambda task: self.group.y_sign * task.points, default=None)

    @property
    def settled(self) -> bool | None:
        """Whether the whole interval is within the margin: the mean's, or with `each_task` that of every task."""
        intervals = [each.interval for each in self._held if not each.is_reference]
        if None in intervals:
            return None
        return all(self.group.y_sign * end >= -self.within for interval in filter(None, intervals) for end in interval)

    def as_row(self) -> Row:
        low, high = self.interval or (None, None)
        worst, concurrency = self.worst_task, timings.concurrency_of(self.group.x)
        return {
            **self.row,
            **({timings.CLOCK: self.row[self.group.x]} if concurrency else {}),
            "concurrency": concurrency,
            "reference_case_id": self.reference.get("case_id"),
            "speedup": self.speedup,
            "speedup_by": timings.CLOCK if concurrency else self.group.x,
            "difference_points": self.points,
            "difference_low": low,
            "difference_high": high,
            "settled": self.settled,
            **(self.outlook.as_columns() if self.outlook else dict.fromkeys(Outlook().as_columns())),
            "safe": self.is_safe if self.outlook else None,
            "documents_to_settle": self.documents_needed if self.outlook and self.settled is False else None,
            **({"worst_task": worst.task, "worst_task_points": worst.points} if worst else {}),
        }
