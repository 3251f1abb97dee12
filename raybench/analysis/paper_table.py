"""A paper's table: settings down, tasks across, and each speed-up against its own model's reference."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from raybench.analysis import means, ranking
from raybench.analysis.labels import short_names, some, spelt
from raybench.analysis.query import Names, Query
from raybench.analysis.references import Baseline, baselines
from raybench.analysis.rows import CaseRow, Row, cost_columns, have_unlike_forwards, in_effect
from raybench.analysis.selection import find_columns
from raybench.analysis.source import MODELS, SCORES, TASKS, THROUGHPUTS, Source, number_column
from raybench.analysis.stats import Z
from raybench.analysis.timings import concurrency_of
from raybench.config.fields import is_number
from raybench.config.order import natural
from raybench.config.references import OF_THE_QUESTION
from raybench.errors import ConfigError

AVERAGE = "average"
_APART = (*MODELS, *OF_THE_QUESTION)
"""Each value of these has a reference of its own."""
_DERIVED = ("score", "speedup", "difference")
_ONE_DECIMAL = (*THROUGHPUTS, "rows_per_token")
log = logging.getLogger(__name__)


class Column(NamedTuple):
    across: str
    """The task, or whatever else goes across."""
    value: str
    measure: str = ""
    """For a speed-up, the column of speeds that it is a ratio of."""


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
    rivals: str
    """Equal for the lines of one model and question."""
    cells: dict[Column, Cell] = field(default_factory=dict)
    is_reference: bool = False


@dataclass
class PaperTable:
    down: list[str]
    columns: list[Column]
    lines: list[Line]
    notes: list[str]
    best_for: list[str]
    """What the best is marked for each value of. Empty where it is marked for a whole column."""

    def key(self, column: Column) -> str:
        """The name of a column in `rows`. Speed-ups are told apart by their measure only where there are several."""
        has_several = len({each.measure for each in self.columns} - {""}) > 1
        return " ".join(filter(None, [column.across, column.value, column.measure if has_several else ""]))

    def rows(self, *, as_text: bool = False) -> list[Row]:
        """One flat row for each line, rounded as it is printed. As text, a figure keeps its last zeros."""
        with_margin = {column for line in self.lines for column, cell in line.cells.items() if cell.margin is not None}
        rows = []
        for line in self.lines:
            row = line.settings | {"reference": line.is_reference}
            for column in self.columns:
                cell, key = line.cells.get(column), self.key(column)
                row[key] = cell and (f"{cell.number:.{cell.decimals}f}" if as_text else cell.number)
                if column in with_margin:
                    row[f"{key} ±"] = cell and cell.margin
                if column.measure:
                    row[f"{key} by"] = column.measure
            rows.append(row)
        return rows


class _Entry(NamedTuple):
    row: CaseRow
    baseline: Baseline
    is_average: bool
    by_speed: list[Baseline]
    """The baseline for each measure that ranks the row."""


def build(source: Source, query: Query, *, rows: Names, columns: Names, values: Names, intervals: bool) -> PaperTable:
    across = find_columns(columns, source.columns, source.label) or list(filter(None, [source.task_column]))
    across = list(dict.fromkeys([*find_columns(query.by, source.columns, source.label), *across]))
    entries = _entries(source, replace(query, by=across))
    if query.average and source.task_column not in across:
        raise ConfigError("--average adds the mean to a table that has the tasks across. Put task in --columns.")
    group = entries[0].baseline.group
    costs = cost_columns([entry.row for entry in entries]) if group.x != "rows_per_token" else []
    measures = list(dict.fromkeys(each.group.x for entry in entries for each in entry.by_speed))
    wanted = _value_columns(source, values or ["score", group.x, *costs, *measures, "speedup"])
    settings = [name for name in _varying(source, entries, (group.x, group.y)) if name not in across]
    down = find_columns(rows, source.columns, source.label) or settings
    titles = _titles(entries, across)
    layout = _Layout(source, down, settings, has_reference_lines={*across} <= {*TASKS, *_APART})
    # Cases whose task fixes a setting come last, since they join the lines that the others have made.
    for entry, title in sorted(zip(entries, titles, strict=True), key=lambda pair: len(layout.fixed(pair[0]))):
        layout.place(entry, title, wanted, intervals)
    lines = sorted(layout.lines.values(), key=lambda line: list(map(natural, line.settings.values())))
    has_blocks = 1 < len({line.rivals for line in lines}) < len(lines)
    best_for = [name for name in down if name in _APART and has_blocks]
    _mark_the_best(lines, bool(best_for))
    heads = [
        Column(title, name, measure)
        for title in dict.fromkeys(titles)
        for name in wanted
        for measure in (measures if name == "speedup" else [""])
    ]
    return PaperTable(down, heads, lines, _notes(source, entries, wanted, intervals), best_for)


def _entries(source: Source, query: Query) -> list[_Entry]:
    """Each case, and then each mean over the tasks, with what it is measured against."""
    by_task = ranking.rank(source, replace(query, average=False))
    averages = ranking.rank(source, query, quietly=True) if query.average else []
    entries = []
    for groups, is_average in ((by_task, False), (averages, True)):
        for baseline in (each for group in groups for each in baselines(source, group, by_model=True)):
            by_speed = baseline.by_the_clock()
            entries += [_Entry(row, baseline, is_average, by_speed) for row in baseline.group.rows]
    return entries


def _value_columns(source: Source, values: Names) -> list[str]:
    wanted = find_columns(values, [*_DERIVED, *source.columns], source.label)
    return [name if name in _DERIVED else number_column(source, name, (), "--values") for name in wanted]


def _titles(entries: list[_Entry], across: list[str]) -> list[str]:
    """What stands above each entry's cells."""
    short = {name: short_names(name, (entry.row[name] for entry in entries)) for name in across}

    def part(entry: _Entry, name: str) -> str:
        value = entry.row[name]
        text = AVERAGE if entry.is_average and name in TASKS else short[name][spelt(value)]
        return text if isinstance(value, str) else f"{name}={text}"

    return [", ".join(part(entry, name) for name in across) for entry in entries]


