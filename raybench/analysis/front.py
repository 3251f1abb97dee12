"""The trade of score against speed, over plain pairs of (speed, score). More is better in both."""

import itertools
import math
from collections.abc import Sequence

from raybench.config.fields import is_number
from raybench.errors import ConfigError

Pair = tuple[float, float]
AUP_DROP = 5.0
_AUP_PENALTY = 3.0


def front(points: Sequence[Pair]) -> list[int]:
    """The indices of the points that no other beats, slowest first. Equal points all stand, in their given order."""
    standing: list[int] = []
    for index in sorted(range(len(points)), key=lambda index: (*points[index], index), reverse=True):
        if not standing or points[index][1] > points[standing[-1]][1] or points[index] == points[standing[-1]]:
            standing.append(index)
    return sorted(standing, key=lambda index: (points[index][0], index))


def check_margin(within: float) -> None:
    if not is_number(within) or within < 0:
        raise ConfigError(f"--within is {within}, but must be a number of points, 0 or more.")


def is_within(score: float, reference: float, within: float) -> bool:
    """Whether `score` is at most `within` below `reference`, the edge included."""
    # In binary floats 77.7 - 75.6 exceeds 2.1, which would fail a score on the edge.
    return reference - score <= within + 1e-12 * max(abs(reference), abs(score))


def fastest_within(points: Sequence[Pair], reference: float, within: float) -> int | None:
    """The index of the fastest point that `is_within`. Ties go to the higher score, then to the first."""
    allowed = (index for index, (_, score) in enumerate(points) if is_within(score, reference, within))
    return max(allowed, key=points.__getitem__, default=None)


def aup_curve(points: Sequence[Pair]) -> list[Pair]:
    """The points that count for AUP: the best at each TPF, unless it is over 5 below the slowest."""
    curve = list(dict(sorted(points)).items())
    return [point for point in curve if is_within(point[1], curve[0][1], AUP_DROP)]


def aup(points: Sequence[Pair], y_max: float) -> float:
    """d3LLM's accuracy under parallelism, from pairs of TPF and accuracy in percent."""

    def weighted(score: float) -> float:
        return score and score * math.exp(-_AUP_PENALTY * max(0.0, 1 - score / y_max))

    curve = aup_curve(points)
    steps = ((b[0] - a[0]) * (weighted(a[1]) + weighted(b[1])) / 2 for a, b in itertools.pairwise(curve))
    return curve[0][0] * curve[0][1] + math.fsum(steps)
