"""`on_case`, and the trackers that are built on it."""

import json
import sys
from types import SimpleNamespace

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


def test_a_tracker_gets_a_new_key_for_each_new_result_and_only_then(bench, monkeypatch):
    keys = []
    tracker = SimpleNamespace(log=lambda key, name, row: keys.append(key))
    monkeypatch.setitem(trackers._TRACKERS, "mlflow", lambda sweep: tracker)
    timed = {"backend": "simulated", "dataset_name": "infill", "dataset_limit": 2, "timing": True, "timing_rounds": 1}

    for night, baseline in (("monday", 50), ("monday", 50), ("tuesday", 50), ("tuesday", 0)):
        raybench.run(timed | {"baseline": baseline, "threshold": 1}, bench.folder / night, _trackers=["mlflow"])

    assert keys[0] == keys[1] and len(set(keys)) == 3


def test_a_deleted_wandb_run_is_logged_under_another_id(monkeypatch):
    ids = []

    def log_as(self, run_id, name, row):
        ids.append(run_id)
        if len(ids) == 1:
            raise OSError(f"run {run_id} was previously created and deleted; try a new run id")

    monkeypatch.setattr(trackers._WandB, "_log_as", log_as)
    trackers._WandB("sweep").log("key", "name", {})
    assert ids == ["key", "key-2"]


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

    # As a killed driver leaves them: a run of this result, and an old one of a result that will not come again.
    experiment = runs[0].info.experiment_id
    client.update_run(runs[0].info.run_id, "RUNNING")
    old = client.create_run(experiment, start_time=1, tags=runs[0].data.tags | {"raybench_key": "other"})
    invoke(capsys, "run", sweep, "--out", bench.store, "--log", "mlflow")
    assert [client.get_run(run.info.run_id).info.status for run in (runs[0], old)] == ["FINISHED", "KILLED"]

    client.delete_experiment(experiment)
    assert "Runs go to sweep-2" in invoke(capsys, "run", sweep, "--out", bench.store, "--log", "mlflow").words
    assert len(client.search_runs([client.get_experiment_by_name("sweep-2").experiment_id])) == 3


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
