"""What a case costs when it does no work, and how soon a huge grid gives its first result, beside Ray Tune.

Ray's own start is on neither side's clock.
"""

import contextlib
import os
import resource
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.common import WORKERS, apart, scratch
from raybench.cluster import connection

TUNE_TRIALS = 1000
"""Tune gets the whole grid, and its pace is taken over this many trials once it is under way."""


def _grid(cases: int) -> dict[str, list[float]]:
    return {
        "accept_threshold": [n / 100 for n in range(100)],
        "add_block_threshold": [n * 100 / cases for n in range(cases // 100)],
    }


def _peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _sweep(cases: int) -> dict[str, Any]:
    return {"backend": "simulated", "dataset_name": "infill", "dataset_limit": 1, "grid": _grid(cases)}


def whole_sweep(cases: int, folder: str) -> float:
    from raybench import api

    with connection.embedded(WORKERS, {}):
        start = time.perf_counter()
        results = api.run(_sweep(cases), folder)
        seconds = time.perf_counter() - start
    assert results.cases()["status"].to_pylist() == ["done"] * cases
    return seconds


def first_result(cases: int, folder: str) -> dict[str, float]:
    """A run checks every case, then starts Ray, then its engines. Both parts outside Ray's start are timed."""
    from raybench import api

    seen: dict[str, float] = {}
    embedded = connection.embedded

    @contextlib.contextmanager
    def clocked(*arguments: Any) -> Iterator[None]:
        seen["check_s"] = time.perf_counter() - start
        with embedded(*arguments):
            threading.Thread(target=stop_at_the_first_result, args=[time.perf_counter()]).start()
            yield

    def stop_at_the_first_result(ray_is_up: float) -> None:
        while not any(Path(folder, "samples").glob("*.parquet")):
            time.sleep(0.01)
        seen.update(seconds=time.perf_counter() - ray_is_up, peak_mib=_peak_mib())
        os.kill(os.getpid(), signal.SIGINT)

    start = time.perf_counter()
    with mock.patch.object(connection, "embedded", clocked), contextlib.suppress(KeyboardInterrupt):
        api.run(_sweep(cases), folder)
    return seen


def tune_side(cases: int, folder: str, trials: int) -> dict[str, float]:
    with connection.embedded(WORKERS, {}):
        from ray import tune

        times: list[float] = []
        peaks: list[float] = []

        class Watch(tune.Callback):
            def on_trial_result(self, *_: Any, **__: Any) -> None:
                times.append(time.perf_counter())
                peaks.append(_peak_mib())
                if len(times) == trials:
                    raise KeyboardInterrupt

        start = time.perf_counter()
        with contextlib.suppress(KeyboardInterrupt):
            tune.Tuner(
                lambda point: {"score": point["accept_threshold"]},
                param_space={name: tune.grid_search(values) for name, values in _grid(cases).items()},
                tune_config=tune.TuneConfig(reuse_actors=True),
                run_config=tune.RunConfig(storage_path=folder, verbose=0, callbacks=[Watch()]),
            ).fit()
    steady = times[len(times) // 10 :]
    pace = (steady[-1] - steady[0]) / max(1, len(steady) - 1)
    return {"seconds": times[0] - start, "peak_mib": peaks[0], "seconds_per_trial": pace}


def run() -> dict[str, Any]:
    def side(function: Any, cases: int, *more: Any) -> Any:
        with scratch() as folder:
            return apart(function, cases, folder, *more)[0]

    case_s = side(whole_sweep, 10_000) / 10_000
    trial_s = side(tune_side, 10_000, TUNE_TRIALS)["seconds_per_trial"]
    first, theirs = side(first_result, 100_000), side(tune_side, 100_000, 1)
    return {
        "per_case_of_10000": {
            "raybench_ms": round(1000 * case_s, 3),
            "tune_ms": round(1000 * trial_s, 1),
            "speedup": round(trial_s / case_s, 1),
        },
        "first_result_of_100000": {
            "raybench_s": round(first["seconds"], 2),
            "tune_s": round(theirs["seconds"], 1),
            "speedup": round(theirs["seconds"] / first["seconds"], 1),
            "raybench_check_before_ray_s": round(first["check_s"], 2),
            "speedup_with_the_check": round(theirs["seconds"] / (first["seconds"] + first["check_s"]), 1),
            "raybench_driver_mib": round(first["peak_mib"]),
            "tune_driver_mib": round(theirs["peak_mib"]),
        },
    }
