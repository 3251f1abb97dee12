"""Reading chosen rows of a table of parts, in a bounded amount of memory and while a run merges the parts.

Rows are first found by their small columns, and numbered in the order of their writes, which no merge changes.
Their large columns are then fetched by those numbers.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raybench.errors import RunError
from raybench.store import parts
from raybench.store.files import Files
from raybench.store.schema import with_columns

Numbers = NDArray[np.int64]
_ATTEMPTS = 5
_IN_MEMORY_BYTES = 8 * 2**20


class Reader:
    def __init__(self, files: Files, table: str, schema: pa.Schema, on_loss: Callable[[str], None]) -> None:
        self._files = files
        self._table = table
        self._schema = schema
        self._on_loss = on_loss
        self._start_of: dict[int, int] = {}
        """For the first write of each part that `find` saw, the number of its first row."""
        self._end_of: dict[int, int] = {}
        """For its last write, the number after its last row."""
        self._keys_of: dict[str, pa.Array] = {}

    def find(self, names: list[str], keys: pa.Array) -> pa.Table:
        """The rows whose first column is among `keys`, with their `number`."""
        empty = self._empty(names)
        for _ in range(_ATTEMPTS):
            try:
                found, waiting = [], empty
                for rows in self._numbered(names, keys):
                    # Each filter hashes `keys` anew, so small parts are filtered together.
                    waiting = pa.concat_tables([waiting, rows])
                    if len(waiting) >= len(keys):
                        found.append(waiting.filter(pc.is_in(waiting[0], keys)))
                        waiting = empty
                return pa.concat_tables([*found, waiting.filter(pc.is_in(waiting[0], keys))])
            except FileNotFoundError:
                continue
        raise self._unsteady()

    def find_all(self, names: list[str]) -> pa.Table:
        """Every row, with its `number`."""
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(FileNotFoundError):
                return pa.concat_tables([self._empty(names), *self._numbered(names, None)])
        raise self._unsteady()

    def _empty(self, names: list[str]) -> pa.Table:
        return self._schema.empty_table().select(names).append_column("number", pa.array([], pa.int64()))

    def _numbered(self, names: list[str], keys: pa.Array | None) -> Iterator[pa.Table]:
        self._start_of, self._end_of, end = {}, {}, 0
        wanted = self._schema.empty_table().select(names).schema
        for part in parts.list_parts(self._files, self._table)[0]:
            try:
                known = self._keys_of.get(part.path)
                is_needed = keys is None or known is None or pc.is_in(known, keys).true_count
                rows = parts.open_part(self._files, part).read(names, use_threads=False) if is_needed else None
            except parts.Damaged as error:
                self._on_loss(f"{error}, so its {part.rows:,} rows are left out.")
                continue
            self._start_of[part.first], end = end, end + part.rows
            self._end_of[part.last] = end
            if rows is not None:
                if self._table == "samples":  # a part has few generation keys, but as many score keys as rows
                    self._keys_of[part.path] = rows[0].unique()
                yield with_columns(rows, wanted).append_column("number", pa.array(np.arange(end - part.rows, end)))

    def fetch(self, names: list[str], pieces: Sequence[Numbers]) -> Iterator[pa.Table]:
        """For each piece, these columns of the rows with those numbers, and nulls for -1."""
        # The first piece goes alone, so that one who wants only a few rows does not wait for all.
        for group in (pieces[:1], pieces[1:]):
            if not names:
                yield from (pa.table({}) for _ in group)
            elif group:
                with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as spill:
                    yield from self._sorted_into(group, names, spill)

    def whole_rows(self, numbers: Numbers) -> Iterator[pa.RecordBatch]:
        """The rows with these rising numbers, a few at a time."""
        for span, start, batch in self._batches(self._schema.names, numbers, parts.BATCH_ROWS):
            yield with_columns(batch, self._schema).take(numbers[span] - start)

    def _sorted_into(self, pieces: Sequence[Numbers], names: list[str], spill: IO[bytes]) -> Iterator[pa.Table]:
        """A piece's rows may lie in every part, so one pass deals all rows out to their pieces, in a scratch file."""
        distinct = [np.unique(piece[piece >= 0]) for piece in pieces]
        numbers = np.concatenate(distinct)
        order = np.argsort(numbers, kind="stable")
        numbers, owners = numbers[order], np.repeat(np.arange(len(pieces)), list(map(len, distinct)))[order]
        batch_rows = max(parts.BATCH_ROWS, int(np.median(list(map(len, pieces)))))
        codec, schema = pa.Codec("lz4"), self._schema.empty_table().select(names).schema
        fragments: list[list[tuple[int, int, int]]] = [[] for _ in pieces]
        for span, start, batch in self._batches(names, numbers, batch_rows):
            for owner in np.unique(owners[span]):
                data = with_columns(batch, schema).take(numbers[span][owners[span] == owner] - start).serialize()
                try:
                    fragments[owner].append((spill.tell(), spill.write(codec.compress(data)), data.size))
                except OSError as error:
                    raise RunError(f"{tempfile.gettempdir()} cannot be written ({error}). Set TMPDIR.") from None
        for piece, its_numbers, its_fragments in zip(pieces, distinct, fragments, strict=True):
            batches = []
            for offset, length, size in its_fragments:
                spill.seek(offset)
                batches.append(pa.ipc.read_record_batch(codec.decompress(spill.read(length), size), schema))
            rows = pa.array(np.searchsorted(its_numbers, piece), mask=piece < 0)
            yield pa.Table.from_batches(batches, schema).take(rows)

    def _batches(self, names: list[str], numbers: Numbers, batch_rows: int) -> Iterator[tuple[slice, int, Any]]:
        """Batches that hold some of the sorted `numbers`: which of them, the number of the first row, and the rows."""
        done = 0
        for _ in range(_ATTEMPTS):
            for part in parts.list_parts(self._files, self._table)[0]:
                start = self._start_of.get(part.first, -part.rows)
                if done == len(numbers) or not start <= numbers[done] < start + part.rows:
                    continue
                if self._end_of.get(part.last, start + part.rows) != start + part.rows:
                    break  # rows were removed from it, so the numbers would lead to other rows
                try:
                    file = parts.open_part(self._files, part)
                except (FileNotFoundError, parts.Damaged):
                    break
                for batch in file.iter_batches(batch_rows, columns=names, use_threads=False):
                    if (end := int(np.searchsorted(numbers, start + len(batch)))) > done:
                        yield slice(done, end), start, batch
                        done = end
                    start += len(batch)
            if done == len(numbers):
                return
        raise self._unsteady()

    def _unsteady(self) -> RunError:
        return RunError(f"the parts of {self._files.label}/{self._table} keep changing. Try again.")
