"""What a store holds for one case: the small columns of its samples and of its documents' scores."""

from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc

from raybench.records import TRUNCATIONS
from raybench.store.columns import Row, Tally
from raybench.store.holdings import DocumentKeys, HeldScores, Holdings, take
from raybench.store.schema import SAMPLE_COUNTS

_PLACE = ["node", "device_ids", "device_model"]
OF_SAMPLE = [*SAMPLE_COUNTS, *_PLACE, "run_id", "created_at"]
"""The columns that it needs besides those that all `Holdings` have."""


class Held(NamedTuple):
    """A row of nulls stands for what is missing."""

    samples: pa.Table
    """One row for each prompt."""
    scores: pa.Table
    """One row for each document. `numbers` has, as JSON, the value of each metric that is a number."""

    @classmethod
    def of(cls, holdings: Holdings, scores: HeldScores, key: str, documents: DocumentKeys) -> Self:
        rows = holdings.rows(key, documents.prompt_keys)
        score_rows = scores.rows(holdings.score_keys(rows, documents))
        return cls(
            take(holdings.table.select(["answer_key", "error", "finish_reason", *OF_SAMPLE]), rows),
            take(scores.table.select(["score_key", "numbers", "unextracted", "error"]), score_rows),
        )

    @property
    def n_docs(self) -> int:
        return int(len(self.scores) - self.scores["numbers"].null_count)

    def tally(self, documents: DocumentKeys, *, failure: str | None, pruned: str | None, timing: Row) -> Tally:
        samples = self.samples
        answers = samples.filter(pc.and_(pc.is_valid(samples["run_id"]), pc.is_null(samples["error"])))
        times = answers["created_at"].cast(pa.int64()).to_pylist()
        scored = samples.filter(documents.for_prompts(pc.is_valid(self.scores["numbers"]).to_numpy()))
        counts = {name: scored[name].to_pylist() for name in SAMPLE_COUNTS}
        counts["truncated"] = [reason and reason in TRUNCATIONS for reason in scored["finish_reason"].to_pylist()]
        errors = [
            *zip(documents.for_prompts(documents.doc_ids).tolist(), samples["error"].to_pylist(), strict=True),
            *zip(documents.doc_ids.tolist(), self.scores["error"].to_pylist(), strict=True),
        ]
        return Tally(
            n_docs=self.n_docs,
            n_docs_total=len(self.scores),
            n_unextracted=sum(map(bool, self.scores["unextracted"].to_pylist())),
            counts={name: values for name, values in counts.items() if values and None not in values},
            errors={doc_id: error for doc_id, error in errors if error},
            places=set(zip(*(answers[name].to_pylist() for name in _PLACE), strict=True)),
            first_at=min(times, default=None),
            last_at=max(times, default=None),
            failure=failure,
            pruned=pruned,
            timing=timing,
        )
