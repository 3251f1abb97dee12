"""A table of results as the source of a race, and what counts as a hit. Case 0 is the reference."""

import itertools
from collections.abc import Mapping

import numpy as np

from benchmarks.search.recorded import SharedTable
from benchmarks.search.tables import Table
from raybench.analysis.front import fastest_within, is_within
from raybench.searcher.evidence import Answers
from raybench.searcher.live import shuffled
from raybench.searcher.questions import Within
from raybench.searcher.race import Race


class Replay:
    def __init__(self, table: Table, seed: int, within: float = 1.0) -> None:
        self.within = within
        self.table = table = table.on(shuffled(table.correct.shape[1], seed))
        self.is_shared = isinstance(table, SharedTable)
        self.points = 100.0 * table.correct
        self.tokens, self.nfe = table.output_tokens.astype(float), table.nfe.astype(float)
        self.cases, self.documents = self.points.shape
        self.score, self.tpf = self.points.mean(axis=1), self.tokens.sum(axis=1) / self.nfe.sum(axis=1)
        self.cost = 0.0
        """Of all that was fetched. Cases share work on a document only when they are fetched together."""

    def cost_of(self, wanted: Mapping[int, range]) -> float:
        ends = sorted({end for places in wanted.values() for end in (places.start, places.stop)})
        return sum(
            self.table.cost(np.array([case for case in wanted if start in wanted[case]], int), np.arange(start, stop))
            for start, stop in itertools.pairwise(ends)
        )

    def fetch(self, wanted: Mapping[int, range]) -> dict[int, Answers | None]:
        self.cost += self.cost_of(wanted)
        parts = {case: (case, slice(places.start, places.stop)) for case, places in wanted.items()}
        return {case: Answers(self.points[part], self.tokens[part], self.nfe[part]) for case, part in parts.items()}

    @property
    def share(self) -> float:
        """Of what the whole grid costs in one run."""
        return self.cost / self.cost_of(dict.fromkeys(range(self.cases), range(self.documents)))

    @property
    def winner(self) -> int:
        return fastest_within(list(zip(self.tpf, self.score, strict=True)), self.score[0], self.within)

    def qualifies(self, case: int) -> bool:
        return bool(is_within(self.score[case], self.score[0], self.within))

    def is_hit(self, case: int) -> bool:
        return self.qualifies(case) and bool(self.tpf[case] >= 0.95 * self.tpf[self.winner])


def search(replay: Replay, *, safe: bool = False) -> Race:
    race = Race(replay, Within(replay.within, [0], safe=safe), replay.documents, is_shared=replay.is_shared)
    race.run(replay.cases)
    return race
