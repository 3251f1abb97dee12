"""Whole nights on a real Ray, against a scripted server."""

import json
import sys

import pytest
import yaml

import raybench
from raybench.cli import main
from tests.serving.scripted_server import COMMAND, running, seen_by

pytestmark = [pytest.mark.usefixtures("warm_ray"), pytest.mark.slow]
KEYS = "model_name hardware dtype feature vllm_version vllm_ascend_version tasks serve_cmd environment pass_fail"
PERFORMANCE = {"num_prompts": 6, "max_out_len": 4, "batch_size": 2}


def command(*arguments):
    try:
        return main(list(map(str, arguments))) or 0
    except SystemExit as stop:
        return stop.code or 0


def exported(bench):
    assert command("export", bench.store, "--format", "nightly", "--out", bench.folder / "out") == 0
    return {path.name: json.loads(path.read_text()) for path in (bench.folder / "out").iterdir()}


def test_a_night_passes_fails_dates_old_verdicts_and_keeps_its_secrets(bench, capfd, monkeypatch):
    monkeypatch.setenv("VLLM_CI_RUNNER", "linux-aarch64-a2b3-4")
    engine = {"backend": "server", "backend_args": {"log_dir": "logs"}, "serve_cmd": [*COMMAND, "--api-key", "hush-1"]}
    engine["envs"] = {"MODE": "fast", "HF_TOKEN": "hush-2", "SERVER_PORT": "DEFAULT_PORT"}
    engine["serve_args"] = {"--port": "$SERVER_PORT"}

    def night(baseline):
        cases = [{"baseline": baseline, "threshold": 0}, PERFORMANCE | {"baseline": 0.01, "threshold": 0.97}]
        return command("run", bench.sweep(engine, include=cases, name="my night"), "--out", bench.store)

    assert night(50) == 0
    results = exported(bench)["my_night.json"]
    assert list(results) == KEYS.split() and (results["hardware"], results["pass_fail"]) == ("A2", "pass")
    assert results["environment"] == {"MODE": "fast"} and "--api-key ***" in results["serve_cmd"]["mix"]
    accuracy, performance = results["tasks"]
    assert accuracy["metrics"] == {"accuracy": 50.0} and len(performance["metrics"]) == 5
    assert performance["test_input"] == PERFORMANCE
    first = capfd.readouterr()
    assert "verdict" in first.out and "older samples" not in first.err

    assert night(60) == 1
    assert [row["verdict"] for row in bench.cases()] == ["fail", "pass"]
    assert exported(bench)["my_night.json"]["pass_fail"] == "fail"
    assert command("report", bench.store, "--out", bench.folder / "out/report.html") == 0
    assert "is not within 0 points of 60" in (bench.folder / "out/report.html").read_text()
    assert command("plan", bench.folder / "my night.yaml", "--format", "json") == 0
    assert command("rescore", bench.store) == 1
    second = capfd.readouterr()
    assert "older samples, from 20" in second.err
    kept = [path for name in ("store", "out", "logs") for path in (bench.folder / name).rglob("*") if path.is_file()]
    assert not any(b"hush-" in path.read_bytes() for path in kept)
    assert "hush-" not in "".join([*first, *second, str(bench.cases())])


def test_a_server_that_never_starts_fails_the_night_which_is_still_exported(bench):
    engine = {"backend": "server", "backend_args": {"log_dir": "logs"}}
    engine["serve_cmd"] = [sys.executable, "-c", "raise SystemExit('no such model')"]

    assert command("run", bench.sweep(engine, {"baseline": 0, "threshold": 100}), "--out", bench.store) == 1

    (row,) = bench.cases()
    assert row["verdict"] == "fail" and "no such model" in row["error"].splitlines()[0]
    results = exported(bench)["sweep.json"]
    assert results["pass_fail"] == "fail" and results["tasks"][0]["metrics"] == {}


def test_a_failed_request_fails_its_case_whatever_the_speed(bench):
    bench.task(rows=[{"question": text, "answer": "1"} for text in ("a", "b", "FAIL 400 99")])
    with running() as url:
        engine = {"backend": "server", "backend_args": {}, "base_url": url}
        raybench.run(bench.sweep(engine, PERFORMANCE | {"baseline": 0, "threshold": 0}), bench.store)
    (row,) = bench.cases()
    assert (row["verdict"], row["verdict_note"]) == ("fail", "2 of 6 requests failed")


def test_two_models_whose_weights_cannot_be_seen_never_share_answers(bench):
    with running() as url:
        engine = {"backend": "server", "backend_args": {}, "base_url": url}
        for models in (["team/a", "team/b"], ["team/a", "team/c"]):
            raybench.run(bench.sweep(engine, {"dataset_limit": 2}, grid={"model_path": models}), bench.store)
        asked = sorted(request["body"]["model"] for request in seen_by(url)["requests"])

    assert asked == ["team/a", "team/a", "team/b", "team/b", "team/c", "team/c"]


def test_a_multi_node_file_runs_against_a_base_url_one_case_at_a_time(bench, caplog):
    benchmark = {"dataset_path": "team/sums", "request_conf": "vllm_api_stream_chat", "top_k": 5}
    content = {
        "test_name": "two nodes",
        "model": "team/model",
        "deployment": [{"envs": {"A": True, "LOCAL_IP": "x"}, "server_cmd": "vllm serve --enable-expert-parallel"}] * 2,
        "benchmarks": {
            "perf": benchmark | PERFORMANCE | {"case_type": "performance", "request_rate": None},
            "acc": benchmark | {"case_type": "accuracy", "batch_size": 2, "baseline": 50, "threshold": 1},
        },
    }
    file = bench.folder / "nodes.yaml"
    file.write_text(yaml.safe_dump(content, sort_keys=False))
    (bench.folder / "_datasets.yml").write_text("team/sums: {dataset_name: sums, include_path: tasks}")
    with pytest.raises(raybench.ConfigError, match="--set base_url="):
        raybench.run(file, bench.store)

    with running("--first-s", 0.02) as url:
        raybench.run(raybench.load_sweep(file, {"base_url": url}), bench.store)
        seen = seen_by(url)
        assert "cannot be seen" not in caplog.text
        raybench.run(raybench.load_sweep(file, {"base_url": url}), bench.store)

    assert "cannot be seen" in caplog.text and seen["most_running"] == 2
    assert {(r["body"]["temperature"], r["body"]["top_k"]) for r in seen["requests"]} == {(0, 5), (0.6, 5)}
    results = exported(bench)["two_nodes.json"]
    assert list(results["serve_cmd"]["dp"]) == ["node0", "node1"] and results["feature"] == ["expert_parallel"]
    assert (results["environment"], results["pass_fail"]) == ({"A": "True"}, "pass")
    assert results["tasks"][0]["test_input"] == PERFORMANCE | {"request_rate": None}


def test_the_load_of_a_performance_case_is_swept_on_any_backend(bench):
    grid = {"batch_size": [1, 4], "request_rate": [0, 20]}
    sweep = bench.sweep(eval={"num_prompts": 5, "max_out_len": 7}, grid=grid, resources={"engines": 1})

    rows = raybench.run(sweep, bench.store).cases().to_pylist()

    assert [(row["n_requests"], row["output_tokens"], row["timed"]) for row in rows] == [(5, 35, True)] * 4
    assert all(row["duration_s"] >= 0.25 for row in rows if row["request_rate"])
    assert len(bench.events("answer")) == 4 * (1 + 5), "one warm-up request and one pass"
