"""The dense diffusion models, on transformers' Qwen2, Llama and Qwen3 layers.

The layers lend their projections, norms and MLP. Attention is done here, since its cache and masks are Diffulex's,
and since that part of transformers' API differs between versions.
"""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from raybench.engines.decoding.families import FAMILIES
from raybench.engines.decoding.tree import Node
from raybench.engines.torch import attention
from raybench.engines.torch.checkpoint import Checkpoint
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

        def stored(name: str) -> str:
            for ours, theirs in _LLADA_WEIGHTS.items() if model_name == "llada" else ():
                name = name.replace(ours, theirs)
            return name

        def filled(module: Any, prefix: str) -> Any:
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

        with torch.device("meta"):
            layers = [getattr(code, f"{architecture}DecoderLayer")(config, i) for i in range(config.num_hidden_layers)]
            norm = getattr(code, f"{architecture}RMSNorm")(config.hidden_size, config.rms_norm_eps)
        self._layers = [filled(layer, f"model.layers.{index}") for index, layer in enumerate(layers)]
        self._norm = filled(norm, "model.norm")
        self._embedding = checkpoint.take(stored("model.embed_tokens.weight"))
        head = stored("lm_head.weight")
        self._head = self._embedding if config.tie_word_embeddings and head not in checkpoint else checkpoint.take(head)
        if unused := [name for name in checkpoint.untaken() if not name.endswith("inv_freq")]:
            raise ConfigError(
                f"{checkpoint.folder} has the weight {unused[0]!r}, unlike {model_name}. Check model_name."
            )
        self._rotary = getattr(code, f"{architecture}RotaryEmbedding")(config).to(checkpoint.device)
        self._head_size = config.head_dim
        self._shift = int(family.is_shifted)
        self.max_length: int = config.max_position_embeddings
        self.vocab_size = len(self._head)
        per_layer = 2 * config.num_key_value_heads * config.head_dim * self._embedding.element_size()
        self.cache_bytes: int = per_layer * config.num_hidden_layers

    def forward(self, nodes: Sequence[Node]) -> list[Tensor]:
        batch = attention.Batch(nodes, self._embedding.device)
        rows = [self._rows(node) for node in nodes]
        needed = [batch.offsets[node] + row for node, own in zip(nodes, rows, strict=True) for row in own]

        hidden = self._embedding[batch.tokens]
        # The first argument only gives the dtype: Diffulex rotates in float32.
        cos, sin = (table[0, :, None] for table in self._rotary(hidden[:1].float(), batch.positions[None]))
        for layer in self._layers:
            attended = batch.attend(*self._project(layer.self_attn, layer.input_layernorm(hidden), cos, sin))
            if layer is self._layers[-1]:
                hidden, attended = hidden[needed], attended[needed]
            hidden = hidden + layer.self_attn.o_proj(attended.flatten(1))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        features = self._norm(hidden).split([len(own) for own in rows])
        return [self._of_masks(node, own) for node, own in zip(nodes, features, strict=True)]

    def logits(self, features: Tensor) -> Tensor:
        return functional.linear(features, self._head)

    def _rows(self, node: Node) -> list[int]:
        """The node's rows that predict its masks. For a shifted model, its last row follows."""
        rows = [row for mask in node.masks if (row := mask - node.start - self._shift) >= 0]
        return [*rows, len(node.tokens) - 1] if self._shift else rows

    def _of_masks(self, node: Node, features: Tensor) -> Tensor:
        if not self._shift:
            return features
        features, node.cache.last_row = features[:-1], features[-1:].clone()
        if node.parent is not None and node.start in node.masks:
            return torch.cat((node.parent.cache.last_row, features))
        return features

    def _project(self, module: Any, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        projections = module.q_proj, module.k_proj, module.v_proj
        query, key, value = (project(hidden).view(len(hidden), -1, self._head_size) for project in projections)
        if hasattr(module, "q_norm"):
            query, key = module.q_norm(query), module.k_norm(key)
        return attention.rotate(query, cos, sin), torch.cat((attention.rotate(key, cos, sin), value), 1)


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
