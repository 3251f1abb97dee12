"""raybench's Diffulex engine with no Ray: python -m tests.real_diffulex.drive JOBS.json RESULTS.json

A job has the engine's `settings`, its `work` as pairs of a prompt and a case, and perhaps a `fault` to plant: the name
of a function in faults.py, and then its arguments. With `may_raise`, an engine's exception is the job's result.
"""

import contextlib
import dataclasses
import json
import os
import socket
import sys
import time
from pathlib import Path

import pytest

from raybench.config.settings import Settings
from raybench.engines import Request, Seat
from raybench.engines.diffulex import ranks
from raybench.engines.diffulex.backend import DiffulexBackend
from raybench.records import Prompt
from tests.kit import pretend_gpu
from tests.real_diffulex import faults

ranks.PATIENCE_S = 3.0


def start(settings):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    backend = DiffulexBackend()
    return backend.start(settings, Seat(devices=backend.devices(settings), port=port, name=f"drive-{os.getpid()}"))


def answer(engine, settings, work):
    for number, (prompt, case) in enumerate(work):
        whole = Settings(settings | case)
        source = whole.pop("source", None)
        engine.submit(Request(number, Prompt(number, prompt), whole, whole.get("seed", number), source))
    answers = []
    while len(answers) < len(work):
        answers += engine.step()
    return sorted(answers, key=lambda answer: answer.request_id)


def drive(settings, work, fault=(), then=(), may_raise=False, on_gpu=False):
    """`then` has further lists of work. Each is submitted once the one before it has been answered."""
    settings, engine, rows = Settings({"skip_warmup": True} | settings), None, []
    began_at = time.monotonic()
    try:
        engine = start(settings)
        engine._diffulex.model_runner.model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
        device = pretend_gpu.for_diffulex(engine._diffulex.model_runner) if on_gpu else contextlib.nullcontext()
        with device, pytest.MonkeyPatch.context() as patch:
            if fault:
                getattr(faults, fault[0])(engine, patch, *fault[1:])
            answers = [each for part in (work, *then) for each in answer(engine, settings, part)]
        return dataclasses.asdict(engine.stats()) | {
            "answers": [dataclasses.asdict(answer) for answer in answers],
            "rows_of_the_model": sum(rows),
            "widest_forward": max(rows, default=0),
            "looped": engine._loop_forwards,
            "spilled": any(Path(engine._scratch.name).glob("argument-*")),
        }
    except Exception as error:
        if not may_raise:
            raise
        return {"raised": f"{type(error).__name__}: {error}", "seconds": time.monotonic() - began_at}
    finally:
        if engine is not None:
            engine.close()


if __name__ == "__main__":
    jobs = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps([drive(**job) for job in jobs]))
