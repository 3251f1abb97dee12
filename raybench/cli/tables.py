"""Printing rows to standard output."""

import contextlib
import io
import itertools
import logging
import math
import os
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from rich.cells import cell_len
from rich.text import Text

from raybench.cli.console import harmless
from raybench.cli.options import Format
from raybench.report.rows import Writable, strict_json, write_csv, write_json
from raybench.report.text_table import GAP, lay_out

MAX_ROWS = 200
_SHORT_ID = 8
_LEAST_TEXT = 14
_IDS = ("case_id", "same_as", "old_case_id", "new_case_id")
_KEPT = ("case_id", "score", "tpf", "text")
_SHORTER = (
    *(("output_tokens_per_s", "tok/s"), ("_threshold", ""), ("_parallel_size", "_par"), ("_size", "")),
    *(("task_args.", ""), ("backend_args.", ""), ("decoding_", ""), ("enable_", ""), ("_complete", "")),
)
_MARKS = {"reference": ("*", "reference"), "simulated": ("~", "simulated: the answers are made up")}
log = logging.getLogger(__name__)


@contextlib.contextmanager
def printing() -> Iterator[None]:
    """If the reader has gone, as with `| head`, the command goes on in silence to its own exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an ASCII locale has no "±", and a model may write anything
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@printing()
def print_rows(
    rows: Iterable[dict[str, Any]],
    form: Format,
    columns: Sequence[str] | None = None,
    *,
    keep: Collection[str] = _KEPT,
    spare: Sequence[str] = (),
    max_rows: int | None = MAX_ROWS,
    rest: str = "--format csv or json",
) -> None:
    """`columns` are those of the table form. JSON and CSV have every column of the rows.

    A table that is too wide loses those in `keep` last, and one with room to spare gains those in `spare`.
    """
    if form != Format.table:
        write_rows(rows, form, _Terminal() if sys.stdout.isatty() else sys.stdout, columns or ())
        return
    rows = iter(rows)
    shown = list(itertools.islice(rows, max_rows))
    if shown:
        _print_table(shown, list(dict.fromkeys(columns or shown[0])), keep, spare)
    if next(rows, None) is not None:
        sys.stdout.flush()
        log.info(f"only the first {len(shown):,} rows are shown. For the rest, use {rest}.")


def write_rows(rows: Iterable[dict[str, Any]], form: Format, out: Writable, columns: Sequence[str] = ()) -> None:
    """As CSV or as JSON. `columns` are the header of a CSV without rows."""
    if form == Format.csv:
        write_csv(rows, out, columns)
    else:
        write_json(rows, out)


class _Terminal:
    def write(self, text: str) -> None:
        sys.stdout.write(harmless(text.replace("\r\n", "\n")))


@dataclass(eq=False)
class _Column:
    name: str
    header: str
    cells: list[str]
    is_number: bool

    @property
    def width(self) -> int:
        return max(map(cell_len, [self.header, *self.cells]))

    @property
    def least_width(self) -> int:
        return self.width if self.is_number else min(self.width, max(_LEAST_TEXT, cell_len(self.header)))


def _print_table(rows: list[dict[str, Any]], names: list[str], keep: Collection[str], spare: Sequence[str]) -> None:
    marks = ["".join(sign for name, (sign, _) in _MARKS.items() if _is(row, name)) for row in rows]
    margin = max(map(len, marks)) + 1 if any(marks) else 0
    room = max(20, shutil.get_terminal_size().columns) - margin
    columns = [_column(name, rows, names) for name in names]
    extra = [_column(name, rows, names) for name in spare if name not in names]
    dropped = _fit(columns, extra, room, keep)
    cells = zip(*([column.header, *column.cells] for column in columns), strict=True)
    lines = lay_out(cells, [column.is_number for column in columns], room)
    for mark, line in zip(["", *marks], lines, strict=True):
        print(mark.ljust(margin) + line)
    if margin:
        print("   ".join(f"{sign} {meaning}" for sign, meaning in _MARKS.values() if sign in "".join(marks)))
    if dropped:
        sys.stdout.flush()
        log.info(f"no room for {', '.join(dropped)}. Widen the terminal, or use --format csv or json.")


def _fit(columns: list[_Column], extra: list[_Column], room: int, keep: Collection[str]) -> list[str]:
    """Shorten, drop or add columns to suit the room. Returns the names of those that were dropped."""
    if _width([*columns, *extra]) > room:
        for column in columns:
            if column.name in _IDS:
                column.cells = _prefixes(column.cells)
    if _width(columns) > room:
        _shorten_paths(columns)
        _shorten_headers(columns)
    dropped = _drop(columns, room, keep)
    for column in extra:
        if not dropped and _width([*columns, column]) <= room:
            columns.append(column)
    return dropped


def _is(row: dict[str, Any], what: str) -> bool:
    return row.get(what) is True or row.get("backend") == what


def _width(columns: Sequence[_Column]) -> int:
    return sum(column.width + GAP for column in columns) - GAP


def _column(name: str, rows: list[dict[str, Any]], names: list[str]) -> _Column:
    values = [row.get(name) for row in rows]
    known = [value for value in values if value is not None]
    is_number = all(isinstance(value, int | float) and not isinstance(value, bool) for value in known)
    decimals = _decimals(name, known) if is_number else None
    cells = [_text(value, decimals) for value in values]
    errors = [row.get("score_stderr") for row in rows]
    if name == "score" and is_number and "score_stderr" not in names and any(isinstance(e, float) for e in errors):
        cells = [
            f"{cell} ±{_text(error, decimals)}" if isinstance(error, float) else cell
            for cell, error in zip(cells, errors, strict=True)
        ]
    return _Column(name, _text(name), cells, is_number)


def _decimals(name: str, values: list[Any]) -> int | None:
    """Settings and published figures keep their digits, and measurements are rounded."""
    floats = [abs(value) for value in values if isinstance(value, float) and math.isfinite(value)]
    if not floats:
        return None
    if name == "score" and max(floats) <= 1:
        return 3
    if name in ("tpf", "aup", "y_max"):
        return 2
    if name == "rows_per_token":
        return 1
    for decimals in range(5):
        if all(round(value, decimals) == value for value in floats):
            return decimals
    return None if max(floats) < 0.01 else 3 if max(floats) < 10 else 1


def _text(value: Any, decimals: int | None = None) -> str:
    if value is None:
        return "-"
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}"
    if isinstance(value, bool | list | dict):
        return strict_json(value)
    if decimals is not None:
        return f"{value:.{decimals}f}"
    return f"{value:.3g}" if isinstance(value, float) else harmless(" ".join(str(value)[:1000].split()))


def _prefixes(ids: list[str]) -> list[str]:
    length = _SHORT_ID
    while len({text[:length] for text in ids}) < len(set(ids)):
        length += 1
    return [text[:length] for text in ids]


def _shorten_paths(columns: list[_Column]) -> None:
    """Paths and hub ids differ at their ends, which cutting a cell would lose."""
    from raybench.analysis.labels import short_names

    for column in columns:
        short = short_names(column.name, column.cells)
        column.cells = [cell and short[cell] for cell in column.cells]


def _shorten_headers(columns: list[_Column]) -> None:
    for column in columns:
        short = column.header
        for long, brief in _SHORTER:
            short = short.replace(long, brief)
        cut = Text(short)
        cut.truncate(max(_LEAST_TEXT, *map(cell_len, column.cells)), overflow="ellipsis")
        if short and all(cut.plain != other.header for other in columns):
            column.header = cut.plain


def _drop(columns: list[_Column], room: int, keep: Collection[str]) -> list[str]:
    """Columns that say the same in every row go first, then those on the right."""
    dropped = []
    for column in sorted(columns, key=lambda c: (c.name in keep, len(set(c.cells)) > 1, -columns.index(c))):
        if len(columns) > 1 and sum(other.least_width + GAP for other in columns) - GAP > room:
            columns.remove(column)
            is_constant = len(set(column.cells)) == 1 and column.width <= 2 * _LEAST_TEXT
            dropped.append(f"{column.name} (all {column.cells[0]})" if is_constant else column.name)
    return dropped[::-1]
