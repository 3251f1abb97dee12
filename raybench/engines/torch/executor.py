"""Computes the decoder's nodes with one of transformers' models."""

from collections.abc import Iterator, Sequence
from typing import Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from raybench.engines import logits
from raybench.engines.decoding.decoder import Executor
from raybench.engines.decoding.replica import Limits
from raybench.engines.decoding.scores import Sampling, Scores
from raybench.engines.decoding.tree import Node, Tree
from raybench.engines.torch.tokenizer import Tokenizer


class Network(Protocol):
    max_length: int
    vocab_size: int
    cache_bytes: int
    """For each token."""

    def forward(self, nodes: Sequence[Node]) -> Tensor:
        """A row of features for each mask of the nodes that have no scores. A model with a cache sets the nodes'."""

    def logits(self, features: Tensor) -> Tensor: ...

    def limit_cache(self, tokens: int) -> None:
        """The cache will never be asked to hold more."""

    def release(self, node: Node) -> None: ...


class TorchExecutor(Executor):
    def __init__(self, model: Network, tokenizer: Tokenizer, device: torch.device, limits: Limits) -> None:
        self.limits = limits
        model.limit_cache(int(limits.cache_rows))
        self._model = model
        self._tokenizer = tokenizer
        self._device = device
        self._generators: WeakKeyDictionary[Tree, torch.Generator] = WeakKeyDictionary()

    def run(self, batches: Sequence[Sequence[Node]]) -> None:
        groups: dict[Sampling, list[Node]] = {}
        for node in batches[0]:
            groups.setdefault(node.tree.sampling, []).append(node)
        unscored = {sampling: [node for node in nodes if node.scores is None] for sampling, nodes in groups.items()}
        with torch.inference_mode():
            features = self._model.forward([node for nodes in groups.values() for node in nodes])
            parts = features.split([sum(len(node.masks) for node in nodes) for nodes in unscored.values()])
            for (sampling, nodes), part in zip(unscored.items(), parts, strict=True):
                scores, offset = logits.joined(list(self._score(nodes, part, sampling))), 0
                for node in nodes:
                    node.scores = scores[offset : offset + len(node.masks)]
                    offset += len(node.masks)

    def release(self, node: Node) -> None:
        self._model.release(node)

    def _score(self, nodes: list[Node], features: Tensor, sampling: Sampling) -> Iterator[Scores]:
        if not len(features):
            return
        measures = set().union(*(node.tree.measures for node in nodes))
        if not sampling.temperature:
            for piece in logits.in_pieces(features, self._model.vocab_size):
                yield logits.greedy(self._logits(piece), sampling, measures)
            return
        for rows_of in _whole_trees(nodes, logits.rows_at_once(self._model.vocab_size)):
            count = sum(rows_of.values())
            piece, features = self._logits(features[:count]), features[count:]
            # Each tree has a generator of its own, so no batch changes what it draws.
            noise = torch.empty_like(piece)
            for tree, rows in zip(rows_of, noise.split(list(rows_of.values())), strict=True):
                rows.exponential_(generator=self._generator(tree))
            yield logits.drawn(piece, noise, sampling, measures)

    def _generator(self, tree: Tree) -> torch.Generator:
        if tree not in self._generators:
            self._generators[tree] = torch.Generator(self._device).manual_seed(tree.seed % 2**63)
        return self._generators[tree]

    def _logits(self, features: Tensor) -> Tensor:
        tokenizer = self._tokenizer
        return logits.forbid(self._model.logits(features).float(), mask=tokenizer.mask, tokenizer_size=tokenizer.size)


def _whole_trees(nodes: list[Node], most_rows: int) -> Iterator[dict[Tree, int]]:
    """Pieces of about `most_rows` masks, as the count that each tree has in them. A tree's nodes lie together."""
    piece: dict[Tree, int] = {}
    rows = 0
    for node in nodes:
        if node.tree not in piece and rows >= most_rows:
            yield piece
            piece, rows = {}, 0
        if node.masks:
            piece[node.tree] = piece.get(node.tree, 0) + len(node.masks)
            rows += len(node.masks)
    if piece:
        yield piece
