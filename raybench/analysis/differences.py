"""How far each case scores from a base case on the documents seen, and how those differences err together.

Cases that answer alike are lucky and unlucky together, so a hundred near copies of one setting are no more evidence
than one. This is step 1 of docs/design/statistics.md.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_BORROWED_DOCS = 24
"""The weight, in documents, of the other cases' noise in the estimate of one case's."""
_CAUTION = 4
"""A factor on Schäfer and Strimmer's rule. With their own, chance correlations make the trend too sure."""
_KIN = 0.015
"""Cases that differ on this share of the documents have a kinship of 1/e. With more, unrelated cases that agree on a
few documents by chance count as kin, and a race thinks too well of the cases that it stopped."""
_INDEPENDENT_DOCS = 8
"""The least weight, in documents, of the assumption that cases err independently."""


class Differences(NamedTuple):
    """Of every case but the base from the base, in points."""

    mean: Floats
    error: Floats
    """The covariance of `mean` around the difference on unlimited documents."""
    per_document: Floats
    """The covariance of the differences on one document."""


def differences(scores: Sequence[Floats], base: int, span: float) -> Differences:
    """Each case has seen a start of one order of the documents. `span` is the most that a document can change.

    A case that stopped early is regressed on those that went further, on the documents that it saw. What they scored
    afterwards then corrects its mean.
    """
    seen = np.array([len(own) for own in scores])
    order = np.argsort(-seen, kind="stable")
    # Until the last lines, everything is relative to the case that went furthest, whose own entries stay 0.
    mean, (error, per_document) = np.zeros(len(seen)), np.zeros((2, len(seen), len(seen)))
    known = 1
    for length in np.unique(seen[order[1:]])[::-1]:
        count = int((seen >= length).sum())
        table = np.array([scores[case][:length] for case in order[:count]])
        so_far = (table - table[0]).mean(axis=1)
        covariance = _relative_to(0, _covariance(table, span))
        old, new = slice(1, known), slice(known, count)
        slopes = np.linalg.solve(covariance[old, old], covariance[old, new]).T
        unexplained = covariance[new, new] - slopes @ covariance[old, new]
        mean[new] = so_far[new] + slopes @ (mean[old] - so_far[old])
        for matrix, documents in ((error, length), (per_document, 1)):
            matrix[new, old] = slopes @ matrix[old, old]
            matrix[old, new] = matrix[new, old].T
            matrix[new, new] = matrix[new, old] @ slopes.T + unexplained / documents
        known = count
    place = np.argsort(order)
    others, origin = np.delete(place, base), int(place[base])
    return Differences(
        mean=mean[others] - mean[origin],
        error=_relative_to(origin, error)[np.ix_(others, others)],
        per_document=_relative_to(origin, per_document)[np.ix_(others, others)],
    )


def kinship(per_document: Floats, span: float) -> Floats:
    """For each two cases, 1 if they answer alike, and soon 0 as they differ."""
    own = np.diag(per_document)
    return np.exp(-(own + own[:, None] - 2 * per_document) / (_KIN * span**2))


def _relative_to(origin: int, covariance: Floats) -> Floats:
    """The covariance of each case's difference from one of them."""
    relative: Floats = covariance - covariance[origin] - covariance[:, [origin]] + covariance[origin, origin]
    return relative


def _covariance(table: Floats, span: float) -> Floats:
    """Of the rows of [case, document], apart from how hard each document is for all of them.

    Correlations are shrunk as far as chance could explain them, except between kin.
    """
    cases, documents = table.shape
    residuals = table - table.mean(axis=0)
    residuals -= residuals.mean(axis=1, keepdims=True)
    products = residuals @ residuals.T
    sample = products / max(documents - 1, 1)
    own = np.diag(sample) * cases / (cases - 1)
    # Taking out each document's mean leaves even independent cases with this covariance.
    independent = (own.mean() - own - own[:, None]) / cases
    pairs = ~np.eye(cases, dtype=bool)
    by_chance = (residuals**2 @ residuals.T**2 / documents - (products / documents) ** 2)[pairs].sum() / documents
    found = ((sample - independent)[pairs] ** 2).sum()
    doubt = min(_CAUTION * by_chance / found, 1) if found > 1e-9 and cases > 3 else 0.0
    sample *= 1 - doubt * (1 - kinship(sample, span))
    sample_weight = documents / (documents + _INDEPENDENT_DOCS)
    own = (own * documents + own.mean() * _BORROWED_DOCS) / (documents + _BORROWED_DOCS)
    # However alike two cases have been, the next document may part them.
    unseen = span**2 / 2 / (documents + _BORROWED_DOCS)
    shrunk: Floats = sample_weight * sample + np.diag((1 - sample_weight) * own + unseen)
    return shrunk
