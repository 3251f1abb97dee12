"""Joining cases to their documents, generations and scores."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybench.records import VALUE_TAGS, Prompt, Trim
from raybench.store import holdings, schema
from raybench.store.files import Files
from raybench.store.holdings import DocumentKeys, HeldScores, Holdings
from raybench.store.reader import Reader

_OF_SAMPLE = (
    *("raw_text", "output_ids", "target_ids", *schema.SAMPLE_COUNTS),
    *("finish_reason", "ttft_s", "latency_s", "node", "device_ids", "device_model", "run_id", "created_at"),
    *("accepted_at", "confidence"),
)
_OF_DOCUMENT = ("doc_id", "repeat", "doc_key", "prompt", "doc", "target")
_OF_SCORE = ("score", "metrics", "filtered")
DEFAULT_COLUMNS = (
    *("case_id", "task", "doc_id", "repeat", "text", "raw_text", "output_ids", "score", "input_tokens"),
    *("output_tokens", "nfe", "finish_reason", "error", "ttft_s", "latency_s", "node", "device_ids", "device_model"),
    *("run_id", "created_at"),
)
COLUMNS = tuple(dict.fromkeys((*DEFAULT_COLUMNS, *_OF_SAMPLE, *_OF_DOCUMENT, *_OF_SCORE)))
_LARGE_OF_SAMPLE = ("raw_text", "output_ids", "target_ids", "accepted_at", "confidence")
_LARGE_OF_SCORE = ("metrics", "filtered")
_TOKEN_BYTES = {
    "text": 5,
    "raw_text": 5,
    "filtered": 1,
    "output_ids": 4,
    "target_ids": 1,
    "accepted_at": 4,
    "confidence": 4,
}
_USUAL_TOKENS = 256
_JOIN_ROWS, _JOIN_BYTES = 100_000, 2**30
"""How much is joined at one time. Only the small columns of that are in memory together."""
_PIECE_ROWS, _PIECE_BYTES = 2048, 4 * 2**20


class Samples:
    """Some columns of the samples of some cases. A name that is not among `COLUMNS` is that of a case's column.

    `on_loss` is told of whatever the store has lost of them.
    """

    def __init__(
        self,
        files: Files,
        cases: pa.Table,
        columns: Sequence[str],
        read_documents: Callable[[str], pa.Table],
        on_loss: Callable[[str], None],
    ) -> None:
        self._label = files.label
        self._cases = cases.filter(pc.is_valid(cases["documents_key"]))
        self._columns = columns
        self._of_case = [name for name in columns if name in ("case_id", "task") or name not in COLUMNS]
        self._needed = {*columns, *(["raw_text"] if "text" in columns else [])}
        self._token_bytes = sum(_TOKEN_BYTES.get(name, 0) for name in columns)
        self._on_loss = on_loss
        self._samples = Reader(files, "samples", schema.SAMPLES, on_loss)
        self._scores = Reader(files, "scores", schema.SCORES, on_loss)
        self._lost = {"samples": 0, "scores": 0}
        unused = [name for name in ("prompt", "doc", "target") if name not in columns]
        sets = {
            key: read_documents(key).drop_columns(unused) for key in self._cases["documents_key"].unique().to_pylist()
        }
        empty = schema.DOCUMENTS.empty_table().drop_columns(unused)
        self._documents = pa.concat_tables([empty, *sets.values()], promote_options="default").combine_chunks()
        ends = np.cumsum([len(table) for table in sets.values()], dtype=np.int64)
        self._rows_of = {key: np.arange(end - len(sets[key]), end) for key, end in zip(sets, ends, strict=True)}

    def batches(self, *, whole_cases: bool) -> Iterator[pa.Table]:
        """In the order of cases, documents and repeats. There is at least one batch."""
        start = rows = size = 0
        try:
            for index, case in enumerate(self._cases.select(["documents_key", "output_tokens"]).to_pylist()):
                if rows >= _JOIN_ROWS or size >= _JOIN_BYTES:
                    yield from self._join(self._cases.slice(start, index - start), whole_cases)
                    start, rows, size = index, 0, 0
                prompts = len(self._rows_of[case["documents_key"]])
                rows += prompts
                size += self._token_bytes * (case["output_tokens"] or _USUAL_TOKENS * prompts)
            yield from self._join(self._cases.slice(start), whole_cases)
        finally:
            for table, count in self._lost.items():
                if count:
                    self._on_loss(f"{self._label}/{table} has lost the {table} of {count:,} documents.")

    def _join(self, cases: pa.Table, whole_cases: bool) -> Iterator[pa.Table]:
        spans = [self._rows_of[key] for key in cases["documents_key"].to_pylist()]
        sizes = [len(span) for span in spans]
        doc_row, case_row = np.concatenate([np.empty(0, np.int64), *spans]), np.repeat(np.arange(len(cases)), sizes)
        documents = DocumentKeys.of(self._documents.select(holdings.OF_DOCUMENT).take(doc_row))

        small = (self._needed | {*holdings.NEEDED, "output_tokens"}) - set(_LARGE_OF_SAMPLE)
        names = [name for name in schema.SAMPLES.names if name in small]
        held = Holdings(self._samples.find(names, cases["generation_key"].combine_chunks()))
        rows = held.rows_of_cases(cases["generation_key"].to_pylist(), sizes, documents.prompt_keys)
        score_keys = held.score_keys(rows, documents)
        scores = HeldScores.latest(self._scores.find(["score_key", "error", "score"], pa.array(score_keys)))
        score_rows = scores.rows(score_keys)

        self._count_lost(cases, case_row[documents.firsts], score_keys >= 0, score_rows >= 0)
        kept = rows >= 0
        found = held.table.take(rows[kept]), holdings.take(scores.table, documents.for_prompts(score_rows)[kept])
        return self._pieces(cases, case_row[kept], doc_row[kept], *found, whole_cases)

    def _count_lost(self, cases: pa.Table, case_row: Any, answered: Any, scored: Any) -> None:
        """A case's row is written after its samples and scores, so the store once had all that the row counts."""

        def short_of(found: Any) -> int:
            counts = np.bincount(case_row[found], minlength=len(cases))
            return int(np.maximum(0, cases["n_docs"].to_numpy() - counts).sum())

        self._lost["samples"] += short_of(answered)
        self._lost["scores"] += short_of(scored) - short_of(answered)

    def _pieces(
        self, cases: pa.Table, case_row: Any, doc_row: Any, samples: pa.Table, scores: pa.Table, whole_cases: bool
    ) -> Iterator[pa.Table]:
        """All five have one entry for each sample. The large columns are added a few rows at a time."""
        sizes = samples["output_tokens"].fill_null(_USUAL_TOKENS).to_numpy() * self._token_bytes
        piece_of = np.cumsum(np.maximum(sizes, _PIECE_BYTES // _PIECE_ROWS)) // _PIECE_BYTES
        if whole_cases:
            piece_of = piece_of[np.searchsorted(case_row, case_row)]
        edges = [0, *(np.flatnonzero(np.diff(piece_of)) + 1), len(piece_of)]
        spans = [slice(*pair) for pair in itertools.pairwise(edges)]

        def large(reader: Reader, table: pa.Table, names: Sequence[str]) -> Iterator[pa.Table]:
            numbers = table["number"].fill_null(-1).to_numpy()
            return reader.fetch([name for name in names if name in self._needed], [numbers[span] for span in spans])

        fetched = large(self._samples, samples, _LARGE_OF_SAMPLE), large(self._scores, scores, _LARGE_OF_SCORE)
        for span, of_samples, of_scores in zip(spans, *fetched, strict=True):
            documents = self._documents.take(doc_row[span])
            sources = (of_samples, of_scores, samples[span], scores[span], documents)
            columns = {name: source[name] for source in sources for name in source.column_names}
            columns |= {name: cases[name].take(case_row[span]) for name in self._of_case}
            columns["error"] = pc.coalesce(samples["error"][span], scores["error"][span])
            if "text" in self._columns:
                columns["text"] = _cut(columns["raw_text"], documents)
            if "metrics" in self._columns:
                columns["metrics"] = _untagged(columns["metrics"])
            yield pa.table({name: columns[name] for name in self._columns})


def _cut(texts: Any, documents: pa.Table) -> pa.Array:
    """The texts as they were scored."""
    rows = zip(texts.to_pylist(), documents["until"].to_pylist(), documents["trim"].to_pylist(), strict=True)
    return pa.array([text and _prompt(tuple(until), trim).cut(text) for text, until, trim in rows], pa.string())


@lru_cache(maxsize=64)
def _prompt(until: tuple[str, ...], trim: str | None) -> Prompt:
    return Prompt(0, "", until, trim=Trim.from_json(trim) if trim else None)


def _untagged(metrics: Any) -> pa.Array:
    def untag(value: dict[str, Any]) -> Any:
        return value if VALUE_TAGS.isdisjoint(value) else value["value"]

    distinct: Iterable[str] = metrics.drop_null().unique().to_pylist()
    plain = {text: json.dumps(json.loads(text, object_hook=untag), ensure_ascii=False) for text in distinct}
    return pa.array([plain.get(text) for text in metrics.to_pylist()], pa.string())
