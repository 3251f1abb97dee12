"""What the documents seen say about each case's true difference from a base case. `best` and `search` both ask this.

    difference = a trend over speed + the case's scatter around the trend + the luck of the documents

docs/design/statistics.md derives it, and the numbers in the comments are its steps. Everything is in points, and
higher is better.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from threadpoolctl import ThreadpoolController

from raybench.analysis.differences import Floats, differences, kinship
from raybench.analysis.trend import trend

SAFE = 0.9
"""The chance with which a safe case is within the margin on new documents."""
_MOST_CASES = 256
"""That are fitted together. The work grows with the cube of this."""
_SCATTERS = np.array([0.3, 0.5, 0.7, 0.85, 1.0, 1.2, 1.5, 2.0, 3.0, 6.0, 15.0, 40.0])
"""The candidates for the standard deviation of cases around the trend."""
_USUAL_FLIPS = 0.13
"""Those are for a case that differs from the base on this share of the documents."""
_SHAPE = ((0.1, 1.19, 0.09), (0.24, 0.79, 0.24), (0.39, 0.01, 0.51), (0.27, -1.14, 0.95))
"""The chance, mean and deviation of four normals that make up a half-normal of mean 0 and variance 1: a setting can
do much harm, but little good."""
_CEILING = 1.22
"""Where a reference is expected, which is just below the upper end of that shape."""
_BASE_IS_OFF = np.interp(_SCATTERS, [0.5, 0.7], [0.99, 0.02])
"""For each scatter, the chance that the base is off the trend. A small scatter shows no ceiling to hold it to."""
_LEAST_OFFSET = 3.0
_ODD, _AS_GOOD_AS_THE_BASE = (0.005, 15.0), (0.015, 3.0)
"""The chance and deviation of a case that is far from the trend, and of one that is near the base despite it."""
_COLLAPSE, _FEWEST_STANDING = 0.15, 8
"""Cases have collapsed where the trend has fallen by this share of the span. They scatter far more than the others,
which are fitted again without them if there are this many or more besides the base."""
_COMPONENTS = 2 * (len(_SHAPE) + 2)
"""One for each kind of base and each kind of case."""
_TINY = 1e-18


class Belief(NamedTuple):
    """A mixture of normals for each case, as [case, component]."""

    weight: Floats
    mean: Floats
    variance: Floats
    noise: Floats
    """[case]: the variance of its difference from the base on one document."""

    @classmethod
    def unknown(cls, cases: int) -> "Belief":
        weight, mean, variance = np.full((3, cases, _COMPONENTS), np.nan)
        return cls(weight, mean, variance, noise=np.full(cases, np.nan))

    def of(self, cases: ArrayLike) -> "Belief":
        return Belief(*(column[np.asarray(cases)] for column in self))

    def put(self, cases: ArrayLike, theirs: "Belief") -> None:
        for column, own in zip(self, theirs, strict=True):
            column[np.asarray(cases)] = own

    def summary(self) -> tuple[Floats, Floats]:
        """The mean and variance of each mixture."""
        return _moments(self.weight.T, self.mean.T, self.variance.T)

    def reaches(self, bar: float | Floats) -> Floats:
        """The chance of a difference of at least `bar`."""
        from scipy.special import ndtr

        # The slack keeps a known difference that is exactly on the bar above it.
        z = (self.mean - bar + 1e-7) / np.sqrt(self.variance + _TINY)
        chances: Floats = (self.weight * ndtr(z)).sum(axis=1)
        return chances


def neighbourhoods(speed: Floats, base: int) -> list[NDArray[np.int64]]:
    """The cases that are fitted together, which are those of like speed. Each list begins with the base."""
    others = np.delete(np.arange(len(speed)), base)
    others = others[np.argsort(speed[others], kind="stable")]
    return [np.append(base, own) for own in np.array_split(others, max(1, math.ceil(len(others) / _MOST_CASES)))]


def believe(
    scores: Sequence[Floats], speed: Floats, base: int, *, is_reference: bool, documents: float = math.inf
) -> Belief:
    """`scores` has each case's points on a start of one order of the documents.

    The belief is about the mean over the first `documents` of that order, so by default about documents never seen.
    `is_reference` says that the base was chosen beforehand as a careful setting, and not by its scores.
    """
    span = max(own.max() for own in scores) - min(own.min() for own in scores)
    span = max(span, 1.0) if span > 1e-6 else 100.0  # where all scores are equal, they say nothing of their range
    belief = Belief.unknown(len(scores))
    belief.weight[base] = 1 / _COMPONENTS
    belief.mean[base] = belief.variance[base] = belief.noise[base] = 0
    for cases in neighbourhoods(speed, base) if len(scores) > 1 else ():
        # The matrices are small. Where engines keep the cores busy, threads would mostly wait for each other.
        with _thread_pools().limit(limits=1, user_api="blas"):
            found, fall = _fit([scores[case] for case in cases], speed[cases], span, is_reference, documents)
            belief.put(cases[1:], found)
            standing = cases[np.append(True, fall < _COLLAPSE * span)]
            if _FEWEST_STANDING <= len(standing[1:]) < len(cases[1:]):
                found, _ = _fit([scores[case] for case in standing], speed[standing], span, is_reference, documents)
                belief.put(standing[1:], found)
    return belief


@cache
def _thread_pools() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (it has a pool of its own, and only those that are loaded are found)

    return ThreadpoolController()


def _fit(
    scores: Sequence[Floats], speed: Floats, span: float, is_reference: bool, documents: float
) -> tuple[Belief, Floats]:
    """The belief about each case but the first, which is the base, and how far the trend has fallen at its speed."""
    # 1 and 2.
    seen = differences(scores, 0, span)
    line = trend(speed, seen)

    # 3. The scatter, in units of its standard deviation.
    noise = np.diag(seen.per_document)
    distance = (noise / (_USUAL_FLIPS * span**2)) ** 0.25
    apart = np.outer(distance, distance)
    scatter = kinship(seen.per_document, span) * apart + (0 if is_reference else apart)
    below_base = distance * (_CEILING if is_reference else 0)
    # A case's own part of the scatter is what no kin of it accounts for.
    own = np.diag(np.linalg.inv(scatter)) ** -0.5

    # 4 and 5, for a base that is as expected and for one that is off the trend.
    surprise = seen.mean - line.mean + _SCATTERS[:, None] * below_base
    error = seen.error - seen.per_document / documents
    fits = [
        _conditioned(seen.mean, surprise, line.covariance + seen.error + extra * apart, scatter, own, error)
        for extra in (0, _LEAST_OFFSET**2 + line.offset**2)
    ]
    support, weight, mean, variance = (np.array(column) for column in zip(*fits, strict=True))
    support += np.log([1 - _BASE_IS_OFF, _BASE_IS_OFF])
    weight = weight * _normalised(support.ravel()).reshape(2, -1, 1, 1) + _TINY

    # 6. One normal for each kind of base and of case, over all the scatters.
    weight, mean, variance = (np.moveaxis(column, 1, 0) for column in (weight, mean, variance))
    total = weight.sum(axis=0)
    parts = total, *_moments(weight / total, mean, variance)
    weight, mean, variance = (part.reshape(-1, len(noise)).T for part in parts)
    return Belief(weight, mean, variance, noise), line.fall


def _conditioned(
    observed: Floats, surprise: Floats, fixed: Floats, scatter: Floats, own: Floats, error: Floats
) -> tuple[Floats, Floats, Floats, Floats]:
    """Each scatter's log likelihood, and the weight, mean and variance of each [scatter, kind, case].

    The `surprise` of the observed differences has the covariance `fixed + deviation**2 * scatter`, of which `error`
    is luck.
    """
    from scipy.linalg import eigh

    # 4. In this basis that covariance is diagonal for every deviation at once.
    sizes, basis = eigh(scatter, fixed, check_finite=False)
    trust = 1 / (1 + _SCATTERS[:, None] ** 2 * sizes.clip(0))
    projected, lucky = surprise @ basis, error @ basis
    support = (np.log(trust) - trust * projected**2).sum(axis=1) / 2 - np.linalg.slogdet(fixed)[1] / 2
    mean = observed - (trust * projected) @ lucky.T
    variance = np.diag(error) - trust @ lucky.T**2

    # 5. `gap` is how far a case is from what all the others predict of it, and `doubt` is the variance of that.
    doubt = 1 / (trust @ basis.T**2)
    gap, reach = (trust * projected) @ basis.T * doubt, trust @ (lucky * basis).T
    deviation, everywhere = _SCATTERS[:, None] * own, np.ones_like(gap)
    usual = 1 - _ODD[0] - _AS_GOOD_AS_THE_BASE[0]
    kinds = [(usual * chance, centre * deviation, (width**2 - 1) * deviation**2) for chance, centre, width in _SHAPE]
    kinds.append((_ODD[0], 0 * everywhere, _ODD[1] ** 2 * everywhere))
    kinds.append((_AS_GOOD_AS_THE_BASE[0], gap - observed, _AS_GOOD_AS_THE_BASE[1] ** 2 * everywhere))
    chance, shift, extra = (np.array(column) for column in zip(*kinds, strict=True))
    spread = doubt + extra
    weight = _normalised(np.log(chance)[:, None, None] - ((gap - shift) ** 2 / spread + np.log(spread)) / 2)
    mean = mean + reach * (shift + extra / spread * (gap - shift))
    variance = (variance + reach**2 * extra * doubt / spread).clip(0)
    return support, weight.swapaxes(0, 1), mean.swapaxes(0, 1), variance.swapaxes(0, 1)


def _moments(weight: Floats, mean: Floats, variance: Floats) -> tuple[Floats, Floats]:
    """Of mixtures along the first axis."""
    centre = (weight * mean).sum(axis=0)
    return centre, (weight * (variance + (mean - centre) ** 2)).sum(axis=0)


def _normalised(logs: Floats) -> Floats:
    weights = np.exp(logs - logs.max(axis=0))
    chances: Floats = weights / weights.sum(axis=0)
    return chances
