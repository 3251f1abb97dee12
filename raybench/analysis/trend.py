"""How the score falls with speed, which is step 2 of docs/design/statistics.md.

The trend is a broken line. The logarithm of its fall changes smoothly from one stretch to the next, so it can be level
and then steep, but a few lucky cases cannot level it.
"""

from typing import NamedTuple

import numpy as np

from raybench.analysis.differences import Differences, Floats

_CASES_PER_KNOT, _MOST_KNOTS = 2, 17
_USUAL_FALL, _LOG_SIZE = 4.0, 2.0
"""In points from the slowest case to the fastest, and the deviation of the logarithm of that."""
_GROWTH, _WAVE, _WAVE_LENGTH, _JITTER = 2.0, 0.5, 0.25, 0.1
"""At a roughness of 1, the deviations of the logarithm of the fall: from end to end, in waves, and in one stretch."""
_ROUGHNESSES = (0.5, 1.0, 2.0, 4.0, 8.0)
_DISLIKE = 3.0
"""The chance of a roughness falls with this power of it. The smoothest trend is the least kind to middling speeds."""
_DRIFT = 0.05
"""The deviation, in points, by which any stretch may also rise or fall."""
_BEND = 0.1
"""How far the trend may be from straight, midway between two knots, as a share of its fall there."""
_MOST_STEPS, _STEP, _SETTLED = 40, 0.7, 0.005


class Trend(NamedTuple):
    """A normal prior for the trend at each case but the base, where it is 0."""

    mean: Floats
    covariance: Floats
    offset: float
    """How far the line that fits the other cases passes from the base."""
    fall: Floats
    """Of that line, from the base's speed to each case's."""


class _Falls(NamedTuple):
    """The likeliest falls for one roughness."""

    support: float
    points: Floats
    excess: Floats
    """Of their logarithms over the usual fall's."""
    covariance: Floats
    """Of those logarithms, before the data."""


def trend(speed: Floats, seen: Differences) -> Trend:
    """`speed` begins with the base's. Without speeds, or with only one, the trend is level."""
    ramps = _ramps(speed)
    weights = 1 / (np.diag(seen.error) / 2 + 1)
    # The base may be lucky, so the line is fitted without it, at whatever height suits the others.
    centred = ramps - np.average(ramps, axis=0, weights=weights)
    precision, pull = (centred.T * weights) @ centred, -(centred.T * weights) @ seen.mean
    falls = max((_fit(precision, pull, roughness) for roughness in _ROUGHNESSES), key=lambda fit: fit.support)

    # Near the fit, exp is taken for its tangent, which makes the prior of the falls normal.
    between_falls = falls.covariance * np.outer(falls.points, falls.points) + _DRIFT**2 * np.eye(len(pull))
    bend = _BEND * (4 * ramps * (1 - ramps)) @ falls.points
    fall = ramps @ falls.points
    return Trend(
        mean=-ramps @ (falls.points * (1 - falls.excess)),
        covariance=ramps @ between_falls @ ramps.T + np.diag(bend**2),
        offset=float(np.average(seen.mean + fall, weights=weights)),
        fall=fall,
    )


def _ramps(speed: Floats) -> Floats:
    """[case, stretch]: how much of each stretch between two knots lies between the base's speed and the case's."""
    if np.isnan(speed).any():
        return np.empty((len(speed) - 1, 0))
    count = min(_MOST_KNOTS, 2 + len(speed) // _CASES_PER_KNOT)
    knots = np.unique(np.sort(speed)[np.linspace(0, len(speed) - 1, count).round().astype(int)])
    passed = (np.interp(speed, knots, np.arange(len(knots)))[:, None] - np.arange(len(knots) - 1)).clip(0, 1)
    ramps: Floats = passed[1:] - passed[0]
    return ramps


def _fit(precision: Floats, pull: Floats, roughness: float) -> _Falls:
    """By Gauss and Newton. The log likelihood of the falls f is `pull @ f - f @ precision @ f / 2`."""
    stretches = len(pull)
    usual, covariance = _USUAL_FALL / max(stretches, 1), _covariance(stretches, roughness)
    stiffness, excess = np.linalg.inv(covariance), np.zeros(stretches)
    for _ in range(_MOST_STEPS):
        falls = usual * np.exp(excess)
        curvature = precision * np.outer(falls, falls) + stiffness
        step = np.linalg.solve(curvature, falls * (pull - precision @ falls) - stiffness @ excess)
        longest = np.abs(step).max(initial=0)
        if longest < _SETTLED:
            break
        excess = excess + _STEP * step / max(longest, 1)
    falls = usual * np.exp(excess)
    misfit = falls @ precision @ falls - 2 * pull @ falls + excess @ stiffness @ excess
    support = -(misfit + np.linalg.slogdet(curvature @ covariance)[1]) / 2 - _DISLIKE * np.log(roughness)
    return _Falls(support, falls, excess, covariance)


def _covariance(stretches: int, roughness: float) -> Floats:
    """Of the logarithms of the falls."""
    place = (np.arange(stretches) + 0.5) / stretches - 0.5
    waves = np.exp(-(((place - place[:, None]) / _WAVE_LENGTH) ** 2) / 2)
    shape = _GROWTH**2 * np.outer(place, place) + _WAVE**2 * waves + _JITTER**2 * np.eye(stretches)
    covariance: Floats = _LOG_SIZE**2 + roughness**2 * shape
    return covariance