class _Layout:
    """Puts entries into lines. Without `has_reference_lines`, settings go across, so a reference is a single cell."""

    def __init__(self, source: Source, down: list[str], settings: list[str], *, has_reference_lines: bool) -> None:
        self.lines: dict[str, Line] = {}
        self._source, self._down, self._settings = source, down, settings
        self._has_reference_lines = has_reference_lines
        self._task_column = source.task_column or "task"
        self._of_task = means.task_settings(source)
        self._placed: dict[tuple[int, str], CaseRow] = {}

    def fixed(self, entry: _Entry) -> set[str]:
        """The settings that go down, and that the entry's task fixes."""
        return self._of_task.get(str(entry.row.get(self._task_column)), set()) & {*self._down} & {*self._settings}

    def place(self, entry: _Entry, title: str, values: list[str], intervals: bool) -> None:
        is_reference = entry.baseline.is_marked and entry.row == entry.baseline.row
        cells = {
            Column(title, name, baseline.group.x if name == "speedup" else ""): cell
            for name in values
            for baseline in (entry.by_speed if name == "speedup" else [entry.baseline])
            if (cell := _cell(entry.row, baseline, name, intervals))
        }
        for line in self._lines_of(entry):
            if (other := self._placed.setdefault((id(line), title), entry.row)) is not entry.row:
                raise _crowded(self._source, entry.row, other, self._settings)
            line.cells |= cells
            if self._has_reference_lines:
                line.is_reference |= is_reference and not self.fixed(entry)
            elif first := next(iter(cells.values()), None):
                first.is_reference = is_reference

    def _lines_of(self, entry: _Entry) -> list[Line]:
        """A case whose task fixes a setting stands in the line of every value that the other tasks have for it."""
        settings = {name: entry.row[name] if in_effect(entry.row, name) else None for name in self._down}
        if fixed := self.fixed(entry):
            free = settings.keys() - fixed
            if found := [line for line in self.lines.values() if all(line.settings[n] == settings[n] for n in free)]:
                return found
        rivals = repr([entry.row.model, *(settings.get(name) for name in OF_THE_QUESTION)])
        return [self.lines.setdefault(repr(settings), Line(settings, rivals))]


def _varying(source: Source, entries: list[_Entry], measures: Sequence[str]) -> list[str]:
    """The settings that differ among the cases of a task, the model first."""
    measured = (*measures, *SCORES, "tpf", *THROUGHPUTS, "reference")
    names = source.swept if source.documents else [name for name in source.columns if name not in measured]
    column, of_task = source.task_column or "task", means.task_settings(source)
    rows = [entry.row for entry in entries if not entry.is_average]
    found = [
        name
        for name in names
        if len({repr(row[name]) for row in rows if name not in of_task.get(str(row.get(column)), ())}) > 1
    ]
    return sorted(found, key=lambda name: (name not in MODELS, name != "accept_rule"))


def _crowded(source: Source, row: CaseRow, other: CaseRow, settings: Sequence[str]) -> ConfigError:
    names = [name for name in (*settings, *TASKS) if row.get(name) != other.get(name)]
    how = f"differ in {some(names)}" if names else f"are {source.name(other)} and {source.name(row)}"
    return ConfigError(
        f"{source.label}: two cases would share a cell of the table. They {how}. Add what tells them apart to "
        "--rows or --columns, choose one with --where, or take their mean with --mean-over."
    )


def _cell(row: CaseRow, baseline: Baseline, name: str, intervals: bool) -> Cell | None:
    group = baseline.group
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
    decimals = 1 if name in _ONE_DECIMAL or concurrency_of(name) else 2
    decimals = 0 if isinstance(number, int) and name != "tpf" else decimals
    return Cell(round(number, decimals), decimals, -1 if ranking.is_cost(name) else 1)


def _mark_the_best(lines: list[Line], in_blocks: bool) -> None:
    rivals = defaultdict(list)
    for line in lines:
        for column, cell in line.cells.items():
            rivals[line.rivals if in_blocks else "", column].append(cell)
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
    ranked = [each for entry in entries for each in entry.by_speed if "speedup" in values]
    if any(each.untimed for each in ranked):
        notes.append("Cases without tokens/s were not timed. With --x tpf, all have a speed-up in TPF.")
    if any(each.group.x == "tpf" for each in ranked) and have_unlike_forwards(entry.row for entry in entries):
        notes.append("Speed-ups are in TPF, and the strategies' forwards differ in how many rows they cover.")
    for row, baseline, *_ in entries:
        if baseline.warning:
            notes.append(baseline.warning)
        elif not baseline.is_marked:
            notes.append("There is no reference, so the case with the best score serves as one.")
        if not row.tasks and row.model != (theirs := baseline.row.model):
            notes.append(f"Compared across models: the reference is of {theirs}.")
    return list(dict.fromkeys(notes))
