"""Whole commands at 100,000 and at 1,000,000 samples: time, and the driver's peak memory."""

from typing import Any

from benchmarks.common import RAYBENCH, scratch, timed, write_sweep

DOCUMENTS = 1000


def _measure(cases: int) -> dict[str, dict[str, float]]:
    with scratch() as folder:
        (folder / "texts.txt").write_text("".join(f"{n} " + "some more words " * 12 + "\n" for n in range(DOCUMENTS)))
        # With a seed for each case every answer is different, so no score is shared.
        settings = {"backend": "simulated", "dataset_name": "infill", "dataset_data_files": "texts.txt"}
        sweep = write_sweep(folder, settings | {"temperature": 1, "grid": {"seed": list(range(cases))}})
        run = ["run", sweep, "--out", folder / "store"]
        commands = {
            "run": run,
            "resume": run,
            "show": ["show", folder / "store"],
            "show_samples": ["show", folder / "store", "--samples", "--format", "json"],
        }
        finished = {name: timed([*RAYBENCH, *command], keep_output=False) for name, command in commands.items()}
    return {name: {"s": round(done.seconds, 1), "peak_mib": round(done.peak_mib)} for name, done in finished.items()}


def run() -> dict[str, Any]:
    small, large = _measure(100), _measure(1000)
    return {
        name: {
            "100000": small[name],
            "1000000": large[name],
            "time_ratio": round(large[name]["s"] / small[name]["s"], 1),
        }
        for name in small
    }
