"""The answer to "which setting do I ship?": the safe pick beside the fastest that passed, and the same in words."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from raybench.analysis.pick import Pick
from raybench.analysis.references import Baseline
from raybench.analysis.rows import CaseRow, Row
from raybench.analysis.timings import measure_in_words

SAFE_LABEL, PASSED_LABEL, MEASURED_LABEL = "Safe to ship", "Passed only here", "As measured"


class AnswerLine(NamedTuple):
    label: str
    name: str
    figures: str

    def __str__(self) -> str:
        return f"  {self.label}: {self.name}" + (f" ({self.figures})" if self.figures else "")

    def fitted(self, width: float) -> list[str]:
        """Where it is too long, the figures go below the name."""
        if len(str(self)) <= width or not self.figures:
            return [str(self)]
        return [str(self._replace(figures="")), f"    {self.figures}"]


@dataclass
class Advice:
    """For one reference, and one measure of speed."""

    measured: Pick
    """The fastest case that is within the margin on the documents at hand."""
    safe: Pick | None
    """The fastest that should be so on new documents too."""
    wants_safe: bool
    needs_timing: bool = False
    """Whether `raybench time` would measure a case that could change the answer."""

    @property
    def baseline(self) -> Baseline:
        return self.measured.baseline

    @property
    def can_tell(self) -> bool:
        """Whether single documents have scores, without which no case is known to be safe."""
        return self.measured.outlook is not None

    @property
    def pick(self) -> Pick | None:
        return self.safe if self.wants_safe and self.can_tell else self.measured

    @property
    def faster(self) -> Pick | None:
        """The one that only passed on these documents."""
        return self.measured if self.can_tell and self.safe is not self.measured else None

    @property
    def question(self) -> str:
        surely = "safely " if self.wants_safe and self.can_tell else ""
        return f"Fastest {surely}within {self.measured.allowance}"

    def as_row(self) -> Row:
        assert self.pick is not None
        faster = self.faster if self.faster is not self.pick else None
        return self.pick.as_row() | {"faster_case_id": faster and faster.row.get("case_id")}

    def labelled_picks(self) -> list[tuple[str, Pick]]:
        if not self.can_tell:
            return [(MEASURED_LABEL, self.measured)]
        return [(label, pick) for label, pick in ((SAFE_LABEL, self.safe), (PASSED_LABEL, self.faster)) if pick]

    def lines(self, name: Callable[[CaseRow], str]) -> list[AnswerLine]:
        found = [AnswerLine(label, name(pick.row), _figures(pick)) for label, pick in self.labelled_picks()]
        return [AnswerLine(SAFE_LABEL, "none of these cases", ""), *found] if self.can_tell and not self.safe else found

    def remarks(self) -> list[str]:
        """What the lines hide, and what would settle the question."""
        pick, found = self.pick or self.measured, []
        if not self.can_tell:
            found.append("It only passed as measured: no scores of single documents tell how much of that is luck.")
        if self.faster:
            found.append(_what_would_settle(self.faster))
        if (worst := pick.worst_task) and not worst.passes:
            found.append(
                f"On its worst task, {worst.task}, the answer scores {_change(worst.points)}. "
                "--each-task holds every task to the margin."
            )
        if pick.other_model:
            found.append(f"This is a comparison across models: {self.baseline.name} is of {pick.other_model}.")
        return found

    def timing_remark(self, command: str) -> str | None:
        if not self.needs_timing:
            return None
        if self.baseline.untimed:
            return f"Some cases that could be faster are not timed. To time them: {command}"
        return f"The candidates' forwards differ in cost, so TPF may misrank them. To rank by the clock: {command}"


def speedup_in_words(speedup: float, column: str) -> str:
    return f"{speedup:.2f}x by {measure_in_words(column)}"


def settling_in_words(documents: int, task: str | None) -> str:
    of_task = f" of {task}" if task else ""
    return f"About {documents:,} documents{of_task} in all would give an even chance of settling the faster one."


def _figures(pick: Pick) -> str:
    if pick.is_reference:
        return f"{pick.baseline.name} itself"
    speed = [speedup_in_words(pick.speedup, pick.group.x)] if pick.speedup else []
    return "; ".join([*speed, pick.outlook.in_words() if pick.outlook else f"scores {_change(pick.points)}"])


def _what_would_settle(pick: Pick) -> str:
    assert pick.outlook is not None
    advice = settling_in_words(pick.documents_needed, pick.outlook.task)
    if pick.outlook.is_likely:
        return f"These documents still allow the faster one a loss of {pick.loss_bound:.2f} points. {advice}"
    return advice


def _change(points: float) -> str:
    return f"{abs(points):.2f} points {'lower' if points < 0 else 'higher'}" if points else "the same"
