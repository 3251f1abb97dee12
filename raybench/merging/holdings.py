"""What a store holds for one case: the small columns of its samples and of its documents' scores."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raybench.store import index
from raybench.store.reader import Numbers

OF_SAMPLE = [
    *("answer_key", "input_tokens", "output_tokens", "nfe", "decode_tokens", "decode_nfe", "finish_reason", "error"),
    *("node", "device_ids", "device_model", "run_id", "created_at"),
]
_OF_SCORE = ["score_key", "numbers", "unextracted", "error"]


class Held(NamedTuple):
    """A row of nulls stands for what is missing."""

    samples: pa.Table
    """One row for each prompt."""
    scores: pa.Table
    """One row for each document. `numbers` has, as JSON, the value of each metric that is a number."""

    @property
    def n_docs(self) -> int:
        return int(len(self.scores) - self.scores["numbers"].null_count)


def first_scores(rows: pa.Table) -> pa.Table:
    """The first row with each score key, by rising keys."""
    return rows.take(np.unique(rows["score_key"].to_numpy(), return_index=True)[1]).combine_chunks()


class Holdings:
    def __init__(self, samples: index.SampleIndex, scores: pa.Table) -> None:
        self.samples, self.scores = samples, scores
        self._score_keys = scores["score_key"].to_numpy()

    def of(self, key: str, documents: index.DocumentKeys) -> Held:
        scores = index.places(self.samples.score_keys(key, documents), self._score_keys)
        return Held(
            _take(self.samples.table.select(OF_SAMPLE), self.samples.rows(key, documents)),
            _take(self.scores.select(_OF_SCORE), scores),
        )


def _take(table: pa.Table, rows: Numbers) -> pa.Table:
    return table.take(pa.array(rows, mask=rows < 0))
