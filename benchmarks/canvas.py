"""Grids on a canvas with `raybench/sums-full`, beside a plain loop that takes one request at a time.

Both sides run in one process on one thread, take turns, and are timed in CPU seconds.
"""

import random
import time
from typing import Any

import torch
from tokenizers import Tokenizer

from raybench.config.strategies import ON_A_CANVAS
from raybench.engines import weights
from raybench.tasks.sums import problem
from tests.engines.torch_kit import Driver
from tests.kit.canvas_referee import Referee

MODEL = "raybench/sums-full"
COMMON = {"model_name": "llada", "max_tokens": 128, "block_size": 32}
ROUNDS, DOCUMENTS = 2, 8
SCHEDULE = {"accept_rule": "schedule"}
THRESHOLDS = [{"accept_threshold": level} for level in (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)]
EVERY_CASE = [COMMON | rule | {"decoding_strategy": name} for name in ON_A_CANVAS for rule in (SCHEDULE, *THRESHOLDS)]
WORK = {
    "a_papers_table": [case for case in EVERY_CASE if case.get("accept_threshold", 0.9) == 0.9],
    "seven_thresholds_with_dual_cache": EVERY_CASE[-7:],
    "all_24_cases": EVERY_CASE,
}


def run() -> dict[str, Any]:
    folder = weights.locate(MODEL)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    referee, driver = Referee(folder, tokenizer.get_vocab_size()), Driver(MODEL, model_name="llada")
    luck = random.Random(1)
    totals = {
        name: dict.fromkeys(("plain_s", "ours_s", "rows_asked", "rows_run", "samples", "differ"), 0) for name in WORK
    }
    for _ in range(ROUNDS):
        prompts = [f"Question: {problem(luck)['question']}\nAnswer:" for _ in range(DOCUMENTS)]
        plain = {}
        with torch.inference_mode():
            for prompt in prompts:
                for case in EVERY_CASE:
                    start = time.process_time()
                    decoded = referee.decode(tokenizer.encode(prompt).ids, case)
                    plain[prompt, str(case)] = decoded, time.process_time() - start
        for name, cases in WORK.items():
            work, total, rows = [(prompt, case) for prompt in prompts for case in cases], totals[name], driver.rows
            start = time.process_time()
            answers = driver.together(work)
            total["ours_s"] += time.process_time() - start
            total["rows_run"] += driver.rows - rows
            for (prompt, case), answer in zip(work, answers, strict=True):
                decoded, seconds = plain[prompt, str(case)]
                total["plain_s"] += seconds
                total["rows_asked"] += decoded.rows
                total["samples"] += 1
                total["differ"] += (answer.output_ids, answer.nfe) != (decoded.output_ids, decoded.nfe)
    return {
        name: {
            "speed_over_plain_loop": round(total["plain_s"] / total["ours_s"], 2),
            "rows_asked_over_run": round(total["rows_asked"] / total["rows_run"], 2),
            "samples": total["samples"],
            "samples_that_differ": total["differ"],
        }
        for name, total in totals.items()
    }
