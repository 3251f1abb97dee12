"""Baselines on a canvas, as a sweep has them: planned, run, and measured against."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import raybench
from raybench.errors import ConfigError
from tests.analysis.stores import invoke
from tests.kit.make_tiny_models import HIDDEN
from tests.kit.workbench import ROOT

pytestmark = pytest.mark.usefixtures("in_process")
BASELINE = {"backend": "torch", "decoding_strategy": "full", "accept_rule": "schedule"}


def planned(engine, **parts):
    return raybench.plan({"engine": {"model_path": "raybench/sums-full", "model_name": "llada"} | engine} | parts)


def test_a_case_keeps_only_the_settings_that_its_strategy_reads():
    grid = {"decoding_strategy": ["multi_bd", "dual_cache"], "buffer_size": [1, 2], "exact_length": [True, False]}

    cases = planned({"backend": "torch"}, eval={"dataset_name": "sums"}, grid=grid).cases

    assert [case["params"] for case in cases][4:] == [dict.fromkeys(grid) | {"decoding_strategy": "dual_cache"}]


@pytest.mark.parametrize(
    ("engine", "words"),
    [
        (BASELINE | {"backend": "diffulex"}, "Give this case backend: torch"),
        (BASELINE | {"model_name": "sdar"}, "sdar attends block by block"),
        (BASELINE | {"decoding_strategy": "multi_bd"}, "accept_rule: top_k and rule_args.k: 1"),
        (BASELINE | {"rule_args": {"steps": 100}}, "Make it a multiple of 8"),
        (BASELINE | {"rule_args": {"by": "luck"}}, "rule_args.by"),
        ({"backend": "diffulex", "top_p": 0.9, "temperature": 1}, "Diffulex's own loop has no top_p"),
    ],
)
def test_what_cannot_run_is_refused_with_the_fix(engine, words):
    sampling = {name: engine.pop(name) for name in ("top_p", "temperature") if name in engine}
    with pytest.raises(ConfigError, match=words):
        planned(engine, eval={"dataset_name": "sums"} | sampling)


@pytest.mark.parametrize("backend", ["torch", "diffulex"])
@pytest.mark.parametrize(
    ("engine", "is_told"),
    [
        ({"model_path": "GSAI-ML/LLaDA-8B-Instruct"}, True),
        ({"model_path": "Dream-org/Dream-v0-Base-7B", "model_name": "dream"}, True),
        ({"model_path": "GSAI-ML/LLaDA-8B-Instruct", "use_lora": True, "lora_path": "some/adapter"}, False),
        ({"model_path": "raybench/sums"}, False),
    ],
)
def test_plan_warns_of_a_full_attention_model_that_is_decoded_block_causally(backend, engine, is_told):
    notices = planned(engine | {"backend": backend}, eval={"dataset_name": "sums"}).notices

    assert any("block-causally with no adapter" in notice for notice in notices) == is_told


def test_the_shipped_sweep_makes_a_table_against_the_models_own_sampler(tmp_path, capsys):
    results = raybench.run(raybench.load_sweep(ROOT / "sweeps/baselines.yaml", {"dataset_limit": 1}), tmp_path / "s")

    printed = invoke(capsys, "table", tmp_path / "s", "--format", "json")

    lines = {(line["accept_rule"], line["decoding_strategy"]): line for line in json.loads(printed.out)}
    own, cached = lines["schedule", "full"], lines["threshold", "dual_cache"]
    assert own["reference"] and own["sums speedup"] == 1 and own["sums score"] == 100 and cached["sums speedup"] > 2
    assert own["sums rows_per_token"] > 8 * cached["sums rows_per_token"]
    assert "TPF compares unlike forwards" in printed.err
    assert sum(results.cases()["rows_asked"].to_pylist()) == results.runs()[0]["rows_asked"]
    assert results.best(100, x="rows_per_token")[0]["decoding_strategy"] == "dual_cache"


def test_the_plain_models_baseline_is_the_reference_of_its_adapter_too(tiny_models, bench, capsys):
    adapter = bench.folder / "adapter"
    adapter.mkdir()
    halves = {"lora_A": torch.full((1, HIDDEN), 0.1), "lora_B": torch.full((HIDDEN, 1), 0.1)}
    tensors = {f"model.layers.0.self_attn.o_proj.{name}.weight": half for name, half in halves.items()}
    save_file(tensors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text("{}")
    shutil.copytree(tiny_models / "dream", bench.folder / "dream")
    bench.task(rows=[{"question": text, "answer": "1"} for text in ("Hi", "Ho")], doc_to_text="{{question}}")
    engine = {"backend": "torch", "model_path": "dream", "backend_args": {}, "block_size": 4, "buffer_size": 1}
    sweep = bench.sweep(
        engine=engine | {"use_lora": True, "lora_path": "adapter"},
        eval={"max_tokens": 16, "ignore_eos": True},
        grid={"accept_threshold": [0.2, 0.9]},
        include=[BASELINE | {"use_lora": False}],
        reference={"decoding_strategy": "full"},
    )
    assert not any("no reference" in notice for notice in raybench.plan(sweep).notices)

    results = raybench.run(sweep, bench.store)

    (baseline,) = (row for row in results.cases().to_pylist() if row["reference"])
    (answer,) = results.best(100)
    assert answer["use_lora"] and answer["reference_case_id"] == baseline["case_id"]
    assert answer["speedup"] == answer["tpf"] / baseline["tpf"]
    for command, name in (("report", "report.html"), ("plot", "plot.svg")):
        assert "stands in" not in invoke(capsys, command, bench.store, "--out", bench.folder / name).err
    assert "rows_per_token" in (bench.folder / "report.html").read_text()
