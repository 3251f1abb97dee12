"""Masked LMs, written against their checkpoints' tensors.

transformers' own classes pad their batches, run the last layer at every position, and take seconds to import.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from raybench.engines.torch.checkpoint import Checkpoint
from raybench.engines.torch.config import ENCODERS
from raybench.engines.torch.packing import Packed, rotate
from raybench.engines.torch.states import Result, State
from raybench.errors import ConfigError

Op = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _Layer:
    qkv: Op
    attention_out: Op
    attention_norm: Op
    up: Op
    down: Op
    mlp_norm: Op


class Encoder(ABC):
    max_length: int
    _heads: int
    _layers: list[_Layer]
    _head: list[Op]

    def __init__(self, checkpoint: Checkpoint, embedding: str) -> None:
        self._embedding = checkpoint.take(embedding)
        self.vocab_size = len(self._embedding)

    def forward(self, states: Sequence[State]) -> list[Result]:
        packed = Packed(states, lambda state: len(state.tokens), self._embedding.device)
        masks = [offset + mask for offset, state in zip(packed.offsets, states, strict=True) for mask in state.masks]
        # Until the first attention a row depends only on its token and position, which most states agree on.
        pairs, spread = (packed.positions * self.vocab_size + packed.tokens).unique(return_inverse=True)
        hidden = self._embed(pairs % self.vocab_size, pairs // self.vocab_size)
        for index, layer in enumerate(self._layers):
            qkv = self._qkv(layer, hidden)
            if index == 0:
                hidden, qkv = hidden[spread], qkv[spread]
            attended = torch.empty_like(hidden)
            for group in packed.groups:
                shaped = qkv[group.rows].view(len(group.states), group.length, 3, self._heads, -1)
                context = self._attend(index, *shaped.permute(2, 0, 3, 1, 4)).transpose(1, 2)
                attended[group.rows].view_as(context).copy_(context)
            if layer is self._layers[-1]:
                hidden, attended = hidden[masks], attended[masks]
            hidden = self._mix(layer, hidden, attended)
        return [Result(rows.clone()) for rows in hidden.split([len(state.masks) for state in states])]

    def logits(self, features: Tensor) -> Tensor:
        for op in self._head:
            features = op(features)
        return features

    def _projection(self, checkpoint: Checkpoint, weight: str, *biases: str) -> Op:
        tied = checkpoint.config.get("tie_word_embeddings", True)
        bias = next((checkpoint.take(name) for name in biases if name in checkpoint), None)
        if biases and bias is None:
            checkpoint.take(biases[0])
        return _affine(self._embedding if tied else checkpoint.take(weight), bias)

    @abstractmethod
    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor: ...

    @abstractmethod
    def _qkv(self, layer: _Layer, hidden: Tensor) -> Tensor: ...

    @abstractmethod
    def _attend(self, index: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor: ...

    @abstractmethod
    def _mix(self, layer: _Layer, hidden: Tensor, attended: Tensor) -> Tensor:
        """The rest of a layer, in which rows no longer depend on each other."""


class Bert(Encoder):
    """BERT, DistilBERT and RoBERTa: one architecture under three sets of names."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        root = config["model_type"].removeprefix("xlm-")
        super().__init__(checkpoint, f"{root}.embeddings.word_embeddings.weight")
        _require(checkpoint, activation="gelu", hidden_act="gelu", position_embedding_type="absolute", is_decoder=False)
        linear = partial(_linear, checkpoint)
        norm = partial(_norm, checkpoint, eps=config.get("layer_norm_eps", 1e-12))
        self._positions = checkpoint.take(f"{root}.embeddings.position_embeddings.weight")
        self._embedding_norm = norm(f"{root}.embeddings.LayerNorm")
        if root == "distilbert":
            self._heads, depth, stack = config["n_heads"], config["n_layers"], "transformer"
            qkv = ("attention.q_lin", "attention.k_lin", "attention.v_lin")
            rest = ("attention.out_lin", "sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm")
        else:
            self._heads, depth, stack = config["num_attention_heads"], config["num_hidden_layers"], "encoder"
            qkv = ("attention.self.query", "attention.self.key", "attention.self.value")
            rest = ("attention.output.dense", "attention.output.LayerNorm", "intermediate.dense", "output.dense",
                    "output.LayerNorm")  # fmt: skip
            self._positions = self._positions + checkpoint.take(f"{root}.embeddings.token_type_embeddings.weight")[0]
        if root == "roberta":
            self._positions = self._positions[config.get("pad_token_id", 1) + 1 :]
        self.max_length = len(self._positions)
        self._layers = []
        for prefix in (f"{root}.{stack}.layer.{index}." for index in range(depth)):
            out, attention_norm, up, down, mlp_norm = (prefix + name for name in rest)
            fused = linear(*(prefix + name for name in qkv))
            self._layers.append(
                _Layer(fused, linear(out), norm(attention_norm), linear(up), linear(down), norm(mlp_norm))
            )
        dense, head_norm, decoder, bias = {
            "distilbert": ("vocab_transform", "vocab_layer_norm", "vocab_projector", "vocab_projector"),
            "roberta": ("lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", "lm_head"),
            "bert": ("cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm",
                     "cls.predictions.decoder", "cls.predictions"),
        }[root]  # fmt: skip
        projection = self._projection(checkpoint, f"{decoder}.weight", f"{decoder}.bias", f"{bias}.bias")
        self._head = [linear(dense), functional.gelu, norm(head_norm), projection]

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self._embedding_norm(self._embedding[tokens] + self._positions[positions])

    def _qkv(self, layer: _Layer, hidden: Tensor) -> Tensor:
        return layer.qkv(hidden)

    def _attend(self, index: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(query, key, value)

    def _mix(self, layer: _Layer, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = layer.attention_norm(layer.attention_out(attended).add_(hidden))
        return layer.mlp_norm(layer.down(functional.gelu(layer.up(hidden))).add_(hidden))


class ModernBert(Encoder):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, "model.embeddings.tok_embeddings.weight")
        _require(checkpoint, hidden_activation="gelu", classifier_activation="gelu", rope_scaling=None)
        config = checkpoint.config
        self.max_length = config["max_position_embeddings"]
        self._heads = config["num_attention_heads"]
        self._reach = config.get("local_attention", 128) // 2
        norm = partial(_norm, checkpoint, eps=config.get("norm_eps", 1e-5), bias=config.get("norm_bias", False))
        attention = partial(_linear, checkpoint, bias=config.get("attention_bias", False))
        mlp = partial(_linear, checkpoint, bias=config.get("mlp_bias", False))
        self._embedding_norm = norm("model.embeddings.norm")
        self._layers = []
        for index in range(config["num_hidden_layers"]):
            at = f"model.layers.{index}"
            before = norm(f"{at}.attn_norm") if index else torch.nn.Identity()
            ops = attention(f"{at}.attn.Wqkv"), attention(f"{at}.attn.Wo"), before, mlp(f"{at}.mlp.Wi")
            self._layers.append(_Layer(*ops, mlp(f"{at}.mlp.Wo"), norm(f"{at}.mlp_norm")))
        biases = ["decoder.bias"] if config.get("decoder_bias", True) else []
        dense = _linear(checkpoint, "head.dense", bias=config.get("classifier_bias", False))
        projection = self._projection(checkpoint, "decoder.weight", *biases)
        self._head = [norm("model.final_norm"), dense, functional.gelu, norm("head.norm"), projection]

        # transformers 5 writes layer_types and rope_parameters; earlier versions wrote the other keys.
        every = config.get("global_attn_every_n_layers", 3)
        kinds = ["sliding_attention" if index % every else "full_attention" for index in range(len(self._layers))]
        self._kinds = config.get("layer_types") or kinds
        wide = config.get("global_rope_theta", 160000.0)
        thetas = {"full_attention": wide, "sliding_attention": config.get("local_rope_theta", 10000.0) or wide}
        thetas |= {kind: rope["rope_theta"] for kind, rope in (config.get("rope_parameters") or {}).items()}
        self._rotations = {kind: self._rotation(theta) for kind, theta in thetas.items()}

    def _rotation(self, theta: float) -> tuple[Tensor, Tensor]:
        size = self._embedding.shape[1] // self._heads
        angles = torch.arange(self.max_length)[:, None] * (1 / theta ** (torch.arange(0, size, 2) / size))
        return angles.cos().repeat(1, 2).to(self._embedding), angles.sin().repeat(1, 2).to(self._embedding)

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self._embedding_norm(self._embedding[tokens])

    def _qkv(self, layer: _Layer, hidden: Tensor) -> Tensor:
        return layer.qkv(layer.attention_norm(hidden))

    def _attend(self, index: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        length = query.shape[2]
        cos, sin = (table[:length] for table in self._rotations[self._kinds[index]])
        visible = None
        if self._kinds[index] == "sliding_attention" and length > self._reach + 1:
            positions = torch.arange(length, device=query.device)
            visible = (positions[:, None] - positions).abs() <= self._reach
        return functional.scaled_dot_product_attention(rotate(query, cos, sin), rotate(key, cos, sin), value, visible)

    def _mix(self, layer: _Layer, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = layer.attention_out(attended).add_(hidden)
        signal, gate = layer.up(layer.mlp_norm(hidden)).chunk(2, -1)
        return layer.down(functional.gelu(signal) * gate).add_(hidden)


def load_encoder(checkpoint: Checkpoint) -> Encoder:
    kind = checkpoint.config.get("model_type")
    if kind not in ENCODERS:
        raise ConfigError(f"{checkpoint.folder} is a masked LM of type {kind!r}. Choose from: {', '.join(ENCODERS)}.")
    return ModernBert(checkpoint) if kind == "modernbert" else Bert(checkpoint)


def _require(checkpoint: Checkpoint, **wanted: object) -> None:
    for name, value in wanted.items():
        if (found := checkpoint.config.get(name, value)) != value:
            raise ConfigError(f"{checkpoint.folder} has {name}={found!r}, but the torch backend runs only {value!r}.")


def _norm(checkpoint: Checkpoint, name: str, *, eps: float, bias: bool = True) -> Op:
    weight = checkpoint.take(f"{name}.weight")
    shift = checkpoint.take(f"{name}.bias") if bias else None
    return lambda hidden: functional.layer_norm(hidden, weight.shape, weight, shift, eps)


def _linear(checkpoint: Checkpoint, *names: str, bias: bool = True) -> Op:
    """The named layers as one, their outputs side by side."""

    def joined(part: str) -> Tensor:
        tensors = [checkpoint.take(f"{name}.{part}") for name in names]
        return torch.cat(tensors) if len(tensors) > 1 else tensors[0]

    return _affine(joined("weight"), joined("bias") if bias else None)


def _affine(weight: Tensor, bias: Tensor | None) -> Op:
    if weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        # Each number of rows gets a kernel of its own. The default caches grow to half a gigabyte, for no gain.
        for cache_size in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
            os.environ.setdefault(cache_size, "32")
        # The operators that torch.compile emits on a CPU: the weight is laid out once, not at every product.
        # They are private, so any failure means the plain product.
        try:
            laid_out = torch.ops.mkldnn._reorder_linear_weight(weight, None)
            product = torch.ops.mkldnn._linear_pointwise.default
            product(weight[:1], laid_out, bias, "none", [], "")
        except (AttributeError, RuntimeError):
            pass
        else:
            return lambda hidden: product(hidden, laid_out, bias, "none", [], "")
    return partial(functional.linear, weight=weight, bias=bias)
