"""One pool of keys and values for all nodes, so that a layer reads and writes a whole batch's in one call each."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raybench.engines.decoding.tree import Node

Indices = NDArray[np.int64]


@dataclass(slots=True)
class Slots:
    """A node's places in the pool."""

    written: Indices
    """One for each of its tokens."""
    seen: Indices
    """One for each position of its text: its own, and its ancestors' wherever it has no token."""


class SlotPool:
    """Tensors with one row for each slot. They grow on demand, and never beyond `most_slots`."""

    def __init__(self, widths: list[int], like: Tensor) -> None:
        self.tensors = [like.new_empty(0, width) for width in widths]
        self.slot_bytes = sum(widths) * like.element_size()
        self.most_slots = 2**62
        self._free = np.empty(0, np.int64)
        self._free_count = 0

    def allot(self, node: Node) -> None:
        """Set its `cache`. Its parent must have one."""
        count = len(node.tokens)
        if count > self._free_count:
            self._grow(count - self._free_count)
        self._free_count -= count
        seen = written = self._free[self._free_count : self._free_count + count].copy()
        if node.parent is not None:
            around = node.parent.cache.seen
            seen = np.concatenate((around[: node.start], written, around[node.end :]))
        node.cache = Slots(written, seen)

    def release(self, node: Node) -> None:
        slots = node.cache.written
        self._free[self._free_count : self._free_count + len(slots)] = slots
        self._free_count += len(slots)

    def _grow(self, lacking: int) -> None:
        size = len(self._free)
        new_size = max(min(2 * size, self.most_slots), size + lacking)
        # One tensor at a time, so that the pool is never held twice.
        for index, old in enumerate(self.tensors):
            self.tensors[index] = old.new_empty(new_size, old.shape[1])
            self.tensors[index][:size] = old
        free = np.empty(new_size, np.int64)
        count = new_size - size + self._free_count
        free[:count] = np.concatenate((np.arange(size, new_size), self._free[: self._free_count]))
        self._free, self._free_count = free, count


def on_device(indices: Indices, like: Tensor) -> Tensor:
    return torch.as_tensor(indices, device=like.device)
