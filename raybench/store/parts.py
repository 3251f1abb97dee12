"""Append-only tables made of immutable Parquet parts.

A part is named `FIRST-LAST-ROWS-RUN-CRC32.parquet`, after the span of writes that it holds. A merged part spans its
sources, so one listing of the folder tells which parts are live: no reader sees a row twice. Of two parts with one
span, the one with fewer rows is live, since it is what a removal left of the other.
"""

import logging
import re
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raybench.store.files import Files, to_bytes
from raybench.store.schema import table_of, with_columns

_NAME = re.compile(r"(\d{9})-(\d{9})-(\d+)-[\w-]+-([0-9a-f]{8})\.parquet")
BATCH_ROWS = 256
"""Few enough to hold in memory, however long the answers."""
_BATCH_TOKENS, _MOST_BATCH_ROWS = 2**19, 4096
_MERGE_COUNT = 16
_MERGE_ROWS = 65_536
_MERGE_BYTES = 16 * 2**20
_GRACE_S = 60.0
log = logging.getLogger(__name__)


class Part(NamedTuple):
    first: int
    last: int
    rows: int
    checksum: str
    path: str


class Damaged(Exception):
    pass


def _checksum(data: bytes) -> str:
    return f"{zlib.crc32(data):08x}"


def list_parts(files: Files, table: str) -> tuple[list[Part], list[Part]]:
    """The live parts in the order of their writes, and those that a merged part has replaced."""
    matches = filter(None, map(_NAME.fullmatch, files.modified(table)))
    parts = [Part(int(m[1]), int(m[2]), int(m[3]), m[4], f"{table}/{m[0]}") for m in matches]
    live: list[Part] = []
    replaced: list[Part] = []
    for part in sorted(parts, key=lambda part: (part.first, -part.last, part.rows)):
        (replaced if live and part.last <= live[-1].last else live).append(part)
    return live, replaced


def open_part(files: Files, part: Part) -> pq.ParquetFile:
    data = files.read(part.path)
    if _checksum(data) != part.checksum:
        raise Damaged(f"{files.label}/{part.path} is damaged")
    return pq.ParquetFile(pa.BufferReader(data))


