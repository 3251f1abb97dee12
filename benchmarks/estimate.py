"""What `plan` expects of the `sums` grid from a pilot of 32 documents, beside what the rest then costs on Diffulex.

`python -m benchmarks.estimate DOCUMENTS` runs it on fewer than all documents.
"""

import json
import sys
from typing import Any

import raybench
from benchmarks.block_tree import on_the_harness
from benchmarks.common import RAYBENCH, ROOT, apart, scratch, timed

SWEEP = ROOT / "sweeps/sums_thresholds.yaml"
PILOT_DOCUMENTS = 32
ALL_DOCUMENTS = 1319


def planned(store: str, documents: int) -> dict[str, Any]:
    plan = raybench.plan(raybench.load_sweep(SWEEP, {"dataset_limit": documents}), store)
    return {
        "forwards": [plan.forwards, *plan.forwards_range],
        "device_s": [3600 * hours for hours in (plan.device_hours, *plan.device_hours_range)],
        "nfe": {row["case_id"]: row["estimated_nfe"] for row in plan},
    }


def _compared(estimate: list[float], spent: float) -> dict[str, Any]:
    expected, low, high = map(round, estimate)
    return {"estimated": expected, "range": [low, high], "spent": round(spent), "error": round(expected / spent - 1, 3)}


def run(documents: int = ALL_DOCUMENTS) -> dict[str, Any]:
    environment = on_the_harness()
    with scratch() as store:
        command = [*RAYBENCH, "run", SWEEP, "--out", store, "--set"]
        timed([*command, f"dataset_limit={PILOT_DOCUMENTS}"], env=environment)
        estimate = apart(planned, store, documents, env=environment)[0]
        timed([*command, f"dataset_limit={documents}"], env=environment)
        results = raybench.open_results(store)
        rest, cases = results.runs()[-1], results.cases().to_pylist()
    return {
        "documents": documents,
        "forwards": _compared(estimate["forwards"], rest["forwards_asked"]),
        "device_s": _compared(estimate["device_s"], rest["device_s"]),
        "largest_error_of_a_case": round(max(abs(estimate["nfe"][c["case_id"]] / c["nfe"] - 1) for c in cases), 3),
    }


if __name__ == "__main__":
    from benchmarks import estimate  # a child process finds `planned` by its module's name

    print(json.dumps(estimate.run(*map(int, sys.argv[1:2])), indent=1))
