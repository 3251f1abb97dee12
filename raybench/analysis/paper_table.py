"""A paper's table: settings down, tasks across, and each speed-up against its own model's reference."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from raybench.analysis import means, ranking
from raybench.analysis.documents import Row, in_effect, tasks_of
from raybench.analysis.labels import short_names, spelt
from raybench.analysis.points import SCORES, TASKS, THROUGHPUTS, Source, number_column, some
from raybench.analysis.references import Baseline, baselines
from raybench.analysis.selection import Names, find_columns
from raybench.analysis.stats import Z
from raybench.config.fields import is_number
from raybench.config.order import natural
from raybench.errors import ConfigError

AVERAGE = "average"
_DERIVED = ("score", "speedup", "difference")
_MODELS = ("model_path", "lora_path", "model")
log = logging.getLogger(__name__)


class Column(NamedTuple):
    across: str
    """The task, or whatever else goes across."""
    value: str

    @property
    def name(self) -> str:
        return f"{self.across} {self.value}".strip()


@dataclass
class Cell:
    number: float
    decimals: int
    sign: int
    """1 where more is better, and -1 where less is."""
    margin: float | None = None
    is_best: bool = False
    is_reference: bool = False
    """Only where settings go across, so that no whole line is the reference."""


@dataclass
class Line:
    settings: dict[str, Any]
    """None for one that has no effect on these cases."""
    model: str
    cells: dict[Column, Cell] = field(default_factory=dict)
    is_reference: bool = False


@dataclass
class PaperTable:
    down: list[str]
    columns: list[Column]
    lines: list[Line]
    notes: list[str]
    is_by_model: bool
    """Whether the best is marked for each model, and not for a whole column."""

    def rows(self, *, as_text: bool = False) -> list[Row]:
        """One flat row for each line, rounded as it is printed. As text, a figure keeps its last zeros."""
        with_margin = {column for line in self.lines for column, cell in line.cells.items() if cell.margin is not None}
        rows = []
        for line in self.lines:
            row = line.settings | {"reference": line.is_reference}
            for column in self.columns:
                cell = line.cells.get(column)
                row[column.name] = cell and (f"{cell.number:.{cell.decimals}f}" if as_text else cell.number)
                if column in with_margin:
                    row[f"{column.name} ±"] = cell and cell.margin
            rows.append(row)
        return rows


class _Entry(NamedTuple):
    row: Row
    baseline: Baseline
    is_average: bool


def build(
    source: Source, query: ranking.Query, *, rows: Names, columns: Names, values: Names, intervals: bool
) -> PaperTable:
    across = find_columns(columns, source.columns, source.label) or list(filter(None, [source.first_of(TASKS)]))
    by_task = ranking.rank(source, replace(query, average=False, by=across))
    averages = ranking.rank(source, replace(query, by=across), quietly=True) if query.average else []
    entries = [
        _Entry(row, baseline, is_average)
        for groups, is_average in ((by_task, False), (averages, True))
        for group in groups
        for baseline in baselines(source, group, by_model=True)
        for row in baseline.group.rows
    ]
    x, y = by_task[0].x, by_task[0].y
    wanted = find_columns(values or ["score", x, "speedup"], [*_DERIVED, *source.columns], source.label)
    for name in set(wanted) - set(_DERIVED):
        number_column(source, name, (), "--values")
    if query.average and source.first_of(TASKS) not in across:
        raise ConfigError("--average adds the mean to a table that has the tasks across. Put task in --columns.")
    of_task, task = means.task_settings(source), source.first_of(TASKS) or "task"
    settings = [name for name in _varying(source, entries, of_task, (x, y)) if name not in across]
    down = find_columns(rows, source.columns, source.label) or settings
    short = {name: short_names(name, (entry.row[name] for entry in entries)) for name in across}

    def heading(entry: _Entry) -> str:
        def part(name: str) -> str:
            value = entry.row[name]
            text = AVERAGE if entry.is_average and name in TASKS else short[name][spelt(value)]
            return text if isinstance(value, str) else f"{name}={text}"

        return ", ".join(map(part, across))

    lines: dict[str, Line] = {}
    placed: dict[tuple[int, str], Row] = {}

    def fixed(entry: _Entry) -> set[str]:
        return of_task.get(str(entry.row.get(task)), set()) & {*down} & {*settings}

    for entry in sorted(entries, key=lambda entry: len(fixed(entry))):
        title = heading(entry)
        for line in _lines_of(source, entry.row, down, fixed(entry), lines):
            if (other := placed.setdefault((id(line), title), entry.row)) is not entry.row:
                raise _crowded(source, entry.row, other, settings)
            is_reference = entry.baseline.is_marked and entry.row == entry.baseline.row
            line.cells |= {Column(title, name): cell for name in wanted if (cell := _cell(entry, name, intervals))}
            if {*across} <= {*TASKS, *_MODELS}:
                line.is_reference |= is_reference and not fixed(entry)
            elif first := line.cells.get(Column(title, wanted[0])):
                first.is_reference = is_reference
    ordered = sorted(lines.values(), key=lambda line: list(map(natural, line.settings.values())))
    is_by_model = not {*_MODELS}.isdisjoint(down) and 1 < len({line.model for line in ordered}) < len(ordered)
    _mark_the_best(ordered, is_by_model)
    headings = dict.fromkeys(map(heading, entries))
    notes = _notes(source, entries, wanted, intervals)
    return PaperTable(down, [Column(title, name) for title in headings for name in wanted], ordered, notes, is_by_model)


def _lines_of(source: Source, row: Row, down: list[str], fixed: set[str], lines: dict[str, Line]) -> list[Line]:
    """A case whose task fixes a setting stands in the line of every value that the other tasks have for it."""
    own = {name: row[name] if in_effect(row, name) else None for name in down}
    free = [name for name in down if name not in fixed]
    found = [line for line in lines.values() if all(line.settings[n] == own[n] for n in free)] if fixed else []
    return found or [lines.setdefault(repr(own), Line(own, str(source.model(row))))]


def _varying(source: Source, entries: list[_Entry], of_task: dict[str, set[str]], measures: Sequence[str]) -> list[str]:
    """The settings that differ among the cases of a task, the model first."""
    measured = (*measures, *SCORES, "tpf", *THROUGHPUTS, "reference")
    names = source.swept if source.documents else [name for name in source.columns if name not in measured]
    column = source.first_of(TASKS) or "task"
    rows = [entry.row for entry in entries if not entry.is_average]
    found = [
        name
        for name in names
        if len({repr(row[name]) for row in rows if name not in of_task.get(str(row.get(column)), ())}) > 1
    ]
    return sorted(found, key=lambda name: (name not in _MODELS, name != "accept_rule"))


def _crowded(source: Source, row: Row, other: Row, settings: Sequence[str]) -> ConfigError:
    names = [name for name in (*settings, *TASKS) if row.get(name) != other.get(name)]
    how = f"differ in {some(names)}" if names else f"are {source.name(other)} and {source.name(row)}"
    return ConfigError(
        f"{source.label}: two cases would share a cell of the table. They {how}. Add what tells them apart to "
        "--rows or --columns, choose one with --where, or take their mean with --mean-over."
    )


def _cell(entry: _Entry, name: str, intervals: bool) -> Cell | None:
    row, baseline, group = entry.row, entry.baseline, entry.baseline.group
    if name == "score":
        spread = row.get(f"{group.y}_std")
        if spread is None and intervals and group.y == "score" and is_number(row.get("score_stderr")):
            spread = Z * row["score_stderr"] if "n_repeats" not in row else None
        margin = None if spread is None else round(spread / group.point, 1)
        return Cell(round(row[group.y] / group.point, 1), 1, group.y_sign, margin)
    if name == "difference":
        return Cell(round(baseline.points(row), 1) + 0.0, 1, group.y_sign)
    number = baseline.speedup(row) if name == "speedup" else row.get(name)
    if number is None:
        return None
    decimals = 0 if isinstance(number, int) and name != "tpf" else 1 if name in THROUGHPUTS else 2
    return Cell(round(number, decimals), decimals, -1 if ranking.is_cost(name) else 1)


def _mark_the_best(lines: list[Line], is_by_model: bool) -> None:
    rivals = defaultdict(list)
    for line in lines:
        for column, cell in line.cells.items():
            rivals[line.model if is_by_model else "", column].append(cell)
    for cells in rivals.values():
        top = max(cell.sign * cell.number for cell in cells)
        for cell in cells:
            cell.is_best = len(cells) > 1 and cell.sign * cell.number == top


def _notes(source: Source, entries: list[_Entry], values: list[str], intervals: bool) -> list[str]:
    """What the table would mislead without."""
    notes = []
    if any(entry.row.get("simulated") for entry in entries):
        notes.append("Simulated: the answers are made up.")
    if any("n_repeats" in entry.row for entry in entries):
        notes.append("± is the standard deviation over the repeats.")
    elif intervals and source.documents:
        notes.append("± is half the 95% interval of a score.")
    elif intervals:
        log.info(f"{source.label} is a table, so it has no intervals.")
    if {"speedup", "difference"}.isdisjoint(values):
        return notes
    for row, baseline, _ in entries:
        if baseline.warning:
            notes.append(baseline.warning)
        elif not baseline.is_marked:
            notes.append("There is no reference, so the case with the best score serves as one.")
        if not tasks_of(row) and source.model(row) != (theirs := source.model(baseline.row)):
            notes.append(f"Compared across models: the reference is of {theirs}.")
    return list(dict.fromkeys(notes))
