"""A picked case, with what the data say of it, as a row and in words."""

import math
from dataclasses import dataclass, field
from functools import cached_property

from raybench.analysis.belief import SAFE
from raybench.analysis.documents import Difference
from raybench.analysis.groups import Group
from raybench.analysis.outlook import Outlook, Outlooks
from raybench.analysis.references import Baseline
from raybench.analysis.rows import CaseRow, Row
from raybench.analysis.source import TASKS


@dataclass
class Pick:
    baseline: Baseline
    within: float
    row: CaseRow
    each_task: bool = False
    is_reference: bool = False
    """Also true of an equivalent case, which has the very same samples."""
    other_model: str | None = None
    """The reference's model, where it is not the row's."""
    against: Difference | None = None
    """None without scores for single documents."""
    tasks: list["Pick"] = field(default_factory=list)
    """For a mean over tasks, the same setting against the reference on each."""
    is_safe_pick: bool = False
    """Whether it is the answer of `--safe`."""
    outlooks: Outlooks | None = None

    @property
    def group(self) -> Group:
        return self.baseline.group

    @property
    def reference(self) -> CaseRow:
        return self.baseline.row

    @property
    def allowance(self) -> str:
        return f"{self.within:g} point{'' if self.within == 1 else 's'}{' on each task' if self.each_task else ''}"

    @property
    def question(self) -> str:
        return f"Fastest {'safely ' if self.is_safe_pick else ''}within {self.allowance}"

    @cached_property
    def outlook(self) -> Outlook | None:
        if self.outlooks is None:
            return None
        return self.outlooks.on_each_task(self.row) if self.each_task else self.outlooks.of(self.row)

    @property
    def documents_to_settle(self) -> int | None:
        """In all, with those at hand. None where it is settled, or where nothing can be said."""
        if self.settled is not False or not self.outlook or not self.outlook.documents:
            return None
        subject = next((task for task in self.tasks if task.task == self.outlook.task), self)
        return _rounded_up(max(self.outlook.documents, subject.against.paired.n + 1)) if subject.against else None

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
    def possible_loss(self) -> float | None:
        """The far end of the interval: of the mean's, or with `each_task` of any task's."""
        if self.is_reference:
            return 0.0
        if self.each_task:
            losses = [loss for task in self.tasks if (loss := task.possible_loss) is not None]
            return max(losses) if len(losses) == len(self.tasks) else None
        return None if self.interval is None else -min(self.group.y_sign * end for end in self.interval)

    @property
    def settled(self) -> bool | None:
        """Whether the whole interval is within the allowance."""
        return None if self.possible_loss is None else self.possible_loss <= self.within

    def as_row(self) -> Row:
        low, high = self.interval or (None, None)
        worst = self.worst_task
        return {
            **self.row,
            "reference_case_id": self.reference.get("case_id"),
            "speedup": self.speedup,
            "difference_points": self.points,
            "difference_low": low,
            "difference_high": high,
            "settled": self.settled,
            **(self.outlook.as_columns() if self.outlook else dict.fromkeys(Outlook().as_columns())),
            "documents_to_settle": self.documents_to_settle,
            **({"worst_task": worst.task, "worst_task_points": worst.points} if worst else {}),
        }

    def finding(self) -> str:
        """The result in a sentence, and in others what it hides and whether the data settle it."""
        reference = self.baseline.name
        if self.is_reference:
            surely = f" with a chance of {SAFE:.0%} on new documents" if self.is_safe_pick else ""
            return f"This is {reference}: nothing faster is within {self.allowance} of it{surely}."
        speed = f" is {self.speedup:.2f} times as fast as {reference} by {self.group.x}, and" if self.speedup else ""
        result = f"It{speed} scores {_change(self.points)}{' in the mean over tasks' if self.tasks else ''}"
        if self.against and self.interval:
            low, high = self.interval
            result += f" (95% paired interval {low:+.2f} to {high:+.2f}, on {self.against.paired.n:,} documents)"
        sentences = [f"{result}."]
        if worst := self.worst_task:
            is_beyond = -self.group.y_sign * worst.points > self.within + 1e-9
            hint = " That is beyond the allowance: --each-task holds every task to it." if is_beyond else ""
            sentences.append(f"On its worst task, {worst.task}, it scores {_change(worst.points)}.{hint}")
        if self.other_model:
            sentences.append(f"This is a comparison across models: {reference} is of {self.other_model}.")
        if self.possible_loss is None:
            sentences.append("There are no scores of single documents to tell how much of that is noise.")
        elif self.settled:
            sentences.append(f"The data settle it: the whole interval is within {self.allowance}.")
        else:
            loss = f"the loss could be {self.possible_loss:.2f} points"
            sentences.append(f"The data do not settle it: {loss}.")
        if self.documents_to_settle and self.outlook:
            of_task = f" of {self.outlook.task}" if self.outlook.task else ""
            needed = f"{self.documents_to_settle:,} documents{of_task}"
            sentences.append(f"About {needed} in all would give an even chance of settling it.")
        if self.outlook:
            sentences.append(self.outlook.in_words(self.allowance))
        return " ".join(sentences)


def _change(points: float) -> str:
    return f"{abs(points):.2f} points {'lower' if points < 0 else 'higher'}" if points else "the same"


def _rounded_up(count: int) -> int:
    """To two digits, since it is an estimate."""
    step = 10 ** max(0, len(str(count)) - 2)
    return int(math.ceil(count / step) * step)
