"""Attention for a batch of nodes: each sees its own keys and values, and its ancestors'.

All indices are worked out once for the batch. A layer then makes the same few calls however many nodes there are.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from raybench.engines.decoding.tree import Node
from raybench.engines.torch.kv_cache import Indices, on_device

_GATHERED_BYTES = 2**29
"""The most that one call copies out of the pool, unless a single node sees more."""
_GATHERED_BYTES_ON_A_CPU = 2**21
"""There, what was gathered should still be in the processor's cache when it is read."""


class Queries(NamedTuple):
    """The positions of a node that attend."""

    node: Node
    positions: Indices
    first_row: int


class _Group(NamedTuple):
    """Nodes that attend in one call, padded to the most queries and the most keys among them."""

    nodes: int
    rows: Tensor
    slots: Tensor
    bias: Tensor | None


class Attention:
    """`positions` has those that attend of each node. The rows of queries and results follow that order."""

    def __init__(
        self,
        nodes: Sequence[Node],
        positions: Sequence[Indices],
        heads: int,
        pool: Tensor,
        head_size: int,
    ) -> None:
        self._key_heads, self._head_size = pool.shape[1] // (2 * head_size), head_size
        self._sharing = heads // self._key_heads
        starts = np.cumsum([0, *map(len, positions)]).tolist()
        self._groups = []
        places = np.empty((starts[-1], self._key_heads), np.int64)
        heads_apart, done = np.arange(self._key_heads), 0
        for members in _alike([Queries(*each) for each in zip(nodes, positions, starts, strict=False)], pool):
            counts = np.array([len(member.positions) for member in members])
            width = counts.max()
            # Padding repeats a node's last query.
            firsts = np.array([member.first_row for member in members])
            rows = firsts[:, None] + np.minimum(np.arange(width), counts[:, None] - 1)
            by_head = rows[:, None] * self._key_heads + heads_apart[:, None]
            places.ravel()[by_head.ravel()] = np.arange(done, done + by_head.size)
            done += by_head.size
            self._groups.append(_Group(len(members), on_device(by_head.ravel(), pool), *self._keys(members, pool)))
        self._places = on_device(places.ravel(), pool)

    def __call__(self, query: Tensor, pool: Tensor) -> Tensor:
        """The batch's keys and values are in the pool already, so a node can be in the same batch as its parent."""
        if not self._groups:
            return query.flatten(1)
        # Query heads that share a key head attend as one longer sequence, so the cache is not copied for each.
        query, results = query.reshape(-1, self._sharing * self._head_size), []
        for count, rows, slots, bias in self._groups:
            folded = query.index_select(0, rows).view(count, self._key_heads, -1, self._head_size)
            seen = pool.index_select(0, slots).view(count, -1, 2 * self._key_heads, self._head_size)
            key, value = seen.transpose(1, 2).chunk(2, 1)
            context = functional.scaled_dot_product_attention(folded, key, value, bias)
            results.append(context.reshape(-1, query.shape[1]))
        joined = results[0] if len(results) == 1 else torch.cat(results)
        return joined.index_select(0, self._places).view(-1, self._key_heads * query.shape[1])

    def _keys(self, members: list[Queries], pool: Tensor) -> tuple[Tensor, Tensor | None]:
        """The slots that the nodes see, and what hides those that a query does not."""
        lengths = np.array([len(member.node.cache.seen) for member in members])
        # Padding repeats a slot that has been written. Any other may hold a NaN, which no mask would hide.
        slots = np.full((len(members), lengths.max()), members[0].node.cache.seen[0])
        for padded, member in zip(slots, members, strict=True):
            padded[: len(member.node.cache.seen)] = member.node.cache.seen
        if _is_causal(members[0].node):
            width = max(len(member.positions) for member in members)
            limits = np.stack([_limits(member, width) for member in members]).repeat(self._sharing, 1)
        elif lengths.min() < lengths.max():
            limits = lengths[:, None]
        else:
            return on_device(slots.ravel(), pool), None
        is_hidden = torch.arange(slots.shape[1], device=pool.device) >= on_device(limits, pool)[:, None, :, None]
        return on_device(slots.ravel(), pool), pool.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -torch.inf)


def _alike(queries: list[Queries], pool: Tensor) -> Iterator[list[Queries]]:
    """Groups in which no node is twice as long as another."""
    kinds: dict[tuple[int, bool], list[Queries]] = {}
    for each in queries:
        if len(each.positions):
            kinds.setdefault(((len(each.node.tokens) - 1).bit_length(), _is_causal(each.node)), []).append(each)
    most_bytes = _GATHERED_BYTES_ON_A_CPU if pool.device.type == "cpu" else _GATHERED_BYTES
    for members in kinds.values():
        members.sort(key=lambda member: len(member.node.cache.seen))
        step = max(most_bytes // (len(members[-1].node.cache.seen) * pool.shape[1] * pool.element_size()), 1)
        yield from (members[start : start + step] for start in range(0, len(members), step))


def _is_causal(node: Node) -> bool:
    """Only a prompt of several blocks has queries that do not see all of its keys."""
    return node.parent is None and node.tree.block > 0


def _limits(queries: Queries, width: int) -> Indices:
    """How many keys each query of a prompt sees, padded as the queries are."""
    tree, positions = queries.node.tree, queries.positions
    limits = (positions // tree.block + 1) * tree.block
    if tree.whole_prompt:
        limits[positions < tree.prompt_length] = tree.prompt_length
    return np.pad(limits, (0, width - len(limits)), "edge")
