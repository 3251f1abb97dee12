"""Tables on which the score is no smooth function of speed, and speed is harder to measure."""

import numpy as np

from benchmarks.search.tables import Table

OTHER_SHAPES = ("step", "unrelated", "lone_winner", "two_families", "all_behind", "reference_ahead")


def make_other(shape: str, seed: int, cases: int = 200, documents: int = 1319) -> Table:
    rng = np.random.default_rng(seed)
    haste = np.concatenate([[0.0], rng.uniform(0, 1, cases - 1)])
    harm = np.abs(rng.normal(0, 0.04, cases))
    if shape == "step":
        harm += 3.0 * (haste > 0.6)
    elif shape == "unrelated":
        harm += rng.uniform(0, 1, cases)
    elif shape == "lone_winner":
        harm += 0.8 * haste
        harm[np.argsort(haste)[-cases // 10]] = -0.03
    elif shape == "all_behind":
        harm = np.full(cases, 0.05)  # just under 2 points
    elif shape == "reference_ahead":
        harm += 0.015 + 0.05 * haste**2  # the best of the others is half a point behind
    else:
        harm += np.where(rng.random(cases) < 0.15, 0.1, 1.2) * haste**2
    harm[0] = 0
    correct = rng.normal(0.3, 1, documents) - harm[:, None] + rng.normal(0, 0.3, (cases, documents)) > 0
    # Lengths differ between cases too, and some documents are slow for all.
    tokens = np.ceil(rng.lognormal(5, 0.7, documents) * rng.lognormal(0, 0.3, correct.shape)).astype(np.int64)
    tpf = 8 ** (haste[:, None] * rng.uniform(0.6, 1.2, documents)) * rng.lognormal(0, 0.25, correct.shape)
    return Table(1 - haste / 2, correct, tokens, np.ceil(tokens / tpf).astype(np.int64))
