"""Repeating a measurement over seeds."""

import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor

FIRST_SEED = 100_000
"""Of the reported figures. The constants of the model and of the race were chosen on lower ones."""


def means_over_seeds(
    measure: Callable[[str, int], dict[str, float]], shapes: Iterable[str], seeds: int, first: int = FIRST_SEED
) -> dict[str, dict[str, float]]:
    """For each shape, the mean of each figure over the seeds that gave it. The seeds are spread over all cores."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the matrices are small, and each core has a process
    found = {}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for shape in shapes:
            rows = list(pool.map(measure, [shape] * seeds, range(first, first + seeds)))
            names = dict.fromkeys(name for row in rows for name in row)
            means = {name: statistics.fmean(row[name] for row in rows if name in row) for name in names}
            found[shape] = {"seeds": seeds} | {name: round(mean, 4) for name, mean in means.items()}
    return found
