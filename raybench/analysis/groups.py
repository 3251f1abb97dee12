"""Sorting rows into groups that may be ranked together."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from raybench.analysis import front, timings
from raybench.analysis.rows import CaseRow
from raybench.analysis.source import TASKS, Source
from raybench.config.fields import is_number
from raybench.config.order import natural


@dataclass
class Group:
    """Rows that were scored on the same documents, in an order that does not depend on the source's."""

    labels: dict[str, Any]
    rows: list[CaseRow]
    x: str
    y: str
    x_sign: int = 1
    y_sign: int = 1
    scale: float | None = 100.0
    """A hundred points, in the unit of `y`. None where that is the scale of the rows' scores."""
    peers: list[CaseRow] = field(default_factory=list)
    """All finished rows on these documents, in the group or not."""
    clocks: Sequence[str] = ()
    """The columns of tokens per second that take the place of `x` in an answer, where its reference has them."""

    @property
    def references(self) -> list[CaseRow]:
        return [row for row in self.peers if row.is_reference]

    @cached_property
    def point(self) -> float:
        return (self.scale or max(row.scale for row in self.rows)) / 100

    @property
    def title(self) -> str:
        return ", ".join(str(value) if name in TASKS else f"{name}={value}" for name, value in self.labels.items())

    def by_speed(self, x: str) -> "Group":
        """The rows that have this speed, to be ranked by it."""
        concurrency = timings.concurrency_of(x)
        labels = self.labels | ({"concurrency": concurrency} if concurrency else {})
        return replace(self, labels=labels, rows=[r for r in self.rows if is_number(r[x])], x=x, x_sign=1, clocks=())

    def pairs(self) -> list[front.Pair]:
        return [(self.x_sign * row[self.x], self.y_sign * row[self.y]) for row in self.rows]

    def front(self) -> list[CaseRow]:
        return [self.rows[index] for index in front.front(self.pairs())]


def split(
    source: Source,
    rows: Sequence[CaseRow],
    x: str,
    y: str,
    by: Sequence[str] = (),
    costs: Sequence[str] = (),
    everything: Iterable[CaseRow] | None = None,
) -> list[Group]:
    """A group for each task, set of documents and value of `by`. In the columns of `costs`, less is better.

    A group's peers are looked for in `everything`, or else in `rows`.
    """
    labels = list(dict.fromkeys([*by, *(name for name in TASKS if name in source.columns)]))
    by_label: dict[str, dict[Any, list[CaseRow]]] = defaultdict(lambda: defaultdict(list))
    peers, exams = defaultdict(list), {}
    for row in rows if everything is None else everything:
        exams[id(row)] = source.exam(row), row.get("metric")
        peers[exams[id(row)]].append(row)
    for row in rows:
        exam = exams.get(id(row)) or (source.exam(row), row.get("metric"))
        by_label[repr([row[name] for name in labels])][exam if source.documents else row.get("documents_key")].append(
            row
        )
    groups = []
    for by_exam in by_label.values():
        alike = [_group(source, members, labels, x, y, costs) for members in by_exam.values()]
        for group in alike:
            group.peers = peers[source.exam(group.rows[0]), group.rows[0].get("metric")]
            if len(alike) > 1:
                group.labels |= _distinguishing_labels(source, group, alike)
        groups += alike
    return sorted(groups, key=lambda group: list(map(natural, group.labels.values())))


def _group(source: Source, rows: list[CaseRow], labels: list[str], x: str, y: str, costs: Sequence[str]) -> Group:
    rows = sorted(rows, key=_precedence)
    first = rows[0]
    group = Group({name: first[name] for name in labels}, rows, x, y)
    is_score = y in ("score", first.get("metric"))
    if x in costs:
        group.x_sign = -1
    if y in costs:
        group.y_sign = -1
    elif is_score:
        group.y_sign = first.direction
    if source.documents and is_score:
        group.scale = None
    elif source.documents and all(abs(row[y]) <= 1 for row in rows):
        group.scale = 1
    return group


def _precedence(row: CaseRow) -> tuple[Any, ...]:
    """Breaks ties: the reference, then a case that ran, then one that is equivalent to it."""
    return not row.is_reference, bool(row.get("same_as")), row.get("config") or repr(list(row.values()))


def _distinguishing_labels(source: Source, group: Group, alike: list[Group]) -> dict[str, Any]:
    """What tells a group from those that have its labels and were asked other questions."""

    def is_constant(name: str, rows: Iterable[CaseRow]) -> bool:
        return len({repr(row.get(name)) for row in rows}) == 1

    firsts = [other.rows[0] for other in alike]
    candidates = (*source.swept, "n_docs", "metric")
    names = [name for name in candidates if is_constant(name, group.rows) and not is_constant(name, firsts)]
    return {name: group.rows[0].get(name) for name in names or ["documents_key"]}
