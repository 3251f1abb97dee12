"""As near to a GPU as a CPU gets: Diffulex's own kernels interpreted and compiled, and a pretend device."""

import itertools
import json
import os
import random
import shutil
import subprocess
import sys

import pytest
import yaml

import raybench
from raybench.config.settings import Settings
from raybench.engines import weights
from raybench.engines.diffulex import kernels
from raybench.tasks.sums import problem
from tests.kit.make_tiny_models import VOCAB
from tests.kit.published import CONFIGS, HEAD_DIM
from tests.kit.workbench import ROOT, cli, first_in_ci
from tests.real_diffulex.test_tree import LOOP, assert_shared, essence

pytestmark = pytest.mark.diffulex

BRIEF = {"decoding_strategy": "multi_bd", "block_size": 8, "buffer_size": 2, "max_tokens": 32, "max_nfe": 4}
BRIEF |= {"num_pages": 32, "max_model_len": 256}
TWO_PROMPTS = [("Eight ch", {"accept_threshold": 0.4}), ("Thirteen more", {"accept_threshold": 0.6})]


@pytest.fixture
def sums_in_bfloat16(tmp_path):
    folder = shutil.copytree(weights.locate("raybench/sums"), tmp_path / "sums")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": "bfloat16"}))
    return {"model_path": str(folder), "model_name": "llada", "mask_token_id": 2}


@pytest.fixture
def compile_kernels(diffulex_checkout, tmp_path):
    def run(jobs):
        (tmp_path / "jobs.json").write_text(json.dumps(jobs))
        command = [sys.executable, "-m", "tests.kit.compile_kernels", tmp_path / "jobs.json", tmp_path / "results.json"]
        environment = {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, diffulex_checkout])), "TRITON_HOME": str(tmp_path)}
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads((tmp_path / "results.json").read_text())

    return run


def launches_of(case, arch):
    """What the tree and the loop would compile for a row of a plan, at its model's real shape."""
    engine = Settings(case["engine_kwargs"])
    config = CONFIGS.get(case["model_path"]) or weights.config_at_hand(case["model_path"])
    for page_size in {engine["block_size"], engine["page_size"]}:
        attention = {
            "heads": config["num_attention_heads"] // engine["tensor_parallel_size"],
            "key_heads": config["num_key_value_heads"] // engine["tensor_parallel_size"],
            "head_dim": config.get("head_dim", HEAD_DIM),
            "dtype": config.get("dtype", "bfloat16"),
            "attn_impl": kernels.attn_impl(engine, config),
            "block_size": engine["block_size"],
            "page_size": page_size,
            "strategy": engine["decoding_strategy"],
        }
        yield {"arch": arch, "attention": attention, "experts": config if "n_group" in config else None}


@pytest.mark.parametrize("arch", first_in_ci(90, 80))
def test_every_shipped_config_and_sweep_compiles_at_its_models_real_shape(
    installed, in_process, compile_kernels, tmp_path, arch
):
    cheap = {"dataset_name": "sums", "dataset_limit": 1, "score_metric": None, "apply_chat_template": False}
    jobs, names = {}, set()
    for path in [*(ROOT / "configs").glob("*.yml"), *(ROOT / "sweeps").glob("*.yaml")]:
        sweep = raybench.load_sweep(path)
        uses = Settings(sweep.common.values)
        if uses["backend"] == "diffulex" or "backend=diffulex" in path.read_text():
            written = yaml.safe_load(path.read_text())
            grid = {axis: values for axis, values in written.get("grid", {}).items() if "size" in axis}
            for case in raybench.plan(dict(uses) | cheap | {"backend": "diffulex", "grid": grid}, tmp_path):
                jobs |= {json.dumps(job): job for job in launches_of(case, arch)}
            names.add(path.stem)

    faults = compile_kernels(list(jobs.values()))

    assert {key: fault for key, fault in zip(jobs, faults, strict=True) if fault} == {}
    assert {"dream_base_gsm8k", "thresholds", "block_and_buffer", "parallelism", "quickstart"} < names


@pytest.mark.parametrize(
    "shapes",
    [
        [(28, 4, 32, 80), (16, 4, 32, 80)],
        pytest.param(
            [
                (*heads, block, arch)
                for heads in [(28, 4), (12, 2), (32, 32), (16, 8), (16, 4), (32, 4), (40, 8), (64, 1)]
                for block, arch in itertools.product((4, 8, 16, 32), (80, 90))
            ],
            marks=[pytest.mark.full, pytest.mark.timeout(1800)],
        ),
    ],
    ids=["some", "all"],
)
def test_the_default_kernel_fails_to_compile_just_where_raybench_takes_the_other(compile_kernels, shapes):
    jobs, expected = [], []
    for heads, key_heads, block, arch in shapes:
        chosen = kernels.attn_impl(Settings(), {"num_attention_heads": heads, "num_key_value_heads": key_heads})
        attention = {"heads": heads, "key_heads": key_heads, "head_dim": HEAD_DIM, "dtype": "bfloat16"}
        attention |= {"block_size": block, "page_size": block, "strategy": "d2f"}
        jobs += [{"arch": arch, "attention": attention | {"attn_impl": name}} for name in (None, chosen)]
        expected += ["arange's range must be a power of 2" if chosen else None, None]

    assert compile_kernels(jobs) == expected and any(expected)


