"""What raybench measures at 256 streams, against the clock of a scripted server."""

import statistics
from typing import Any

import raybench
from benchmarks.common import scratch
from tests.kit.workbench import Workbench
from tests.serving.scripted_server import running, seen_by

STREAMS = 256
PROMPTS = 768
TOKENS = 64
TOLERANCE = 0.05
PACES = {"slow": (2.0, 0.05), "usual": (0.5, 0.025), "too_fast": (0.02, 0.001)}
"""Seconds to the first token, and between tokens."""


def _against(first_s: float, token_s: float) -> dict[str, Any]:
    with scratch() as folder, running("--first-s", first_s, "--token-s", token_s) as url:
        bench = Workbench(folder)
        bench.task(rows=[{"question": f"Is {n} odd?", "answer": "1"} for n in range(PROMPTS)])
        sweep = {"backend": "server", "model_path": "scripted", "base_url": url}
        sweep |= {"dataset_name": "sums", "include_path": str(bench.tasks)}
        sweep |= {"num_prompts": PROMPTS, "max_out_len": TOKENS, "batch_size": STREAMS}
        (row,) = raybench.run(sweep, bench.store).cases().to_pylist()
        seen = seen_by(url)
    served = seen["requests"][1:]  # after the warm-up
    duration_s = max(request["last_at"] for request in served) - min(request["at"] for request in served)
    speed = row["output_tokens_per_s"]
    ratios = {
        "throughput_over_servers_clock": speed / (PROMPTS * TOKENS / duration_s),
        "throughput_over_scripted": speed / (STREAMS * TOKENS / (first_s + (TOKENS - 1) * token_s)),
        "ttft_over_servers_clock": row["ttft_mean_s"] / statistics.fmean(r["first_at"] - r["at"] for r in served),
        "ttft_over_scripted": row["ttft_mean_s"] / first_s,
    }
    is_true = all(abs(ratio - 1) <= TOLERANCE for ratio in ratios.values())
    return {
        "most_streams": seen["most_running"],
        "output_tokens_per_s": round(speed),
        **{name: round(ratio, 3) for name, ratio in ratios.items()},
        "timing_note": row["timing_note"],
        "holds": is_true or "the client was the bottleneck" in (row["timing_note"] or ""),
    }


def run() -> dict[str, Any]:
    return {name: _against(*pace) for name, pace in PACES.items()}
