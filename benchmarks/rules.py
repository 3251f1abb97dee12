"""What a user's rule costs beside the built-in one, and what traces cost, on Diffulex with the `sums` model."""

import dataclasses
import pickle
from typing import Any

from benchmarks.block_tree import SUMS, THRESHOLDS, Contest, on_the_harness
from benchmarks.common import Clock, apart
from raybench.config.settings import Settings
from raybench.engines import Answer
from raybench.engines.decoding.walk import Walk
from raybench.keys import int_key
from raybench.store import schema
from raybench.store.files import to_bytes

RESTATED = "def restated(block, tau):\n    return block.confidence > tau\n"
WORK = {"threshold_grid": (THRESHOLDS, 4), "one_case": ({"buffer_size": [4]}, 16)}
"""Each grid, with its documents in one turn."""
TURNS = 6


def _stored_bytes(answers: list[tuple[str, int, Answer]]) -> int:
    """Takes answers the way from an actor to a part of the store."""
    rows = [
        {
            "generation_key": key,
            "prompt_key": prompt,
            "answer_key": int_key(prompt, answer.text),
            "raw_text": answer.text,
        }
        | {name: getattr(answer, name) for name in schema.SAMPLES.names if hasattr(answer, name)}
        for key, prompt, answer in pickle.loads(pickle.dumps(answers))
    ]
    return len(to_bytes(schema.table_of([tuple(map(row.get, schema.SAMPLES.names)) for row in rows], schema.SAMPLES)))


def _measure(contest: Contest, clock: Clock, grid: dict[str, list[Any]], documents: int) -> dict[str, Any]:
    runs = contest.distinct_runs(grid)
    own = [Settings(run | {"accept_rule": "own.py:restated", "rule_args.tau": run["accept_threshold"]}) for run in runs]
    sides = {"built_in": (runs, None), "restated": (own, RESTATED)}
    clock.seconds.clear()
    differ, traced = 0, []
    for turn in range(TURNS):
        prompts = contest.prompts(documents)
        order = sorted(sides, reverse=bool(turn % 2))
        made = {
            name: clock.watch(name, contest.through_tree)(sides[name][0], prompts, sides[name][1]) for name in order
        }
        pairs = [pair for both in zip(*made.values(), strict=True) for pair in zip(*both, strict=True)]
        differ += sum((a.output_ids, a.nfe) != (b.output_ids, b.nfe) for a, b in pairs)
        for index, prompt in enumerate(prompts):
            traced += [(f"{n:016x}", int_key(prompt.text), each[index]) for n, each in enumerate(made["built_in"])]
    plain = [(*keys, dataclasses.replace(answer, accepted_at=None, confidence=None)) for *keys, answer in traced]
    _stored_bytes(traced[:1])  # imports what it needs
    sizes = [clock.watch(name, _stored_bytes)(answers) for name, answers in (("traced", traced), ("plain", plain))]
    seconds = clock.seconds
    return {
        "restated_speed": round(seconds["built_in"] / seconds["restated"], 3),
        "samples_that_differ": differ,
        "trace_share_of_time": round(
            (seconds["trace"] / 2 + seconds["traced"] - seconds["plain"]) / seconds["built_in"], 4
        ),
        "samples_file_with_traces_over_without": round(sizes[0] / sizes[1], 2),
    }


def on_sums() -> dict[str, Any]:
    contest, clock = Contest(SUMS), Clock()
    Walk._trace = clock.watch("trace", Walk._trace)
    return {name: _measure(contest, clock, *work) for name, work in WORK.items()}


def run() -> dict[str, Any]:
    return apart(on_sums, env=on_the_harness())[0]
