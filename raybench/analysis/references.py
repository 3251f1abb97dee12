"""The row that a group's speed-ups and differences are taken against."""

from collections import defaultdict
from dataclasses import dataclass, replace

from raybench.analysis.groups import Group
from raybench.analysis.labels import short_names
from raybench.analysis.rows import CaseRow
from raybench.analysis.source import Source
from raybench.config.order import natural
from raybench.config.references import Model, owners


@dataclass(frozen=True)
class Baseline:
    group: Group
    """The rows that are measured against it."""
    row: CaseRow
    warning: str | None = None
    """Why the best score stands in for the reference that the sweep names."""

    @property
    def is_marked(self) -> bool:
        return self.row.is_reference

    @property
    def name(self) -> str:
        return "the reference" if self.is_marked else "the best-scoring one"

    @property
    def label(self) -> str:
        return "Reference" if self.is_marked else "Best score"

    def speedup(self, row: CaseRow) -> float | None:
        speed, base = row[self.group.x], self.row[self.group.x]
        if speed <= 0 or base <= 0:
            return None
        return speed / base if self.group.x_sign > 0 else base / speed

    def points(self, row: CaseRow) -> float:
        return float((row[self.group.y] - self.row[self.group.y]) / self.group.point)


def baselines(source: Source, group: Group, *, by_model: bool = False) -> list[Baseline]:
    """One for each model that is due a reference of its own.

    Where the sweep names no reference, models compete with each other, unless `by_model` is set.
    """
    is_marked = source.reference is not None or any(row.is_reference for row in source.rows)
    owner_of = owners(source.reference or (), (row.settings for row in group.references))
    if source.documents:
        is_apart = is_marked or (by_model and len({row.model for row in group.rows}) < len(group.rows))
    else:
        is_apart = len({row.model for row in group.references}) > 1

    def owner(row: CaseRow) -> Model:
        return owner_of(row.model) if is_apart else Model()

    rows_of = defaultdict(list)
    for row in group.rows:
        rows_of[owner(row)].append(row)
    names = {field: short_names(field, (getattr(model, field) for model in rows_of)) for field in Model._fields}
    found = []
    for model in sorted(rows_of, key=natural):
        labels = {field: short[getattr(model, field)] for field, short in names.items() if len(short) > 1}
        of_model = replace(group, labels=group.labels | labels, rows=rows_of[model])
        marked = [row for row in group.references if owner(row) == model]
        # A group that `--by` or `--where` cut off from its reference still uses it.
        candidates = [row for row in of_model.rows if row.is_reference] or marked or of_model.rows
        row = max(candidates, key=lambda row: (group.y_sign * row[group.y], group.x_sign * row[group.x]))
        warning = None
        if is_marked and not marked:
            warning = f"{of_model.title or source.label} has no finished reference, so its best score stands in."
        found.append(Baseline(of_model, row, warning))
    return found
