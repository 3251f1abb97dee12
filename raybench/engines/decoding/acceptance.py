"""Which of a block's candidates to accept: the interface of a rule, and the built-in rules."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from raybench.config.schema import Count, NonNegative, Positive, Share
from raybench.engines.decoding.scores import Measure, Scores

Floats = NDArray[np.float64]
Sureness = Literal["confidence", "margin", "entropy"]


class LacksMeasure(BaseException):
    """A rule asked for what has not been worked out. It is no `Exception`, so that the rule cannot swallow it."""


class Rule(ABC):
    """Cases that hold the same object share its decisions, so equal rules are made only once."""

    def __init__(self) -> None:
        self.measures: set[Measure] = set()
        """What it has been seen to read, besides tokens and confidences."""
        self.reads_step = False
        """Once it has, its decision for a block no longer holds for a case that gets there at another forward."""

    @abstractmethod
    def choose(self, scores: Scores, positions: Sequence[int], step: int) -> Sequence[int]:
        """The indices of the masks to fill, in order."""


class Threshold(Rule):
    """The default, which needs no arrays."""

    def __init__(self, level: float) -> None:
        super().__init__()
        self.level = level

    def choose(self, scores: Scores, positions: Sequence[int], step: int) -> Sequence[int]:
        return [index for index, confidence in enumerate(scores.confidence) if confidence > self.level]


class Block:
    """What an acceptance rule sees of one open block. Each array has one entry for each mask, from the left.

    >>> def my_rule(block: Block, tau: float) -> numpy.ndarray:
    ...     return block.margin > tau
    """

    def __init__(self, rule: Rule, scores: Scores, positions: Sequence[int], step: int) -> None:
        self._rule = rule
        self._scores = scores
        self._positions = positions
        self._step = step

    @cached_property
    def position(self) -> NDArray[np.int64]:
        """The mask's place in the answer, from 0."""
        return np.array(self._positions)

    @cached_property
    def token(self) -> NDArray[np.int64]:
        """The id of the candidate."""
        return np.array(self._scores.token)

    @cached_property
    def confidence(self) -> Floats:
        """The candidate's probability."""
        return np.array(self._scores.confidence)

    @cached_property
    def margin(self) -> Floats:
        """The candidate's probability, less that of the second candidate."""
        return self._measured("margin")

    @cached_property
    def entropy(self) -> Floats:
        """Of the distribution over the vocabulary, in nats."""
        return self._measured("entropy")

    @property
    def step(self) -> int:
        """The number of the forward, from 1."""
        self._rule.reads_step = True
        return self._step

    def _measured(self, measure: Measure) -> Floats:
        self._rule.measures.add(measure)
        values = getattr(self._scores, measure)
        if values is None:
            raise LacksMeasure(measure)
        return np.array(values)


def top_k(block: Block, k: Count, by: Sureness = "confidence") -> NDArray[Any]:
    """The k surest."""
    doubt = block.entropy if by == "entropy" else -getattr(block, by)
    return np.argsort(doubt, kind="stable")[:k]


def factor(block: Block, f: Positive) -> NDArray[Any]:
    """Fast-dLLM's: the n most confident, for the largest n with (n + 1)(1 - the n-th confidence) < f."""
    order = np.argsort(-block.confidence, kind="stable")
    n = np.arange(1, len(order) + 1)
    # The product grows with n, so those that pass are the first.
    return order[(n + 1) * (1 - block.confidence[order]) < f]


def margin(block: Block, tau: Share) -> NDArray[Any]:
    return block.margin > tau


def entropy(block: Block, tau: NonNegative) -> NDArray[Any]:
    """As in d3LLM."""
    return block.entropy < tau


def entropy_bound(block: Block, gamma: NonNegative) -> NDArray[Any]:
    """EB-Sampler's: the longest run, by rising entropy, whose sum less its largest is at most gamma."""
    order = np.argsort(block.entropy, kind="stable")
    sum_before = np.concatenate(([0.0], block.entropy[order].cumsum()[:-1]))
    return order[sum_before <= gamma]


THRESHOLD = "threshold"
BUILT_IN: dict[str, Callable[..., Any]] = {
    function.__name__: function for function in (top_k, factor, margin, entropy, entropy_bound)
}
"""Besides `THRESHOLD`. A function's annotations say which `rule_args` it takes."""
