"""The host's time for one step of the torch executor, and the demo's decoding, beside those of the last release.

A model of 28 layers that are 2 wide leaves the device almost no work. The two releases take turns, each in a process of
its own on one thread, and are timed in CPU seconds.
"""

import random
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.common import ROOT, Clock, apart, scratch

RELEASE = "f8ae3de"
LAYERS, WIDTH, TURNS = 28, 2, 3
STEPS = {  # requests, block size and temperature
    "32_blocks_of_32": (32, 32, 0.0),
    "64_blocks_of_4": (64, 4, 0.0),
    "64_blocks_of_4_drawn": (64, 4, 1.0),
}
LONGEST, TIMED_STEPS = 256, 15
"""Requests are spread evenly over answers of this length, as in a running sweep."""


def write_model(folder: str) -> None:
    import torch
    import transformers

    from tests.kit.make_tiny_models import VOCAB, write_tokenizer

    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.Qwen2Config(vocab_size=VOCAB, num_hidden_layers=LAYERS, mask_token_id=99, **sizes)
    transformers.Qwen2ForCausalLM(config).save_pretrained(folder)
    write_tokenizer(Path(folder))


def _step(model: str, requests: int, block: int, temperature: float) -> dict[str, float]:
    """The executor's time, also without the attention kernel's, which a GPU would run. And its calls of torch."""
    import torch

    from raybench.engines.torch.executor import TorchExecutor
    from tests.engines.torch_kit import Driver
    from tests.kit.pretend_gpu import PretendGPU

    case = {"decoding_strategy": "multi_bd", "block_size": block, "buffer_size": 1, "temperature": temperature}
    case |= {"accept_rule": "rule.py:rule", "max_tokens": 1024, "max_nfe": 10_000, "ignore_eos": True}
    # A request fills whole blocks until it has its depth, and from then on one token a step.
    source = "def rule(block, depth): return block.position < depth"
    driver, luck = Driver(model, **case), random.Random(0)
    depths = list(reversed(range(0, LONGEST, LONGEST // requests)))
    for step in range(2 * LONGEST // block):
        while depths and 2 * depths[0] // block >= 2 * LONGEST // block - 1 - step:
            prompt = "".join(luck.choices("abcdefgh", k=luck.randint(20, 100)))
            driver.submit(len(depths), prompt, {"source": source, "rule_args.depth": depths.pop(0)})
        driver.engine.step()
    clock, seconds = Clock(), []
    spent = clock.seconds

    def timed(owner: Any, name: str) -> Any:
        return mock.patch.object(owner, name, clock.watch(name, getattr(owner, name)))

    with timed(TorchExecutor, "run"), timed(torch.nn.functional, "scaled_dot_product_attention"):
        for _ in range(TIMED_STEPS):
            spent.clear()
            driver.engine.step()
            seconds.append((spent["run"], spent["run"] - spent["scaled_dot_product_attention"]))
    whole, host = (1000 * statistics.median(each) for each in zip(*seconds, strict=True))
    with PretendGPU() as counter:
        driver.engine.step()
    return {"ms": whole, "ms_without_the_kernel": host, "calls": counter.calls}


def side(source: str, model: str) -> dict[str, Any]:
    sys.path.insert(0, source)
    from raybench.tasks.sums import problem
    from tests.engines.torch_kit import Driver

    figures = {f"{name}, {unit}": value for name in STEPS for unit, value in _step(model, *STEPS[name]).items()}
    driver = Driver("raybench/sums", model_name="llada", decoding_strategy="multi_bd", buffer_size=1, exact_length=True)
    prompts = [f"Question: {problem(random.Random(seed))['question']}\nAnswer:" for seed in range(16)]
    cases = [{"accept_threshold": t, "block_size": b} for t in (0.3, 0.5, 0.7, 0.8, 0.9, 0.99) for b in (8, 32)]
    start = time.process_time()
    driver.together([(prompt, case) for prompt in prompts for case in cases])
    return figures | {"the_demos_grid_on_16_documents, ms": 1000 * (time.process_time() - start)}


def run() -> dict[str, Any]:
    with scratch() as folder:
        archive = subprocess.run(["git", "archive", RELEASE, "raybench"], cwd=ROOT, capture_output=True, check=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        apart(write_model, folder / "model")
        turns = [[apart(side, source, folder / "model")[0] for source in (folder, ROOT)] for _ in range(TURNS)]
    results = {}
    for name in turns[0][0]:
        released, now = (statistics.median(turn[index][name] for turn in turns) for index in (0, 1))
        results[name] = {"released": round(released, 1), "now": round(now, 1), "ratio": round(now / released, 3)}
    return results
