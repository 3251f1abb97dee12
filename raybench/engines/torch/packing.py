"""States laid end to end. Nothing is padded: only attention needs shapes, and it runs once for each."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from raybench.engines.torch.states import State


@dataclass(frozen=True)
class Group:
    """States of one shape, which lie side by side."""

    states: list[State]
    rows: slice
    length: int


class Packed:
    def __init__(self, states: Sequence[State], shape: Callable[[State], Hashable], device: torch.device) -> None:
        shapes: dict[Hashable, list[int]] = {}
        for index, state in enumerate(states):
            shapes.setdefault(shape(state), []).append(index)
        self.groups: list[Group] = []
        self.offsets = [0] * len(states)
        """The row of each state's first token."""
        tokens: list[int] = []
        positions: list[int] = []
        for indices in shapes.values():
            begin = len(tokens)
            for index in indices:
                state = states[index]
                self.offsets[index] = len(tokens)
                tokens += state.tokens
                positions += range(state.start, state.start + len(state.tokens))
            members = [states[index] for index in indices]
            self.groups.append(Group(members, slice(begin, len(tokens)), len(members[0].tokens)))
        self.tokens, self.positions = torch.tensor([tokens, positions], device=device)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embedding, in the half-split form."""
    first, second = heads.chunk(2, -1)
    return (heads * cos + torch.cat((-second, first), -1) * sin).to(heads.dtype)
