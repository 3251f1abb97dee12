"""Joining cases to their documents, generations and scores."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybench.records import NUMPY_TAG, TUPLE_TAG
from raybench.store import parts, schema
from raybench.store.files import Files

_KEYS = ["generation_key", "prompt_key"]
_OF_SAMPLE = (
    *("raw_text", "output_ids", "target_ids", "input_tokens", "output_tokens", "nfe", "decode_tokens", "decode_nfe"),
    *("finish_reason", "ttft_s", "latency_s", "node", "device_ids", "device_model", "run_id", "created_at"),
)
_OF_DOCUMENT = ("doc_id", "repeat", "doc_key", "prompt", "doc", "target")
_OF_SCORE = ("score", "metrics", "filtered")
DEFAULT_COLUMNS = (
    *("case_id", "task", "doc_id", "repeat", "text", "raw_text", "output_ids", "score", "input_tokens"),
    *("output_tokens", "nfe", "finish_reason", "error", "ttft_s", "latency_s", "node", "device_ids", "device_model"),
    *("run_id", "created_at"),
)
COLUMNS = tuple(dict.fromkeys((*DEFAULT_COLUMNS, *_OF_SAMPLE, *_OF_DOCUMENT, *_OF_SCORE)))
_BATCH_BYTES = 80 * 2**20
_ROW_BYTES = 400
_TOKEN_BYTES = {"text": 5, "raw_text": 5, "filtered": 1, "output_ids": 4, "target_ids": 1}
_USUAL_TOKENS = 256
log = logging.getLogger(__name__)


def batches(files: Files, cases: pa.Table, columns: Sequence[str]) -> Iterator[pa.Table]:
    """The samples in the order of cases, documents and repeats, some whole cases at a time. Never empty-handed."""
    cases = cases.filter(pc.is_valid(cases["documents_key"]))
    documents = {key: files.read_table(f"documents/{key}.parquet") for key in set(cases["documents_key"].to_pylist())}
    token_bytes = sum(_TOKEN_BYTES.get(name, 0) for name in columns)
    set_bytes = {
        key: _ROW_BYTES * len(table) + sum(table[name].nbytes for name in _OF_DOCUMENT if name in columns)
        for key, table in documents.items()
    }
    generations_of: dict[str, pa.Array] = {}
    start = size = 0
    for index, case in enumerate(cases.select(["documents_key", "output_tokens"]).to_pylist()):
        if size >= _BATCH_BYTES:
            yield _join(files, cases.slice(start, index - start), documents, columns, generations_of)
            start, size = index, 0
        key = case["documents_key"]
        size += set_bytes[key] + token_bytes * (case["output_tokens"] or _USUAL_TOKENS * len(documents[key]))
    yield _join(files, cases.slice(start), documents, columns, generations_of)


def _join(
    files: Files,
    cases: pa.Table,
    sets: dict[str, pa.Table],
    columns: Sequence[str],
    generations_of: dict[str, pa.Array],
) -> pa.Table:
    # Arrow cannot join list columns, so row numbers are joined and the columns are taken afterwards.
    documents = pa.concat_tables([schema.DOCUMENTS.empty_table(), *sets.values()])
    starts = dict(zip(sets, np.cumsum([0, *map(len, sets.values())]), strict=False))
    spans = [np.arange(starts[key], starts[key] + len(sets[key])) for key in cases["documents_key"].to_pylist()]
    doc_row = np.concatenate([np.empty(0, np.int64), *spans])
    case_row = np.repeat(np.arange(len(cases)), [len(span) for span in spans])
    wanted = pa.table([cases["generation_key"].take(case_row), documents["prompt_key"].take(doc_row)], _KEYS)

    needed = {*_KEYS, "answer_key", "error", *(["raw_text"] if "text" in columns else []), *columns}
    names = [name for name in schema.SAMPLES.names if name in needed]
    generations = cases["generation_key"].combine_chunks()
    samples = _read(files, "samples", names, generations, generations_of)
    sample_row = _winning_rows(wanted, samples)

    answered = pc.and_(pc.is_valid(sample_row), pc.is_null(samples["error"].take(sample_row)))
    score_keys = _score_keys(documents, doc_row, samples["answer_key"].take(sample_row), answered)
    names = ["score_key", "error", *(name for name in _OF_SCORE if name in columns)]
    scores = _read(files, "scores", names, score_keys)
    scores = scores.take(np.arange(len(scores))[::-1])  # the latest of equal keys comes first
    score_row = pc.index_in(score_keys, scores["score_key"].combine_chunks())

    present = pc.is_valid(sample_row).to_numpy(zero_copy_only=False)
    case_row, doc_row = case_row[present], doc_row[present]
    sample_row, score_row = sample_row.filter(present), score_row.filter(present)

    def values(name: str) -> Any:
        if name in ("case_id", "task"):
            return cases[name].take(case_row)
        if name == "text":
            return _cut(values("raw_text"), documents["until"], doc_row)
        if name == "error":
            return pc.coalesce(samples["error"].take(sample_row), scores["error"].take(score_row))
        if name == "metrics":
            return _untagged(scores[name].take(score_row))
        if name in _OF_SCORE:
            return scores[name].take(score_row)
        return documents[name].take(doc_row) if name in _OF_DOCUMENT else samples[name].take(sample_row)

    return pa.table({name: values(name) for name in columns})


def _read(
    files: Files, table: str, names: list[str], wanted: pa.Array, keys_of: dict[str, pa.Array] | None = None
) -> pa.Table:
    """The rows whose first column is `wanted`."""
    empty = (schema.SAMPLES if table == "samples" else schema.SCORES).empty_table().select(names)
    for _ in range(5):
        try:
            found, waiting = [], empty
            for rows in _parts_with(files, table, names, wanted, keys_of):
                # Each filter hashes `wanted` anew, so small parts are filtered together.
                waiting = pa.concat_tables([waiting, rows])
                if len(waiting) >= len(wanted):
                    found.append(waiting.filter(pc.is_in(waiting[0], wanted)))
                    waiting = empty
            return pa.concat_tables([*found, waiting.filter(pc.is_in(waiting[0], wanted))])
        except FileNotFoundError:
            continue
    raise FileNotFoundError(f"the parts of {files.label}/{table} keep changing")


def _parts_with(
    files: Files, table: str, names: list[str], wanted: pa.Array, keys_of: dict[str, pa.Array] | None
) -> Iterator[pa.Table]:
    """`keys_of` remembers which keys each part has, so that later batches read only the parts that they need."""
    for part in parts.list_parts(files, table)[0]:
        if keys_of and part.path in keys_of and not pc.is_in(keys_of[part.path], wanted).true_count:
            continue
        try:
            rows = parts.read_part(files, part, names)
        except parts.Damaged as error:
            log.warning(f"{error}, so its {part.rows} rows are left out. Run the sweep again to replace them.")
            continue
        if keys_of is not None:
            keys_of[part.path] = rows[0].unique()
        yield rows


def _winning_rows(wanted: pa.Table, samples: pa.Table) -> pa.Array:
    """For each wanted key, the row of its first answer, else of its last error, else null."""
    number = np.arange(len(samples))
    failed = pc.is_valid(samples["error"]).to_numpy(zero_copy_only=False)
    ranked = samples.select(_KEYS).append_column("rank", pa.array(np.where(failed, 2 * len(samples) - number, number)))
    best = ranked.group_by(_KEYS).aggregate([("rank", "min")])
    joined = wanted.append_column("order", pa.array(np.arange(len(wanted)))).join(best, _KEYS).sort_by("order")
    rank = joined["rank_min"].combine_chunks()
    return pc.if_else(pc.less(rank, len(samples)), rank, pc.subtract(2 * len(samples), rank))


def _score_keys(documents: pa.Table, doc_row: Any, answer_keys: Any, answered: Any) -> pa.Array:
    """Each row's score key, or null while one of its document's samples is missing."""
    is_first = documents["repeat"].to_numpy()[doc_row] == 0
    if not len(is_first):
        return pa.array([], pa.int64())
    firsts, document = np.flatnonzero(is_first), np.cumsum(is_first) - 1
    combined = np.bitwise_xor.reduceat(answer_keys.fill_null(0).to_numpy(), firsts)
    complete = np.logical_and.reduceat(answered.to_numpy(zero_copy_only=False), firsts)
    return pa.array(combined[document] ^ documents["document_salt"].to_numpy()[doc_row], mask=~complete[document])


def _cut(texts: Any, until: Any, doc_row: Any) -> Any:
    stops: list[tuple[str, ...]] = [tuple(item) for item in until.to_pylist()]
    kinds = {kind: number for number, kind in enumerate(dict.fromkeys(stops))}
    kind_of_row = np.array([kinds[item] for item in stops], np.int64)[doc_row]
    for kind, number in kinds.items():
        cut = texts
        for stop in kind:
            cut = pc.list_element(pc.split_pattern(cut, stop, max_splits=1), 0)
        texts = pc.if_else(kind_of_row == number, cut, texts)
    return texts


def _untagged(metrics: Any) -> pa.Array:
    def untag(value: dict[str, Any]) -> Any:
        return value["value"] if NUMPY_TAG in value or TUPLE_TAG in value else value

    distinct: Iterable[str] = metrics.drop_null().unique().to_pylist()
    plain = {text: json.dumps(json.loads(text, object_hook=untag), ensure_ascii=False) for text in distinct}
    return pa.array([plain.get(text) for text in metrics.to_pylist()], pa.string())
