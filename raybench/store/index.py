"""The small columns of all of a store's samples in memory, for commands that work on a whole store."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybench.store.files import Files
from raybench.store.reader import Numbers
from raybench.store.samples import winning_rows

KEYS = ["generation_key", "prompt_key"]
NEEDED = [*KEYS, "answer_key", "error", "finish_reason"]


class DocumentKeys(NamedTuple):
    """What leads from a set of documents to its samples and scores."""

    prompt_keys: Numbers
    firsts: Numbers
    """For each document, the place of its first prompt. The next two have an entry for each document too."""
    salts: Numbers
    doc_ids: Numbers


def document_keys(files: Files, key: str) -> DocumentKeys | None:
    """None if the file is missing or damaged."""
    try:
        table = files.read_table(f"documents/{key}.parquet", ["doc_id", "repeat", "prompt_key", "document_salt"])
    except (FileNotFoundError, pa.ArrowException):
        return None
    firsts = np.flatnonzero(table["repeat"].to_numpy() == 0)
    salts, doc_ids = (table[name].to_numpy()[firsts] for name in ("document_salt", "doc_id"))
    return DocumentKeys(table["prompt_key"].to_numpy(), firsts, salts, doc_ids)


def places(wanted: Numbers, rising: Numbers) -> Numbers:
    """Where each wanted number is among the rising ones, or -1."""
    if not len(rising):
        return np.full(len(wanted), -1)
    found = np.minimum(np.searchsorted(rising, wanted), len(rising) - 1)
    return np.where(rising[found] == wanted, found, -1)


class SampleIndex:
    """`rows` has at least the `NEEDED` columns. `table` has the row that counts for each generation and prompt."""

    def __init__(self, rows: pa.Table) -> None:
        distinct = rows.group_by(KEYS).aggregate([]).sort_by([(name, "ascending") for name in KEYS])
        self.table = rows.take(winning_rows(distinct, rows)).combine_chunks()
        runs = pc.run_end_encode(self.table["generation_key"].combine_chunks())
        ends = runs.run_ends.to_pylist()
        self._spans = dict(zip(runs.values.to_pylist(), zip([0, *ends], ends, strict=False), strict=True))
        self._prompt_keys = self.table["prompt_key"].to_numpy()
        # The last entry is for the row -1, which is no sample.
        is_answer = pc.is_null(self.table["error"]).to_numpy(zero_copy_only=False)
        self._answer_keys = np.append(np.where(is_answer, self.table["answer_key"].to_numpy(), -1), -1)

    @property
    def keys(self) -> list[str]:
        return list(self._spans)

    def rows_of(self, key: str) -> Numbers:
        return np.arange(*self._spans.get(key, (0, 0)))

    def rows(self, key: str, documents: DocumentKeys) -> Numbers:
        """For each prompt its row of `table`, or -1."""
        start, end = self._spans.get(key, (0, 0))
        found = places(documents.prompt_keys, self._prompt_keys[start:end])
        return np.where(found < 0, -1, start + found)

    def score_keys(self, key: str, documents: DocumentKeys) -> Numbers:
        """For each document the key of its score, or -1 while one of its answers is missing."""
        answers = self._answer_keys[self.rows(key, documents)]
        is_complete = np.logical_and.reduceat(answers >= 0, documents.firsts)
        return np.where(is_complete, np.bitwise_xor.reduceat(answers, documents.firsts) ^ documents.salts, -1)
