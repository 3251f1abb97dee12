"""Timing one case, alone on a warmed-up engine."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raybench.engines.protocol import Engine, Request
from raybench.records import Answer

_WARM_UP_REQUESTS = 4


@dataclass(frozen=True)
class Load:
    requests: list[Request]
    concurrency: int
    rounds: int
    arrivals_s: Sequence[float] | None = None
    """When each request is due, from the start of a round. None sends them as fast as `concurrency` allows."""


@dataclass(frozen=True)
class Timed:
    answer: Answer
    ttft_s: float | None
    latency_s: float


@dataclass(frozen=True)
class Measurement:
    samples: list[Timed]
    metrics: dict[str, Any]


def measure(engine: Engine, load: Load, beat: Callable[[], None]) -> Measurement:
    """The round of median duration is reported whole, unless a round had errors. `beat` is called at every step."""
    warm_up = load.requests[: min(_WARM_UP_REQUESTS, load.concurrency)]
    _round(engine, dataclasses.replace(load, requests=warm_up, arrivals_s=None), beat)
    rounds = sorted((_round(engine, load, beat) for _ in range(load.rounds)), key=lambda r: r.metrics["duration_s"])
    worst = max(rounds, key=_errors)
    chosen = worst if _errors(worst) else rounds[len(rounds) // 2]
    speeds = [speed for each in rounds if (speed := each.metrics["output_tokens_per_s"]) is not None]
    spread = {
        "output_tokens_per_s_min": min(speeds, default=None),
        "output_tokens_per_s_max": max(speeds, default=None),
        "output_tokens_per_s_std": statistics.stdev(speeds) if len(speeds) > 1 else None,
    }
    return Measurement(chosen.samples, chosen.metrics | spread)


def _errors(measurement: Measurement) -> int:
    return sum(sample.answer.error is not None for sample in measurement.samples)


def _round(engine: Engine, load: Load, beat: Callable[[], None]) -> Measurement:
    engine.reset()
    due = load.arrivals_s or [0.0] * len(load.requests)
    sent_at: dict[int, float] = {}
    samples: list[Timed] = []
    start = end = time.perf_counter()
    while len(samples) < len(load.requests):
        beat()
        while len(sent_at) < len(due) and len(sent_at) - len(samples) < load.concurrency:
            now = time.perf_counter()
            if now - start < due[len(sent_at)]:
                break
            request = load.requests[len(sent_at)]
            sent_at[request.id] = now
            engine.submit(request)
        if len(sent_at) == len(samples):
            time.sleep(min(0.1, max(0.0, start + due[len(sent_at)] - time.perf_counter())))
            continue
        answers = engine.step()
        now = time.perf_counter()
        for answer in answers:
            sent, finished = sent_at[answer.request_id], answer.finished_at or now
            end = max(end, finished)
            samples.append(Timed(answer, answer.first_token_at and answer.first_token_at - sent, finished - sent))
    stats = engine.stats()
    return Measurement(
        samples,
        _metrics([sample for sample in samples if sample.answer.error is None], end - min(sent_at.values()))
        | {"peak_memory_bytes": stats.peak_memory_bytes, "timing_note": "; ".join(stats.notes) or None},
    )


def _metrics(samples: list[Timed], duration_s: float) -> dict[str, Any]:
    def rate(values: list[Any], seconds: float | None = duration_s) -> float | None:
        return sum(values) / seconds if values and None not in values and seconds else None

    inputs = [sample.answer.input_tokens for sample in samples]
    outputs = [sample.answer.output_tokens for sample in samples]
    firsts = [sample.ttft_s for sample in samples if sample.ttft_s is not None]
    metrics = {
        "duration_s": duration_s,
        "output_tokens_per_s": rate(outputs),
        "input_tokens_per_s": rate(inputs),
        "total_tokens_per_s": rate(inputs + outputs),
        "prefill_tokens_per_s": rate(inputs, sum(firsts) if len(firsts) == len(samples) else None),
    }
    for name, seconds in (("ttft", firsts), ("latency", [sample.latency_s for sample in samples])):
        metrics[f"{name}_mean_s"] = statistics.fmean(seconds) if seconds else None
        for percent in (50, 90, 99):
            metrics[f"{name}_p{percent}_s"] = float(np.percentile(seconds, percent)) if seconds else None
    return metrics
