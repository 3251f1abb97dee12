"""Runs on every rank: one batch of blocks through Diffulex's own model, attention kernel and KV cache."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from raybench.engines import logits
from raybench.engines.decoding.scores import Measure, Sampling, Scores


@dataclass(frozen=True, kw_only=True)
class Forward:
    """Sequences laid end to end. Here a page holds one block, whatever Diffulex's `page_size` is."""

    tokens: NDArray[np.int64]
    starts: NDArray[np.int32]
    """For each sequence, its first position. All before that is in the cache."""
    lengths: NDArray[np.int32]
    page_tables: NDArray[np.int32]
    """For each sequence, the page of each block up to its end, padded with -1."""
    prompt_lengths: NDArray[np.int32] | None
    """Given if the sequences are prefills."""
    scored_rows: NDArray[np.int64]
    sampling: Sampling
    measures: frozenset[Measure]


def run(runner: Any, work: list[list[Forward]]) -> tuple[int, Scores] | None:
    """`work` has the forwards of each replica. A replica's first rank returns its number and all its scores."""
    config, is_first, pieces = runner.config, runner.is_model_parallel_root, []
    with torch.inference_mode(), _one_block_a_page(runner):
        for forward in work[runner.dp_rank]:
            features = _features(runner, forward)
            pieces += [(part, forward) for part in logits.in_pieces(features, config.hf_config.vocab_size) if len(part)]
        # Every rank of a replica takes part in the logits, and its first rank gets them.
        computed = ((runner.model.compute_logits(part), forward) for part, forward in pieces)
        try:
            scores = [_scores(whole, config, forward) for whole, forward in computed if is_first]
        finally:
            # The others wait for the first rank in each piece, also when it has failed to score an earlier one.
            for _ in computed:
                pass
    return (runner.dp_rank, logits.joined(scores)) if is_first else None


def _scores(whole: torch.Tensor, config: Any, forward: Forward) -> Scores:
    logits.forbid(whole, mask=config.mask_token_id, tokenizer_size=config.tokenizer_vocab_size)
    return logits.greedy(whole, forward.sampling, forward.measures)


@contextlib.contextmanager
def _one_block_a_page(runner: Any) -> Iterator[None]:
    """Two versions of a block cannot lie in one page. So the kernels see the same memory, cut into smaller pages."""
    if not hasattr(runner, "raybench_caches"):
        runner.raybench_caches = [
            (module, name, cache, cache.view(-1, runner.config.block_size, *cache.shape[2:]))
            for module in runner.model.modules()
            for name in ("k_cache", "v_cache")
            if (cache := getattr(module, name, None)) is not None
        ]
    try:
        for module, name, _, view in runner.raybench_caches:
            setattr(module, name, view)
        yield
    finally:
        runner.reset_attn_metadata()
        for module, name, cache, _ in runner.raybench_caches:
            setattr(module, name, cache)


def _features(runner: Any, forward: Forward) -> torch.Tensor:
    size, count = runner.config.block_size, len(forward.lengths)
    is_prefill = forward.prompt_lengths is not None
    edges = np.concatenate(([0], forward.lengths.cumsum()))
    sequence = np.repeat(np.arange(count), forward.lengths)
    positions = np.arange(edges[-1]) - edges[sequence] + forward.starts[sequence]
    slots = forward.page_tables[sequence, positions // size] * size + positions % size
    prompt_lengths = np.zeros(count) if forward.prompt_lengths is None else forward.prompt_lengths

    def on_device(values: Any, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.as_tensor(values, dtype=dtype, device=runner.kv_cache.device)

    # Diffulex stores keys and values before it attends, so a block can be in the same forward as its parent.
    runner.set_attn_metadata(
        is_prefill=[is_prefill] * count,
        cu_seqlens_q=on_device(edges),
        cu_seqlens_k=on_device(edges),
        max_seqlen_q=int(forward.lengths.max()),
        max_seqlen_k=int(forward.lengths.max()),
        slot_mapping=on_device(slots),
        need_kv_cache_store=True,
        context_lens=on_device(forward.starts),
        page_tables=on_device(forward.page_tables),
        page_size=size,
        block_size=size,
        kv_cache_layout="unified",
    )
    runner.fetch_attn_metadata().init_multi_block(
        valid_slices=on_device(edges[1:]),
        is_prefix_full=runner.is_prefix_full,
        status_table=on_device(np.full(count, 0 if is_prefill else 1)),
        prefix_lens=on_device(prompt_lengths),
        padded_prefix_lens=on_device(forward.lengths if is_prefill else prompt_lengths),
    )
    hidden = runner.model(on_device(forward.tokens, torch.int64), on_device(positions, torch.int64))
    return hidden[on_device(forward.scored_rows, torch.int64)]
