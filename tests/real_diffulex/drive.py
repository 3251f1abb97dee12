"""raybench's Diffulex engine with no Ray: python -m tests.real_diffulex.drive JOBS.json RESULTS.json

A job has the engine's `settings`, its `work` as pairs of a prompt and a case, and perhaps a `fault` for the tree.
"""

import dataclasses
import json
import os
import socket
import sys
from pathlib import Path

from raybench.config.settings import Settings
from raybench.engines import Request, Seat
from raybench.engines.diffulex import blocks, executor
from raybench.engines.diffulex.backend import DiffulexBackend
from raybench.records import Prompt

_RUN, _BLOCKS = executor.DiffulexExecutor.run, blocks.run


def _ignores_the_cache(self, batches):
    for node in batches[0]:
        if node.parent is not None and node.parent.cache is not None:
            node.parent.cache.table = [0] * len(node.parent.cache.table)
    _RUN(self, batches)


def _raises(self, batches):
    raise RuntimeError("no such kernel")


def _raises_later(self, batches):
    self.calls = getattr(self, "calls", 0) + 1
    (_raises if self.calls > 60 else _RUN)(self, batches)


def _rounds_down(self, batches):
    _RUN(self, batches)
    for node in batches[0]:
        node.scores.confidence = [confidence - 5e-5 for confidence in node.scores.confidence]


def fails_on_every_rank(runner, work):
    runner.model.compute_logits = None
    try:
        return _BLOCKS(runner, work)
    finally:
        del runner.model.compute_logits


def drive(settings, work, fault=None):
    blocks.run = fails_on_every_rank if fault == "on_every_rank" else _BLOCKS
    executor.DiffulexExecutor.run = globals().get(f"_{fault}", _RUN)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    backend, settings = DiffulexBackend(), Settings({"skip_warmup": True} | settings)
    engine = backend.start(settings, Seat(devices=backend.devices(settings), port=port, name=f"drive-{os.getpid()}"))
    rows = []
    engine._diffulex.model_runner.model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    for number, (prompt, case) in enumerate(work):
        engine.submit(Request(number, Prompt(number, prompt), Settings(settings | case), seed=number))
    answers = []
    while len(answers) < len(work):
        answers += engine.step()
    answers.sort(key=lambda answer: answer.request_id)
    result = dataclasses.asdict(engine.stats()) | {"rows_of_the_model": sum(rows), "looped": engine._loop_forwards}
    result["spilled"] = any(Path(engine._scratch.name).glob("argument-*"))
    engine.close()
    return result | {"answers": [dataclasses.asdict(answer) for answer in answers]}


if __name__ == "__main__":
    from tests.real_diffulex import drive as importable  # so that ranks can unpickle its functions

    jobs = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps([importable.drive(**job) for job in jobs]))
