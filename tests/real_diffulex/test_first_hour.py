"""The traps that a user meets who follows Diffulex's own guide with real checkpoints."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import raybench
from tests.kit.workbench import ROOT, cli

pytestmark = pytest.mark.diffulex

LOOP = {"backend_args.share_forwards": False}


def ids_of(result):
    return [answer["output_ids"] for answer in result["answers"]]


@pytest.mark.full
def test_diffulex_is_found_after_its_own_editable_install(diffulex_checkout, models, bench):
    """The driver plans with it, a scorer reads its task, and an actor and a further rank import it."""
    checkout, site = bench.folder / "my checkout", bench.folder / "site"
    shutil.copytree(diffulex_checkout, checkout, ignore=shutil.ignore_patterns(".git", "docs", "assets"))
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, "--editable", checkout]
    subprocess.run(install, check=True)
    path = [ROOT / "tests/kit/cpu_harness", site, ROOT]
    environment = {"PYTHONPATH": os.pathsep.join(map(str, path))}
    plain = subprocess.run([sys.executable, "-c", "import diffulex"], env=os.environ | environment, capture_output=True)
    assert plain.returncode, "the install maps the package by now, so this test shows nothing"
    sweep = {"model_path": str(models / "dream"), "block_size": 8, "max_tokens": 48, "tensor_parallel_size": 2}
    (bench.folder / "sweep.json").write_text(json.dumps(sweep | {"dataset_name": "gsm8k_diffulex", "dataset_limit": 2}))

    done = cli("run", "sweep.json", "--out", bench.store, cwd=bench.folder, env=environment)

    assert done.returncode == 0, done.stderr
    assert "not the source" not in done.stderr
    assert [(case["status"], case["n_docs"]) for case in bench.cases()] == [("done", 2)]


def test_an_adapter_that_is_not_merged_has_no_dropout(drive, models, tmp_path):
    config = {"r": 2, "lora_alpha": 2, "lora_dropout": 0.5, "target_modules": ["o_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    down, up = np.random.RandomState(0).randn(2, 2, 64).astype(np.float32)
    prefix = "base_model.model.model.layers.0.self_attn.o_proj"
    tensors = {f"{prefix}.lora_A.weight": down, f"{prefix}.lora_B.weight": up.T.copy()}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    plain = {"model_path": str(models / "dream"), "block_size": 8, "max_tokens": 64, "max_model_len": 256}
    merged = plain | {"use_lora": True, "lora_path": str(tmp_path)}
    apart = merged | {"pre_merge_lora": False}

    base, *adapted = drive(*({"settings": s, "work": [("Hi", {})] * 3} for s in (plain, merged, apart, apart | LOOP)))

    assert [ids_of(result) for result in adapted] == [ids_of(adapted[0])[:1] * 3] * 3
    assert ids_of(base) != ids_of(adapted[0])
    assert [result["looped"] for result in adapted[:2]] == [0, 0]


def test_the_strategy_fast_dllm_v2_stops_at_any_length(drive, models):
    settings = {"model_path": str(models / "fast_dllm_v2"), "model_name": "fast_dllm_v2", "ignore_eos": True}
    settings |= {"decoding_strategy": "fast_dllm_v2", "block_size": 8, "max_model_len": 100, "max_nfe": 999}
    work = [("Hello", {"max_tokens": length}) for length in (59, 40, 200)] + [("x" * 97, {})]

    (result,) = drive({"settings": settings, "work": work})

    whole, cut, longest, refused = result["answers"]
    assert cut["output_ids"] == whole["output_ids"][:40] and len(whole["output_ids"]) == 59
    assert [answer["finish_reason"] for answer in (whole, cut)] == ["max_new_tokens_reached"] * 2
    assert (len(longest["output_ids"]), longest["finish_reason"]) == (91, "max_model_len_reached")
    assert "too long" in refused["error"]


@pytest.mark.full
def test_a_command_that_is_too_large_for_the_ranks_buffer_reaches_them(drive, models):
    settings = {"model_path": str(models / "sdar"), "model_name": "sdar", "decoding_strategy": "multi_bd"} | LOOP
    settings |= {"block_size": 4, "max_nfe": 2, "max_model_len": 1024, "num_pages": 4000}
    settings |= {"max_num_reqs": 256, "max_num_batched_tokens": 200_000}
    work = [("x" * 398, {})] * 512

    many, one = drive(
        {"settings": settings | {"data_parallel_size": 2}, "work": work}, {"settings": settings, "work": work[:1]}
    )

    assert many["spilled"] and ids_of(many) == ids_of(one) * 512


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model_name": "llada2", "sampling_mode": "edit", "edit_threshold": 0.5}, "no sampler of this Diffulex reads"),
        ({"accept_threshold": 0.999}, "bfloat16, where accept_threshold 0.999 acts as 1."),
        ({"accept_threshold": 0.901}, "acts as 0.902344"),
    ],
)
def test_a_setting_that_diffulex_takes_otherwise_than_written_gets_a_notice(installed, tmp_path, settings, words):
    (tmp_path / "config.json").write_text('{"torch_dtype": "bfloat16"}')
    common = {"model_path": str(tmp_path), "dataset_name": "sums", "dataset_limit": 1, "decoding_strategy": "multi_bd"}

    assert any(words in notice for notice in raybench.plan(common | settings).notices)
