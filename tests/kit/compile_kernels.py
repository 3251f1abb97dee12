"""Compiles Diffulex's kernels for NVIDIA GPUs, with the arguments that raybench gives them. It needs no GPU.

python -m tests.kit.compile_kernels JOBS.json RESULTS.json, with Diffulex on PYTHONPATH and without the CPU harness.
A job has the arguments of `compiled`. Its result is why it cannot run, or null.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import autotuner, jit

from raybench.engines.decoding.scores import Sampling
from raybench.engines.diffulex import blocks

SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}
"""The most shared memory that a kernel can have on an A100 and on an H100."""


class Driver:
    """Stands in for Triton's. A launch compiles its kernel and notes it, and runs nothing."""

    def __init__(self):
        self.arch, self.kernels = 80, []
        run = jit.JITFunction.run

        def compile_only(function, *arguments, warmup, **named):
            self.kernels.append(run(function, *arguments, warmup=True, **named))

        jit.JITFunction.run = compile_only
        autotuner.Autotuner._bench = lambda *_, **__: [0.0] * 3
        triton.runtime.driver.set_active(self)

    def get_current_device(self):
        return self.arch  # Triton keeps compiled kernels by device

    def get_current_stream(self, _device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)


def attend(heads, key_heads, head_dim, dtype, attn_impl, block_size, page_size, strategy):
    """One of the tree's forwards, on as much of Diffulex's runner as it uses, with an attention layer for a model."""
    from diffulex.attention.attn_impl import Attention
    from diffulex.attention.metadata import set_fetch_fn_for_attn_metadata
    from diffulex.config import Config
    from diffulex.strategy.multi_bd.attention import metadata

    set_fetch_fn_for_attn_metadata(metadata.fetch_multi_bd_attn_metadata)
    layer = Attention(heads, head_dim, head_dim**-0.5, key_heads, attn_impl=attn_impl or Config.attn_impl)
    layer.k_cache, layer.v_cache = cache = torch.empty(2, 64, page_size, key_heads, head_dim, dtype=torch.bfloat16)
    widths, dtype = (heads, key_heads, key_heads), getattr(torch, dtype)
    runner = SimpleNamespace(
        config=SimpleNamespace(block_size=block_size),
        kv_cache=cache,
        is_prefix_full=strategy == "d2f",
        set_attn_metadata=metadata.set_multi_bd_attn_metadata,
        fetch_attn_metadata=metadata.fetch_multi_bd_attn_metadata,
        model=lambda tokens, _: layer(*(torch.empty(len(tokens), width, head_dim, dtype=dtype) for width in widths)),
    )
    three_fifth_blocks = blocks.Forward(
        tokens=np.zeros(3 * block_size, np.int64),
        starts=np.full(3, 4 * block_size, np.int32),
        lengths=np.full(3, block_size, np.int32),
        page_tables=np.tile(np.arange(5, dtype=np.int32), (3, 1)),
        prompt_lengths=None,
        scored_rows=np.zeros(1, np.int64),
        sampling=Sampling(),
        measures=frozenset(),
    )
    blocks._features(runner, three_fifth_blocks)


def route_to_experts(config):
    """LLaDA2's router and experts, for one block."""
    import diffulex_kernel

    count, width, hidden = config["num_experts"], config["moe_intermediate_size"], config["hidden_size"]
    routing = [config[name] for name in ("num_experts_per_tok", "n_group", "topk_group", "routed_scaling_factor")]
    shapes = [(32, hidden), (count, 2 * width, hidden), (count, hidden, width)]
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        weights, ids = diffulex_kernel.fused_group_limited_topk(
            torch.zeros(32, count), torch.zeros(count), *routing, True
        )
        diffulex_kernel.fused_moe(*(torch.empty(shape, dtype=torch.bfloat16) for shape in shapes), ids.zero_(), weights)


def compiled(driver, arch, attention, experts=None):
    driver.arch, driver.kernels = arch, []
    try:
        attend(**attention)
        if experts:
            route_to_experts(experts)
    except triton.CompilationError as error:
        return str(error).strip().splitlines()[-1]
    assert all(kernel.asm["cubin"] for kernel in driver.kernels) and len(driver.kernels) >= (5 if experts else 2)
    shared = max(kernel.metadata.shared for kernel in driver.kernels)
    return f"it needs {shared} bytes of shared memory" if shared > SHARED_BYTES[arch] else None


if __name__ == "__main__":
    driver, jobs = Driver(), json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps([compiled(driver, **job) for job in jobs]))
