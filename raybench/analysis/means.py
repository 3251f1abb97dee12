"""Rows that stand for several: a setting's mean over its repeats, and its mean over the tasks."""

import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from raybench.analysis.rows import CaseRow, MeanRow
from raybench.analysis.source import SCORES, THROUGHPUTS, Source
from raybench.config import fields
from raybench.config.fields import is_number
from raybench.config.order import natural
from raybench.errors import ConfigError

_COUNTS = ("n_docs", "n_docs_total", "n_errors", "n_unextracted", "input_tokens", "output_tokens", "nfe", "rows_asked")
_RATES = ("tpf", "tpf_mean", "rows_per_token", "truncated", *THROUGHPUTS, *SCORES)
log = logging.getLogger(__name__)


def _mean(source: Source, parts: list[CaseRow], x: str, y: str, *, over_tasks: bool) -> MeanRow:
    """What the parts agree on, with their measurements averaged. Over tasks, counts are summed."""
    first = parts[0]
    row = MeanRow(parts, over_tasks=over_tasks)
    row |= {name: first[name] if all(part.get(name) == first[name] for part in parts) else None for name in first}
    rates = [x, y, *_RATES]
    if source.documents:
        # All else that differs among a store's cases was measured. Standard errors do not combine by their mean.
        unmeasured = {*source.swept, *_COUNTS, "score_scale", "n_repeats"}
        rates += [name for name in first if row[name] is None and name not in unmeasured and "_std" not in name]
    for names, combine in ((_COUNTS, sum if over_tasks else statistics.mean), (rates, statistics.fmean)):
        for name in names:
            if all(is_number(part.get(name)) for part in parts):
                row[name] = combine([part[name] for part in parts])
    if "config" in first:
        row["config"] = first["config"]
    if "members" in first and len(parts) > 1:
        row["members"] = [member for part in parts for member in part["members"] or [part["case_id"]]]
    return row


def _described(source: Source, row: CaseRow, measures: Sequence[str]) -> dict[str, Any]:
    """What a row's case was given, as opposed to what it measured."""
    if source.documents:
        return row.settings.changed()
    return {name: value for name, value in row.items() if name not in (*measures, *_RATES, "reference")}


def over_repeats(source: Source, rows: Sequence[CaseRow], names: Sequence[str], x: str, y: str) -> list[CaseRow]:
    """One row for the rows that differ only in these columns, with the standard deviation among them."""
    ignored = {*names, *(fields.INCIDENTAL - {"dataset_name"})}
    repeats: dict[str, list[CaseRow]] = defaultdict(list)
    for row in rows:
        given = _described(source, row, (x, y))
        repeats[repr(sorted(item for item in given.items() if item[0] not in ignored))].append(row)
    means: list[CaseRow] = []
    for parts in repeats.values():
        parts.sort(key=lambda row: [natural(row[name]) for name in names])
        mean = _mean(source, parts, x, y, over_tasks=False)
        mean["n_repeats"] = len(parts)
        for name in dict.fromkeys([y, x]):
            mean[f"{name}_std"] = statistics.stdev(row[name] for row in parts) if len(parts) > 1 else None
        if "reference" in mean:
            mean["reference"] = any(row["reference"] is True for row in parts)
        if all(is_number(row.get("score_stderr")) for row in parts):
            # Repeats answer the same documents, so more of them do not make up for few documents.
            mean["score_stderr"] = statistics.fmean(row["score_stderr"] for row in parts)
        means.append(mean)
    return means


def task_settings(source: Source) -> dict[str, set[str]]:
    """For each task, the settings that are part of it: those of `per_task`, and axes that are linked to the task."""
    column = source.task_column or "task"
    linked = [name for name in source.swept if name not in fields.WEIGHTS]
    values: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for row in source.rows:
        if not row.get("members"):
            seen = values[str(row.get(column))]
            for name in (*linked, *source.per_task):
                seen[name].add(repr(row.settings.get(name)))
    fixed = {task: {name for name, seen in by_name.items() if len(seen) == 1} for task, by_name in values.items()}
    everywhere = set.intersection(*fixed.values()) if fixed else set()
    return {task: {column, "dataset_name", *everywhere, *(names & source.per_task)} for task, names in fixed.items()}


