"""Building the wide table of cases, whose columns depend on the sweep."""

import json
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby, repeat
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raybench.config import fields
from raybench.config.settings import Settings
from raybench.store.columns import CASE_COLUMNS, LEADING_COLUMNS
from raybench.store.files import Files
from raybench.store.schema import CASES

_FIXED = {name: each.type for name, each in (LEADING_COLUMNS | CASE_COLUMNS).items()}
_OF_DEFAULT = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


def column(name: str, values: Sequence[Any]) -> pa.Array:
    """Numbers, booleans and text keep their type. Lists, mappings and mixtures become JSON text."""
    kind = _FIXED.get(name) or _OF_DEFAULT.get(type(fields.DEFAULTS.get(name)))
    if kind is None:
        types = {type(value) for value in values} - {type(None)}
        if types == {int, float} or (not types and name.partition(".")[0] not in fields.TYPES):
            kind = pa.float64()
        elif len(types) <= 1 and types <= _OF_DEFAULT.keys():
            kind = _OF_DEFAULT[types.pop()] if types else pa.null()
        else:
            return pa.array([v if isinstance(v, str | None) else json.dumps(v) for v in values], pa.string())
    return pa.array(values, kind)


def from_rows(rows: Sequence[dict[str, Any]], swept: Iterable[str]) -> pa.Table:
    names = dict.fromkeys([*LEADING_COLUMNS, *swept, *CASE_COLUMNS])
    for row in rows:
        if not names.keys() >= row.keys():
            names.update(dict.fromkeys(row))
    return pa.table({name: column(name, list(map(dict.get, rows, repeat(name)))) for name in names})


def concat(tables: Sequence[pa.Table]) -> pa.Table:
    """Rows of tables with different columns. A column whose types disagree is typed afresh from all its values."""
    kinds: dict[str, set[Any]] = {}
    for table in tables:
        for field in table.schema:
            kinds.setdefault(field.name, set()).update({field.type} - {pa.null()})
    mixed = [name for name, types in kinds.items() if len(types) > 1]
    whole = pa.concat_tables(
        [table.drop_columns([name for name in mixed if name in table.column_names]) for table in tables],
        promote_options="default",
    )
    for name in mixed:
        values = [table[name].to_pylist() if name in table.column_names else [None] * len(table) for table in tables]
        whole = whole.append_column(name, column(name, [value for some in values for value in some]))
    return whole.select(list(kinds))


def last_published(files: Files, columns: list[str] | None = None) -> pa.Table | None:
    """`cases.parquet`, or None if it is missing or damaged."""
    try:
        return files.read_table(CASES, columns)
    except (OSError, pa.ArrowException):
        return None


def of_sweep(files: Files, entry: dict[str, Any], on_loss: Callable[[str], None]) -> pa.Table:
    """A sweep's cases. If its table is lost, those of them that `cases.parquet` has."""
    path = f"sweeps/{entry['id']}.parquet"
    try:
        return files.read_table(path)
    except (OSError, pa.ArrowException):
        on_loss(f"{files.label}/{path} is missing or damaged. Run the sweep {entry['name']} again.")
    cases = last_published(files)
    return from_rows([], entry["swept"]) if cases is None else cases.filter(pc.equal(cases["sweep"], entry["id"]))


def without_ids(table: pa.Table, case_ids: Iterable[str]) -> pa.Table:
    return without(table, pa.table({"case_id": pa.array(list(case_ids), pa.string())}))


def without(table: pa.Table, others: pa.Table) -> pa.Table:
    """The cases of `table` that `others` does not have."""
    return table.filter(pc.invert(pc.is_in(table["case_id"], others["case_id"].combine_chunks())))


def newest_rows(sweeps: Sequence[tuple[dict[str, Any], pa.Table]], swept: Iterable[str] = ()) -> pa.Table:
    """One row for each case of these sweeps, which come oldest first as their entry in the marker and their table.

    Sweeps that a merge joined are equally new, and among them the row with the most documents counts.
    """
    names = list(dict.fromkeys([*swept, *(name for entry, _ in sweeps for name in entry["swept"])]))
    ages = [
        _fullest([with_settings(table, names) for _, table in alike])
        for _, alike in groupby(sweeps, lambda sweep: sweep[0].get("merge") or sweep[0]["id"])
    ]
    whole = ages.pop()
    for table in reversed(ages):
        if len(older := without(table, whole)):
            whole = concat([whole, older])
    return whole


def _fullest(tables: Sequence[pa.Table]) -> pa.Table:
    if len(tables) == 1:
        return tables[0]
    whole = concat(tables)
    ranked = whole.sort_by([("n_docs", "descending"), ("status", "ascending")])  # `done` is the first status
    return ranked.take(pc.index_in(whole["case_id"].unique(), ranked["case_id"].combine_chunks()))


def with_settings(table: pa.Table, names: Iterable[str]) -> pa.Table:
    """Add columns for settings that another sweep swept, from each case's own config."""
    absent = [name for name in names if name not in table.column_names]
    configs = [Settings(json.loads(text)) for text in table["config"].to_pylist()] if absent else []
    for name in absent:
        table = table.append_column(name, column(name, [c.get(name, fields.DEFAULTS.get(name)) for c in configs]))
    return table
