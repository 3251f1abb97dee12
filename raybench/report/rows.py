"""Rows as JSON and CSV, written one at a time."""

import csv
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from typing import Any, Protocol

_FORMULA = re.compile(r"[\t\r]|\s*[-+=@\uff0b\uff0d\uff1d\uff20]")
_SIGNED_NUMBER = re.compile(r"[-+]\d+(\.\d+)?")
_SLICE_ROWS = 2048


class Writable(Protocol):
    def write(self, text: str, /) -> object: ...


def rows_of(tables: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """The rows of Arrow tables. Few are Python objects at a time, since those are many times as large."""
    for table in tables:
        for start in range(0, len(table), _SLICE_ROWS):
            yield from table.slice(start, _SLICE_ROWS).to_pylist()
        del table  # before the next one is read


def _spelt(value: Any) -> str:
    return value.isoformat() if isinstance(value, date) else str(value)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


_encode = json.JSONEncoder(allow_nan=False, default=_spelt).encode


def strict_json(value: Any) -> str:
    """ASCII that any JSON parser reads: NaN and infinity become null."""
    try:
        return _encode(value)
    except ValueError:
        return _encode(_finite(value))


def write_json(rows: Iterable[dict[str, Any]], out: Writable) -> None:
    opening = "[\n"
    for row in rows:
        out.write(opening + strict_json(row))
        opening = ",\n"
    out.write("[]\n" if opening == "[\n" else "\n]\n")


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        # Quoting does not stop a spreadsheet from running a formula. A leading apostrophe does.
        is_formula = _FORMULA.match(value) and not _SIGNED_NUMBER.fullmatch(value)
        return "'" + value if is_formula else value
    if isinstance(value, bool | list | tuple | dict):
        return strict_json(value)
    return _spelt(value) if isinstance(value, date) else _finite(value)


def write_csv(rows: Iterable[dict[str, Any]], out: Writable, columns: Sequence[str] = ()) -> None:
    """The header is that of the first row, or `columns` if there are no rows."""
    rows = iter(rows)
    first = list(itertools.islice(rows, 1))
    names = list(first[0] if first else columns)
    writer = csv.writer(out)
    writer.writerow(map(_cell, names))
    for row in itertools.chain(first, rows):
        writer.writerow([_cell(row.get(name)) for name in names])
