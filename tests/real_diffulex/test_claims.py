"""Every shortcut, against unmodified Diffulex."""

import json
import os
import shutil

import duckdb
import pandas
import pytest

import raybench
from raybench.engines.diffulex import source
from tests.kit.workbench import cli, first_in_ci

pytestmark = [pytest.mark.diffulex, pytest.mark.usefixtures("on_gpus")]

THE_135 = {
    "add_block_threshold": [0.1, 0.3, 0.5, 0.7, 0.9],
    "semi_complete_threshold": [0.85, 0.9, 0.95],
    "accept_threshold": [0.85, 0.9, 0.95],
    "buffer_size": [1, 2, 4],
}


def distinct(answers):
    return len({json.dumps(own) for own in answers.values()})


def test_the_checkout_is_the_source_that_the_claims_are_for():
    assert source.installed_version() == source.CHECKED_VERSION


@pytest.mark.full
def test_a_gsm8k_grid_runs_on_two_actors_and_outside_readers_open_it(sweep_of, bench, outside_data, assert_as_alone):
    files = {split: str(outside_data / "gsm8k" / f"{split}.jsonl") for split in ("test", "train")}
    grid = {"accept_threshold": [0.3, 0.6, 0.9], "add_block_threshold": [0.1, 0.5], "semi_complete_threshold": [0.6, 1]}
    sweep = sweep_of(
        dataset_name="gsm8k", dataset_data_files=files, dataset_limit=4, num_fewshot=0, max_model_len=1024, grid=grid
    )
    os.mkdir(os.environ["RAYBENCH_TEST_MEETING"])

    results = raybench.run(sweep, bench.store)

    assert distinct(assert_as_alone(sweep, results)) > 6
    assert results.runs()[-1]["engine_starts"] == 2
    assert len(pandas.read_parquet(bench.store / "cases.parquet")) == 12
    assert duckdb.sql(f"select sum(n_docs) from '{bench.store}/cases.parquet' where tpf > 0").fetchall() == [(48,)]


@pytest.mark.full
@pytest.mark.parametrize(("model", "block_size", "runs"), [("dream", 32, 87), ("sdar", 4, 9)])
def test_the_135_cases_take_fewer_runs_and_each_equals_its_own(
    sweep_of, bench, assert_as_alone, model, block_size, runs
):
    sizes = {"block_size": block_size, "page_size": block_size, "max_tokens": 7 * block_size, "dataset_limit": 2}
    sweep = sweep_of(model, grid=THE_135, **sizes)

    results = raybench.run(sweep, bench.store)

    assert (raybench.plan(sweep).runs, bench.stored_samples()) == (runs, 2 * runs)
    assert distinct(assert_as_alone(sweep, results)) > 4
    run = results.runs()[-1]
    assert run["engine_starts"] <= 2 and run["rows_asked"] > 2 * run["rows_run"]


@pytest.mark.parametrize(
    ("model", "strategy"),
    first_in_ci(
        *((model, strategy) for model in ("dream", "sdar", "llada", "llada2") for strategy in ("multi_bd", "d2f")),
        ("fast_dllm_v2", "multi_bd"),
    ),
)
def test_settings_change_on_a_live_engine_and_neutral_ones_change_nothing(
    sweep_of, bench, assert_as_alone, model, strategy
):
    grid = {
        "accept_threshold": [0.4, 0.9],
        "buffer_size": [1, 3],
        "add_block_threshold, semi_complete_threshold": [[0, 0.3], [0.26, 0.9], [0.37, 0.99]],
    }
    neutral = {"page_size": 8, "remask_threshold": 0.9, "edit_threshold": 0.5, "multi_block_prefix_full": False}
    capacity = {"max_num_reqs": 2, "gpu_memory_utilization": 0.5, "max_num_batched_tokens": 256, "skip_warmup": False}
    include = [{}, neutral, capacity, {"token_stability_threshold": 0.5}, {"max_nfe": 5}, {"ignore_eos": True}]
    sweep = sweep_of(model, decoding_strategy=strategy, grid=grid, include=include, resources={"engines": 1})

    results = raybench.run(sweep, bench.store)

    assert distinct(assert_as_alone(sweep, results)) > 4
    assert results.runs()[-1]["engine_starts"] == 1
    assert results.cases()["same_as"].to_pylist()[13:15] == [results.cases()["case_id"][12].as_py()] * 2


