"""A case's settings, in the form in which a walk reads them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from raybench.config.settings import Settings
from raybench.engines.decoding.acceptance import Rule
from raybench.engines.decoding.families import family_of, threshold_of
from raybench.engines.decoding.function_rules import rule_of
from raybench.engines.decoding.rounding import LEAST_TOLERANCE
from raybench.engines.protocol import Request


@dataclass(frozen=True)
class Conventions:
    """A model's special tokens, and the arithmetic of the executor that runs it."""

    mask: int
    eos: int | None
    tolerance: float = LEAST_TOLERANCE
    """How far rounding can move a confidence."""

    def rounded(self, threshold: float) -> float:
        """A threshold as it is compared with confidences."""
        return threshold

    def surest(self, confidences: Sequence[float]) -> int:
        """The index of the mask that is forced when none is accepted."""
        return confidences.index(max(confidences))


@dataclass(frozen=True, slots=True)
class Policy:
    block: int
    buffer: int
    add: int
    """How many tokens of a block must be filled before the next one opens."""
    semi: int
    """How many must be filled before the next one has to accept a token."""
    threshold: float
    """`accept_threshold`, as the executor compares it."""
    rule: Rule

    @classmethod
    def of(cls, request: Request, conventions: Conventions) -> "Policy":
        settings = request.settings
        threshold = conventions.rounded(threshold_of(settings))
        add, semi = filled_counts(settings)
        return cls(
            block=settings["block_size"],
            buffer=settings["buffer_size"],
            add=add,
            semi=semi,
            threshold=threshold,
            rule=rule_of(request, threshold),
        )

    def opens_block(self, open_blocks: int, last_filled: int, *, has_ended: bool) -> bool:
        """Whether one more block joins a window that has some. `has_ended` says that an end token was accepted."""
        return open_blocks < self.buffer and last_filled >= self.add and not has_ended


def filled_counts(settings: Settings) -> tuple[int, int]:
    """`Policy.add` and `Policy.semi`."""
    block = settings["block_size"]
    add = block if settings["token_stability_threshold"] > 0 else tokens_for(settings["add_block_threshold"], block)
    waits = family_of(settings).waits_for_previous_block
    return add, tokens_for(settings["semi_complete_threshold"], block) if waits else 0


def tokens_for(threshold: float, block: int) -> int:
    """The least k with k / block >= threshold, which is Diffulex's test. In floats, ceil(0.28 x 25) is one more."""
    count = max(math.ceil(threshold * block) - 1, 0)
    while count / block < threshold:
        count += 1
    return count
