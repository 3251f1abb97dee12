"""From a store or a table to groups of points that may be ranked together."""

import logging
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from raybench.analysis import front
from raybench.analysis.documents import Documents, Row, describe, direction, scale_of, settings_of
from raybench.analysis.selection import find_column, find_columns
from raybench.analysis.table_file import read_table
from raybench.config import fields
from raybench.config.fields import is_number
from raybench.errors import ConfigError, suggest
from raybench.store.results import Results

THROUGHPUTS = ("output_tokens_per_s", "tokens_per_second", "tokens_per_s", "tokens/s", "tps")
SCORES = ("score", "accuracy", "acc")
TASKS = ("task", "dataset", "benchmark")
_UNFINISHED = ("failed", "partial", "pruned")
_COST = re.compile(r"nfe|truncated|.*(latency|ttft).*|.*(?<!_per)_(s|ms|bytes)")
_NAMED = 5
log = logging.getLogger(__name__)


@dataclass
class Source:
    label: str
    columns: list[str]
    rows: list[Row]
    swept: list[str] = field(default_factory=list)
    documents: Documents | None = None
    """None for a table."""
    not_numbers: dict[str, str] = field(default_factory=dict)
    places: dict[int, str] = field(default_factory=dict)

    def name(self, row: Row) -> str:
        return self.places.get(id(row)) or (row.get("case_id") or "")[:8] or describe(row, self.swept)

    def first_of(self, names: Iterable[str]) -> str | None:
        """The first of these columns that has a value."""
        return next((name for name in names if any(row.get(name) is not None for row in self.rows)), None)


def store_source(results: Results) -> Source:
    cases = results.cases()
    rows = cases.to_pylist()
    return Source(results.files.label, cases.column_names, rows, results.swept, Documents(results, rows))


def table_source(path: str, names: Iterable[str | None] = ()) -> Source:
    table = read_table(Path(path).expanduser(), [*filter(None, names), *SCORES, "tpf", *THROUGHPUTS])
    places = {id(row): place for row, place in zip(table.rows, table.places, strict=True)}
    return Source(path, table.columns, table.rows, not_numbers=table.not_numbers, places=places)


def open_source(location: str, sweep: str | None, names: Iterable[str | None] = ()) -> Source:
    if "://" in location or Path(location).expanduser().is_dir():
        return store_source(Results(location, sweep=sweep))
    source = table_source(location, names)
    if sweep is not None:
        raise ConfigError(f"{location} is a table, and only a store has sweeps. Leave --sweep out.")
    return source


def of_task(source: Source, task: str) -> Source:
    column = source.first_of(TASKS) or find_column("task", source.columns, source.label)
    rows = [row for row in source.rows if str(row[column]) == task]
    if not rows:
        known = {str(row[column]) for row in source.rows}
        raise ConfigError(f"{source.label} has no task {task!r}. {suggest(task, known)}")
    return replace(source, rows=rows)


@dataclass
class Group:
    """Rows that were scored on the same documents, in an order that does not depend on the source's."""

    labels: dict[str, Any]
    rows: list[Row]
    x: str
    y: str
    x_sign: int = 1
    y_sign: int = 1
    scale: float | None = 100.0
    """A hundred points, in the unit of `y`. None where that is the scale of the rows' scores."""

    @cached_property
    def point(self) -> float:
        return (self.scale or max(map(scale_of, self.rows))) / 100

    @property
    def title(self) -> str:
        return ", ".join(str(value) if name in TASKS else f"{name}={value}" for name, value in self.labels.items())

    def pairs(self) -> list[front.Pair]:
        return [(self.x_sign * row[self.x], self.y_sign * row[self.y]) for row in self.rows]

    def front(self) -> list[Row]:
        return [self.rows[index] for index in front.front(self.pairs())]


def is_truncated(row: Row) -> bool:
    return is_number(row.get("truncated")) and row["truncated"] > 0.5


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else "")


