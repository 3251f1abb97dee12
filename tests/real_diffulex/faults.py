"""Faults for drive.py to plant. Each takes the started engine and a `MonkeyPatch`."""

import itertools

import torch

from raybench.engines import logits
from raybench.engines.diffulex.executor import DiffulexExecutor

_RUN, _FORWARD = DiffulexExecutor.run, DiffulexExecutor._forward


def ignores_the_cache(engine, patch):
    def run(executor, batches):
        for node in batches[0]:
            if node.parent is not None and node.parent.cache is not None:
                node.parent.cache.table = [0] * len(node.parent.cache.table)
        _RUN(executor, batches)

    patch.setattr(DiffulexExecutor, "run", run)


def raises(engine, patch, after=0):
    calls = itertools.count()

    def run(executor, batches):
        if next(calls) >= after:
            raise RuntimeError("no such kernel")
        _RUN(executor, batches)

    patch.setattr(DiffulexExecutor, "run", run)


def rounds_down(engine, patch):
    def run(executor, batches):
        _RUN(executor, batches)
        for node in batches[0]:
            node.scores.confidence = [confidence - 5e-5 for confidence in node.scores.confidence]

    patch.setattr(DiffulexExecutor, "run", run)


def reads_page(engine, patch, page):
    """Every block takes this page for the prompt's first."""

    def forward(executor, nodes, measures):
        work = _FORWARD(executor, nodes, measures)
        if work.prompt_lengths is None:
            work.page_tables[:, 0] = page
        return work

    patch.setattr(DiffulexExecutor, "_forward", forward)


def stays_on_the_host(engine, patch):
    as_tensor = torch.as_tensor
    patch.setattr(torch, "as_tensor", lambda values, dtype, device: as_tensor(values, dtype=dtype))


def has_memory_for(engine, patch, rows):
    def refuse(_, inputs):
        if len(inputs[0]) > rows and engine._sharing.audit:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    engine._diffulex.model_runner.model.register_forward_pre_hook(refuse, prepend=True)


def cannot_score(engine, patch, error):
    """Once, on the only rank that scores, and in the first of several pieces."""
    greedy, rows = logits.greedy, logits._LOGITS_AT_ONCE // engine._config.hf_config.vocab_size

    def fail_once(whole, *rest):
        if len(whole) < rows:
            return greedy(whole, *rest)
        patch.setattr(logits, "greedy", greedy)
        raise RuntimeError(error)

    patch.setattr(logits, "greedy", fail_once)


def fails_on_ranks(engine, patch, numbers):
    """Once, between two of a forward's collectives."""
    engine._ranks.call(_fail_once, numbers)


def _fail_once(runner, numbers):
    def fail(*_):
        hook.remove()
        raise ValueError("a layer broke")

    if runner.rank in numbers:
        hook = runner.model.model.layers[1].register_forward_pre_hook(fail)
