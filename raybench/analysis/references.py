"""The row that a group's speed-ups and differences are taken against."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from raybench.analysis.groups import Group
from raybench.analysis.labels import short_names, spelt
from raybench.analysis.rows import CaseRow
from raybench.analysis.source import Source
from raybench.config.fields import is_number
from raybench.config.order import natural
from raybench.config.references import OF_THE_QUESTION, Model, owners, questions


@dataclass(frozen=True)
class Baseline:
    group: Group
    """The rows that are measured against it."""
    row: CaseRow
    warning: str | None = None
    """Why the best score stands in for the reference that the sweep names."""
    peers: Sequence[CaseRow] = ()
    """All the rows that it is the reference of, also those that the options left out of the group."""
    untimed: bool = False
    """Whether the group has lost rows by being ranked by the clock."""

    @property
    def is_marked(self) -> bool:
        return self.row.is_reference

    @property
    def name(self) -> str:
        return "the reference" if self.is_marked else "the best-scoring one"

    @property
    def label(self) -> str:
        return "Reference" if self.is_marked else "Best score"

    def by_the_clock(self) -> list["Baseline"]:
        """The same for each concurrency at which the reference and some case were timed, or else itself."""
        timed = (self.group.by_speed(clock) for clock in self.group.clocks if is_number(self.row[clock]))
        found = [
            replace(self, group=each, untimed=len(each.rows) < len(self.group.rows)) for each in timed if each.rows
        ]
        return found or [self]

    def speedup(self, row: CaseRow) -> float | None:
        speed, base = row[self.group.x], self.row[self.group.x]
        if not speed or not base or speed < 0 or base < 0:
            return None
        return speed / base if self.group.x_sign > 0 else base / speed

    def points(self, row: CaseRow) -> float:
        return float((row[self.group.y] - self.row[self.group.y]) / self.group.point)


def baselines(source: Source, group: Group, *, by_model: bool = False, across_models: bool = False) -> list[Baseline]:
    """One for each model, and each value of a setting that changes the question, that is due a reference of its own.

    Where the sweep names no reference they all compete with each other, unless `by_model` is set.
    """
    is_marked = source.reference is not None or any(row.is_reference for row in source.rows)
    named = {*(source.reference or ()), *(["model_path"] if across_models else [])}
    model_of = owners(named, ((row.model, row.settings) for row in group.references))
    asked = questions({*OF_THE_QUESTION} - named, ((row.model, row.setting) for row in group.peers))

    def owner(row: CaseRow) -> tuple[Any, ...]:
        return *model_of(row.model), *(spelt(row.setting(name)) for name in asked)

    if source.documents:
        is_apart = is_marked or (by_model and len(set(map(owner, group.rows))) < len(group.rows))
    else:
        is_apart = len(set(map(owner, group.references))) > 1

    def by_owner(rows: Sequence[CaseRow]) -> dict[tuple[Any, ...], list[CaseRow]]:
        found = defaultdict(list)
        for row in rows:
            found[owner(row) if is_apart else ()].append(row)
        return found

    rows_of, peers_of = by_owner(group.rows), by_owner(group.peers)
    fields = (*Model._fields, *asked)
    names = [short_names(field, values) for field, values in zip(fields, zip(*rows_of, strict=True), strict=False)]
    found = []
    for key in sorted(rows_of, key=natural):
        labels = {
            field: short[value] for field, short, value in zip(fields, names, key, strict=False) if len(short) > 1
        }
        part = replace(group, labels=group.labels | labels, rows=rows_of[key])
        marked = [row for row in peers_of[key] if row.is_reference and is_number(row[group.x])]
        # A group that `--by` or `--where` cut off from its reference still uses it.
        candidates = [row for row in part.rows if row.is_reference] or marked or part.rows
        row = max(candidates, key=lambda row: (group.y_sign * row[group.y], group.x_sign * row[group.x]))
        warning = None
        if is_marked and not marked:
            warning = f"{part.title or source.label} has no finished reference, so its best score stands in."
        found.append(Baseline(part, row, warning, peers_of[key]))
    return found
