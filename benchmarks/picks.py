"""How the picks of `best` and `best --as-measured` fare on documents that they were not picked on, at `--within 1`."""

from typing import Any

import numpy as np
from scipy.special import ndtr

from benchmarks.search.halves import REAL, Halves, halves
from benchmarks.search.other_tables import OTHER_SHAPES
from benchmarks.search.replay import Replay
from benchmarks.search.seeds import means_over_seeds
from benchmarks.search.tables import SHAPES, trend
from raybench.analysis.belief import SAFE, believe
from raybench.analysis.outlook import outlook
from raybench.analysis.stats import paired


def _fastest(replay: Replay, allowed: np.ndarray) -> int:
    """The reference is always allowed."""
    return max([0, *np.flatnonzero(allowed)], key=replay.tpf.__getitem__)


def _oracle_chances(shape: str, seen: Replay) -> np.ndarray:
    """By Bayes' rule from the recipe of `make_table`, with only each case's own harm unknown. No method knows more."""

    def score(harm: np.ndarray | float) -> np.ndarray:
        return 100 * ndtr((0.85 - harm) / np.hypot(1, 0.3))

    own = np.linspace(0, 0.25, 200)
    shared = trend(shape, 8 ** (2 * (1 - seen.table.accept_threshold)))
    prior, scores = np.exp(-((own / 0.06) ** 2) / 2), score(shared[:, None] + own)
    near = shared < 0.1
    ease = (seen.score - scores @ prior / prior.sum())[near].mean()
    noise = (seen.points - seen.points[near].mean(axis=0))[near].var() / seen.documents
    posterior = prior * np.exp(-((seen.score[:, None] - ease - scores) ** 2) / noise / 2) + 1e-300
    return (posterior * (scores >= score(0.0) - seen.within)).sum(axis=1) / posterior.sum(axis=1)


def measure(both: Halves, shape: str) -> dict[str, float]:
    seen, unseen = both
    belief = believe(list(seen.points), np.log(seen.tpf), 0, is_reference=True)
    qualified = np.array([seen.qualifies(case) for case in range(seen.cases)])
    tests = [paired(seen.points[0], points, scale=100) for points in seen.points]
    settled = [test.low >= -seen.within for test in tests]
    is_bounded = np.array([test.loss_bound() <= seen.within for test in tests])
    picks = {
        "as_measured": seen.winner,
        "safe": _fastest(seen, qualified & (belief.reaches(-seen.within) >= SAFE) & is_bounded),
        "settled": _fastest(seen, np.array(settled)),
    }
    if shape in SHAPES:
        picks["oracle"] = _fastest(seen, _oracle_chances(shape, seen) >= SAFE)
    row = {f"{name}_{key}": value for name, case in picks.items() for key, value in both.judge(case).items()}
    if pick := seen.winner:
        one, loss = belief.of([pick]), unseen.score[0] - unseen.score[pick]
        expected = outlook(one, seen.within)
        row |= {"seen_loss": seen.score[0] - seen.score[pick], "expected_loss": expected.loss, "unseen_loss": loss}
        # The interval is for unlimited documents, and the loss that it is held against has some luck of its own.
        widened = outlook(one._replace(variance=one.variance + one.noise / unseen.documents), seen.within)
        row["covers"] = expected.low <= loss <= expected.high
        row["covers_if_widened"] = widened.low <= loss <= widened.high
    return row


def _measured(shape: str, seed: int) -> dict[str, float]:
    return measure(halves(shape, seed), shape)


def run(seeds: int = 400) -> dict[str, Any]:
    return means_over_seeds(_measured, [*SHAPES, *REAL], seeds) | means_over_seeds(_measured, OTHER_SHAPES, seeds // 4)
