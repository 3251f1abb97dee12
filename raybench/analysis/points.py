"""A store or a table as a source of points, and a group of points that may be ranked together."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from raybench.analysis import front
from raybench.analysis.documents import Documents, Mean, Row, describe, scale_of, settings_of
from raybench.analysis.selection import find_column
from raybench.analysis.table_file import read_table
from raybench.config.fields import is_number
from raybench.config.references import Model
from raybench.errors import ConfigError
from raybench.store.results import Results

THROUGHPUTS = ("output_tokens_per_s", "tokens_per_second", "tokens_per_s", "tokens/s", "tps")
SCORES = ("score", "accuracy", "acc")
TASKS = ("task", "dataset", "benchmark")
RANKED = ("done", "cut short")
"""The statuses of the rows that are compared. No store has the second: `store_source` gives it."""
_NAMED = 5
_LEVEL = 0.9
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
    reference: dict[str, Any] | None = None
    """The fields that the sweep's `reference` names."""
    per_task: set[str] = field(default_factory=set)
    """The settings that the sweep's `per_task` gives to any task."""

    def name(self, row: Row) -> str:
        return self.places.get(id(row)) or (row.get("case_id") or "")[:8] or describe(row, self.swept)

    def first_of(self, names: Iterable[str]) -> str | None:
        """The first of these columns that has a value."""
        return next((name for name in names if any(row.get(name) is not None for row in self.rows)), None)

    def model(self, row: Row) -> Model:
        if isinstance(row, Mean):
            return Model(*("+".join(dict.fromkeys(own)) for own in zip(*map(self.model, row.parts), strict=True)))
        if self.documents and '"use_lora":true' in row["config"]:
            return Model.of(settings_of(row))
        return Model(str(row.get("model_path") or row.get("model") or ""))

    def exam(self, row: Row) -> str:
        """Equal for rows that were asked the same questions."""
        documents = self.documents.exam(row) if self.documents else row.get("documents_key")
        return repr([documents, *(row.get(name) for name in (*TASKS, "family"))])


def store_source(results: Results) -> Source:
    cases = results.cases()
    rows = cases.to_pylist()
    source = Source(results.files.label, cases.column_names, rows, results.swept, Documents(results, rows))
    _admit_the_cut_short(rows)
    definitions = results.definitions()
    source.per_task = {name for each in definitions for own in each.get("per_task", {}).values() for name in own}
    if references := [each["reference"] for each in definitions if each.get("reference")]:
        source.reference = {name: value for name, value in references[-1].items() if all(name in r for r in references)}
    if source.reference and len(definitions) == 1:
        _mark_the_rest(source, source.reference)
    return source


def _admit_the_cut_short(rows: list[Row]) -> None:
    """Where no case of a task is done, as after `run --budget`, those that have got about equally far are compared."""
    alike = defaultdict(list)
    for row in rows:
        alike[row["task"], row["n_docs_total"]].append(row)
    for (task, total), own in alike.items():
        most = max(row["n_docs"] or 0 for row in own)
        level = [r for r in own if r["status"] == "partial" and not r["n_errors"] and r["n_docs"] >= _LEVEL * most]
        if most and level and not any(row["status"] in ("done", "pruned") for row in own):
            for row in level:
                row["status"] = "cut short"
            least = min(row["n_docs"] for row in level)
            seen = f"{most:,}" if least == most else f"{least:,} to {most:,}"
            log.warning(f"{task} is not finished, so its cases are compared on {seen} of {total:,} documents.")


def _mark_the_rest(source: Source, reference: dict[str, Any]) -> None:
    """The first release marked a reference only for the model and the task settings of the sweep's base."""

    def subject(row: Row) -> tuple[Any, ...]:
        return source.model(row).owner(reference), row["task"]

    served = {subject(row) for row in source.rows if row["reference"]}
    for row in source.rows:
        if subject(row) not in served:
            settings = settings_of(row)
            row["reference"] = all(settings.get(name) == value for name, value in reference.items())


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
    references: list[Row] = field(default_factory=list)
    """The finished rows that are marked as a reference for these documents, in the group or not."""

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
    """Whether most answers were cut short. With `ignore_eos`, all run to their full length on purpose."""
    is_most = is_number(row.get("truncated")) and row["truncated"] > 0.5
    return is_most and '"ignore_eos":true' not in str(row.get("config"))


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
