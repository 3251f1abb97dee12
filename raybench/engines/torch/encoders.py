"""Masked LMs, run by transformers' own classes."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from raybench.engines.decoding.tree import Node
from raybench.engines.torch.checkpoint import Checkpoint
from raybench.errors import ConfigError


class Encoder:
    cache_bytes = 0

    def __init__(self, checkpoint: Checkpoint) -> None:
        try:
            config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
            architecture = transformers.MODEL_FOR_MASKED_LM_MAPPING[type(config)]
        except (KeyError, ValueError):
            kind = checkpoint.config.get("model_type")
            raise ConfigError(f"{checkpoint.folder}: transformers has no masked LM of type {kind!r}.") from None
        model, report = architecture.from_pretrained(
            None,
            config=config,
            state_dict={name: checkpoint.take(name) for name in list(checkpoint.untaken())},
            ignore_mismatched_sizes=True,  # so that they are reported below, by name
            output_loading_info=True,
        )
        if lacking := [*sorted(report["missing_keys"]), *sorted(report["mismatched_keys"])]:
            raise ConfigError(f"{checkpoint.folder} has no fitting weight {lacking[0]!r}. Check model_path.")
        self._model = model.to(checkpoint.device, checkpoint.dtype).eval()
        self.vocab_size: int = config.vocab_size
        # RoBERTa and its kin count positions from the padding id on.
        positions = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
        unused = getattr(positions, "padding_idx", None)
        self.max_length: int = config.max_position_embeddings - (0 if unused is None else unused + 1)

    def forward(self, nodes: Sequence[Node]) -> Tensor:
        """The features are the logits themselves. Texts of one length run together, so nothing is padded."""
        by_length: dict[int, list[Node]] = {}
        for node in nodes:
            by_length.setdefault(len(node.tokens), []).append(node)
        logits: dict[Node, Tensor] = {}
        for group in by_length.values():
            logits.update(zip(group, self._at_masks(group).split([len(node.masks) for node in group]), strict=True))
        return torch.cat([logits[node] for node in nodes])

    def logits(self, features: Tensor) -> Tensor:
        return features

    def limit_cache(self, tokens: int) -> None:
        """It has no cache."""

    def release(self, node: Node) -> None:
        """It has no cache."""

    def _at_masks(self, nodes: list[Node]) -> Tensor:
        texts = [index for index, node in enumerate(nodes) for _ in node.masks]
        positions = [position for node in nodes for position in node.masks]

        def keep_masks(_module: Any, _inputs: Any, output: Any) -> None:
            # The head that follows is the widest layer, and treats each position alone.
            output.last_hidden_state = output.last_hidden_state[texts, positions][None]

        with self._model.base_model.register_forward_hook(keep_masks):
            return self._model(torch.tensor([node.tokens for node in nodes], device=self._model.device)).logits[0]
