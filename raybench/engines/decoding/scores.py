"""What a forward says about some masks."""

from dataclasses import dataclass
from typing import Literal

Measure = Literal["margin", "entropy"]
"""What an executor works out only when it is asked to."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How logits become candidates and confidences."""

    temperature: float = 0.0
    """Above 0 candidates are drawn."""
    top_p: float = 1.0
    tempers_confidence: bool = True
    """False if the temperature changes only which candidate is drawn, as in LLaDA's own sampler."""
    prefers_high_ids: bool = True
    """On a tie, Diffulex takes the highest id, and the models' own samplers the lowest."""


@dataclass(slots=True)
class Scores:
    """Each list has one entry for each mask, from the left."""

    token: list[int]
    """The candidate."""
    confidence: list[float]
    """The candidate's probability."""
    margin: list[float] | None = None
    """The candidate's probability, less that of the likeliest other token."""
    entropy: list[float] | None = None
    """In nats."""

    def __getitem__(self, part: slice) -> "Scores":
        return Scores(
            token=self.token[part],
            confidence=self.confidence[part],
            margin=None if self.margin is None else self.margin[part],
            entropy=None if self.entropy is None else self.entropy[part],
        )

    def __add__(self, other: "Scores") -> "Scores":
        return Scores(
            token=self.token + other.token,
            confidence=self.confidence + other.confidence,
            margin=None if self.margin is None or other.margin is None else self.margin + other.margin,
            entropy=None if self.entropy is None or other.entropy is None else self.entropy + other.entropy,
        )
