"""Documents to choose a case on, and others to judge the choice on."""

from typing import NamedTuple

import numpy as np

from benchmarks.search.other_tables import make_other
from benchmarks.search.recorded import BLOCK_SIZES, recorded
from benchmarks.search.replay import Replay
from benchmarks.search.tables import SHAPES, make_table

REAL = {f"sums_{size}": size for size in BLOCK_SIZES}
DOCUMENTS, FURTHER = 1319, 40_000


class Halves(NamedTuple):
    seen: Replay
    unseen: Replay

    def judge(self, case: int) -> dict[str, float]:
        """Whether the case holds on the unseen documents, and its speed as a share of the answer's there."""
        unseen = self.unseen
        return {"holds": unseen.qualifies(case), "speed": unseen.tpf[case] / unseen.tpf[unseen.winner]}


def halves(shape: str, seed: int, within: float = 1.0, further: int = FURTHER) -> Halves:
    """A real table is cut in two at random. A made-up one has as many documents as GSM8K, and `further` ones."""
    if shape in REAL:
        table = recorded(REAL[shape])
        parts = np.split(np.random.default_rng(seed).permutation(table.correct.shape[1]), 2)
    else:
        table = (make_table if shape in SHAPES else make_other)(shape, seed, documents=DOCUMENTS + further)
        parts = np.split(np.arange(DOCUMENTS + further), [DOCUMENTS])
    return Halves(*(Replay(table.on(part), seed, within) for part in parts))
