"""A store or a table of points as one kind of table, which the rest of the analysis works on."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raybench.analysis import timings
from raybench.analysis.documents import DocumentReader
from raybench.analysis.point_table import read_points
from raybench.analysis.query import Query
from raybench.analysis.rows import CaseRow, describe
from raybench.analysis.selection import find_column
from raybench.config.references import OF_THE_QUESTION, questions
from raybench.errors import ConfigError
from raybench.store.marker import is_timing
from raybench.store.results import Results

THROUGHPUTS = ("output_tokens_per_s", "tokens_per_second", "tokens_per_s", "tokens/s", "tps")
SCORES = ("score", "accuracy", "acc")
TASKS = ("task", "dataset", "benchmark")
MODELS = ("model_path", "lora_path", "model")
RANKED = ("done", "cut short")
"""The statuses of the rows that are compared. No store has the second: `store_source` gives it."""
_EQUALLY_FAR = 0.9
"""The share of the furthest case's documents with which an unfinished case is still compared."""
log = logging.getLogger(__name__)


@dataclass
class Source:
    label: str
    columns: list[str]
    rows: list[CaseRow]
    swept: list[str] = field(default_factory=list)
    documents: DocumentReader | None = None
    """None for a table."""
    not_numbers: dict[str, str] = field(default_factory=dict)
    """For each column of a table that holds text, why it cannot be used as numbers."""
    reference: dict[str, Any] | None = None
    """The fields that the sweep's `reference` names."""
    per_task: set[str] = field(default_factory=set)
    """The settings that the sweep's `per_task` gives to any task."""
    clocks: list[str] = field(default_factory=list)
    """The columns in which a store has tokens per second."""
    relative_paths: set[str] = field(default_factory=set)
    """The paths in the cases' settings that their sweep wrote as relative ones."""

    def name(self, row: CaseRow) -> str:
        return row.place or describe(row, self.swept)

    def first_of(self, names: Iterable[str]) -> str | None:
        """The first of these columns that has a value."""
        return next((name for name in names if any(row.get(name) is not None for row in self.rows)), None)

    @property
    def task_column(self) -> str | None:
        return self.first_of(TASKS)

    def exam(self, row: CaseRow) -> str:
        """Equal for rows that were asked the same questions."""
        documents = self.documents.exam(row) if self.documents else row.get("documents_key")
        return repr([documents, *(row.get(name) for name in (*TASKS, "family"))])


def store_source(results: Results) -> Source:
    cases = results.cases()
    rows = list(map(CaseRow, cases.to_pylist()))
    # What `raybench time` ran counts as the speed of other cases, unless that sweep is itself what was asked for.
    timing_ids = {entry["id"] for entry in results.sweeps() if is_timing(entry)}
    rows = [row for row in rows if row["sweep"] not in timing_ids] or rows
    source = Source(results.files.label, cases.column_names, rows, results.swept, DocumentReader(results, rows))
    _admit_the_cut_short(rows)
    joined = timings.join(results, rows)
    source.clocks = [*filter(None, [source.first_of([timings.CLOCK])]), *joined]
    source.columns += [*joined, "timed_on"] if joined else []
    records = results.readable_records()
    source.relative_paths = {path for record in records for path in record["portable"]}
    definitions = [record["definition"] for record in records]
    source.per_task = {name for each in definitions for given in each.get("per_task", {}).values() for name in given}
    if references := [each["reference"] for each in definitions if each.get("reference")]:
        source.reference = {name: value for name, value in references[-1].items() if all(name in r for r in references)}
    if source.reference and len(definitions) == 1:
        _mark_unmarked_references(rows, source.reference)
    return source


def _admit_the_cut_short(rows: list[CaseRow]) -> None:
    """Where no case of a task is done, as after `run --budget`, those that have got about equally far are compared."""
    alike = defaultdict(list)
    for row in rows:
        alike[row["task"], row["n_docs_total"]].append(row)
    for (task, total), cases in alike.items():
        most = max(row["n_docs"] or 0 for row in cases)
        level = [
            r for r in cases if r["status"] == "partial" and not r["n_errors"] and r["n_docs"] >= _EQUALLY_FAR * most
        ]
        if most and level and not any(row["status"] in ("done", "pruned") for row in cases):
            for row in level:
                row["status"] = "cut short"
            least = min(row["n_docs"] for row in level)
            seen = f"{most:,}" if least == most else f"{least:,} to {most:,}"
            log.warning(f"{task} is not finished, so its cases are compared on {seen} of {total:,} documents.")


def _mark_unmarked_references(rows: list[CaseRow], reference: dict[str, Any]) -> None:
    """Earlier releases marked a reference only for the model and the question that `engine` and `eval` name."""
    asked = questions({*OF_THE_QUESTION} - {*reference}, ((row.model, row.setting) for row in rows))

    def owner(row: CaseRow) -> str:
        return repr([row.model.owner(reference), row["task"], *map(row.setting, asked)])

    marked = {owner(row) for row in rows if row.is_reference}
    for row in rows:
        if owner(row) not in marked:
            row["reference"] = all(row.settings.get(name) == value for name, value in reference.items())


def table_source(path: str, names: Iterable[str | None] = ()) -> Source:
    table = read_points(Path(os.path.expanduser(path)), [*filter(None, names), *SCORES, "tpf", *THROUGHPUTS])
    return Source(path, table.columns, list(table.rows), not_numbers=table.not_numbers)


def open_source(location: str, sweep: str | None, query: Query) -> Source:
    if "://" in location or Path(os.path.expanduser(location)).is_dir():
        return store_source(Results(location, sweep=sweep))
    source = table_source(location, (query.x, query.y))
    if sweep is not None:
        raise ConfigError(f"{location} is a table, and only a store has sweeps. Leave --sweep out.")
    return source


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
