import json
import os
import shutil
import statistics
import subprocess
import sys

import pytest

import raybench
from raybench.analysis import stats
from tests.analysis.stores import edited, with_failed_reference
from tests.kit.workbench import ROOT


def scores(store, case_id):
    return raybench.open_results(store).samples(case_ids=[case_id])["score"].to_pylist()


def test_best_is_the_fastest_within_with_the_paired_interval_against_the_reference(command, stores):
    cases = [row for row in raybench.open_results(stores.grid).cases().to_pylist() if row["task"] == "sums"]
    (reference,) = [row for row in cases if row["reference"]]

    (row,) = command("best", stores.grid, "--task", "sums", "--within", 100, "--format", "json").rows

    expected = stats.paired(scores(stores.grid, reference["case_id"]), scores(stores.grid, row["case_id"]))
    assert (row["accept_threshold"], row["reference_case_id"]) == (0.5, reference["case_id"])
    assert row["difference_points"] == pytest.approx(100 * (row["score"] - reference["score"]))
    assert (row["difference_low"], row["difference_high"]) == pytest.approx((100 * expected.low, 100 * expected.high))


def test_best_says_whether_the_data_settle_it(command, stores):
    (row,) = command("best", stores.simulated, "--within", 100, "--format", "json").rows
    between = -(row["difference_points"] + row["difference_low"]) / 2

    results = raybench.open_results(stores.simulated)
    assert [results.best(within, safe=False)[0]["settled"] for within in (100, between)] == [True, False]
    assert "the best-scoring one itself" in command("best", stores.both, "--within", 5).words


def test_a_lower_score_wins_where_lower_is_better(command, stores, tmp_path):
    store = edited(stores.both, tmp_path / "s", lambda row: row.update(higher_is_better=False))
    assert [row["score"] for row in command("pareto", store, "--format", "json").rows] == [0]


@pytest.mark.parametrize("status", ["failed", "partial", "pruned"])
def test_an_unfinished_case_never_stands_on_the_front(command, stores, tmp_path, status):
    store = edited(stores.both, tmp_path / "s", lambda row: row.update(status=status) if row["tpf"] > 1 else None)
    outcome = command("pareto", store, "--format", "json")
    assert [row["tpf"] for row in outcome.rows] == [1]
    assert status in outcome.err


def test_a_mostly_truncated_case_is_flagged(command, stores):
    outcome = command("pareto", stores.both)
    assert "truncated" in outcome.out and "most answers were truncated" in outcome.err


def test_an_unfinished_reference_is_not_replaced_in_silence(command, stores, tmp_path):
    store = with_failed_reference(stores.grid, tmp_path / "s")
    assert "no finished reference" in command("best", store).err


def test_the_mean_over_tasks_has_an_interval_and_needs_every_task(command, stores):
    cases = {row["case_id"]: row for row in raybench.open_results(stores.grid).cases().to_pylist()}

    outcome = command("best", stores.grid, "--average", "--within", 100, "--format", "json")

    (row,) = outcome.rows
    assert row["task"] == "other+sums"
    assert row["score"] == pytest.approx(statistics.fmean(cases[member]["score"] for member in row["members"]))
    assert row["difference_low"] < row["difference_points"] < row["difference_high"]
    assert "left out of the mean" in outcome.err


def test_aup_of_a_store_is_in_percent(command, stores):
    (row,) = command("aup", stores.right, "--format", "json").rows
    assert (row["aup"], row["y_max"]) == (100, 100)


@pytest.mark.parametrize("name", ["best.yaml", "best.json"])
def test_the_saved_config_plans_as_a_case_that_the_store_already_has(command, stores, name):
    path = stores.bench.folder / name
    (row,) = command("best", stores.simulated, "--within", 100, "--save", path, "--format", "json").rows

    (case,) = raybench.plan(path, stores.simulated)

    assert case["engine_kwargs"]["decoding_thresholds"]["accept_threshold"] == row["accept_threshold"] == 0.1
    assert case["n_stored"] == case["n_docs"] == row["n_docs"]


def test_a_saved_config_moves_with_its_project(command, bench, in_process, tmp_path_factory):
    raybench.run(bench.sweep(eval={"dataset_limit": 2}), bench.store)
    command("best", bench.store, "--save", bench.folder / "configs/best.yaml")
    assert "model_path: ../model\n" in (bench.folder / "configs/best.yaml").read_text()

    moved = shutil.copytree(bench.folder, tmp_path_factory.mktemp("moved") / "project")

    (case,) = raybench.plan(moved / "configs/best.yaml", moved / "store")
    assert (case["model_path"], case["n_stored"]) == (str(moved / "model"), 2)


def test_save_refuses_to_choose_between_tasks(command, stores, tmp_path):
    outcome = command("best", stores.grid, "--save", tmp_path / "best.yaml")
    assert outcome.status == 2 and "--task" in outcome.err
    assert not list(tmp_path.iterdir())


@pytest.mark.diffulex
def test_diffulex_bench_loads_the_saved_config(command, stores, tmp_path, diffulex_checkout):
    command("best", stores.grid, "--task", "sums", "--within", 100, "--save", tmp_path / "best.yaml")
    script = (
        "import json; from diffulex_bench.config import BenchmarkConfig as C; c = C.from_yaml('best.yaml');"
        "print(json.dumps([c.dataset_name, c.get_diffulex_kwargs()['decoding_thresholds']]))"
    )
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests/kit/cpu_harness"), str(diffulex_checkout)])}

    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=env, text=True)

    task, thresholds = json.loads(printed.splitlines()[-1])
    assert (task, thresholds["accept_threshold"], thresholds["add_block_threshold"]) == ("sums", 0.5, 0.1)


@pytest.mark.parametrize("name", ["best", "pareto", "aup"])
def test_a_store_without_results_gets_a_message(command, stores, tmp_path, name):
    for store in (tmp_path, edited(stores.right, tmp_path / "s", lambda row: False)):
        outcome = command(name, store)
        assert outcome.status == 2 and str(store) in outcome.err
