"""Whatever a checkpoint's files say against a sweep, `plan` says, with the setting to change."""

import json
import shutil

import pytest

import raybench
from raybench.engines import weights

pytestmark = pytest.mark.usefixtures("in_process", "tasks_in_process")

SUMS = {"backend": "torch", "decoding_strategy": "multi_bd", "dataset_name": "sums", "dataset_limit": 2}
SUMS |= {"buffer_size": 1, "exact_length": True}
LLADA = {"model_name": "llada"}
NO_MASK = {"config": {"mask_token_id": None}, "tokenizer_config": {"mask_token": None}}


@pytest.fixture
def edited(tmp_path):
    """A copy of the shipped model with other values in its JSON files."""

    def edit(**files):
        folder = shutil.copytree(weights.locate("raybench/sums"), tmp_path / "copy")
        for name, changes in files.items():
            path = folder / f"{name}.json"
            path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
        return {"model_path": str(folder)}

    return edit


@pytest.mark.parametrize("backend", ["torch", "diffulex"])
@pytest.mark.parametrize(
    ("files", "settings", "notice"),
    [
        ({}, LLADA | {"mask_token_id": 3}, "is 2 in config.json and 2 in the tokenizer"),
        ({"config": {"mask_token_id": 0}}, LLADA, "engines use mask_token_id 0, but that of"),
        ({}, {"model_name": "sdar"}, "Set model_name: llada."),
        ({"config": {"block_size": 4}}, LLADA, "has blocks of 4"),
        ({}, LLADA | {"max_model_len": 4096}, "acts as 2048"),
        ({"config": {"quantization_config": {"quant_method": "fp8"}}}, LLADA, "is quantized (fp8)"),
        ({}, LLADA | {"temperature": 0.1}, "take confidences after the temperature"),
    ],
)
def test_a_choice_that_goes_against_the_files_gets_a_notice(edited, backend, files, settings, notice):
    assert notice in " ".join(raybench.plan(SUMS | edited(**files) | settings | {"backend": backend}).notices)


@pytest.mark.parametrize("settings", [{}, {"mask_token_id": 2}, {"temperature": 1}])
def test_a_sweep_that_fits_gets_none(settings):
    assert raybench.plan(SUMS | LLADA | {"model_path": "raybench/sums"} | settings).notices == []


@pytest.mark.parametrize("command", [raybench.plan, raybench.run])
@pytest.mark.parametrize(
    ("files", "settings", "fix"),
    [
        ({}, {}, "Set model_name: llada"),
        ({"config": {"model_type": "Fast_dLLM_Qwen"}}, {}, "Set model_name: fast_dllm_v2"),
        (NO_MASK, LLADA, "Set mask_token_id: 2"),
        ({}, LLADA | {"mask_token_id": 126336}, "has only 576 tokens. Set it to 2"),
        ({"config": {"model_type": "bert"}}, LLADA, "is a masked LM"),
    ],
)
def test_what_cannot_be_right_is_refused_before_anything_starts(edited, tmp_path, command, files, settings, fix):
    with pytest.raises(raybench.ConfigError, match=fix):
        command(SUMS | edited(**files) | settings, tmp_path / "store")

    assert not (tmp_path / "store").exists()


def test_an_adapter_names_its_base(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "Dream-org/Dream-v0-Base-7B"}')
    adapted = SUMS | LLADA | {"model_path": "raybench/sums", "use_lora": True, "lora_path": str(tmp_path)}

    assert "was trained on Dream-org/Dream-v0-Base-7B" in " ".join(raybench.plan(adapted).notices)
    with pytest.raises(raybench.ConfigError, match="is an adapter"):
        raybench.plan(SUMS | {"model_path": str(tmp_path)})


def test_a_start_that_cannot_succeed_is_tried_once(tmp_path, caplog):
    results = raybench.run(SUMS | {"model_path": "raybench/sums", "model_name": "dream"}, tmp_path)

    assert results.cases()["status"].to_pylist() == ["failed"] and caplog.text.count("did not start") == 1


def test_a_collapse_at_a_low_temperature_is_not_blamed_on_the_filter(tmp_path, caplog):
    raybench.run(SUMS | LLADA | {"model_path": "raybench/sums", "temperature": 0.05, "dataset_limit": 5}, tmp_path)

    assert "may not be at fault: Diffulex's samplers take confidences after the temperature" in caplog.text


@pytest.mark.parametrize(
    ("load", "is_fixed"),
    [
        ({"batch_size": 8}, False),
        ({"request_rate": 2, "num_prompts": 2}, False),
        ({"batch_size": 8, "case_type": "performance"}, True),
        ({"max_out_len": 256}, True),
    ],
)
def test_only_a_load_that_names_its_kind_or_its_length_changes_answers(bench, load, is_fixed):
    bench.task(generation_kwargs={"until": ["Question:"], "do_sample": True, "temperature": 0.7})

    (row,) = raybench.plan(bench.sweep(eval=load))

    assert (row["sampling"]["ignore_eos"], row["sampling"]["temperature"]) == ((True, 0) if is_fixed else (False, 0.7))
