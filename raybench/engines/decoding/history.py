"""What one sample has been through, and what it keeps for its rule."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from raybench.engines.decoding.rounding import Acceptance
from raybench.engines.decoding.tree import Node


class Decision(NamedTuple):
    """What one forward accepted of a node's masks."""

    forward: int
    """Counted from 1."""
    node: Node
    accepted: Sequence[int]
    """Indices into the node's masks and scores."""
    hidden: Sequence[int] = ()
    """The places in the answer that became masks again."""


class History:
    """`place_of` gives the place in the answer of a node's position."""

    def __init__(self, seed: int, place_of: Callable[[int], int]) -> None:
        self.forward = 0
        """The number of the one that is being decided."""
        self.decisions: list[Decision] = []
        self.memory: dict[Any, Any] = {}
        self.has_hidden = False
        self._seed = seed
        self._place_of = place_of
        self._standing: dict[int, Acceptance] = {}
        self._read = 0

    @cached_property
    def random(self) -> np.random.Generator:
        return np.random.default_rng(self._seed % 2**64)

    @property
    def has_drawn(self) -> bool:
        return "random" in vars(self)

    def twin(self) -> "History":
        """One whose memory and generator can be used without changing this one's."""
        twin = copy.copy(self)
        twin.memory, twin._standing = copy.deepcopy(self.memory), dict(self._standing)
        if self.has_drawn:
            twin.random = copy.deepcopy(self.random)
        return twin

    def standing(self) -> dict[int, Acceptance]:
        """By place, the last acceptance of each token that has not been hidden since."""
        for forward, node, accepted, hidden in self.decisions[self._read :]:
            assert node.scores is not None
            for index in accepted:
                acceptance = Acceptance(forward, node.scores.token[index], node.scores.confidence[index])
                self._standing[self._place_of(node.masks[index])] = acceptance
            for place in hidden:
                del self._standing[place]
        self._read = len(self.decisions)
        return self._standing
