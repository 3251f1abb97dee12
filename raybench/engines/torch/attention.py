"""Attention over a tree of blocks: each node sees its ancestors' keys and values, and its own."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from raybench.engines.decoding.tree import Node


@dataclass(slots=True)
class NodeCache:
    layers: list[Tensor] = field(default_factory=list)
    """For each layer, [tokens, key heads then value heads, head size]."""
    last_row: Tensor | None = None
    """The last token's features, from which a shifted model predicts the token after it."""


class Batch:
    """Nodes laid end to end. Nothing is padded: only attention needs shapes, and it runs once for each."""

    def __init__(self, nodes: Sequence[Node], device: torch.device) -> None:
        shapes: dict[tuple[int, ...], list[Node]] = {}
        for node in nodes:
            node.cache = NodeCache()
            shapes.setdefault((node.start, node.end, node.tree.block, _whole_prompt(node)), []).append(node)
        self._groups = [(group, _visible(group[0], device)) for group in shapes.values()]
        self._layer = 0
        self.offsets: dict[Node, int] = {}
        """The row of each node's first token."""
        tokens: list[int] = []
        positions: list[int] = []
        for group in shapes.values():
            for node in group:
                self.offsets[node] = len(tokens)
                tokens += node.tokens
                positions += range(node.start, node.end)
        self.tokens, self.positions = torch.tensor([tokens, positions], device=device)

    def attend(self, query: Tensor, key_value: Tensor) -> Tensor:
        """The next layer's attention. All keys and values are stored first, so a node can be beside its parent."""
        for node, offset in self.offsets.items():
            node.cache.layers.append(key_value[offset : offset + len(node.tokens)].clone())
        attended = torch.empty_like(query)
        for group, visible in self._groups:
            rows = slice(self.offsets[group[0]], self.offsets[group[-1]] + len(group[0].tokens))
            seen = torch.cat([piece for node in group for piece in _seen(node, self._layer)])
            attended[rows] = _attend(len(group), query[rows], seen, visible)
        self._layer += 1
        return attended


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embedding, in the half-split form."""
    first, second = heads.chunk(2, -1)
    return (heads * cos + torch.cat((-second, first), -1) * sin).to(heads.dtype)


def _seen(node: Node, layer: int) -> list[Tensor]:
    """The keys and values up to the node's end, in order."""
    pieces, end = [], node.end
    for each in node.lineage():
        whole = each.cache.layers[layer]
        pieces.append(whole if each.end == end else whole[: end - each.start])
        end = each.start
    return pieces[::-1]


def _attend(count: int, query: Tensor, key_value: Tensor, visible: Tensor | None) -> Tensor:
    key, value = key_value.unflatten(0, (count, -1)).transpose(1, 2).chunk(2, 1)
    # Query heads that share a key head attend as one longer sequence, so the cache is not copied for each.
    sharing = query.shape[1] // key.shape[1]
    folded = query.unflatten(0, (count, -1)).transpose(1, 2).reshape(count, key.shape[1], -1, query.shape[2])
    mask = None if visible is None else visible.repeat(sharing, 1)
    context = functional.scaled_dot_product_attention(folded, key, value, mask)
    return context.reshape(count, query.shape[1], -1, query.shape[2]).transpose(1, 2).flatten(0, 1)


def _whole_prompt(node: Node) -> int:
    """How many of the node's first positions see each other and nothing else."""
    return node.tree.prompt_length if node.parent is None and node.tree.whole_prompt else 0


def _visible(node: Node, device: torch.device) -> Tensor | None:
    """Which keys each of a prompt's queries sees. None for a single block, which sees all up to its end."""
    if node.parent is not None:
        return None
    positions = torch.arange(node.end, device=device)
    ends = (positions // node.tree.block + 1) * node.tree.block
    ends[: _whole_prompt(node)] = _whole_prompt(node)
    return positions < ends[:, None]
