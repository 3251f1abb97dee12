"""vllm-ascend's files in, and its results out."""

import json
from pathlib import Path

import pytest

import raybench
from raybench.config import secrets
from raybench.config.nightly import read_benchmark
from raybench.config.points import Reader
from raybench.config.settings import Settings
from raybench.config.yaml_reader import located
from raybench.errors import ConfigError
from raybench.report import nightly

pytestmark = pytest.mark.usefixtures("tasks_in_process")

COLUMNS = {
    "Benchmark Duration": "duration_s",
    "Total Requests": "n_requests",
    "Failed Requests": "n_failed_requests",
    **{f"{kind} Token Throughput": f"{kind.lower()}_tokens_per_s" for kind in ("Prefill", "Input", "Output", "Total")},
}


def as_row(result, scale):
    """The row that raybench has after the run that AISBench describes. Its columns have one unit each."""
    if result in ("", None):
        return {"status": "failed" if result == "" else "done"}
    if not isinstance(result, list):
        return {"status": "done", "score": result, "score_scale": 1.0 if scale == "fraction" else 100.0}
    row = {"status": "done"}
    for name in COLUMNS.keys() & result[1].keys():
        number, _, unit = str(result[1][name]["total"]).partition(" ")
        row[COLUMNS[name]] = float(number) / (1000 if unit == "ms" else 1)
    return row


def answer_to(case):
    given = case["input"]
    if case["function"] == "hardware_label":
        return nightly.hardware_label(given["runner"])
    if case["function"] == "environment_filter":
        return nightly.environment(given["envs"])
    try:
        point = read_benchmark(given["key"], located(given["case"], "here"), Reader(Path.cwd()))
    except ConfigError:
        return "refused"
    return nightly.task_entry(Settings(point.values), as_row(given["result"], case.get("result_scale")))


def test_all_the_worked_examples_hold_key_for_key(outside_data):
    text = (outside_data / "nightly/cases.json").read_text()
    cases = json.loads(text, object_hook=lambda item: float(item["$float"]) if "$float" in item else item)["cases"]
    assert len(cases) == 24
    for case in cases:
        wanted = case.get("right", case["output"])
        wanted = "refused" if isinstance(wanted, dict) and "error" in wanted else wanted
        assert json.dumps(answer_to(case)) == json.dumps(wanted), case["id"]


@pytest.mark.parametrize(
    ("name", "devices", "notice"),
    [
        ("Qwen3-30B-A3B-W8A8", [1], "runs as lm-eval's gsm8k"),
        ("Qwen3-32B-Int8", [4, 4], "single-a3 has no benchmarks"),
        ("Qwen3-235B-A22B", [0, 0], "--set base_url="),
    ],
)
@pytest.mark.slow
def test_vllm_ascends_own_files_plan(outside_data, tmp_path, name, devices, notice):
    plan = raybench.plan(outside_data / f"nightly/{name}.yaml", tmp_path)
    assert [row["devices"] for row in plan] == devices
    assert any(notice in text for text in plan.notices)
    assert any(row["sampling"]["max_tokens"] == 1500 and row["sampling"]["ignore_eos"] for row in plan)


def test_features_and_dtype_are_what_the_server_was_given():
    command = ["--quantization", "ascend", "--speculative_config", '{"method": "mtp"}', "--enable-expert-parallel"]
    command += ['--additional-config={"enable_weight_nz_layout": true, "torchair_graph_config": {"enabled": false}}']
    envs = {"VLLM_ASCEND_ENABLE_MLAPO": 1, "VLLM_ASCEND_ENABLE_FUSED_MC2": "False"}
    assert nightly.features(command, envs) == ["weight_nz_layout", "mtp", "expert_parallel", "mlapo"]
    assert [nightly.dtype(model, command) for model in ("Q-W8A8", "Q-w4a8", "Q")] == ["w8a8", "w4a8", "bf16"]
    assert nightly.dtype("Q-W8A8", []) == "bf16"


def test_a_job_is_one_safe_file_name():
    assert [nightly.file_name(job) for job in ("", "../x", "a/b c", "..")] == ["results", "_x", "a_b_c", "results"]


@pytest.mark.parametrize(
    "command",
    [
        ["--api-key", "hush", "hush", "--port", "1"],
        ["--hf_token=hush"],
        ["env", "HF_TOKEN=hush hush"],
        ["--config", '{"a": {"access_key": "hush"}}'],
        ["--url", "https://me:hush@example.invalid/a?api_key=hush&b=1"],
        ["vllm serve --api-key 'hush hush' --port 1"],
        ["--header", "Authorization: Bearer hush"],
    ],
)
def test_a_secret_is_masked_wherever_a_command_has_it(command):
    sealed = secrets.seal_arguments(command)
    assert "hush" not in json.dumps(sealed) and secrets.reveal(sealed) == command


def test_what_only_sounds_like_a_secret_stays():
    command = ["--max-num-batched-tokens", "8", "--tokenizer", "a/b", "--eos-token", "</s>", "--api-key", "$KEY"]
    assert json.dumps(secrets.seal_arguments(command)) == json.dumps(command)


@pytest.mark.parametrize(
    ("written", "complaint"),
    [
        ({"baseline": 90}, "baseline needs a threshold"),
        ({"threshold": 0}, "threshold needs a baseline"),
        ({"case_type": "acuracy"}, "'accuracy' or 'performance'"),
        ({"serve_cmd": "vllm serve --api-key hush"}, "list of arguments"),
        ({"backend": "server"}, "either serve_cmd"),
        ({"backend": "server", "base_url": "localhost:8000"}, "not an address"),
        ({"backend": "server", "serve_cmd": ["x"], "block_size": 8}, "cannot honour block_size"),
        ({"backend": "diffulex", "envs": {"A": 1}}, "set backend: server"),
        ({"threshold": 1, "grid": {"baseline": [1, 2]}}, "two targets"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(written, complaint, tmp_path):
    with pytest.raises(ConfigError, match=complaint) as caught:
        raybench.plan(
            {"backend": "simulated", "model_path": "m", "dataset_name": "tool_selection", **written}, tmp_path
        )
    assert "hush" not in str(caught.value)
