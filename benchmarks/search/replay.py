"""A table of results as the source of a race, and what counts as a hit. Case 0 is the reference."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.search.tables import Table
from raybench.analysis.front import fastest_within, is_within
from raybench.searcher.evidence import Answers
from raybench.searcher.live import shuffled
from raybench.searcher.questions import Within
from raybench.searcher.race import Race

RECORDED = Path(__file__).with_name("distilbert.parquet")


class Replay:
    def __init__(self, table: Table, seed: int, within: float = 1.0) -> None:
        self.within = within
        order = shuffled(table.correct.shape[1], seed)
        self.points = 100.0 * table.correct[:, order]
        self.tokens, self.nfe = (counts[:, order].astype(float) for counts in (table.output_tokens, table.nfe))
        self.cases, self.documents = self.points.shape
        self.score, self.tpf = self.points.mean(axis=1), self.tokens.sum(axis=1) / self.nfe.sum(axis=1)
        self.forwards = 0.0
        """All that was fetched."""

    def fetch(self, wanted: Mapping[int, range]) -> dict[int, Answers | None]:
        found: dict[int, Answers | None] = {}
        for case, places in wanted.items():
            part = case, slice(places.start, places.stop)
            found[case] = Answers(self.points[part], self.tokens[part], self.nfe[part])
            self.forwards += self.nfe[part].sum()
        return found

    @property
    def share(self) -> float:
        return float(self.forwards / self.nfe.sum())

    def is_hit(self, case: int) -> bool:
        winner = fastest_within(list(zip(self.tpf, self.score, strict=True)), self.score[0], self.within)
        return bool(
            is_within(self.score[case], self.score[0], self.within) and self.tpf[case] >= 0.95 * self.tpf[winner]
        )


def search(replay: Replay) -> Race:
    race = Race(replay, Within(replay.within, [0]), replay.documents)
    race.run(replay.cases)
    return race


def recorded() -> tuple[Table, np.ndarray]:
    """DistilBERT's table, whose scores are shares, and the block size of each case."""
    columns = pq.read_table(RECORDED).to_pydict()
    fields = ("accept_threshold", "score", "output_tokens", "nfe")
    return Table(*(np.array(columns[name]) for name in fields)), np.array(columns["block_size"])
