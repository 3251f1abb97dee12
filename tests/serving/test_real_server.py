"""`transformers serve` with SmolLM2, started by the actor."""

import json

import pytest

import raybench
from tests.kit.workbench import ROOT, cli

pytestmark = [pytest.mark.slow, pytest.mark.alone]
EXAMPLE = ROOT / "sweeps/nightly_smollm.yaml"


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.mark.full
def test_the_example_night_passes_and_fails_with_impossible_targets(tmp_path):
    store, logs = tmp_path / "store", f"backend_args.log_dir={tmp_path}"

    def verdicts():
        assert cli("export", store, "--format", "nightly", "--out", tmp_path).returncode == 0
        tasks = json.loads((tmp_path / "nightly_smollm.json").read_text())["tasks"]
        return [(task["pass_fail"], len(task["metrics"])) for task in tasks]

    done = cli("run", EXAMPLE, "--out", store, "--fresh", "--set", logs)
    assert done.returncode == 0, done.stderr
    assert verdicts() == [("pass", 1), ("pass", 5)]
    assert all(raybench.open_results(store).samples()["raw_text"].to_pylist())

    done = cli("run", EXAMPLE, "--out", store, "--set", logs, "--set", "baseline=1e6", "--set", "threshold=1")
    assert done.returncode == 1, done.stderr
    assert verdicts() == [("fail", 1), ("fail", 5)]


@pytest.mark.full
def test_tool_capacity_is_swept_against_a_real_model(tmp_path):
    overrides = {"include": [], "grid.task_args.tool_capacity": [4, 8], "backend_args.log_dir": str(tmp_path)}
    sweep = raybench.load_sweep(EXAMPLE, overrides | {"case_type": "accuracy", "num_prompts": 3})

    rows = raybench.run(sweep, tmp_path / "store").cases().to_pylist()

    assert [(row["task_args.tool_capacity"], row["status"], row["n_docs"]) for row in rows] == [
        (4, "done", 3),
        (8, "done", 3),
    ]
    assert all(0 <= row["score"] <= 1 and row["output_tokens"] > 0 for row in rows)
    assert rows[0]["input_tokens"] < rows[1]["input_tokens"]
