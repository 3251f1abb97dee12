"""What each axis of a sweep does: its levels, and the mean of a column at each level or pair of levels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raybench.analysis.labels import short_names, spelt
from raybench.config.order import natural

_MOST_LEVELS = 25
_BINS = 12


@dataclass(frozen=True)
class Factor:
    name: str
    labels: list[str]
    levels: NDArray[np.int64]
    """For each row, the index of its label."""
    is_ordered: bool


def axes(rows: Sequence[dict[str, Any]], swept: Sequence[str]) -> list[Factor]:
    """The swept fields that vary. Linked fields, whose effects cannot be told apart, are one axis."""
    found: list[Factor] = []
    for name in swept:
        axis = _axis(name, [row[name] for row in rows])
        if len(axis.labels) == 1:
            continue
        for index, other in enumerate(found):
            links = set(zip(other.levels.tolist(), axis.levels.tolist(), strict=True))
            if len(links) == len(axis.labels) == len(other.labels):
                labels = [f"{other.labels[first]}, {axis.labels[second]}" for first, second in sorted(links)]
                found[index] = Factor(f"{other.name}, {name}", labels, other.levels, other.is_ordered)
                break
        else:
            found.append(axis)
    return found


def _axis(name: str, values: list[Any]) -> Factor:
    if not all(type(value) in (int, float) for value in values):
        texts = list(map(spelt, values))
        numbers = {text: value for text, value in zip(texts, values, strict=True) if type(value) in (int, float)}
        labels = sorted(set(texts), key=lambda text: natural(numbers.get(text, text)))
        index = {label: number for number, label in enumerate(labels)}
        short = short_names(name, labels)
        return Factor(name, [short[label] for label in labels], np.array([index[text] for text in texts]), False)
    distinct, levels = np.unique(values, return_inverse=True)
    if len(distinct) <= _MOST_LEVELS:
        return Factor(name, [f"{value:.10g}" for value in distinct], levels, True)
    bin_of = np.arange(len(distinct)) * _BINS // len(distinct)
    spans = (distinct[bin_of == number] for number in range(_BINS))
    return Factor(name, [f"{span[0]:.4g} to {span[-1]:.4g}" for span in spans], bin_of[levels], True)


def by_level(axis: Factor, values: NDArray[np.float64]) -> list[NDArray[np.float64]]:
    return [values[axis.levels == level] for level in range(len(axis.labels))]


def spread(axis: Factor, values: NDArray[np.float64]) -> float:
    """How far the axis moves the mean."""
    return float(np.ptp([level.mean() for level in by_level(axis, values)]))


def cell_means(across: Factor, down: Factor, values: NDArray[np.float64]) -> NDArray[np.float64]:
    """A row for each level of `down`. A cell without a case is NaN."""
    shape = len(down.labels), len(across.labels)
    cells = down.levels * shape[1] + across.levels
    sums, counts = (np.bincount(cells, weights, math.prod(shape)) for weights in (values, None))
    return (sums / np.where(counts, counts, np.nan)).reshape(shape)


def is_full_grid(found: Sequence[Factor]) -> bool:
    """Whether every combination of levels has a case, so that no axis's means borrow another's effect."""
    return len(set(zip(*(axis.levels.tolist() for axis in found), strict=True))) == math.prod(
        len(axis.labels) for axis in found
    )
