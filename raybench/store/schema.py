"""The store's layout, and the columns of its parts. docs/store.md describes them."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from raybench.keys import int_key

FORMAT = 1
MARKER = "store.json"
CASES = "cases.parquet"
FOLDERS = ("samples", "scores", "timings", "sweeps", "runs", "documents")

TIME = pa.timestamp("ms", tz="UTC")
_IDS = pa.list_(pa.int32())
CONFIDENCE_STEPS = 2**11
"""As fine as float16 is near 1. More digits would take most of a store's space."""


class Sample(NamedTuple):
    """One generation, stored once however many cases want it."""

    generation_key: str
    prompt_key: int
    answer_key: int
    raw_text: str | None
    output_ids: list[int] | None
    target_ids: list[int] | None
    input_tokens: int | None
    output_tokens: int | None
    nfe: int | None
    decode_tokens: int | None
    decode_nfe: int | None
    finish_reason: str | None
    error: str | None
    permanent: bool
    ttft_s: float | None
    latency_s: float | None
    node: str | None
    device_ids: str | None
    device_model: str | None
    run_id: str
    created_at: int
    """Milliseconds since 1970."""
    accepted_at: list[int | None] | None = None
    """This and what follows are absent from the parts of the first release, and read as null there."""
    confidence: list[float | None] | None = None
    rows_asked: int | None = None


SAMPLE_COUNTS = tuple(name for name, kind in Sample.__annotations__.items() if kind == int | None)
"""What an engine may count of each answer. `records.Answer` has fields of the same names."""
COUNTS = (*SAMPLE_COUNTS, "truncated")
"""What a case's totals are made of. The last is 1 for a sample that a limit ended."""
_SAMPLE_TYPES: dict[str, Any] = {
    **dict.fromkeys(("prompt_key", "answer_key"), pa.int64()),
    **dict.fromkeys(("output_ids", "target_ids", "accepted_at"), _IDS),
    "confidence": pa.list_(pa.float32()),
    **dict.fromkeys(SAMPLE_COUNTS, pa.int64()),
    **dict.fromkeys(("ttft_s", "latency_s"), pa.float64()),
    "permanent": pa.bool_(),
    "created_at": TIME,
}
SAMPLES = pa.schema([(name, _SAMPLE_TYPES.get(name, pa.string())) for name in Sample._fields])


class Score(NamedTuple):
    """One document's result, for any case that gave the same answers to it. A later row replaces an earlier."""

    score_key: int
    """`document_salt` and the `answer_key` of each of the document's samples, combined by exclusive or."""
    metrics: str | None
    score: float | None
    unextracted: str | None
    filtered: str | None
    error: str | None


_SCORE_TYPES = {"score_key": pa.int64(), "score": pa.float64()}
SCORES = pa.schema([(name, _SCORE_TYPES.get(name, pa.string())) for name in Score._fields])
TIMINGS = pa.schema([("generation_key", pa.string()), ("metrics", pa.string())])
DOCUMENTS = pa.schema(
    [
        *((name, pa.int64()) for name in ("doc_id", "repeat", "doc_key", "prompt_key", "document_salt")),
        ("until", pa.list_(pa.string())),
        *((name, pa.string()) for name in ("prompt", "doc", "target", "trim")),
    ]
)


def table_of(rows: Sequence[Sequence[Any]], columns: pa.Schema) -> pa.Table:
    """The rows as they are stored. Confidences lose the digits that would take most of the space."""
    values = zip(zip(*rows, strict=True), columns, strict=True)
    arrays = {field.name: pa.array(column, field.type) for column, field in values}
    if (exact := arrays.get("confidence")) is not None:
        # Upwards, so that a token which was above its threshold still reads as above it.
        steps = pa.scalar(CONFIDENCE_STEPS, pa.float32())
        rounded = pc.divide(pc.ceil(pc.multiply(exact.values, steps)), steps)
        arrays["confidence"] = pa.ListArray.from_arrays(exact.offsets, rounded, mask=exact.is_null())
    return pa.table(arrays, schema=columns)


def with_columns(rows: Any, wanted: pa.Schema) -> Any:
    """A table or a batch with just these columns. Those that its file is too old to have are null."""
    columns = [
        rows[field.name] if field.name in rows.column_names else pa.nulls(len(rows), field.type) for field in wanted
    ]
    return type(rows).from_arrays(columns, schema=wanted)


def document_salt(scorer_key: str, doc_key: int) -> int:
    return int_key(scorer_key, doc_key)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