def number_column(source: Source, name: str | None, usual: Sequence[str], flag: str) -> str:
    """The column that was asked for, or else the first of the usual ones."""
    found = find_column(name, source.columns, source.label) if name else source.first_of(usual)
    if found is None and usual[0] not in source.columns:
        known = ", ".join(source.columns)
        raise ConfigError(f"{source.label} has no column {usual[0]!r}. Name one of these with {flag}: {known}.")
    found = found or usual[0]
    if found in source.not_numbers:
        raise ConfigError(source.not_numbers[found])
    if any(type(row[found]) not in (int, float, type(None)) for row in source.rows):
        raise ConfigError(f"{source.label}: {found} does not hold numbers. Name another column with {flag}.")
    return found


def rank(
    source: Source,
    x: str | None = None,
    y: str | None = None,
    by: str | None = None,
    *,
    minimize: str | None = None,
    average: bool = False,
) -> list[Group]:
    """The groups that a command's flags ask for. What is left out or kept apart gets a notice."""
    x, y = number_column(source, x, ("tpf", *THROUGHPUTS), "--x"), number_column(source, y, SCORES, "--y")
    columns = find_columns(by, source.columns, source.label)
    costs = find_columns(minimize, source.columns, source.label)
    for name in {x, y} - {*costs}:
        if _COST.fullmatch(name):
            costs.append(name)
            log.info(f"less {name} counts as better.")
    rows = _usable(source, x, y)
    if average:
        rows = averaged(source, rows, x, y)
        if not rows:
            raise ConfigError(f"{source.label}: no setting has a result on every task. Leave --average out.")
    groups = split(source, rows, x, y, columns, costs)
    apart = list(dict.fromkeys(name for group in groups for name in group.labels if name not in columns))
    if len(groups) > len({tuple(repr(row[name]) for name in columns) for row in rows}):
        has_tasks = any(len({group.labels.get(name) for group in groups}) > 1 for name in TASKS)
        hint = " --average ranks the mean over tasks." if has_tasks else ""
        log.info(f"rows on different tasks or documents are ranked apart, by {', '.join(apart)}.{hint}")
    for group in groups:
        for caveat in caveats(source, group):
            log.warning(caveat)
    return groups


def _usable(source: Source, x: str, y: str) -> list[Row]:
    usable, left_out = [], defaultdict(list)
    for row in source.rows:
        lacking = [f"no {name}" for name in (y, x) if not is_number(row[name])]
        if row.get("status") in _UNFINISHED or lacking:
            left_out[row["status"] if row.get("status") in _UNFINISHED else lacking[0]].append(source.name(row))
        else:
            usable.append(row)
    reasons = "; ".join(f"{reason}: {some(names)}" for reason, names in left_out.items())
    if not usable:
        fix = "Let the run finish" if source.documents else "Fill them in"
        fix = "Run it with `timing: true`" if f"no {x}" in left_out and source.documents and x != "tpf" else fix
        raise ConfigError(
            f"{source.label} has no finished row with both {y} and {x} ({reasons or 'it is empty'}). "
            f"{fix}, or name other columns with --x and --y."
        )
    if left_out:
        log.info(f"{len(source.rows) - len(usable):,} of {len(source.rows):,} rows are left out ({reasons}).")
    return usable


def split(
    source: Source, rows: Iterable[Row], x: str, y: str, by: Sequence[str] = (), costs: Sequence[str] = ()
) -> list[Group]:
    labels = list(dict.fromkeys([*by, *(name for name in TASKS if name in source.columns)]))
    found: dict[tuple[Any, ...], list[Row]] = defaultdict(list)
    for row in rows:
        exam = (source.documents.exam(row), row["metric"]) if source.documents else row.get("documents_key")
        found[tuple(_sortable(row[name]) for name in labels), exam].append(row)
    alike = Counter(shared for shared, _ in found)
    groups = []
    for key in sorted(found, key=lambda key: (key[0], repr(key[1]))):
        own = sorted(found[key], key=_precedence)
        first = own[0]
        group = Group({name: first[name] for name in labels}, own, x, y)
        if alike[key[0]] > 1:
            telling = [name for name in (*source.swept, "n_docs", "metric") if name in first]
            same = [name for name in telling if len({repr(row[name]) for row in own}) == 1]
            others = [other[0] for (shared, _), other in found.items() if shared == key[0]]
            differing = [name for name in same if len({repr(row[name]) for row in others}) > 1]
            group.labels |= {name: first.get(name) for name in differing or ["documents_key"]}
        is_score = y in ("score", first.get("metric"))
        group.x_sign = -1 if x in costs else 1
        group.y_sign = -1 if y in costs else direction(first) if is_score else 1
        if source.documents:
            is_share = all(abs(row[y]) <= 1 for row in own)
            group.scale = None if is_score else 1 if is_share else 100
        groups.append(group)
    return groups


