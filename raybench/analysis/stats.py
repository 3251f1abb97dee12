"""Paired statistics over plain numbers. docs/design/statistics.md defines them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

CONFIDENCE = 0.95
Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
_Z_ONE_SIDED = NormalDist().inv_cdf(CONFIDENCE)
_RESAMPLES = 9_999
_CHUNK_CELLS = 2_000_000


@dataclass(frozen=True)
class Paired:
    """The mean of new minus old over the same documents, with its interval and its two-sided p-value."""

    n: int
    difference: float
    low: float
    high: float
    p: float
    test: str
    bounds: tuple[float, float]
    """The lower and the upper one-sided 95% bound, which lie within the interval."""

    def loss_bound(self, direction: int = 1) -> float:
        """`direction` is -1 where a lower score is better."""
        return -min(direction * bound for bound in self.bounds)


def paired(old: ArrayLike, new: ArrayLike, *, scale: float = 1.0) -> Paired:
    """McNemar's test where no document changed but from wrong to right or back, else a bootstrap."""
    differences = np.asarray(new, float) - np.asarray(old, float)
    n = len(differences)
    lost, gained = int((differences == -scale).sum()), int((differences == scale).sum())
    if lost + gained < np.count_nonzero(differences):
        return _bootstrap(differences, scale)
    # Bonett and Price's interval. Wald's would have no width where nothing flipped, however few the documents.
    down, up = (lost + 1) / (n + 2), (gained + 1) / (n + 2)
    centre, stderr = scale * (up - down), scale * math.sqrt((down + up - (up - down) ** 2) / (n + 2))
    interval, bounds = (_around(centre, z * stderr, scale) for z in (Z, _Z_ONE_SIDED))
    return Paired(n, scale * (gained - lost) / n, *interval, mcnemar(lost, gained), "mcnemar", bounds)


def _around(centre: float, margin: float, widest: float) -> tuple[float, float]:
    return max(-widest, centre - margin), min(widest, centre + margin)


def mcnemar(lost: int, gained: int) -> float:
    """The exact two-sided p-value."""
    from scipy.special import bdtr

    return min(1.0, 2 * float(bdtr(min(lost, gained), lost + gained, 0.5))) if lost != gained else 1.0


def _bootstrap(differences: NDArray[np.float64], scale: float) -> Paired:
    """Studentised, because the percentile bootstrap raises too many false alarms on a few dozen documents."""
    from scipy.special import stdtr

    n, mean = len(differences), float(differences.mean())
    # No test can be surer than the chance that every change had the same sign by luck.
    least_p = 2.0 ** (1 - int(np.count_nonzero(differences)))
    if np.ptp(differences) <= 1e-12 * scale:
        p, margins = least_p, [(abs(mean) + scale) * (1 - (1 - CONFIDENCE) ** (1 / n))] * 2
    else:
        stderr = float(differences.std(ddof=1)) / math.sqrt(n)
        observed, resampled = abs(mean) / stderr, _resampled_t(differences - mean)
        beyond = int((resampled >= observed * (1 - 1e-9)).sum())
        p = (beyond + 1) / (_RESAMPLES + 1)
        if not beyond:
            # Otherwise no p-value would be small enough to survive a correction for hundreds of cases.
            p = min(p, 2 * float(stdtr(n - 1, -observed)))
        margins = (stderr * np.quantile(resampled, [CONFIDENCE, 2 * CONFIDENCE - 1], method="higher")).tolist()
    widest = max(scale, float(np.abs(differences).max()))
    interval, bounds = (_around(mean, margin, widest) for margin in margins)
    return Paired(n, mean, *interval, max(p, least_p), "bootstrap", bounds)


def _resampled_t(centred: NDArray[np.float64]) -> NDArray[np.float64]:
    """|t| of each resample. Seeded, and the same in any order of the documents."""
    n, random = len(centred), np.random.default_rng(0)
    values, counts = np.unique(centred, return_counts=True)
    has_few_values = 4 * len(values) < n
    ordered = np.sort(centred)
    step = max(1, _CHUNK_CELLS // (len(values) if has_few_values else n))
    sums, squares = [], []
    for start in range(0, _RESAMPLES, step):
        size = min(step, _RESAMPLES - start)
        if has_few_values:
            drawn = random.multinomial(n, counts / n, size)
            sums.append(drawn @ values)
            squares.append(drawn @ values**2)
        else:
            picked = ordered[random.integers(n, size=(size, n))]
            sums.append(picked.sum(axis=1))
            squares.append(np.einsum("ij,ij->i", picked, picked))
    means = np.concatenate(sums) / n
    variances = np.maximum(np.concatenate(squares) / n - means**2, 0) / (n - 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.nan_to_num(np.abs(means) / np.sqrt(variances), nan=np.inf, posinf=np.inf)


def rounded_up(count: float) -> int:
    """To two digits, for an estimate of how many documents are needed."""
    step = 10 ** max(0, len(str(math.ceil(count))) - 2)
    return int(math.ceil(count / step) * step)


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false alarm among them all is at most the level they are held to."""
    adjusted, highest = [0.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = adjusted[index] = max(highest, min(1.0, (len(p_values) - rank) * p_values[index]))
    return adjusted