@pytest.mark.full
@pytest.mark.parametrize(
    "sampler",
    [{"sampling_mode": "edit"}, {}, {"enable_vectorized_sampler": True}],
    ids=["edit", "naive", "vectorized"],
)
def test_llada2_takes_thresholds_on_a_live_engine(sweep_of, bench, assert_as_alone, sampler):
    grid = {"accept_threshold": [0.4, 0.9], "add_block_threshold": [0.1, 0.9], "edit_threshold": [0.2, 0.9]}
    sweep = sweep_of("llada2", grid=grid, resources={"engines": 1}, **sampler)

    results = raybench.run(sweep, bench.store)

    assert distinct(assert_as_alone(sweep, results)) >= 4
    assert results.runs()[-1]["engine_starts"] == 1


@pytest.mark.full
def test_the_strategy_that_forces_the_prefix_cache_on_is_not_changed_by_it(sweep_of, bench, assert_as_alone):
    bench.task(rows=[{"question": "x" * 32, "answer": "1"}] * 3, doc_to_text="{{question}}")
    sizes = {"buffer_size": 4, "page_size": 8, "max_num_reqs": 1, "resources": {"engines": 1}}
    sweep = sweep_of("fast_dllm_v2", decoding_strategy="fast_dllm_v2", grid={"max_tokens": [64, 96]}, **sizes)

    assert_as_alone(sweep, raybench.run(sweep, bench.store))


@pytest.mark.full
def test_preempted_requests_run_again(sweep_of, bench, assert_as_alone):
    scarce = {"num_pages": 14, "page_size": 8, "ignore_eos": True, "max_nfe": 500, "resources": {"engines": 1}}
    sweep = sweep_of(grid={"accept_threshold": [0.4, 0.9]}, backend_args={"share_forwards": False}, **scarce)

    results = raybench.run(sweep, bench.store)

    assert_as_alone(sweep, results)
    assert results.runs()[-1]["forwards_run"] > results.runs()[-1]["forwards_asked"], "nothing was preempted"


@pytest.mark.full
def test_another_diffulex_gets_no_shortcuts_and_its_new_fields_pass_through(installed, sweep_of, bench):
    for package in ("diffulex", "diffulex_kernel"):
        shutil.copytree(installed / package, bench.folder / "newer" / package)
    config = bench.folder / "newer/diffulex/config.py"
    text = config.read_text().replace("    fdv2_use_block_cache: bool = True", "    brand_new: int = 0")
    config.write_text(
        text.replace("        self.profiler_config =", "        assert self.brand_new == 3\n        _ =", 1)
    )
    sweep = bench.folder / "sweep.json"
    sweep.write_text(json.dumps(sweep_of("sdar", grid={"accept_threshold": [0.5, 0.9]}).to_dict()))
    newer = {"PYTHONPATH": f"{bench.folder / 'newer'}{os.pathsep}{os.environ['PYTHONPATH']}"}

    done = cli("run", sweep, "--out", bench.store, "--engine-arg", "brand_new=3", env=newer)

    assert done.returncode == 0, done.stderr
    assert "not the source that raybench was checked on" in done.stderr and "2 engine starts" in done.stderr
    assert [case["same_as"] for case in bench.cases()] == [None, None]
    gone = cli("plan", sweep, "--engine-arg", "fdv2_use_block_cache=false", env=newer)
    assert (gone.returncode, "installed Diffulex has no field 'fdv2_use_block_cache'" in gone.stderr) == (2, True)
    assert cli("plan", sweep, "--engine-arg", "brand_new=3").returncode == 2
