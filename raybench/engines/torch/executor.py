"""Computes the decoder's nodes with one of transformers' models."""

from collections.abc import Sequence
from typing import Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from raybench.config.settings import Settings
from raybench.engines import logits
from raybench.engines.decoding.decoder import Executor
from raybench.engines.decoding.replica import Limits
from raybench.engines.decoding.scores import Scores
from raybench.engines.decoding.tree import Node, Tree
from raybench.engines.torch.tokenizer import Tokenizer

# A CPU is no faster per token in larger batches, and longer steps would hold answers back.
_CPU_BATCH_ROWS = 1024


class Model(Protocol):
    max_length: int
    vocab_size: int
    cache_bytes: int
    """For each token."""

    def forward(self, nodes: Sequence[Node]) -> list[Tensor]:
        """For each node, a row of features for each of its masks. A model that has a cache sets the node's."""

    def logits(self, features: Tensor) -> Tensor: ...


class TorchExecutor(Executor):
    def __init__(
        self, model: Model, tokenizer: Tokenizer, device: torch.device, settings: Settings, spare_bytes: int
    ) -> None:
        rows = settings["max_num_batched_tokens"]
        self.limits = Limits(
            batch_nodes=settings["max_num_reqs"],
            batch_rows=min(rows, _CPU_BATCH_ROWS) if device.type == "cpu" else rows,
            spare_rows=spare_bytes / max(model.cache_bytes, 1),
        )
        self._model = model
        self._tokenizer = tokenizer
        self._device = device
        self._generators: WeakKeyDictionary[Tree, torch.Generator] = WeakKeyDictionary()

    def run(self, batches: Sequence[Sequence[Node]]) -> None:
        (nodes,) = batches
        # Greedy nodes are scored all at once. A tree that draws has a generator of its own, so no batch changes it.
        groups: dict[Tree | None, dict[Node, Tensor]] = {}
        with torch.inference_mode():
            for node, features in zip(nodes, self._model.forward(nodes), strict=True):
                if node.scores is None:
                    groups.setdefault(node.tree if node.tree.temperature else None, {})[node] = features
            for drawing, group in groups.items():
                scores, offset = self._score(group, drawing), 0
                for node in group:
                    node.scores = scores[offset : offset + len(node.masks)]
                    offset += len(node.masks)

    def _score(self, group: dict[Node, Tensor], drawing: Tree | None) -> Scores:
        features = torch.cat(list(group.values()))
        if not len(features):
            return Scores([], [])
        measures = set().union(*(node.tree.measures for node in group))
        pieces = map(self._logits, logits.in_pieces(features, self._model.vocab_size))
        if drawing is None:
            return logits.joined([logits.greedy(piece, measures) for piece in pieces])
        if drawing not in self._generators:
            self._generators[drawing] = torch.Generator(self._device).manual_seed(drawing.seed % 2**63)
        return logits.drawn(torch.cat(list(pieces)), drawing.temperature, self._generators[drawing], measures)

    def _logits(self, features: Tensor) -> Tensor:
        tokenizer = self._tokenizer
        return logits.forbid(self._model.logits(features).float(), mask=tokenizer.mask, tokenizer_size=tokenizer.size)
