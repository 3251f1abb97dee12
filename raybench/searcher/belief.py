"""What the documents seen so far say about each case's score on all of them.

A score is the sum of how hard the document is, a trend over the cases' speeds, the case's distance from that trend,
and noise. Fitting the first pairs every case with all the others at once. The trend lets cases of like speed vouch
for each other, as far as the data show that they score alike. Both are fitted together: the cases that go on are
those that began well, so comparing their earlier documents with their later ones would make the earlier look easy.

Derivation. The documents come in stretches k of n_k each, one for each rung. Case c, which has seen N of all T
documents, has on stretch k the mean score

    y_ck = d_k + trend(speed_c) + e_c + noise,    e_c ~ N(0, scatter),    noise ~ N(0, v_c / n_k).

The unknowns that all cases share are t = (the d_k, the heights of the trend's knots). Their priors are normal:
d_k ~ N(0, span^2 / n_k), and each rise from knot to knot ~ N(0, _KNOT_STEP).

1. A case's data split into two independent parts. The differences between its stretches hold neither e_c nor the
   trend. They add (diag(n) - n n' / N) / v_c to the precision of d, and n_k (y_ck - mean_c) / v_c to its `pull`,
   which is the precision times the posterior mean.
2. The other part is mean_c ~ N(design_c . t, scatter + v_c / N), where `design` has the case's share of each stretch
   and its weights on the knots. That is a weighted linear regression, solved once for each candidate scatter.
   `support` is each candidate's marginal likelihood.
3. A case is usual, or of one of two odd kinds with a scatter of their own. Its `gap` from the fit weighs the kinds by
   Bayes' rule. The components of its mixture are the supported scatters and the two odd kinds.
4. Within a component, e_c has the mean own * gap and the variance own * v_c / N, with
   own = scatter / (scatter + v_c / N). The score on all T documents is what was seen, plus the share u = 1 - N / T of
   unseen ones at d_k + trend + e_c. That is linear in t, with the coefficients `loading`. Its variance is
   u^2 own v_c / N for e_c, plus u v_c / T for the unseen noise, plus loading' cov(t) loading.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from raybench.searcher.evidence import Evidence, Floats

_SCATTERS = np.array([0.5, 0.8, 1.2, 1.8, 3.0, 6.0, 15.0, 40.0]) ** 2
"""The candidates for the variance of cases around the trend, in points squared."""
_ODD_CHANCES, _ODD_SCATTERS = np.array([0.005, 0.04]), np.array([15.0, 3.0]) ** 2
"""However well the trend fits the others, a case may be far from it, or as good as the one that went furthest."""
_CASES_PER_KNOT, _MOST_KNOTS = 20, 12
_KNOT_STEP = 15.0**2
_NEGLIGIBLE = 1e-3
_TINY = 1e-18


class Belief(NamedTuple):
    """A mixture of normals for each case, as [case, component], in points. A complete case has no variance."""

    weight: Floats
    mean: Floats
    variance: Floats

    def summary(self) -> tuple[Floats, Floats]:
        """The mean and variance of each mixture."""
        centre = (self.weight * self.mean).sum(axis=1)
        return centre, (self.weight * (self.variance + (self.mean - centre[:, None]) ** 2)).sum(axis=1)

    def reaches(self, bar: float, variance: float) -> Floats:
        """The chance of scoring at least `bar`, which is itself uncertain."""
        # The slack keeps a complete case that is exactly on the bar above it.
        z = (self.mean - bar + 1e-7) / np.sqrt(self.variance + variance + _TINY)
        return (self.weight * ndtr(z)).sum(axis=1)


def believe(evidence: Evidence, speed: Floats) -> Belief:
    """NaN for the cases that are not usable."""
    cases = np.flatnonzero(evidence.usable)
    lengths, rung = evidence.lengths, evidence.rung[cases]
    prefixes, noise = evidence.scores.at_rung[cases], evidence.scores.noises(evidence.usable)[cases]
    seen, total = lengths[rung], lengths[-1]
    so_far = prefixes[np.arange(len(cases)), rung]
    level = so_far.mean()
    so_far = so_far - level
    sizes = np.diff(lengths, prepend=0)
    has_seen = np.arange(len(lengths)) <= rung[:, None]
    shares = has_seen * sizes / seen[:, None]
    trend = _knots(speed[cases])
    design = np.hstack([shares, trend])
    steps, knots = len(lengths), trend.shape[1]

    # 1. What the differences between one case's stretches of documents say. They do not depend on the scatter.
    sums = np.diff(np.nan_to_num(prefixes - level - so_far[:, None]) * lengths, prepend=0) * has_seen
    precision, pull = np.zeros((steps + knots, steps + knots)), np.zeros(steps + knots)
    weighted = shares * (seen / noise)[:, None]
    precision[:steps, :steps] = np.diag(weighted.sum(axis=0) + sizes / evidence.scores.span**2) - weighted.T @ shares
    pull[:steps] = (1 / noise) @ sums
    rises = np.diff(np.eye(knots), axis=0)
    precision[steps:, steps:] = rises.T @ rises / _KNOT_STEP + 1e-6 * np.eye(knots)

    # 2. What the cases' means say, for each scatter.
    trust = 1 / (_SCATTERS[:, None] + noise / seen)
    precisions = precision + (design.T * trust[:, None, :]) @ design
    pulls = pull + (trust * so_far) @ design
    covariances = np.linalg.inv(precisions)
    fits = (covariances @ pulls[:, :, None])[:, :, 0]
    support = (fits * pulls).sum(axis=1) - trust @ so_far**2 + np.log(trust).sum(axis=1)
    support = _normalised((support - np.linalg.slogdet(precisions)[1]) / 2)

    # 3. The weight of each component.
    kept = np.flatnonzero(support > _NEGLIGIBLE)
    used = np.append(kept, [support.argmax()] * len(_ODD_CHANCES))
    scatter = np.append(_SCATTERS[kept], _ODD_SCATTERS)[:, None]
    furthest = [seen.argmax()]
    designs = np.repeat(design[None], len(used), axis=0)
    designs[-1, :, steps:] = trend[furthest]
    spread = scatter + noise / seen
    gap = so_far - (designs @ fits[used, :, None])[:, :, 0]
    density = -(gap**2 / spread + np.log(spread)) / 2
    usual = np.logaddexp.reduce(density[: len(kept)] + np.log(support[kept])[:, None], axis=0)
    kinds = _normalised(np.vstack([usual, density[len(kept) :] + np.log(_ODD_CHANCES)[:, None]]))
    weight = np.vstack([support[kept, None] / support[kept].sum() * kinds[0], kinds[1:]])

    # 4. The score on all documents.
    own, unseen = scatter / spread, 1 - seen / total
    loading = ((1 - own) * unseen)[:, :, None] * designs
    loading[:, :, :steps] += ~has_seen * sizes / total - unseen[:, None] * shares
    mean = level + so_far * (1 - unseen + own * unseen) + (loading @ fits[used, :, None])[:, :, 0]
    # Only differences between cases matter, so what they share with the case that went furthest is no doubt.
    loading -= loading[:, furthest]
    variance = unseen**2 * own * noise / seen + unseen * noise / total
    variance += ((loading @ covariances[used]) * loading).sum(axis=2)

    belief = Belief(*np.full((3, len(evidence), len(used)), np.nan))
    belief.weight[cases], belief.mean[cases], belief.variance[cases] = weight.T, mean.T, variance.T
    return belief


def _knots(speed: Floats) -> Floats:
    """[case, knot]: the weights that interpolate a broken line at each case's speed."""
    if np.isnan(speed).any():
        return np.ones((len(speed), 1))
    count = min(_MOST_KNOTS, 2 + len(speed) // _CASES_PER_KNOT)
    knots = np.unique(np.sort(speed)[np.linspace(0, len(speed) - 1, count).round().astype(int)])
    place = np.interp(speed, knots, np.arange(len(knots)))
    return np.maximum(0, 1 - np.abs(place[:, None] - np.arange(len(knots))))


def _normalised(logs: Floats) -> Floats:
    weights = np.exp(logs - logs.max(axis=0))
    return weights / weights.sum(axis=0)
