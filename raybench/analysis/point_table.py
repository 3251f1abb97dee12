"""A CSV or Parquet table of points, with its cells read as numbers where they are numbers."""

import logging
import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raybench.analysis.rows import PointRow
from raybench.config.table_file import TableFile, plain_name, refuse_equal_names
from raybench.errors import ConfigError, Missing

MAX_BYTES = 64 * 2**20
MAX_CELLS = 5_000_000
_NOTHING = frozenset({"", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "null", "none"})
_BOOLEANS = {"true": True, "false": False, "yes": True, "no": False}
_GROUPED = r"[1-9]\d{{0,2}}(?:[{0} '\u2019]\d{{3}})+"
_NUMBERS = {
    mark: re.compile(rf"[-+]?(?:(?:{_GROUPED.format(other)}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d{{1,3}})?")
    for mark, other in ((".", ","), (",", "."))
}
_SPELLINGS = str.maketrans({"\u2212": "-", "\u00a0": " ", "\u202f": " ", "\u2009": " "})
Records = dict[str, list[Any]]
"""The cells of each row, by the row's place in the file."""
log = logging.getLogger(__name__)


@dataclass
class PointTable:
    columns: list[str]
    rows: list[PointRow]
    not_numbers: dict[str, str] = field(default_factory=dict)
    """For each column of text, why it cannot be used as numbers."""


def read_points(path: Path, expected: Collection[str]) -> PointTable:
    """`expected` has names that the header is likely to have."""
    header, records = _read_parquet(path) if _is_parquet(path) else _read_text(path, expected)
    if not records:
        raise ConfigError(f"{path}: no rows. Write a header, then one point a row.")
    names = list(map(plain_name, header))
    refuse_equal_names(names, path)
    table = PointTable(list(filter(None, names)), [PointRow(place) for place in records])
    for row, cells in zip(table.rows, records.values(), strict=True):
        given = dict(zip(names, cells, strict=False))
        row |= {name: _cleaned(given.get(name)) for name in table.columns}
    marks = {name: _decimal_marks([row[name] for row in table.rows]) for name in table.columns}
    for name in table.columns:
        _convert(table, name, marks[name] or set().union(*marks.values()))
    return table


def _is_parquet(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except FileNotFoundError:
        raise Missing(f"{path}: no such store or file. Check the path.") from None
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read ({error.strerror}). Give a CSV or Parquet file.") from None
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise ConfigError(f"{path}: a workbook or an archive. Save the table as CSV.")
    if path.suffix.lower() in (".yaml", ".yml"):
        raise ConfigError(f"{path} is a sweep file. Give the store that `raybench run` wrote for it.")
    return magic == b"PAR1" or path.suffix.lower() == ".parquet"


def _too_large(path: Path) -> ConfigError:
    return ConfigError(f"{path}: over the limit of {MAX_CELLS:,} cells or {MAX_BYTES // 2**20} MiB. Keep fewer rows.")


def _read_parquet(path: Path) -> tuple[list[str], Records]:
    try:
        with pq.ParquetFile(path) as file:
            about = file.metadata
            size = sum(about.row_group(index).total_byte_size for index in range(about.num_row_groups))
            if about.num_rows * about.num_columns > MAX_CELLS or size > MAX_BYTES:
                raise _too_large(path)
            table = file.read()
    except (OSError, pa.ArrowException) as error:
        raise ConfigError(f"{path}: not a readable Parquet file ({error}). Save it again.") from None
    # By way of text, a 32-bit 77.7 stays 77.7 and does not become 77.69999694824219.
    columns = [c.cast(pa.string()).cast(pa.float64()) if c.type == pa.float32() else c for c in table.columns]
    rows = zip(*(column.to_pylist() for column in columns), strict=True)
    return table.column_names, {f"{path}: row {number}": list(cells) for number, cells in enumerate(rows, 1)}


def _read_text(path: Path, expected: Collection[str]) -> tuple[list[str], Records]:
    file = TableFile(path, expected, max_bytes=MAX_BYTES)
    records: Records = {}
    for record in file.records():
        place = f"{path}:{record.line}"
        first, *others = record.cells
        if record.is_labelled_total:
            log.info(f"{place} is a row of totals, and is left out.")
        elif len(file.header) > 1 and not "".join(others).strip() and not _readings(first):
            log.info(f"{place} is a note, and is left out.")
        elif not file.header[-1] and "".join(record.cells[len(file.header) - 1 :]).strip():
            raise ConfigError(f"{place}: the last cell has no name above it. Quote any cell with a decimal comma.")
        else:
            records[place] = record.cells
        if len(records) * len(file.header) > MAX_CELLS:
            raise _too_large(path)
    return file.header, records


def _cleaned(value: Any) -> Any:
    if isinstance(value, str):
        return None if value.strip().lower() in _NOTHING else value.strip()
    if isinstance(value, float | Decimal):
        return None if math.isnan(value) else float(value)
    return value


def _convert(table: PointTable, name: str, marks: set[str]) -> None:
    """Make the column one of booleans or of numbers, if all its cells are."""
    rows = [row for row in table.rows if row[name] is not None]
    if all(str(row[name]).lower() in _BOOLEANS for row in rows):
        for row in rows:
            row[name] = _BOOLEANS[str(row[name]).lower()]
    has_percent = any(str(row[name]).endswith("%") for row in rows)
    numbers = []
    for row in rows:
        try:
            numbers.append(_number(row[name], marks, has_percent))
        except ValueError as error:
            table.not_numbers[name] = f"{row.place}: {name} is {row[name]!r}, {error}"
            return
    if not name.endswith(("_key", "case_id")):  # a hash may happen to have only digits
        has_fraction = any(isinstance(number, float) for number in numbers)
        for row, number in zip(rows, numbers, strict=True):
            row[name] = float(number) if has_fraction else number


def _readings(cell: str) -> dict[str, int | float]:
    """What a cell means with each decimal mark that makes it a number."""
    text = cell.translate(_SPELLINGS).strip().removeprefix("'").removesuffix("%").strip()
    found: dict[str, int | float] = {}
    for mark, pattern in _NUMBERS.items():
        if len(text) < 100 and pattern.fullmatch(text):
            digits = re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", ".")
            number = int(digits) if digits.lstrip("-+").isdigit() else float(digits)
            if math.isfinite(number):
                found[mark] = number
    return found


def _decimal_marks(values: list[Any]) -> set[str]:
    """The marks that some cell proves to be in use, as 77,3 does. 1,234 proves neither."""
    readings = map(_readings, {value for value in values if isinstance(value, str)})
    return {mark for found in readings if len(found) == 1 for mark in found}


def _number(value: Any, marks: set[str], has_percent: bool) -> int | float:
    if type(value) in (int, float) and math.isfinite(value):
        return value
    readings = _readings(value) if isinstance(value, str) else {}
    if not readings:
        raise ValueError("which is not a number. Correct it, or leave the cell empty.")
    if len(set(readings.values())) > 1:
        if len(marks) > 1 or (not marks and "," in value):
            raise ValueError(f"which may mean {readings['.']} or {readings[',']}. Write the one that is meant.")
        return readings[next(iter(marks), ".")]
    number = next(iter(readings.values()))
    if has_percent and not value.endswith("%") and 0 < number <= 1:
        raise ValueError("among percentages. Write them all on one scale.")
    return number
