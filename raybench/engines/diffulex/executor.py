"""Computes the decoder's nodes on a Diffulex engine, within the KV cache that it allotted."""

import itertools
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from raybench.engines.decoding.decoder import Executor
from raybench.engines.decoding.families import FAMILIES, Family
from raybench.engines.decoding.policy import Conventions
from raybench.engines.decoding.replica import Limits
from raybench.engines.decoding.rounding import tolerance_for
from raybench.engines.decoding.scores import Measure, Scores
from raybench.engines.decoding.tree import Node
from raybench.engines.diffulex import blocks
from raybench.engines.diffulex.ranks import CallFailed, Ranks
from raybench.errors import is_out_of_memory

_CPU_BATCH_ROWS = 2048


@dataclass(frozen=True, kw_only=True)
class _TensorConventions(Conventions):
    """For a sampler that compares confidences as tensors of the model's dtype."""

    dtype: torch.dtype
    device: torch.device

    def rounded(self, threshold: float) -> float:
        return _rounded(threshold, self.dtype)

    def surest(self, confidences: Sequence[float]) -> int:
        best = max(confidences)
        if confidences.count(best) == 1:
            return confidences.index(best)
        # Ties are common in bfloat16, and which of them `topk` takes is up to the device's kernel.
        return int(torch.tensor(confidences, dtype=self.dtype, device=self.device).topk(1).indices)


@cache
def _rounded(value: float, dtype: torch.dtype) -> float:
    return float(torch.tensor(value, dtype=dtype))


def _conventions(config: Any, dtype: torch.dtype, device: torch.device, family: Family) -> Conventions:
    # Whatever the model's dtype, Diffulex's kernels attend in bfloat16. On a CPU they run only when interpreted.
    has_kernels = device.type != "cpu" or os.environ.get("TRITON_INTERPRET") == "1"
    tolerance = tolerance_for(torch.finfo(torch.bfloat16 if has_kernels else dtype).eps)
    if family.compares_tensors:
        return _TensorConventions(config.mask_token_id, config.eos, tolerance, dtype=dtype, device=device)
    return Conventions(config.mask_token_id, config.eos, tolerance)


def _first_nodes(batch: Sequence[Node], rows: float) -> Sequence[Node]:
    """As many as have at most this many rows, and at least one."""
    totals = itertools.accumulate(len(node.tokens) for node in batch)
    return batch[: max(sum(total <= rows for total in totals), 1)]


def _passes(batch: Sequence[Node]) -> list[list[Node]]:
    """Prompts run before and apart from blocks: the kernel gives every sequence of a forward the longest's time."""
    passes: dict[tuple[bool, float], list[Node]] = {}
    for node in batch:
        passes.setdefault((node.parent is not None, node.tree.sampling.top_p), []).append(node)
    return [passes[key] for key in sorted(passes)]


@dataclass(slots=True)
class _Pages:
    replica: int
    table: list[int]
    """The page of each block from the start of the prompt to the node's end."""
    following: Scores | None = None
    """For a shifted model, the scores of the position after the node."""


class DiffulexExecutor(Executor):
    def __init__(self, diffulex: Any, ranks: Ranks) -> None:
        config, runner = diffulex.config, diffulex.model_runner
        device, family = runner.kv_cache.device, FAMILIES[config.model_name]
        self._ranks = ranks
        self._block: int = config.block_size
        self._shift = int(family.is_shifted)
        self.conventions = _conventions(config, runner.default_dtype, device, family)
        self.replicas = config.data_parallel_size
        cache_rows, batch_rows = config.num_pages * config.page_size, config.max_num_batched_tokens
        self.limits = Limits(
            batch_rows=min(batch_rows, _CPU_BATCH_ROWS) if device.type == "cpu" else batch_rows,
            spare_rows=cache_rows / 2,
            cache_rows=cache_rows,
        )
        self._rows_at_once = math.inf
        """Lowered for good each time that a device runs out of memory."""
        self._free = [list(reversed(range(cache_rows // self._block))) for _ in range(self.replicas)]

    def run(self, batches: Sequence[Sequence[Node]]) -> None:
        for replica, batch in enumerate(batches):
            for node in batch:
                self._allot(node, replica)
        # A node comes after its parent, so a batch can be cut anywhere.
        while any(batches):
            parts = [_first_nodes(batch, self._rows_at_once) for batch in batches]
            try:
                self._compute(parts)
            except CallFailed as error:
                if not is_out_of_memory(str(error)):
                    raise
                if max(map(len, parts)) == 1:
                    raise MemoryError(error) from None
                self._rows_at_once = max(sum(len(node.tokens) for node in part) for part in parts if len(part) > 1) / 2
            else:
                batches = [batch[len(part) :] for batch, part in zip(batches, parts, strict=True)]

    def _compute(self, batches: Sequence[Sequence[Node]]) -> None:
        passes = [_passes(batch) for batch in batches]
        # The scores of all passes are joined, so each must have the same measures.
        measures = frozenset().union(*(node.tree.measures for batch in batches for node in batch))
        work = [[self._forward(nodes, measures) for nodes in of_replica] for of_replica in passes]
        for replica, scores in filter(None, self._ranks.gather(blocks.run, work)):
            self._hand_out(scores, itertools.chain(*passes[replica]))

    def release(self, node: Node) -> None:
        self._free[node.cache.replica] += node.cache.table[node.start // self._block :]

    def _allot(self, node: Node, replica: int) -> None:
        before = node.parent.cache.table[: node.start // self._block] if node.parent else []
        fresh = [self._free[replica].pop() for _ in range(len(node.tokens) // self._block)]
        node.cache = _Pages(replica, before + fresh)

    def _scored_rows(self, node: Node) -> list[int]:
        """Counted from the node's start. For a shifted model the last is for the position after the node."""
        first = node.start + self._shift
        rows = [position - first for position in node.masks if position >= first] if node.scores is None else []
        return [*rows, len(node.tokens) - 1] if self._shift else rows

    def _forward(self, nodes: list[Node], measures: frozenset[Measure]) -> blocks.Forward:
        tables = np.full((len(nodes), max(node.end for node in nodes) // self._block), -1, np.int32)
        tokens: list[int] = []
        scored_rows: list[int] = []
        for index, node in enumerate(nodes):
            tables[index, : len(node.cache.table)] = node.cache.table
            offset = len(tokens)
            scored_rows += [offset + row for row in self._scored_rows(node)]
            tokens += node.tokens
        is_prefill = nodes[0].parent is None
        return blocks.Forward(
            tokens=np.array(tokens, np.int64),
            starts=np.array([node.start for node in nodes], np.int32),
            lengths=np.array([len(node.tokens) for node in nodes], np.int32),
            page_tables=tables,
            prompt_lengths=np.array([node.tree.prompt_length for node in nodes], np.int32) if is_prefill else None,
            scored_rows=np.array(scored_rows, np.int64),
            sampling=nodes[0].tree.sampling,
            measures=measures,
        )

    def _hand_out(self, scores: Scores, nodes: Iterable[Node]) -> None:
        offset = 0
        for node in nodes:
            count = len(self._scored_rows(node))
            of_node = scores[offset : offset + count - self._shift]
            offset += count
            if self._shift:
                node.cache.following = scores[offset - 1 : offset]
                if node.parent and node.masks and node.masks[0] == node.start:
                    of_node = node.parent.cache.following + of_node
            if node.scores is None:
                node.scores = of_node