def test_a_bad_address_and_an_unwritten_page_are_caught(drive, interpreted, published):
    job = {"settings": published("sdar", vocabulary=VOCAB) | BRIEF | {"max_nfe": 2}, "work": TWO_PROMPTS[:1]}

    outside, unwritten = drive(job | {"fault": ["reads_page", 10**6]}, job | {"fault": ["reads_page", 100]})

    assert "reached outside its arguments" in outside["audit"]["fallback"]
    assert "read a page that is unwritten" in unwritten["audit"]["fallback"]


def test_on_the_real_kernels_an_answer_does_not_depend_on_the_rest_of_the_grid(drive, interpreted, sums_in_bfloat16):
    luck = random.Random(3)
    prompts = [f"Question: {problem(luck)['question']}\nAnswer:" for _ in range(2)]
    cases = [{"accept_threshold": level, "buffer_size": size} for level, size in [(0.3, 1), (0.6, 2), (0.9, 3)]]
    work = [*itertools.product(prompts[:1], cases), (prompts[1], cases[1])]
    settings = sums_in_bfloat16 | BRIEF | {"max_tokens": 48}

    (result,) = drive({"settings": settings, "work": work[:1], "then": [work, *([each] for each in work[1:])]})

    assert_shared(result)
    traces = [(*row, answer["confidence"]) for row, answer in zip(essence(result), result["answers"], strict=True)]
    assert traces[1:5] == [traces[0], *traces[5:]]


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "strategy", "block_size", "more"),
    [
        ("dream", "d2f", 32, {}),
        ("dream", "multi_bd", 4, {"tensor_parallel_size": 2}),
        ("fast_dllm_v2", "multi_bd", 8, {}),
        ("llada", "d2f", 16, {}),
        ("llada2_mini", "multi_bd", 32, {}),
        ("sdar", "multi_bd", 4, {"attn_impl": "triton"}),
        ("sdar_moe", "d2f", 8, {"data_parallel_size": 2}),
    ],
)
def test_each_family_passes_its_audit_on_the_real_kernels(
    drive, interpreted, published, family, strategy, block_size, more
):
    sizes = {"decoding_strategy": strategy, "block_size": block_size, "max_tokens": 4 * block_size, "max_nfe": 8}

    (result,) = drive({"settings": published(family, vocabulary=VOCAB) | BRIEF | sizes | more, "work": TWO_PROMPTS})

    assert_shared(result)
    assert result["audit"]["requests"] == 2


@pytest.mark.parametrize("model", first_in_ci("dream", "sums"))
def test_a_threshold_grid_runs_from_the_command_line_on_the_real_kernels(
    installed, interpreted, published, sums_in_bfloat16, bench, model
):
    sweep = sums_in_bfloat16 if model == "sums" else published("dream", vocabulary=VOCAB)
    sweep |= BRIEF | {"max_model_len": 128, "max_num_batched_tokens": 128, "max_nfe": 3, "dataset_limit": 1}
    bench.task(rows=[{"question": "Is 7 odd?", "answer": "1"}])
    sweep |= {"dataset_name": "sums", "include_path": "tasks", "grid": {"accept_threshold": [0.3, 0.6, 0.9]}}
    (bench.folder / "sweep.json").write_text(json.dumps(sweep))

    done = cli("run", "sweep.json", "--out", bench.store, cwd=bench.folder)

    assert done.returncode == 0, done.stderr
    (run,) = raybench.open_results(bench.store).runs()
    assert [(audit["requests"], audit["fallback"]) for audit in run["audits"]] == [(3, None)]
    assert run["rows_run"] < run["rows_asked"] and "triton" in run["versions"]
    assert ("engines use attn_impl: triton" in done.stderr) == (model == "dream")


def test_on_a_pretend_gpu_the_tree_leaves_no_tensor_on_the_host(drive, published):
    rule = ("Hi", {"accept_rule": "entropy_bound", "rule_args.gamma": 1})
    jobs = [
        {"settings": published(family, vocabulary=VOCAB) | BRIEF, "work": [*TWO_PROMPTS, rule, ("Hi", LOOP)]}
        for family in ("dream", "llada2_mini")
    ]

    *sound, broken = drive(
        *(job | {"on_gpu": True} for job in jobs), jobs[0] | {"on_gpu": True, "fault": ["stays_on_the_host"]}
    )

    assert [result["audit"]["fallback"] for result in sound] == [None, None]
    assert [row[-1] for result in sound for row in essence(result)] == [None] * 8
    assert "left on the host" in broken["audit"]["fallback"]
