"""The benchmark's figures. The race's constants were chosen on seeds from 1000 up, and these start at 0."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from benchmarks.search.other_tables import OTHER_SHAPES, make_other
from benchmarks.search.replay import Replay, recorded, search
from benchmarks.search.tables import SHAPES, make_table

REAL = "distilbert"


def _measure(shape: str, seed: int) -> dict[str, float]:
    """For the real table, the seed only orders the documents."""
    from benchmarks.search.baselines import asha, tpe

    if shape == REAL:
        table, block_size = recorded()
        axes = np.column_stack([table.accept_threshold, block_size])
    else:
        table = (make_table if shape in SHAPES else make_other)(shape, seed)
        axes = table.accept_threshold[:, None]
    ours = Replay(table, seed)
    race = search(ours)
    assert race.verdict is not None
    row = {"forwards_share": ours.share, "hits": ours.is_hit(race.verdict.leaders[0]), "rounds": len(race.history)}
    for method in () if shape in OTHER_SHAPES else (asha, tpe):
        theirs = Replay(table, seed)
        row[f"{method.__name__}_hits"] = theirs.is_hit(method(theirs, axes, ours.forwards, seed))
        row[f"{method.__name__}_forwards_share"] = theirs.share
    return row


def _means(rows: list[dict[str, float]]) -> dict[str, float]:
    return {"searches": len(rows)} | {name: round(float(np.mean([row[name] for row in rows])), 4) for name in rows[0]}


def run(seeds: int = 200) -> dict[str, Any]:
    counts = dict.fromkeys((*SHAPES, REAL), seeds) | dict.fromkeys(OTHER_SHAPES, max(1, seeds // 4))
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the matrices are small, and each core has a process
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        rows = {shape: list(pool.map(_measure, [shape] * count, range(count))) for shape, count in counts.items()}
    return {
        **_means([row for shape in SHAPES for row in rows[shape]]),
        "shapes": {shape: _means(rows[shape]) for shape in SHAPES},
        REAL: _means(rows[REAL]),
        "other_shapes": {shape: _means(rows[shape]) for shape in OTHER_SHAPES},
    }
