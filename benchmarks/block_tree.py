"""Threshold grids through the tree of blocks, beside `generate()` on the same warm Diffulex with the distinct runs.

Both sides run in one process on one thread, take turns, and are timed in CPU seconds. Where a grid has many runs,
`generate()` gets a sample of each `buffer_size`, and its time is scaled by the forwards of all of them.
"""

import gc
import itertools
import os
import random
import socket
import time
from collections import Counter
from typing import Any

from benchmarks.common import ROOT, Clock, apart, folder_from, scratch
from raybench.config.settings import Settings
from raybench.engines import Answer, Request, Seat, lengths
from raybench.engines.diffulex.backend import DiffulexBackend
from raybench.records import MAX_TOKENS, Prompt
from raybench.tasks.sums import problem
from tests.kit import make_tiny_models

ROUNDS = 2
SAMPLED_RUNS = 2
"""For each `buffer_size`, in each round."""
ENGINE = {"model_name": "llada", "decoding_strategy": "multi_bd", "block_size": 32, "num_pages": 4000}
SUMS = ENGINE | {"model_path": "raybench/sums", "mask_token_id": 2, "max_tokens": 160, "exact_length": True}
LONG = ENGINE | {"max_tokens": 320, "exact_length": True, "ignore_eos": True, "max_model_len": 1024}
WINDOW = {"add_block_threshold": [0.1, 0.3, 0.5, 0.7, 0.9], "buffer_size": [1, 2, 4]}
THRESHOLDS = WINDOW | {"semi_complete_threshold": [0.85, 0.9, 0.95], "accept_threshold": [0.85, 0.9, 0.95]}
EIGHT = {"accept_threshold": [0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.99]}
WIDE = EIGHT | WINDOW | {"semi_complete_threshold": [0.5, 0.7, 0.9, 0.95]}
WORK = {  # each grid, with its documents in one round
    "thresholds": (THRESHOLDS, 16),
    "wide": (WIDE, 12),
    "eight_accept_thresholds": (EIGHT | {"buffer_size": [4]}, 16),
    "one_case_of_buffer_4": ({"buffer_size": [4]}, 32),
    "one_case_of_buffer_1": ({"buffer_size": [1]}, 64),
}