def _sortable(value: Any) -> tuple[int, Any]:
    return (0, value) if is_number(value) else (1, repr(value))


def _precedence(row: Row) -> tuple[Any, ...]:
    """Breaks ties: the reference, then a case that ran, then one that is equivalent to it."""
    return row.get("reference") is not True, bool(row.get("same_as")), row.get("config") or repr(list(row.values()))


def caveats(source: Source, group: Group) -> list[str]:
    """What a reader should know before trusting a ranking of this group."""
    found = []
    if source.documents and len({row["documents_key"] for row in group.rows}) > 1:
        found.append(f"the cases of {group.title} have the same documents, but not the same prompts or scorer.")
    if group.x.endswith("_s") and len(devices := {str(row.get("device_model")) for row in group.rows}) > 1:
        found.append(f"{group.x} was measured on different hardware: {', '.join(sorted(devices))}.")
    if cut := [source.name(row) for row in group.front() if is_truncated(row)]:
        found.append(f"most answers were truncated in {some(cut)}, on the front. Check max_tokens and max_nfe.")
    return found


def averaged(source: Source, rows: Sequence[Row], x: str, y: str) -> list[Row]:
    """One row for each setting that has a result on every task, with the plain mean of the tasks."""
    task = source.first_of(TASKS)
    if task is None:
        raise ConfigError(f"{source.label} has no column 'task' to average over. Add one, or leave --average out.")
    tasks = sorted({str(row[task]) for row in source.rows if not row.get("members") and row[task] is not None})
    varied = [name for name in source.swept if name != "dataset_name"]
    if not source.documents:
        varied = [name for name in source.columns if name not in (task, x, y, "tpf", *THROUGHPUTS, *SCORES)]
    settings: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        if not row.get("members"):
            # Eval settings may differ by task, since a task's own generation_kwargs fill them in.
            engine = {k: v for k, v in settings_of(row).items() if not fields.is_eval(k)} if source.documents else {}
            settings[repr([sorted(engine.items()), *(row[name] for name in varied)])].append(row)
    if len({direction(row) for row in rows}) > 1:
        raise ConfigError(f"{source.label}: more is better on some tasks and less on others. Leave --average out.")
    whole = [own for own in settings.values() if sorted(str(row[task]) for row in own) == tasks]
    if whole and len(whole) < len(settings):
        log.info(f"{len(settings) - len(whole):,} of {len(settings):,} settings lack a task: left out of the mean.")
    return [_mean_row(source, sorted(own, key=lambda row: str(row[task])), task, x, y) for own in whole]


def _mean_row(source: Source, members: list[Row], task: str, x: str, y: str) -> Row:
    first = members[0]
    row = {name: first[name] if all(m[name] == first[name] for m in members) else None for name in first}
    row[task] = "+".join(str(member[task]) for member in members)
    for name in {x, y, "tpf", "truncated", *THROUGHPUTS}:
        if all(is_number(member.get(name)) for member in members):
            row[name] = statistics.fmean(member[name] for member in members)
    if source.documents and len(members) > 1:
        scale = row["score_scale"] or 1.0
        weights = [scale / scale_of(member) / len(members) for member in members]
        scores, errors = (
            [w * m[name] for w, m in zip(weights, members, strict=True) if m[name] is not None]
            for name in ("score", "score_stderr")
        )
        row |= {
            "score": math.fsum(scores) if len(scores) == len(members) else None,
            "score_stderr": math.hypot(*errors) if len(errors) == len(members) else None,
            "score_scale": scale,
            "n_docs": sum(member["n_docs"] for member in members),
            "members": [member["case_id"] for member in members],
            "config": first["config"],
        }
    return row
