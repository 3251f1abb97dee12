"""The dense diffusion models, on transformers' Qwen2, Llama and Qwen3 layers.

Those say which weights there are, and of what shape. The forward is raybench's own, since its cache is a tree.
"""

import importlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional

from raybench.engines.decoding.families import FAMILIES
from raybench.engines.decoding.tree import Node
from raybench.engines.torch.attention import Attention
from raybench.engines.torch.checkpoint import Checkpoint
from raybench.engines.torch.kv_cache import Indices, SlotPool, on_device
from raybench.engines.torch.layer import Layer
from raybench.errors import ConfigError

_LLADA_WEIGHTS = {
    "model.embed_tokens": "model.transformer.wte",
    "model.norm": "model.transformer.ln_f",
    "model.layers": "model.transformer.blocks",
    "lm_head": "model.transformer.ff_out",
    "self_attn.o_proj": "attn_out",
    "self_attn.": "",
    "post_attention_layernorm": "ff_norm",
    "input_layernorm": "attn_norm",
    "mlp.gate_proj": "ff_proj",
    "mlp.down_proj": "ff_out",
    "mlp.": "",
}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")


class BlockModel:
    def __init__(self, checkpoint: Checkpoint, model_name: str) -> None:
        family = FAMILIES[model_name]
        architecture = str(family.layers)
        code = importlib.import_module(f"transformers.models.{architecture.lower()}.modeling_{architecture.lower()}")
        config = getattr(transformers, f"{architecture}Config")(**_config(checkpoint, model_name))
        renamed = _LLADA_WEIGHTS if model_name == "llada" else {}

        def stored(name: str) -> str:
            for ours, theirs in renamed.items():
                name = name.replace(ours, theirs)
            return name

        def filled(prefix: str, kind: str, *arguments: Any) -> Any:
            with torch.device("meta"):
                module = getattr(code, architecture + kind)(*arguments)
            weights = {}
            for name, empty in module.state_dict().items():
                weights[name] = weight = checkpoint.take(stored(f"{prefix}.{name}"))
                if weight.shape != empty.shape:
                    raise ConfigError(
                        f"{checkpoint.folder}: {stored(f'{prefix}.{name}')} has the shape {list(weight.shape)}, but "
                        f"config.json calls for {list(empty.shape)}. Check that the two belong together."
                    )
            module.load_state_dict(weights, assign=True)
            return module.eval().requires_grad_(False)

        self._layers = [
            Layer(filled(f"model.layers.{index}", "DecoderLayer", config, index), config)
            for index in range(config.num_hidden_layers)
        ]
        self._norm = filled("model.norm", "RMSNorm", config.hidden_size, config.rms_norm_eps)
        self._embedding = checkpoint.take(stored("model.embed_tokens.weight"))
        head = stored("lm_head.weight")
        self._head = self._embedding if config.tie_word_embeddings and head not in checkpoint else checkpoint.take(head)
        if unused := [name for name in checkpoint.untaken() if not name.endswith("inv_freq")]:
            raise ConfigError(
                f"{checkpoint.folder} has the weight {unused[0]!r}, unlike {model_name}. Check model_name."
            )
        self._rotary = getattr(code, f"{architecture}RotaryEmbedding")(config).to(checkpoint.device)
        self._heads, self._head_size = config.num_attention_heads, config.head_dim
        self._shift = int(family.is_shifted)
        self.max_length: int = config.max_position_embeddings
        self.vocab_size = len(self._head)
        widths = [2 * config.num_key_value_heads * config.head_dim] * config.num_hidden_layers
        if family.is_shifted:
            # A block's first mask is predicted from its parent's last row, so the final features are cached too.
            widths.append(config.hidden_size)
        self._pool = SlotPool(widths, self._embedding)
        self.cache_bytes = self._pool.slot_bytes

    def forward(self, nodes: Sequence[Node]) -> Tensor:
        for node in nodes:
            self._pool.allot(node)
        pools, like = self._pool.tensors, self._embedding
        positions = [np.arange(node.start, node.end) for node in nodes]
        slots = on_device(np.concatenate([node.cache.written for node in nodes]), like)
        tokens = np.fromiter(itertools.chain.from_iterable(node.tokens for node in nodes), np.int64)
        # The first argument only gives the dtype: Diffulex rotates in float32.
        angles = self._rotary(like[:1].float(), on_device(np.concatenate(positions), like)[None])
        cos, sin = (table[0, :, None] for table in angles)
        sin[..., : self._head_size // 2] *= -1
        attend = Attention(nodes, positions, self._heads, pools[0], self._head_size)

        hidden = like.index_select(0, on_device(tokens, like))
        for layer, pool in zip(self._layers, pools, strict=False):
            query, keys_and_values = layer.before_attention(hidden, cos, sin)
            pool.index_copy_(0, slots, keys_and_values)
            if layer is self._layers[-1]:
                # Beyond its keys and values, the last layer matters only for the rows that predict a mask.
                attend, rows = self._narrowed(nodes)
                hidden, query, slots = hidden[rows], query[rows], slots[rows]
            hidden = layer.after_attention(hidden, attend(query, pool))
        features: Tensor = self._norm(hidden)
        if not self._shift:
            return features
        before_masks = np.concatenate([node.cache.seen[_unscored(node) - 1] for node in nodes])
        return pools[-1].index_copy_(0, slots, features).index_select(0, on_device(before_masks, like))

    def logits(self, features: Tensor) -> Tensor:
        return functional.linear(features, self._head)

    def limit_cache(self, tokens: int) -> None:
        self._pool.most_slots = tokens

    def release(self, node: Node) -> None:
        self._pool.release(node)

    def _narrowed(self, nodes: Sequence[Node]) -> tuple[Attention, Tensor]:
        """The attention of only the rows that predict masks, and where those lie in the batch."""
        positions = [self._predicting(node) for node in nodes]
        offsets = itertools.accumulate((len(node.tokens) for node in nodes), initial=0)
        rows = [each + (offset - node.start) for node, each, offset in zip(nodes, positions, offsets, strict=False)]
        attend = Attention(nodes, positions, self._heads, self._pool.tensors[0], self._head_size)
        return attend, on_device(np.concatenate(rows), self._embedding)

    def _predicting(self, node: Node) -> Indices:
        """In a shifted model, the last position predicts the first of a block that may follow."""
        positions = _unscored(node) - self._shift
        return np.append(positions[positions >= node.start], node.end - 1) if self._shift else positions


def _unscored(node: Node) -> Indices:
    return np.array(node.masks if node.scores is None else (), np.int64)


def _config(checkpoint: Checkpoint, model_name: str) -> dict[str, Any]:
    """The arguments of transformers' config class."""
    defaults: dict[str, Any] = {"rms_norm_eps": 1e-5} if model_name == "llada" else {}
    config = defaults | checkpoint.config
    if missing := [name for name in _SIZES if name not in config]:
        raise ConfigError(
            f"{checkpoint.folder} is neither a masked LM nor a {model_name} model: its config.json has no "
            f"{missing[0]}. Check model_path and model_name."
        )
    rope = dict(config.get("rope_parameters") or config.get("rope_scaling") or {})
    rope.pop("rope_theta", None)
    heads = config["num_attention_heads"]
    arguments = {name: config[name] for name in (*_SIZES, "hidden_act", "rms_norm_eps") if name in config} | {
        "num_key_value_heads": config.get("num_key_value_heads", heads),
        "head_dim": config.get("head_dim", config["hidden_size"] // heads),
        "tie_word_embeddings": config.get("tie_word_embeddings", False),
        "attention_bias": config.get("attention_bias", False),
        "rope_theta": float(config.get("rope_theta", 10000.0)),
    }
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        arguments["rope_scaling"] = rope
    return arguments