class Contest:
    def __init__(self, common: dict[str, Any]) -> None:
        self.common, self.backend, self.clock = common, DiffulexBackend(), Clock()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.engine = self.backend.start(Settings(common), Seat(port=port))
        self.diffulex = self.engine._diffulex
        self.luck = random.Random(1)
        self.through_tree([Settings(common)], self.prompts(2))  # warms both sides up, since the audit runs both
        assert self.engine.stats().audit.fallback is None
        gc.freeze()  # as an actor does once its engine is loaded
        model, self.executor = self.diffulex.model_runner.model, self.engine._sharing.executor
        model.forward = self.clock.watch("model", model.forward)
        model.compute_logits = self.clock.watch("model", model.compute_logits)
        self.executor.run = self.clock.watch("executor", self.executor.run)

    def prompts(self, count: int) -> list[Prompt]:
        return [Prompt(key, f"Question: {problem(self.luck)['question']}\nAnswer:") for key in range(count)]

    def distinct_runs(self, grid: dict[str, list[Any]]) -> list[Settings]:
        points = (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))
        cases = [Settings(self.common | point) for point in points]
        return list({repr(case | self.backend.simplify(case)): case for case in cases}.values())

    def through_tree(self, runs: list[Settings], prompts: list[Prompt], rules: str | None = None) -> list[list[Answer]]:
        """For each run, its answers."""
        pairs = list(itertools.product(prompts, runs))
        for number, (prompt, settings) in enumerate(pairs):
            self.engine.submit(Request(number, prompt, settings, rule_source=rules))
        answers: list[Answer] = []
        while len(answers) < len(pairs):
            answers += self.engine.step()
        answers.sort(key=lambda answer: answer.request_id)
        return [answers[index :: len(runs)] for index in range(len(runs))]

    def generate(self, settings: Settings, prompts: list[Prompt], ours: list[Answer]) -> list[tuple[list[int], int]]:
        """Diffulex has no exact length, so it is stopped at the forward at which our answer was full."""
        from diffulex import SamplingParams

        config = self.diffulex.config
        config.buffer_size = settings["buffer_size"]
        config.decoding_thresholds = type(config.decoding_thresholds)(**settings.thresholds())
        # Without raybench's hooks, which it puts on these two objects.
        vars(self.diffulex.scheduler).pop("postprocess", None)
        vars(self.diffulex.model_runner.sampler).pop("forward", None)
        caps = ({"max_nfe": answer.nfe} if answer.finish_reason == MAX_TOKENS else {} for answer in ours)
        sampling = [SamplingParams(**lengths.sampling_for(settings) | cap) for cap in caps]
        made = self.diffulex.generate([prompt.text for prompt in prompts], sampling, progress_log_interval=0)
        return [(each.token_ids[: settings["max_tokens"]], len(each.trajectory)) for each in made.trajectories]

    def measure(self, grid: dict[str, list[Any]], documents: int) -> dict[str, Any]:
        runs, before = self.distinct_runs(grid), self.engine.stats()
        totals: Counter[str] = Counter()
        for _ in range(ROUNDS):
            prompts = self.prompts(documents)
            self.clock.seconds.clear()
            answers = self.clock.watch("tree", self.through_tree)(runs, prompts)
            totals.update(self.clock.seconds)
            totals["nfe"] += sum(answer.nfe for own in answers for answer in own)
            totals["tokens"] += sum(answer.output_tokens for own in answers for answer in own)
            for size in grid["buffer_size"]:
                alike = [pair for pair in zip(runs, answers, strict=True) if pair[0]["buffer_size"] == size]
                totals.update(self._baseline(alike, prompts))
        after = self.engine.stats()
        return {
            "runs": len(runs),
            "documents": ROUNDS * documents,
            "tokens_an_answer": round(totals["tokens"] / (len(runs) * ROUNDS * documents)),
            "tree_s": round(totals["tree"], 2),
            "generate_s": round(totals["generate"], 1),
            "speedup": round(totals["generate"] / totals["tree"], 2),
            "rows_asked_over_rows_run": round(
                (after.rows_asked - before.rows_asked) / (after.rows_run - before.rows_run), 2
            ),
            "model_share_of_tree": round(totals["model"] / totals["tree"], 2),
            "host_us_a_forward": round(1e6 * (totals["tree"] - totals["executor"]) / totals["nfe"], 1),
            "samples_compared": totals["compared"],
            "samples_that_differ": totals["differ"],
        }

    def _baseline(self, runs: list[tuple[Settings, list[Answer]]], prompts: list[Prompt]) -> dict[str, float]:
        sample = self.luck.sample(runs, min(SAMPLED_RUNS, len(runs)))
        start = time.process_time()
        theirs = [each for settings, answers in sample for each in self.generate(settings, prompts, answers)]
        seconds = time.process_time() - start
        ours = [(answer.output_ids, answer.nfe) for _, answers in sample for answer in answers]
        scale = sum(answer.nfe for _, answers in runs for answer in answers) / sum(nfe for _, nfe in theirs)
        differ = sum(a != b for a, b in zip(ours, theirs, strict=True))
        return {"generate": seconds * scale, "compared": len(ours), "differ": differ}


def on_sums() -> dict[str, Any]:
    contest = Contest(SUMS)
    figures = {name: contest.measure(*work) for name, work in WORK.items()}
    return figures | {"walk_alone_us_a_forward": walk_alone(contest)}


def walk_alone(contest: Contest) -> float:
    """All that the host does for the first grid, from requests to answers, with the model's scores played back."""
    runs, prompts, executor = contest.distinct_runs(THRESHOLDS), contest.prompts(16), contest.executor
    recorded, run = {}, executor.run

    def record(batches: Any) -> None:
        run(batches)
        recorded.update({tuple(each.tokens for each in node.lineage()): node.scores for node in batches[0]})

    def play_back(batches: Any) -> None:
        for node in batches[0]:
            executor._allot(node, 0)
            node.scores = recorded[tuple(each.tokens for each in node.lineage())]

    executor.run = record
    forwards = sum(answer.nfe for own in contest.through_tree(runs, prompts) for answer in own)
    executor.run, clock = play_back, Clock()
    for _ in range(5):
        clock.watch("walk", contest.through_tree)(runs, prompts)
    executor.run = run
    return round(1e6 * clock.seconds["walk"] / 5 / forwards, 1)


def on_long_answers(model: str) -> dict[str, Any]:
    return Contest(LONG | {"model_path": model}).measure(THRESHOLDS, 4)


def on_the_harness() -> dict[str, str]:
    path = [ROOT / "tests/kit/cpu_harness", folder_from("DIFFULEX_CHECKOUT"), ROOT]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path)), "OMP_NUM_THREADS": "1"}


def run() -> dict[str, Any]:
    environment = on_the_harness()
    figures = apart(on_sums, env=environment)[0]
    with scratch() as folder:
        make_tiny_models.main(folder)
        figures["thresholds_on_long_answers"] = apart(on_long_answers, folder / "llada", env=environment)[0]
    return figures
