"""The recorded grids of the `sums` model, and what any part of one costs when its runs share blocks."""

import json
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from benchmarks.search.tables import Table

SWEEP = Path(__file__).with_name("sums.yaml")
BLOCK_SIZES = (8, 32)


def path_of(block_size: int) -> Path:
    return SWEEP.with_name(f"sums_{block_size}.parquet")


@dataclass(frozen=True)
class SharedTable(Table):
    runs: list[dict[str, Any]]
    sharers: NDArray[np.uint64]  # [document, set, word]: a set of runs, as bits
    rows: NDArray[np.int64]  # [document, set]: of the blocks that just those runs need

    def cost(self, cases: NDArray[np.int64], documents: NDArray[np.int64]) -> float:
        """The `rows_run` of these cases together on these documents."""
        wanted = np.packbits(np.isin(np.arange(64 * self.sharers.shape[2]), cases)).view(np.uint64)
        return float(self.rows[documents][(self.sharers[documents] & wanted).any(axis=2)].sum())

    def on(self, documents: NDArray[np.int64]) -> "SharedTable":
        return replace(super().on(documents), sharers=self.sharers[documents], rows=self.rows[documents])


@cache
def recorded(block_size: int) -> SharedTable:
    table = pq.read_table(path_of(block_size))
    runs, columns = json.loads(table.schema.metadata[b"runs"]), table.to_pydict()
    sets, words = max(map(len, columns["rows"])), -(-len(runs) // 64)
    sharers = np.array([[*own, *[b""] * (sets - len(own))] for own in columns["sharers"]], f"S{8 * words}")
    return SharedTable(
        accept_threshold=np.array([run["accept_threshold"] for run in runs]),
        **{name: np.array(columns[name]).T for name in ("correct", "output_tokens", "nfe")},
        runs=runs,
        sharers=sharers.view(np.uint64).reshape(len(table), sets, words),
        rows=np.array([[*own, *[0] * (sets - len(own))] for own in columns["rows"]]),
    )
