"""Timing one case, alone on a warmed-up engine."""

import bisect
import dataclasses
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raybench.config import targets
from raybench.engines.protocol import Engine, Request
from raybench.records import Answer

_WARM_UP_REQUESTS = 4
_SLOWEST_RATE = 0.001
_TOLERATED_SHARE = 0.01


@dataclass(frozen=True)
class Load:
    requests: list[Request]
    concurrency: int
    rounds: int
    arrivals_s: Sequence[float] | None = None
    """When each request is due, from the start of a round. None sends them as fast as `concurrency` allows."""
    warm_up: int = _WARM_UP_REQUESTS
    distinct: int | None = None
    """How many prompts there are, if the requests go through them more than once."""


def load_of(requests: list[Request], capacity: int) -> Load:
    """How a case sends its requests, whose ids count from 0."""
    settings = requests[0].settings
    load = Load(requests, settings["batch_size"] or capacity, settings["timing_rounds"])
    if not targets.is_performance(settings):
        return load
    count, rate = max(len(requests), settings["num_prompts"] or 0), settings["request_rate"] or 0
    return dataclasses.replace(
        load,
        requests=[dataclasses.replace(requests[index % len(requests)], id=index) for index in range(count)],
        arrivals_s=poisson_arrivals(count, rate, settings["seed"]) if rate >= _SLOWEST_RATE else None,
        warm_up=1,
        distinct=len(requests) if count > len(requests) else None,
    )


def poisson_arrivals(count: int, rate: float, seed: int) -> list[float]:
    """Stretched so that the last is due at `count / rate`, as in AISBench: chance then moves only the gaps."""
    luck = random.Random(seed)
    times = [0.0, *itertools.accumulate(luck.expovariate(1.0) for _ in range(count - 1))]
    return [due * count / rate / (times[-1] or 1.0) for due in times]


@dataclass(frozen=True)
class Timed:
    answer: Answer
    ttft_s: float | None
    latency_s: float


@dataclass(frozen=True)
class Measurement:
    samples: list[Timed]
    metrics: dict[str, Any]
    held_back: int = 0
    """How many requests fell due while no more could be in flight."""


def measure(engine: Engine, load: Load, beat: Callable[[], None]) -> Measurement:
    """The round of median duration is reported whole, unless a round had errors. `beat` is called at every step."""
    warm_up = load.requests[: min(load.warm_up, load.concurrency)]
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
    counts = {"n_requests": len(chosen.samples), "n_failed_requests": _errors(chosen)}
    metrics: dict[str, Any] = chosen.metrics | spread | counts
    metrics["timing_note"] = "; ".join(filter(None, [metrics["timing_note"], *_departures(load, chosen)])) or None
    return Measurement(
        _one_for_each_prompt(chosen.samples, load.distinct) if load.distinct else chosen.samples, metrics
    )


def _departures(load: Load, measurement: Measurement) -> Iterator[str]:
    """How the load that was measured differs from the one that the case names."""
    first, count = load.requests[0], len(load.requests)
    settings = first.settings
    if load.distinct:
        yield f"{count} requests repeat {load.distinct} prompts, which a prefix cache answers faster"
    lengths = [timed.answer.output_tokens for timed in measurement.samples if timed.answer.error is None]
    if settings["ignore_eos"] and first.prompt.hide is None and lengths and None not in lengths:
        came, asked = sum(filter(None, lengths)), len(lengths) * settings["max_tokens"]
        if not math.isclose(came, asked, rel_tol=_TOLERATED_SHARE):
            yield f"{asked:,} output tokens were asked for with ignore_eos, and {came:,} came"
    if (settings["batch_size"] or 0) > count:
        yield f"batch_size is {settings['batch_size']}, and there were only {count} requests"
    if load.arrivals_s and measurement.held_back > _TOLERATED_SHARE * count:
        yield (
            f"{measurement.held_back} of {count} requests were sent later than request_rate says, "
            f"since {load.concurrency} were in flight (batch_size)"
        )


def _one_for_each_prompt(samples: list[Timed], prompts: int) -> list[Timed]:
    """A failure if there is one, so that the case is tried again. Otherwise the first."""
    kept: dict[int, Timed] = {}
    for sample in sorted(samples, key=lambda sample: (sample.answer.error is None, sample.answer.request_id)):
        sample.answer.request_id %= prompts
        kept.setdefault(sample.answer.request_id, sample)
    return list(kept.values())


def _errors(measurement: Measurement) -> int:
    return sum(sample.answer.error is not None for sample in measurement.samples)


def _round(engine: Engine, load: Load, beat: Callable[[], None]) -> Measurement:
    engine.reset()
    due = load.arrivals_s or [0.0] * len(load.requests)
    sent_at: dict[int, float] = {}
    samples: list[Timed] = []
    held_back = counted = 0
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
        if len(sent_at) - len(samples) >= load.concurrency:
            full_until = min((answer.finished_at or now for answer in answers), default=now)
            overdue = bisect.bisect(due, full_until - start)
            held_back += max(0, overdue - max(len(sent_at), counted))
            counted = max(counted, overdue)
        for answer in answers:
            sent, finished = sent_at[answer.request_id], answer.finished_at or now
            end = max(end, finished)
            samples.append(Timed(answer, answer.first_token_at and answer.first_token_at - sent, finished - sent))
    stats = engine.stats()
    return Measurement(
        samples,
        _metrics([sample for sample in samples if sample.answer.error is None], end - min(sent_at.values()))
        | {"peak_memory_bytes": stats.peak_memory_bytes, "timing_note": "; ".join(stats.notes) or None},
        held_back,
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
