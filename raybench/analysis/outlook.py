"""What to expect of a store's cases on new documents, allowing for their having been picked by their scores."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from raybench.analysis import belief
from raybench.analysis.documents import DocumentReader
from raybench.analysis.references import Baseline
from raybench.analysis.rows import CaseRow
from raybench.analysis.stats import CONFIDENCE, Z, rounded_up
from raybench.config.fields import is_number


@dataclass(frozen=True, kw_only=True)
class Outlook:
    """A loss is in points against the reference, and is negative for a gain."""

    loss: float = 0.0
    low: float = 0.0
    high: float = 0.0
    chance: float = 1.0
    """Of a loss that is within the margin."""
    documents: int = 0
    """With this many in all, the paired interval is as likely as not to be all on one side of the margin."""
    task: str | None = None
    """Where each task is held to the margin, the one that the loss is on."""

    @property
    def is_likely(self) -> bool:
        return self.chance >= belief.SAFE

    def as_columns(self) -> dict[str, float]:
        losses = {"expected_loss_points": self.loss, "expected_loss_low": self.low, "expected_loss_high": self.high}
        return losses | {"chance_within": self.chance}

    def documents_beyond(self, at_hand: int) -> int:
        return rounded_up(max(self.documents, at_hand + 1))

    def in_words(self) -> str:
        change = f"{'loss' if round(self.loss, 1) >= 0 else 'gain'} {abs(self.loss):.1f}"
        chance = "over 99%" if self.chance > 0.99 else f"{math.floor(100 * self.chance)}%"
        return f"on new documents, {change} points{f' on {self.task}' if self.task else ''}, chance {chance}"


def on_all(by_task: Mapping[str, Outlook]) -> Outlook:
    """The loss on the task that is likely to lose most, and the chance that every task is within the margin."""
    task = max(by_task, key=lambda task: by_task[task].loss)
    return replace(by_task[task], task=task, chance=math.prod(each.chance for each in by_task.values()))


def outlook(one: belief.Belief, within: float) -> Outlook:
    """From the belief about one case."""
    from scipy.optimize import brentq

    (mean,), (variance,) = one.summary()
    reach = 100 * math.sqrt(variance)

    def above(bar: float) -> float:
        return float(one.reaches(bar)[0])

    def loss_at(chance: float) -> float:
        return -float(brentq(lambda bar: above(bar) - chance, mean - reach, mean + reach))

    def is_nearer(gap: float) -> float:
        return above(-within - gap) - above(-within + gap)

    gap = brentq(lambda gap: is_nearer(gap) - 0.5, 0, abs(mean + within) + reach)
    return Outlook(
        loss=-float(mean),
        low=loss_at((1 - CONFIDENCE) / 2),
        high=loss_at((1 + CONFIDENCE) / 2),
        chance=above(-within),
        documents=math.ceil(Z**2 * one.noise[0] / gap**2),
    )


class Outlooks:
    """For the rows of one baseline. Scores are read, and the model fitted, only near the rows that are asked about.

    It is fitted to all of the reference's cases, over TPF if they have it. So no option changes what is said of a case.
    """

    def __init__(self, documents: DocumentReader, baseline: Baseline, within: float) -> None:
        self._documents, self._baseline, self._within = documents, baseline, within
        distinct = {documents.runs(row): row for row in (baseline.row, *baseline.peers, *baseline.group.rows)}
        self._number_of = {runs: number for number, runs in enumerate(distinct)}
        self._rows = list(distinct.values())
        has_tpf = all(is_number(row["tpf"]) for row in self._rows)
        x, sign = ("tpf", 1) if has_tpf else (baseline.group.x, baseline.group.x_sign)
        self._speed = np.array([sign * row[x] for row in self._rows], float)
        if (self._speed > 0).all():
            self._speed = np.log(self._speed)
        self._neighbourhoods = belief.neighbourhoods(self._speed, 0)
        self._beliefs: dict[int, belief.Belief | None] = {}
        """By number, for the neighbourhoods that have been fitted."""

    def of(self, row: CaseRow) -> Outlook | None:
        """None without scores for single documents."""
        if not (number := self._number(row)):
            return Outlook()
        one = self._belief(number)
        return None if one is None else outlook(one, self._within)

    def on_each_task(self, row: CaseRow) -> Outlook | None:
        parts = zip(self._by_task, row.tasks, strict=True)
        found = {part["task"]: on_task for outlooks, part in parts if (on_task := outlooks.of(part))}
        return on_all(found) if len(found) == len(self._by_task) else None

    def chance(self, row: CaseRow, *, each_task: bool = False) -> float:
        """That of the row's outlook, or 0 if it has none. It takes far less time than the whole outlook."""
        if each_task:
            return math.prod(outlooks.chance(part) for outlooks, part in zip(self._by_task, row.tasks, strict=True))
        if not (number := self._number(row)):
            return 1.0
        one = self._belief(number)
        return 0.0 if one is None else float(one.reaches(-self._within)[0])

    def _number(self, row: CaseRow) -> int:
        return self._number_of[self._documents.runs(row)]

    def _belief(self, number: int) -> belief.Belief | None:
        if number not in self._beliefs:
            self._fit(next(near for near in self._neighbourhoods if number in near).tolist())
        return self._beliefs[number]

    @cached_property
    def _by_task(self) -> list["Outlooks"]:
        group = self._baseline.group
        return [
            Outlooks(self._documents, Baseline(replace(group, rows=list(rows)), rows[0], peers=rows), self._within)
            for rows in zip(*(row.tasks for row in self._rows), strict=True)
        ]

    def _fit(self, numbers: Sequence[int]) -> None:
        group, rows = self._baseline.group, [self._rows[number] for number in numbers]
        self._beliefs |= dict.fromkeys(numbers)
        if group.y not in ("score", rows[0].get("metric")):
            return
        self._documents.load(rows)
        scores = {number: each for number in numbers if (each := self._documents.scores(self._rows[number]))}
        shared = reduce(np.intersect1d, (each.keys for each in scores.values())) if 0 in scores else np.empty(0)
        if not len(shared):
            return
        values = (each.values[np.intersect1d(shared, each.keys, return_indices=True)[2]] for each in scores.values())
        points = [group.y_sign * each / group.point for each in values]
        found = belief.believe(points, self._speed[list(scores)], 0, is_reference=self._baseline.is_marked)
        self._beliefs |= {number: found.of([place]) for place, number in enumerate(scores)}
