"""The cases or samples of a store that `show` was asked for."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial, reduce
from operator import methodcaller

import pyarrow as pa

from raybench.analysis.query import Names
from raybench.analysis.selection import find_columns, meeting, read_conditions, sort, sort_keys
from raybench.store import samples
from raybench.store.results import Results


@dataclass
class Selection:
    results: Results
    cases: pa.Table
    """Those that meet the conditions."""
    pieces: Iterable[pa.Table]
    """The rows to print. Samples are read as they are needed, and may go on beyond the limit."""
    columns: list[str]
    sorted_by: list[str]


def list_cases(results: Results, *, where: Names, order: str | None, columns: Names, limit: int | None) -> Selection:
    cases, place = results.cases(), results.files.label
    names = find_columns(columns, cases.column_names, place) or cases.column_names
    keys = sort_keys(order, cases.column_names, place)
    cases = sort(meeting(read_conditions(where, cases.column_names, place), cases), keys)[:limit]
    return Selection(results, cases, [cases.select(names)], names, [name for name, _ in keys])


def list_samples(results: Results, *, where: Names, order: str | None, columns: Names, limit: int | None) -> Selection:
    """A column that samples lack is their case's. Only sorting with no `limit` holds all samples in memory."""
    cases, place = results.cases(), results.files.label
    known = [*samples.COLUMNS, *cases.column_names]
    names = find_columns(columns, known, place) or list(samples.DEFAULT_COLUMNS)
    keys = sort_keys(order, known, place)
    conditions = read_conditions(where, known, place)
    # A condition that whole cases meet or fail spares reading their samples.
    on_samples = [each for each in conditions if each.column in {*samples.COLUMNS} - {"case_id", "task"}]
    cases = meeting((each for each in conditions if each not in on_samples), cases)
    needed = list(dict.fromkeys([*names, *(each.column for each in on_samples), *(name for name, _ in keys)]))
    stored = results.sample_pieces(case_ids=cases["case_id"].to_pylist(), columns=needed)
    # Unlike a generator, `map` lets go of each piece before the next one is read.
    pieces: Iterable[pa.Table] = map(partial(meeting, on_samples), stored)
    if keys and limit:
        pieces = [reduce(lambda best, new: sort(pa.concat_tables([best, new]), keys)[:limit], pieces)]
    if keys:
        pieces = [sort(pa.concat_tables(pieces), keys)]
    return Selection(results, cases, map(methodcaller("select", names), pieces), names, [name for name, _ in keys])
