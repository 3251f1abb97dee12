"""Which of a block's candidates to accept: the interface of a rule, and the built-in rules."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raybench.config.schema import Count, NonNegative, Positive, Share
from raybench.engines.decoding.block import Block
from raybench.engines.decoding.history import History
from raybench.engines.decoding.scores import Measure, Scores
from raybench.errors import RunError

Sureness = Literal["confidence", "margin", "entropy"]


class RuleError(RunError):
    """A user's rule raised, returned nonsense or cannot be trusted. Only the requests that use it fail."""


class Verdict(NamedTuple):
    accepted: Sequence[int]
    """The indices of the masks to fill, in order."""
    hidden: Sequence[int] = ()
    """The places in the answer to hide again."""
    is_personal: bool = False
    """Whether it may not hold for another sample that reaches the same block."""


class Rule(ABC):
    """Cases that hold the same object share its decisions, so equal rules are made only once."""

    def __init__(self) -> None:
        self.measures: set[Measure] = set()
        """What it has been seen to read, besides tokens and confidences."""

    @abstractmethod
    def choose(self, scores: Scores, masks: Sequence[int], places: range, history: History) -> Verdict:
        """For one block. `masks` are places in the answer, and `places` has all of the block's that may be hidden."""

    def check(self) -> None:
        """Raise `RuleError` if its decisions so far cannot be trusted. Called before a sample is given out."""
        return None


class Threshold(Rule):
    """The default, which needs no arrays."""

    def __init__(self, level: float) -> None:
        super().__init__()
        self.level = level

    def choose(self, scores: Scores, masks: Sequence[int], places: range, history: History) -> Verdict:
        return Verdict([index for index, confidence in enumerate(scores.confidence) if confidence > self.level])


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
