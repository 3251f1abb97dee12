"""What a rule's function is given, and what it may return."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raybench.engines.decoding.history import History
from raybench.engines.decoding.scores import Measure, Scores

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]


class LacksMeasure(BaseException):
    """A rule asked for what has not been worked out. It is no `Exception`, so that the rule cannot swallow it."""


@dataclass(frozen=True)
class Choice:
    """What a rule returns to hide some of the block's tokens again.

    >>> def my_rule(block: Block) -> Choice:
    ...     return Choice(block.confidence > 0.9, remask=block.filled.position[block.filled.confidence < 0.3])
    """

    accept: Any
    """A boolean for each mask, or indices of masks."""
    remask: Any = ()
    """Values of `block.filled.position`, or a boolean for each of them."""


@dataclass(frozen=True)
class Filled:
    """A block's accepted tokens, from the left."""

    position: Integers
    token: Integers
    confidence: Floats
    """At the forward that accepted it."""


class Block:
    """What an acceptance rule sees of one open block. Each array has one entry for each mask, from the left.

    >>> def my_rule(block: Block, tau: float) -> numpy.ndarray:
    ...     return block.margin > tau
    """

    def __init__(self, scores: Scores, masks: Sequence[int], places: range, history: History) -> None:
        self.is_personal = False
        """Whether the rule has read anything that another sample at this same block may have otherwise."""
        self._scores = scores
        self._masks = masks
        self._places = places
        self._history = history

    @cached_property
    def position(self) -> Integers:
        """The mask's place in the answer, from 0."""
        return np.array(self._masks)

    @cached_property
    def token(self) -> Integers:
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
        return self._personal().forward

    @property
    def memory(self) -> dict[Any, Any]:
        """This sample's own. It starts empty, and lasts across forwards and blocks."""
        return self._personal().memory

    @property
    def random(self) -> np.random.Generator:
        """This sample's own, seeded by `seed`, the prompt and the repeat."""
        return self._personal().random

    @cached_property
    def filled(self) -> Filled:
        """The tokens that the block has accepted so far."""
        standing = self._personal().standing()
        places = [place for place in self._places if place in standing]
        return Filled(
            position=np.array(places, np.int64),
            token=np.array([standing[place].token for place in places], np.int64),
            confidence=np.array([standing[place].confidence for place in places], np.float64),
        )

    def _personal(self) -> History:
        self.is_personal = True
        return self._history

    def _measured(self, measure: Measure) -> Floats:
        values = getattr(self._scores, measure)
        if values is None:
            raise LacksMeasure(measure)
        return np.array(values)
