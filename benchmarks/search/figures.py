"""The benchmark's figures. The race's constants were chosen on seeds from 1000 up, and these start at 0."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from benchmarks.search.other_tables import OTHER_SHAPES, make_other
from benchmarks.search.replay import Replay, recorded, search
from benchmarks.search.tables import SHAPES, make_table

REAL = {"distilbert": 1.0, "distilbert_within_quarter": 0.25}
"""Every case of the real table is within 1 point, so it is also asked a question that most cases are near."""
_BASELINE_SEEDS = 50
"""TPE takes several times as long as the search to replay."""


def _measure(shape: str, seed: int) -> dict[str, float]:
    """For the real table, the seed only orders the documents."""
    from benchmarks.search.baselines import asha, asha_fastest_first, tpe

    if shape in REAL:
        table, block_size = recorded()
        axes = np.column_stack([table.accept_threshold, block_size])
    else:
        table = (make_table if shape in SHAPES else make_other)(shape, seed)
        axes = table.accept_threshold[:, None]
    ours = Replay(table, seed, REAL.get(shape, 1.0))
    race = search(ours)
    assert race.standings is not None
    row = {"forwards_share": ours.share, "hits": ours.is_hit(race.standings.leaders[0]), "rounds": len(race.history)}
    row["samples_per_round"] = race.samples / len(race.history)
    for method in () if shape in OTHER_SHAPES or seed >= _BASELINE_SEEDS else (asha, asha_fastest_first, tpe):
        theirs = Replay(table, seed, REAL.get(shape, 1.0))
        row[f"{method.__name__}_hits"] = theirs.is_hit(method(theirs, axes, ours.forwards, seed))
        row[f"{method.__name__}_forwards_share"] = theirs.share
    return row


def _means(rows: list[dict[str, float]]) -> dict[str, float]:
    columns = {name: [row[name] for row in rows if name in row] for name in rows[0]}
    counts = {"searches": len(rows), "baseline_searches": len(columns.get("asha_hits", ()))}
    return counts | {name: round(float(np.mean(values)), 4) for name, values in columns.items()}


def run(seeds: int = 200) -> dict[str, Any]:
    counts = dict.fromkeys((*SHAPES, *REAL), seeds) | dict.fromkeys(OTHER_SHAPES, max(1, seeds // 4))
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the matrices are small, and each core has a process
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        rows = {shape: list(pool.map(_measure, [shape] * count, range(count))) for shape, count in counts.items()}
    return {
        **_means([row for shape in SHAPES for row in rows[shape]]),
        "shapes": {shape: _means(rows[shape]) for shape in SHAPES},
        **{name: _means(rows[name]) for name in REAL},
        "other_shapes": {shape: _means(rows[shape]) for shape in OTHER_SHAPES},
    }
