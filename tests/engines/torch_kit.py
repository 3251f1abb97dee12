"""What the tests of the torch backend have in common."""

import functools
import itertools
import json
import random
from collections import defaultdict
from pathlib import Path

import torch

from raybench.config.settings import Settings
from raybench.engines.protocol import Request, Seat
from raybench.engines.registry import backend_type
from raybench.engines.torch.backend import TorchBackend
from raybench.planner.case import behaviour, changed
from raybench.records import Prompt

torch.set_num_threads(1)

MASK, EOS = 99, 98
FAMILIES = ("dream", "sdar", "llada", "fast_dllm_v2")
GOLDEN = Path(__file__).parents[1] / "kit" / "golden"
TRACES = [json.loads(line) for file in sorted(GOLDEN.glob("*.jsonl")) for line in file.read_text().splitlines()]
_SYMBOLS = [" ", "\n", "\t", *map(chr, range(33, 127)), "<|pad|>", "<|eos|>", "<|mask|>"]


def spell(ids):
    """The text that the tiny models' tokenizer turns into these ids."""
    return "".join(_SYMBOLS[token] for token in ids)


class Driver:
    """An engine, and the settings that its cases start from."""

    def __init__(self, model_path, seat=None, **settings):
        self.settings = Settings(backend="torch", model_path=str(model_path), **settings)
        self.engine = TorchBackend().start(self.settings, seat or Seat())

    def submit(self, request_id, prompt, case):
        prompt = Prompt(0, prompt) if isinstance(prompt, str) else prompt
        settings = Settings(self.settings | case)
        source = settings.pop("source", None)
        self.engine.submit(Request(request_id, prompt, settings, seed=settings["seed"], rule_source=source))

    def together(self, work):
        """The answers to pairs of a prompt and a case, all submitted at once."""
        for request_id, (prompt, case) in enumerate(work):
            self.submit(request_id, prompt, case)
        answers = []
        while len(answers) < len(work):
            answers += self.engine.step()
        return sorted(answers, key=lambda answer: answer.request_id)

    def one(self, prompt, **case):
        return self.together([(prompt, case)])[0]

    def alone(self, work):
        return [self.one(prompt, **case) for prompt, case in work]

    @property
    def forwards(self):
        return self.engine.stats().forwards

    @property
    def rows(self):
        return self.engine.stats().rows_run


@functools.cache
def tiny(tiny_models, family):
    return Driver(tiny_models / family, model_name=family, decoding_strategy="multi_bd")


def outcomes(answers):
    assert [answer.error for answer in answers] == [None] * len(answers)
    return [(answer.output_ids, answer.nfe, answer.finish_reason) for answer in answers]


def random_work(seed, count, blocks=(4, 8, 16)):
    """Prompts and cases that reach every way of stopping."""
    rng = random.Random(seed)
    prompts = [spell(rng.choices(range(97), k=length)) for length in (1, 3, 4, 8, 13, 16, 23, 32, 37)]
    choices = {
        "block_size": blocks,
        "buffer_size": (1, 1, 2, 3, 4),
        "add_block_threshold": (0.0, 0.1, 0.25, 0.3, 0.5, 0.9, 1.0),
        "semi_complete_threshold": (0.0, 0.2, 0.5, 0.7, 0.9, 1.0),
        "accept_threshold": (0.0, 0.3, 0.5, 0.7, 0.9, 1.0),
        "token_stability_threshold": (0.0, 0.0, 0.0, 0.5),
        "auto_max_nfe_warmup_steps": (8, 8, 1, 3),
        "auto_max_nfe_tpf_floor": (1.0, 1.0, 0.5, 4.0, 100.0),
        "max_model_len": (256, 256, 256, 48, 61),
        "max_tokens": (5, 24, 40, 47, 72, 96),
        "max_nfe": (None, None, 500, 500, 1, 7),
        "max_repetition_run": (None, None, None, None, 2, 5, 12),
        "ignore_eos": (False, False, True),
    }
    return [(rng.choice(prompts), {name: rng.choice(values) for name, values in choices.items()}) for _ in range(count)]


def equal_cases(settings, seed):
    """Groups of work whose cases differ, and which the planner would run once. Some can stop at their prefill."""
    rng, backend, groups = random.Random(seed), backend_type(settings["backend"])(), []
    shares = (0.0, 0.05, 0.1, 0.3, 0.37, 0.5, 0.9, 1.0)
    free = dict.fromkeys(("add_block_threshold", "semi_complete_threshold", "remask_threshold"), shares)
    free |= {"accept_threshold": (0.4, 0.9), "token_stability_threshold": (0.0, 0.0, 0.3, 0.6)}
    stops = [{}, {"max_repetition_run": settings["block_size"]}, {"max_nfe": 1}]
    for buffer, stop in itertools.product((1, 3), stops):
        prompt = spell(rng.choices(range(97), k=settings["block_size"] if stop else rng.randint(1, 20)))
        by_behaviour = defaultdict(list)
        for _ in range(24):
            case = {"buffer_size": buffer, "max_tokens": 40} | stop | {n: rng.choice(v) for n, v in free.items()}
            whole = Settings(settings | case)
            key = behaviour(changed(whole), backend.neutral_fields(), backend.simplify(whole))
            by_behaviour[key].append((prompt, case))
        # Whole groups of the cheap cases, and a few of each of the others.
        groups += [group if buffer == 1 and stop else group[:3] for group in by_behaviour.values() if len(group) > 1]
    assert len(groups) >= 12
    return groups
