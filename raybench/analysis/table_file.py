"""Reading a CSV or Parquet table of points, as people save them."""

import csv
import io
import itertools
import logging
import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raybench.analysis.selection import plain_name
from raybench.config.text import read_text
from raybench.errors import ConfigError, Missing

MAX_BYTES = 64 * 2**20
MAX_CELLS = 5_000_000
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 100
_NOTHING = frozenset({"", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "null", "none"})
_BOOLEANS = {"true": True, "false": False, "yes": True, "no": False}
_GROUPED = r"[1-9]\d{{0,2}}(?:[{0} '\u2019]\d{{3}})+"
_NUMBERS = {
    mark: re.compile(rf"[-+]?(?:(?:{_GROUPED.format(other)}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d{{1,3}})?")
    for mark, other in ((".", ","), (",", "."))
}
_SPELLINGS = str.maketrans({"\u2212": "-", "\u00a0": " ", "\u202f": " ", "\u2009": " "})
_TOTAL = re.compile(r"\s*((grand |sub)?totals?|sum):?\s*", re.IGNORECASE)
log = logging.getLogger(__name__)


@dataclass
class TableFile:
    columns: list[str]
    rows: list[dict[str, Any]]
    places: list[str]
    """Where each row is, for messages."""
    not_numbers: dict[str, str] = field(default_factory=dict)
    """For each column of text, why it cannot be used as numbers."""


def read_table(path: Path, expected: Collection[str]) -> TableFile:
    """The header is the first line with one of the `expected` names, so that a title above it does no harm."""
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except FileNotFoundError:
        raise Missing(f"{path}: no such store or file. Check the path.") from None
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read ({error.strerror}). Give a CSV or Parquet file.") from None
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise ConfigError(f"{path}: a workbook or an archive. Save the table as CSV.")
    is_parquet = magic == b"PAR1" or path.suffix.lower() == ".parquet"
    header, records, places = _read_parquet(path) if is_parquet else _read_delimited(path, expected)
    if not records:
        raise ConfigError(f"{path}: no rows. Write a header, then one point a row.")
    cells: dict[str, list[Any]] = {}
    for index, name in enumerate(map(plain_name, header)):
        if name in cells:
            raise ConfigError(f"{path}: two columns are named {name!r}. Rename one.")
        if name:
            cells[name] = [record[index] if index < len(record) else None for record in records]
    table = TableFile(list(cells), [{} for _ in records], places)
    marks = {name: _decimal_marks(values) for name, values in cells.items()}
    for name, values in cells.items():
        typed = _typed(name, values, marks[name] or set().union(*marks.values()), table)
        for row, value in zip(table.rows, typed, strict=True):
            row[name] = value
    return table


def _too_large(path: Path) -> ConfigError:
    return ConfigError(f"{path}: over the limit of {MAX_CELLS:,} cells or {MAX_BYTES // 2**20} MiB. Keep fewer rows.")


def _read_parquet(path: Path) -> tuple[list[str], list[Any], list[str]]:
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
    records = list(zip(*(column.to_pylist() for column in columns), strict=True))
    return table.column_names, records, [f"{path}: row {number + 1}" for number in range(len(records))]


def _records(text: str, delimiter: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not empty, with the line on which it begins."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for record in reader:
            if any(cell.strip() for cell in record):
                yield line, record
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise csv.Error(f"{line}: {error}") from None


def _read_delimited(path: Path, expected: Collection[str]) -> tuple[list[str], list[Any], list[str]]:
    text = read_text(path, max_bytes=MAX_BYTES)
    names = set(map(plain_name, expected))
    candidates = [
        ((len(record) > 1) * len(names & set(map(plain_name, record))), _count_words(record), -line, delimiter, record)
        for delimiter in _DELIMITERS
        for line, record in itertools.islice(_records(text[: 2**20], delimiter, strict=False), _HEADER_WITHIN)
    ]
    if not candidates:
        return [], [], []
    *_, header_line, delimiter, header = max(candidates, key=lambda candidate: candidate[:3])
    width = max(index + 1 for index, name in enumerate(header) if name.strip())
    records: list[list[str]] = []
    places = []
    try:
        for line, record in _records(text, delimiter, strict=True):
            is_remark = not any(cell.strip() for cell in record[1:]) and not _readings(record[0])
            if any("\n" in cell and cell.count(delimiter) >= width > 1 for cell in record):
                raise csv.Error(f"{line}: a quoted cell swallows whole rows")
            if line <= -header_line or record == header or (is_remark and record[0].startswith("#")):
                continue
            if _TOTAL.fullmatch(next(cell for cell in record if cell.strip())):
                log.info(f"{path}:{line} is a row of totals, and is left out.")
                continue
            if any(cell.strip() for cell in record[width:]):
                raise ConfigError(
                    f"{path}:{line}: {len(record)} cells under a header of {width}. Quote any cell that has "
                    f"{delimiter!r} in it, and write decimals with a point."
                )
            records.append([] if is_remark and width > 1 else record)
            places.append(f"{path}:{line}")
            if len(records) * width > MAX_CELLS:
                raise _too_large(path)
    except csv.Error as error:
        raise ConfigError(f"{path}:{error}. Look for a quote that is never closed.") from None
    return header, records, places


def _count_words(record: list[str]) -> int:
    return sum(bool(cell.strip()) and not _readings(cell) for cell in record)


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
    """The marks that some cell proves to be in use."""
    readings = map(_readings, {value for value in values if isinstance(value, str)})
    return {mark for found in readings if len(found) == 1 for mark in found}


def _typed(name: str, values: list[Any], marks: set[str], table: TableFile) -> list[Any]:
    values = [_cleaned(value) for value in values]
    if all(str(value).lower() in _BOOLEANS for value in values if value is not None):
        values = [None if value is None else _BOOLEANS[str(value).lower()] for value in values]
    has_percent = any(isinstance(value, str) and value.endswith("%") for value in values)
    numbers = []
    for value, place in zip(values, table.places, strict=True):
        try:
            numbers.append(_number(value, marks, has_percent))
        except ValueError as error:
            table.not_numbers[name] = f"{place}: {name} is {value!r}, {error}"
            return values
    if name.endswith(("_key", "case_id")):
        return values
    has_fraction = any(isinstance(number, float) for number in numbers)
    return [float(number) if has_fraction and number is not None else number for number in numbers]


def _cleaned(value: Any) -> Any:
    if isinstance(value, str):
        return None if value.strip().lower() in _NOTHING else value.strip()
    if isinstance(value, float | Decimal):
        return None if math.isnan(value) else float(value)
    return value


def _number(value: Any, marks: set[str], has_percent: bool) -> int | float | None:
    if value is None or (type(value) in (int, float) and math.isfinite(value)):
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
