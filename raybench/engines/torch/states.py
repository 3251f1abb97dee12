"""What passes between a request and the model."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

Score = tuple[int, float]
"""The candidate token for a mask, and the confidence in it."""


@dataclass(frozen=True, slots=True)
class Segment:
    """The cached keys and values of consecutive blocks. It never changes, so requests can hold the same one."""

    layers: "list[Tensor]"
    """For each layer, [tokens, key heads then value heads, head size]."""
    last_row: "Tensor"
    """The last token's features, from which a shifted model predicts the token after it."""


@dataclass(frozen=True, slots=True)
class State:
    """The input of one forward."""

    key: Hashable
    """Equal for two states of one document only if their forwards have the same result."""
    tokens: Sequence[int]
    masks: Sequence[int]
    """The positions whose features are wanted, counted from the start of the prompt."""
    # The rest is for decoders.
    start: int = 0
    """The position of `tokens[0]`. All before it is in `cache`."""
    cache: Sequence[Segment] = ()
    keep: int = 0
    """How many of `tokens` to cache."""
    block: int = 0
    whole_prompt: int = 0
    """In d2f's prefill the prompt's length: these positions see each other and nothing else."""


@dataclass(slots=True)
class Result:
    """The output of one forward. A mask is projected onto the vocabulary only once a request asks for it."""

    features: "Tensor"
    """A row for each of the state's masks."""
    segment: Segment | None = None
    greedy: list[Score] = field(default_factory=list)
    """The scores of the first rows, as far as they have been worked out."""

    @property
    def nbytes(self) -> int:
        held = [*self.segment.layers, self.segment.last_row] if self.segment else []
        return sum(tensor.nbytes for tensor in (self.features, *held))


class Model(Protocol):
    max_length: int
    vocab_size: int

    def forward(self, states: Sequence[State]) -> list[Result]: ...

    def logits(self, features: "Tensor") -> "Tensor": ...
