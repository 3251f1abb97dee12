"""Which of a block's candidates to accept."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache

from raybench.engines.decoding.scores import Measure, Scores


class Rule(ABC):
    """Cases that hold the same object share its decisions, so equal rules are made only once."""

    def __init__(self, *measures: Measure) -> None:
        self.measures = set(measures)
        """What it reads besides tokens and confidences."""

    @abstractmethod
    def choose(self, scores: Scores) -> Sequence[int]:
        """The indices of the masks to fill."""


class Threshold(Rule):
    def __init__(self, level: float) -> None:
        super().__init__()
        self.level = level

    def choose(self, scores: Scores) -> Sequence[int]:
        return [index for index, confidence in enumerate(scores.confidence) if confidence > self.level]


@cache
def threshold(level: float) -> Threshold:
    return Threshold(level)
