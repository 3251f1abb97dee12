"""diffulex_bench's files, classes and codec."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import raybench
from raybench.config import (
    BenchmarkConfig,
    EngineConfig,
    EvalConfig,
    decode_model_arg_value,
    encode_model_arg_value,
)

# Forwarded only when set, so that the installed engine's own default applies.
pytestmark = pytest.mark.usefixtures("tasks_in_process")

BRANCH_DEFAULTS = {
    "main": {
        "attn_impl": "triton_grouped",
        "enable_prefill_cudagraph": False,
        "skip_warmup": False,
        "enable_vllm_layers": True,
        "dmax_sampler_fast_path": True,
        "dmax_force_prefill_active": False,
        "enable_vectorized_sampler": False,
        "enable_vectorized_sampler_compile": False,
    },
    "mbd-lms": {"attn_impl": "triton", "enable_prefill_cudagraph": True},
}
COMPLETION = {"remask_threshold": 0.4, "token_stability_threshold": 0.0}


def completed(kwargs):
    return kwargs | {"decoding_thresholds": COMPLETION | kwargs["decoding_thresholds"]}


@pytest.mark.parametrize("branch", BRANCH_DEFAULTS)
def test_every_stock_file_plans_to_the_arguments_that_diffulex_bench_passes(outside_data, branch):
    folder = outside_data / "diffulex-configs" / branch
    files = json.loads((folder / "expected.json").read_text())["files"]
    files.pop("experiment/_defaults.yml", None)
    assert len(files) >= 9
    for name, expected in files.items():
        records = expected["experiments"].values() if "experiments" in expected else [expected]
        wanted = [(record, task) for record in records for task in record["eval"]["dataset_name"].split(",")]
        rows = raybench.plan(folder / name).cases
        assert len(rows) == len(wanted), name
        for row, (record, task) in zip(rows, wanted, strict=True):
            assert (row["task"], row["model_path"], row["sampling"]) == (task, record["model_path"], record["sampling"])
            assert BRANCH_DEFAULTS[branch] | row["engine_kwargs"] == completed(record["engine_kwargs"]), name
        if "experiments" not in expected:
            assert BenchmarkConfig.from_yaml(folder / name).get_diffulex_kwargs() == rows[0]["engine_kwargs"]


def test_an_experiments_model_path_yields_to_its_environment_variable(outside_data, monkeypatch):
    monkeypatch.setenv("LLADA2_MINI_CAP_MODEL", "/models/mine")
    plan = raybench.plan(outside_data / "diffulex-configs/mbd-lms/experiment/llada2_mini_cap.yml")
    assert {row["model_path"] for row in plan} == {"/models/mine"}


def test_flat_and_nested_forms_and_aliases_give_the_same_config():
    flat = BenchmarkConfig.from_dict(
        {
            "model_path": "org/model",
            "diffusion_block_size": 16,
            "decoding_strategy": "fast_dllm",
            "decoding_thresholds": {"accept_threshold": 0.5},
            "accept_threshold": 0.8,
            "num_pages": 9,
            "lora_path": "unused",
            "max_tokens": 64,
        }
    )
    engine = {"model_path": "org/model", "block_size": 16, "diffusion_block_size": 4, "decoding_strategy": "multi_bd"}
    engine |= {"decoding_thresholds": {"accept_threshold": 0.8}, "num_pages": 9, "lora_path": "unused"}

    assert flat == BenchmarkConfig.from_dict({"engine": engine, "eval": {"max_tokens": 64}})
    kwargs = flat.get_diffulex_kwargs()
    assert (kwargs["block_size"], kwargs["num_pages"], kwargs["lora_path"]) == (16, 9, "")
    assert kwargs["decoding_thresholds"]["semi_complete_threshold"] == 0.9
    assert not {"model_path", "tokenizer_path", "attn_impl", "backend"} & kwargs.keys()
    assert flat.engine.extra_engine_kwargs == {"num_pages": 9} and flat.engine.to_dict()["num_pages"] == 9
    assert BenchmarkConfig.from_dict({"engine": engine}).eval == EvalConfig()


@pytest.mark.parametrize("kind", ["yaml", "json"])
def test_a_saved_config_reads_back_equal(tmp_path, kind):
    config = BenchmarkConfig(EngineConfig("模型/é"), EvalConfig(system_instruction="1e3", task_args={"seed": 2}))
    config.engine.apply_updates({"accept_threshold": 0.7, "skip_warmup": True})
    config.dataset_limit, config.output_dir = 5, "out"

    getattr(config, f"save_{kind}")(tmp_path / f"config.{kind}")

    assert "模型" in (tmp_path / f"config.{kind}").read_text(encoding="utf-8")
    assert getattr(BenchmarkConfig, f"from_{kind}")(tmp_path / f"config.{kind}") == config
    assert (config.eval.dataset_limit, config.model_name) == (5, "dream")


def test_a_bad_update_changes_nothing():
    engine = EngineConfig("org/model")
    with pytest.raises(raybench.ConfigError, match="Did you mean 'buffer_size'"):
        engine.apply_updates({"block_size": 8, "bufer_size": 2})
    assert engine == EngineConfig("org/model")


def test_the_codec_has_diffulex_benchs_spelling():
    assert encode_model_arg_value([1, 2]) == "b64json:WzEsMl0="
    assert [encode_model_arg_value(value) for value in (None, True, 0.5, "plain")] == [None, True, 0.5, "plain"]
    with pytest.raises(raybench.ConfigError, match="base64"):
        decode_model_arg_value("b64json:not base64")


TEXT = st.text() | st.text().map("b64json:{}".format)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
)


@given(VALUES)
def test_any_value_survives_the_codec_without_a_comma(value):
    encoded = encode_model_arg_value(value)
    assert "," not in str(encoded) and decode_model_arg_value(encoded) == value
