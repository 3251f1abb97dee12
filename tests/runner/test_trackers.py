"""`on_case`, and the trackers that are built on it."""

import json
import sys

import pytest

import raybench
from raybench import trackers
from tests.analysis.stores import invoke

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def sweep(bench):
    fault = {"do": "broke", "when": {"accept_threshold": 0.7}}
    grid = {"accept_threshold": [0.5, 0.7, 0.9]}
    resources = {"engines": 1, "scorers": 1, "max_retries": 0}
    return bench.sweep(eval={"dataset_limit": 2}, grid=grid, backend_args={"faults": [fault]}, resources=resources)


def test_on_case_gets_each_finished_row_once_and_cannot_stop_the_sweep(bench, sweep, caplog):
    seen = []

    def on_case(row):
        seen.append(row)
        raise OSError("full")

    rows = raybench.run(sweep, bench.store, on_case=on_case).cases().to_pylist()

    assert sorted(seen, key=lambda row: row["accept_threshold"]) == rows
    assert [row["status"] for row in rows] == ["done", "failed", "done"] and caplog.text.count("on_case raised") == 1


def test_a_tracker_that_fails_does_not_stop_the_sweep(bench, capsys, monkeypatch):
    monkeypatch.setitem(trackers._TRACKERS, "mlflow", lambda sweep: 1 / 0)

    outcome = invoke(capsys, "run", bench.sweep(eval={"dataset_limit": 2}), "--out", bench.store, "--log", "mlflow")

    assert outcome.status == 0 and "mlflow failed" in outcome.err and "lacks 1 of the cases" in outcome.err


def test_a_tracker_that_is_unknown_or_not_installed_is_refused_before_anything_runs(bench, sweep, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    for name, message in (("mlflo", "Did you mean 'mlflow'"), ("wandb", "raybench[wandb]")):
        outcome = invoke(capsys, "run", sweep, "--out", bench.store, "--log", name)
        assert outcome.status == 2 and message in outcome.err and not bench.store.exists()


@pytest.mark.slow
def test_mlflow_has_one_run_for_each_case_also_after_a_resume(bench, sweep, capsys, monkeypatch):
    monkeypatch.chdir(bench.folder)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{bench.folder}/mlflow.db")
    import mlflow

    for _ in range(2):
        assert "mlflow failed" not in invoke(capsys, "run", sweep, "--out", bench.store, "--log", "mlflow").err

    client = mlflow.MlflowClient()
    runs = client.search_runs([client.get_experiment_by_name("sweep").experiment_id])
    runs.sort(key=lambda run: run.data.params["accept_threshold"])
    assert [run.info.status for run in runs] == ["FINISHED", "FAILED", "FINISHED"]
    assert [(run.data.tags["case_id"], run.data.metrics.get("score"), run.data.metrics.get("tpf")) for run in runs] == [
        (row["case_id"], row["score"], row["tpf"]) for row in bench.cases()
    ]


@pytest.mark.slow
def test_wandb_has_one_offline_run_for_each_case(bench, sweep, capsys, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(bench.folder))
    import wandb

    outcome = invoke(capsys, "run", sweep, "--out", bench.store, "--log", "wandb", "--format", "json")
    wandb.teardown()

    assert "wandb failed" not in outcome.err
    logs = [path.read_bytes() for path in bench.folder.glob("wandb/offline-run-*/*.wandb")]
    assert len(logs) == 3
    for row in outcome.rows:
        (own,) = [log for log in logs if row["case_id"].encode() in log]
        assert row["status"] == "failed" or json.dumps(row["tpf"]).encode() in own
