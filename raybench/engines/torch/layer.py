"""One decoder layer, in as few calls as will do: on a GPU, small batches wait for the host and not for the device."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class Layer:
    """Takes its weights from a Qwen2, Llama or Qwen3 layer of transformers."""

    def __init__(self, module: Any, config: Any) -> None:
        attention, mlp = module.self_attn, module.mlp
        self._heads, self._key_heads = config.num_attention_heads, config.num_key_value_heads
        self._head_size, self._eps = config.head_dim, config.rms_norm_eps
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        bias = None if attention.q_proj.bias is None else torch.cat([each.bias for each in projections])
        self._qkv = torch.cat([each.weight for each in projections]), bias
        self._head_norms = None
        if hasattr(attention, "q_norm"):
            of_heads = [attention.q_norm.weight] * self._heads + [attention.k_norm.weight] * self._key_heads
            self._head_norms = torch.stack(of_heads)
        self._out = attention.o_proj.weight, attention.o_proj.bias
        self._norms = module.input_layernorm.weight, module.post_attention_layernorm.weight
        self._gate, self._up, self._down = mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight
        self._activation = mlp.act_fn

    def before_attention(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """The queries, and each row's keys followed by its values. `sin` has its first half negated."""
        heads = functional.linear(norm(hidden, self._norms[0], self._eps), *self._qkv).unflatten(
            1, (-1, self._head_size)
        )
        turning = heads[:, : -self._key_heads]
        normed = turning if self._head_norms is None else norm(turning, self._head_norms, self._eps)
        torch.addcmul(normed * cos, normed.roll(self._head_size // 2, -1), sin, out=turning)
        return heads[:, : self._heads], heads[:, self._heads :].flatten(1)

    def after_attention(self, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = hidden + functional.linear(attended, *self._out)
        normed = norm(hidden, self._norms[1], self._eps)
        gated = self._activation(functional.linear(normed, self._gate)).mul_(functional.linear(normed, self._up))
        return hidden.add_(functional.linear(gated, self._down))


def norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    """As in transformers, the weight applies after the result has been rounded to the model's dtype."""
    return functional.rms_norm(hidden, hidden.shape[-1:], eps=eps).mul_(weight)
