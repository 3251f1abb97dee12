"""What a store holds: which stored sample counts for a prompt, and which score for a document."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raybench.records import NO_ANSWER
from raybench.store import schema
from raybench.store.files import Files
from raybench.store.reader import Numbers, Reader

KEYS = ["generation_key", "prompt_key"]
NEEDED = [*KEYS, "answer_key", "error", "finish_reason"]
OF_DOCUMENT = ["doc_id", "repeat", "prompt_key", "document_salt"]
Mask = NDArray[np.bool_]


def is_answer(samples: Any) -> Mask:
    """False for an error, and for a reply that its server gave up on, which the first release stored as an answer."""
    is_aborted = pc.is_in(samples["finish_reason"], pa.array(sorted(NO_ANSWER)))
    return np.asarray(pc.and_not(pc.is_null(samples["error"]), is_aborted))


def is_final(samples: Any) -> Mask:
    """Whether a run takes each sample as it is, and does not generate it again."""
    return is_answer(samples) | np.asarray(samples["permanent"])


def samples_of(files: Files, columns: Sequence[str], keys: list[str]) -> list[pa.RecordBatch]:
    """These columns of the samples under some generation keys, which must be the first column."""
    found = Reader(files, "samples", schema.SAMPLES, lambda _: None).find(list(columns), pa.array(keys, pa.string()))
    return list(found.to_batches())


class DocumentKeys(NamedTuple):
    """What leads from some documents to their samples and scores."""

    prompt_keys: Numbers
    firsts: Numbers
    """For each document, the place of its first prompt. The next two have an entry for each document too."""
    salts: Numbers
    doc_ids: Numbers

    @classmethod
    def of(cls, documents: pa.Table) -> Self:
        firsts = np.flatnonzero(documents["repeat"].to_numpy() == 0)
        salts, doc_ids = (documents[name].to_numpy()[firsts] for name in ("document_salt", "doc_id"))
        return cls(documents["prompt_key"].to_numpy(), firsts, salts, doc_ids)

    @classmethod
    def read(cls, files: Files, key: str) -> Self | None:
        """None if the file is missing or damaged."""
        try:
            return cls.of(files.read_table(f"documents/{key}.parquet", OF_DOCUMENT))
        except (FileNotFoundError, pa.ArrowException):
            return None

    def for_prompts(self, values: NDArray[Any]) -> NDArray[Any]:
        """Each document's value, once for each of its prompts."""
        return np.repeat(values, np.diff(self.firsts, append=len(self.prompt_keys)))


class Holdings:
    """`samples` has at least the `NEEDED` columns, and is in the order of its writes.

    `table` has the one that counts for each generation key and prompt: the first answer, or else the last error.
    Its rows are found by number, and -1 stands for none.
    """

    def __init__(self, samples: pa.Table) -> None:
        keys = samples["generation_key"].combine_chunks().dictionary_encode()
        self.keys = {key: number for number, key in enumerate(keys.dictionary.to_pylist())}
        self._prompt_keys, prompts = np.unique(samples["prompt_key"].to_numpy(), return_inverse=True)
        # One number stands for a generation key and a prompt, so the rows of a key lie together.
        pairs = keys.indices.to_numpy().astype(np.int64) * len(self._prompt_keys) + prompts
        answers = is_answer(samples)
        preferred = np.concatenate([np.flatnonzero(answers), np.flatnonzero(~answers)[::-1]])
        self._pairs, firsts = np.unique(pairs[preferred], return_index=True)
        self.table = samples.take(preferred[firsts]).combine_chunks()
        # The last entry is for the row -1.
        has_text = np.asarray(pc.is_null(self.table["error"]))
        self._answer_keys = np.append(np.where(has_text, self.table["answer_key"].to_numpy(), -1), -1)

    @classmethod
    def read(cls, files: Files, on_loss: Callable[[str], None], columns: Sequence[str] = ()) -> Self:
        """Of a whole store, with these small columns besides."""
        return cls(Reader(files, "samples", schema.SAMPLES, on_loss).find_all([*NEEDED, *columns]))

    def rows_of(self, key: str) -> Numbers:
        """All that are under this generation key."""
        start = self.keys.get(key, -1) * len(self._prompt_keys)
        return np.arange(*np.searchsorted(self._pairs, [start, start + len(self._prompt_keys)]))

    def rows(self, key: str, prompt_keys: Numbers) -> Numbers:
        """The row of each prompt."""
        return self.rows_of_cases([key], [len(prompt_keys)], prompt_keys)

    def rows_of_cases(self, keys: Sequence[str], sizes: Sequence[int], prompt_keys: Numbers) -> Numbers:
        """The same for the prompts of several cases in a row, given each case's key and number of prompts."""
        starts = np.repeat(np.array([self.keys.get(key, -1) for key in keys], np.int64), sizes) * len(self._prompt_keys)
        prompts = _places(prompt_keys, self._prompt_keys)
        return _places(np.where(prompts < 0, -1, starts + prompts), self._pairs)

    def score_keys(self, rows: Numbers, documents: DocumentKeys) -> Numbers:
        """From the rows of their prompts, the key of each document's score, or -1 while an answer is missing."""
        answers = self._answer_keys[rows]
        is_complete = np.logical_and.reduceat(answers >= 0, documents.firsts)
        return np.where(is_complete, np.bitwise_xor.reduceat(answers, documents.firsts) ^ documents.salts, -1)


class HeldScores:
    """`table` has the first of the given rows for each score key."""

    def __init__(self, scores: pa.Table) -> None:
        self._keys, firsts = np.unique(scores["score_key"].to_numpy(), return_index=True)
        self.table = scores.take(firsts).combine_chunks()

    @classmethod
    def latest(cls, scores: pa.Table) -> Self:
        """For rows in the order of their writes, where a later one replaces an earlier."""
        return cls(scores.take(np.arange(len(scores))[::-1]))

    def rows(self, score_keys: Numbers) -> Numbers:
        return _places(score_keys, self._keys)


def take(table: pa.Table, rows: Numbers) -> pa.Table:
    """These rows, with nulls for -1."""
    return table.take(pa.array(rows, mask=rows < 0))


def _places(wanted: Numbers, rising: Numbers) -> Numbers:
    """Where each wanted number is among the rising ones, or -1."""
    if not len(rising):
        return np.full(len(wanted), -1)
    found = np.minimum(np.searchsorted(rising, wanted), len(rising) - 1)
    return np.where(rising[found] == wanted, found, -1)