def over_tasks(source: Source, rows: Sequence[CaseRow], x: str, y: str, *, quietly: bool = False) -> list[CaseRow]:
    """One row for each setting that has a result on every task of the source, with the plain mean of the tasks."""
    column = source.task_column
    if column is None:
        raise ConfigError(f"{source.label} has no column 'task' to average over. Add one, or leave --average out.")
    if len({row.direction for row in rows}) > 1:
        raise ConfigError(f"{source.label}: more is better on some tasks and less on others. Leave --average out.")
    of_task = task_settings(source)
    of_task.pop("None", None)
    settings = [(row, _setting(source, row, x, y)) for row in rows if str(row[column]) in of_task]
    names = {name for _, setting in settings for name in setting}
    # A join of the tasks' rows. Two rows go together if they agree in all that is part of neither task.
    joined: list[tuple[dict[str, Any], list[CaseRow]]] = [({}, [])]
    known: set[str] = set()
    for task in sorted(of_task, key=natural):
        free = names - of_task[task]
        shared = sorted(known & free)
        matching = defaultdict(list)
        for row, setting in settings:
            if str(row[column]) == task:
                values = {name: setting.get(name) for name in free}
                matching[repr([values[name] for name in shared])].append((values, row))
        joined = [
            (so_far | values, [*parts, row])
            for so_far, parts in joined
            for values, row in matching[repr([so_far[name] for name in shared])]
        ]
        known |= free
    unused = len(settings) - len({id(part) for _, parts in joined for part in parts})
    if joined and unused and not quietly:
        log.info(f"{unused:,} of {len(settings):,} rows have a setting that lacks a task: left out of the mean.")
    return [_mean_of_tasks(source, parts, setting, column, x, y) for setting, parts in joined if parts]


def _setting(source: Source, row: CaseRow, x: str, y: str) -> dict[str, Any]:
    repeated = row.varied if isinstance(row, MeanRow) else set()
    if not source.documents:
        return _described(source, row.parts[0] if isinstance(row, MeanRow) else row, (x, y, *repeated))
    # Eval settings may differ by task without being asked to, since a task's own generation_kwargs fill them in.
    engine = {name: value for name, value in row.settings.changed().items() if not fields.is_eval(name)}
    return {name: value for name, value in engine.items() if name not in repeated} | {n: row[n] for n in source.swept}


def _mean_of_tasks(
    source: Source, parts: list[CaseRow], setting: dict[str, Any], column: str, x: str, y: str
) -> CaseRow:
    row = _mean(source, parts, x, y, over_tasks=True)
    row |= {name: setting[name] for name in source.swept if name in setting}
    row[column] = "+".join(str(part[column]) for part in parts)
    if len(parts) == 1:
        return row
    if source.documents:
        row["score_scale"] = row["score_scale"] or 1.0
        weights = [row["score_scale"] / part.scale / len(parts) for part in parts]
        scores, errors = (
            [weight * part[name] for weight, part in zip(weights, parts, strict=True) if part[name] is not None]
            for name in ("score", "score_stderr")
        )
        row["score"] = math.fsum(scores) if len(scores) == len(parts) else None
        row["score_stderr"] = math.hypot(*errors) if len(errors) == len(parts) else None
    repeats = [part.parts for part in parts if isinstance(part, MeanRow)]
    if repeats:
        is_even = len(set(map(len, repeats))) == 1 and len(repeats[0]) > 1
        each = [_mean_of_tasks(source, list(repeat), {}, column, x, y) for repeat in zip(*repeats, strict=False)]
        for name in (y, x):
            row[f"{name}_std"] = statistics.stdev(mean[name] for mean in each) if is_even else None
    return row