def _batch_rows(file: pq.ParquetFile) -> int:
    """More where all answers are known to be short, since each batch has a cost of its own."""
    tokens = file.read(["output_tokens"], use_threads=False)
    if not tokens.num_columns or tokens[0].null_count:
        return BATCH_ROWS
    return int(min(_MOST_BATCH_ROWS, max(BATCH_ROWS, _BATCH_TOKENS // max(1, pc.max(tokens[0]).as_py()))))


def scan(files: Files, table: str, columns: list[str] | None = None) -> Iterator[pa.Table]:
    """For readers. Raises FileNotFoundError if the writer merged a part away meanwhile: start again."""
    for part in list_parts(files, table)[0]:
        try:
            yield open_part(files, part).read(columns, use_threads=False)
        except Damaged as error:
            log.warning(f"{error}, so its {part.rows} rows are left out. Run the sweep again to replace them.")


def _write_part(files: Files, table: str, rows: pa.Table, first: int, last: int, run_id: str) -> Part:
    data = to_bytes(rows)
    checksum = _checksum(data)
    path = f"{table}/{first:09d}-{last:09d}-{len(rows)}-{run_id}-{checksum}.parquet"
    files.write(path, data)
    return Part(first, last, len(rows), checksum, path)


def write_table(files: Files, table: str, batches: Iterable[pa.RecordBatch], run_id: str) -> None:
    """Fill a table that has no parts yet. One part is in memory at a time."""
    for number, rows in enumerate(_gathered(batches), 1):
        _write_part(files, table, rows, number, number, run_id)


def _gathered(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    waiting, rows, size = [], 0, 0
    for batch in batches:
        waiting.append(batch)
        rows, size = rows + len(batch), size + batch.nbytes
        if rows >= _MERGE_ROWS or size >= _MERGE_BYTES:
            yield pa.Table.from_batches(waiting)
            waiting, rows, size = [], 0, 0
    if rows:
        yield pa.Table.from_batches(waiting)


def drop_rows(files: Files, table: str, columns: list[str], choose: Callable[[pa.Table], Any], run_id: str) -> None:
    """Rewrite each part without the rows for which `choose`, given these columns, is true."""
    live, replaced = list_parts(files, table)
    # These go first: they hold the rows too, and would be live again once the part that replaced them is gone.
    for part in replaced:
        files.delete(part.path)
    for part in live:
        try:
            file = open_part(files, part)
        except Damaged:
            continue  # nobody reads it, and the next run sets it aside
        kept = pc.invert(choose(file.read(columns, use_threads=False)))
        if not pc.all(kept).as_py():
            if pc.any(kept).as_py():
                _write_part(files, table, file.read(use_threads=False).filter(kept), part.first, part.last, run_id)
            files.delete(part.path)


class Appender:
    """The writer's side of one table."""

    def __init__(self, files: Files, table: str, schema: pa.Schema, run_id: str) -> None:
        self.waiting_bytes = 0
        self._files = files
        self._table = table
        self._schema = schema
        self._run_id = run_id
        self._live, replaced = list_parts(files, table)
        self._replaced = [(0.0, part) for part in replaced]
        self._bytes: dict[Part, int] = {}
        self._rows: list[tuple[object, ...]] = []

    def append(self, row: tuple[object, ...], size: int = 0) -> None:
        """`size` is about what the row takes in memory until the next `flush`."""
        self._rows.append(row)
        self.waiting_bytes += size

    def scan(self, columns: list[str] | None = None, *, keys: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        """The stored rows, or those whose first column is among `keys`, a few at a time."""
        wanted = None if keys is None else pa.array(keys, pa.string())
        schema = self._schema.empty_table().select(columns or self._schema.names).schema
        for file in filter(None, map(self._open, list(self._live))):
            chosen = None if wanted is None else pc.is_in(file.read(self._schema.names[:1])[0].combine_chunks(), wanted)
            if chosen is None or chosen.true_count:
                start = 0
                for batch in file.iter_batches(_batch_rows(file), columns=columns, use_threads=False):
                    rows = batch if chosen is None else batch.filter(chosen.slice(start, len(batch)))
                    yield with_columns(rows, schema)
                    start += len(batch)

    def _open(self, part: Part) -> pq.ParquetFile | None:
        """A damaged part is named and set aside, so what it held counts as not done."""
        try:
            return open_part(self._files, part)
        except Damaged as error:
            log.warning(f"{error}. It moves to damaged/, and its {part.rows} {self._table} are made again.")
            self._files.set_aside(part.path)
        except FileNotFoundError:
            log.warning(f"{self._files.label}/{part.path} has gone. Its {part.rows} {self._table} are made again.")
        self._live.remove(part)
        return None

    def flush(self) -> None:
        if self._rows:
            table = table_of(self._rows, self._schema)
            number = self._live[-1].last + 1 if self._live else 1
            self._live.append(self._write(table, number, number))
            self._rows, self.waiting_bytes = [], 0

    def _size(self, part: Part) -> int:
        """In memory. A part of an earlier run has to be read to know."""
        if part not in self._bytes:
            file = self._open(part)
            batches = file.iter_batches(BATCH_ROWS, use_threads=False) if file else None
            self._bytes[part] = _MERGE_BYTES + 1 if batches is None else sum(batch.nbytes for batch in batches)
        return self._bytes[part]

    def _write(self, table: pa.Table, first: int, last: int) -> Part:
        part = _write_part(self._files, self._table, table, first, last, self._run_id)
        self._bytes[part] = table.nbytes
        return part

    def compact(self, *, closing: bool = False) -> None:
        """Merge the newest small parts. The bounds keep a merge short, since new samples wait for it."""
        tail: list[Part] = []
        rows = size = 0
        candidates = self._live[::-1] if self._bytes else []  # a command that wrote nothing merges nothing
        for part in candidates:
            rows += part.rows
            # A part far larger than those after it is left alone, so each row is rewritten only a few times.
            if rows > _MERGE_ROWS or (len(tail) > 2 and 3 * part.rows > 2 * rows):
                break
            if (size := size + self._size(part)) > _MERGE_BYTES:
                break
            tail.insert(0, part)
        if len(tail) >= (3 if closing else _MERGE_COUNT):
            tables = [
                with_columns(file.read(use_threads=False), self._schema) for file in map(self._open, tail) if file
            ]
            if len(tables) == len(tail):
                self._live[-len(tail) :] = [self._write(pa.concat_tables(tables), tail[0].first, tail[-1].last)]
                self._replaced += [(time.monotonic() + _GRACE_S, part) for part in tail]
        while self._replaced and (closing or self._replaced[0][0] < time.monotonic()):
            self._files.delete(self._replaced[0][1].path)
            del self._replaced[0]
