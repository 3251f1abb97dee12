"""A run with a budget: it stops in order, its cases are level, and the same command goes on."""

import json

import pytest

import raybench
from tests.analysis.stores import invoke

pytestmark = pytest.mark.usefixtures("in_process")


def documents_of(results):
    return results.cases()["n_docs"].to_pylist()


def test_a_budget_of_samples_keeps_models_and_tasks_level_on_one_device_until_the_sweep_is_done(bench, capsys):
    bench.task("short", [{"question": f"Is <{n}> even?", "answer": "1"} for n in range(4)])
    sweep = bench.sweep(
        eval={"dataset_name": ["sums", "short"], "dataset_limit": 10},
        grid={"model_path": [bench.model("a", nfe=3), bench.model("b", nfe=5)], "accept_threshold": [0.5, 0.9]},
        resources={"engines": 1},
    )
    command = ["run", sweep, "--out", bench.store, "--budget", "samples=28", "--format", "json"]

    first, second, third = (invoke(capsys, *command) for _ in range(3))

    assert [outcome.status for outcome in (first, second, third)] == [1, 1, 0]
    assert [[row["n_docs"] for row in json.loads(outcome.out)] for outcome in (first, second, third)] == [
        [3, 3] * 4,
        [9, 4] * 4,
        [10, 4] * 4,
    ]
    assert "Stopped by the budget samples=28, after 24 samples, 96 forwards and " in first.err
    assert "32 samples of 8 cases still to generate. The same command goes on" in first.err
    assert len(bench.events("answer")) == bench.stored_samples() == 56
    outcomes = [run["outcome"] for run in raybench.open_results(bench.store).runs()]
    assert outcomes == ["out of budget", "out of budget", "finished"]


def test_a_budget_of_forwards_gives_each_document_to_one_engine_with_all_its_cases(bench):
    sweep = bench.sweep(
        backend_args={"shared_documents": 1},
        grid={"accept_threshold": [0.1, 0.5, 0.9], "block_size": [8, 16]},
        resources={"engines": 1},
    )
    seen = []

    results = raybench.run(sweep, bench.store, budget={"forwards": 20 * 42 + 5}, on_case=seen.append)

    (run,) = results.runs()
    assert (documents_of(results), run["forwards_asked"], seen) == ([20] * 6, 20 * 42, [])
    assert [cost["widths"] for cost in run["engine_costs"]] == [{"3": 20}] * 2
    assert run["engine_starts"] <= 6
    finished = raybench.run(sweep, bench.store, budget={"forwards": 10 * 42}, on_case=seen.append)
    assert (finished.runs()[-1]["outcome"], [row["n_docs"] for row in seen]) == ("finished", [30] * 6)


def test_a_budget_below_one_document_still_advances_and_timed_cases_come_last_and_whole(bench):
    sweep = bench.sweep(
        eval={"dataset_limit": 2},
        grid={"accept_threshold": [0.1, 0.5, 0.9]},
        include=[{"accept_threshold": 0.7, "timing": True, "timing_rounds": 1}],
    )

    steps = [documents_of(raybench.run(sweep, bench.store, budget={"samples": n})) for n in (2, 5, 1)]

    assert steps == [[1, 1, 0, 0], [2, 2, 2, 0], [2, 2, 2, 2]]


def test_gpu_hours_count_cores_on_the_cpu_and_what_was_in_flight_is_stored(bench, caplog):
    sweep = bench.sweep(grid={"block_size": [8, 16, 32]}, resources={"engines": 1}, search={"budget": {"samples": 500}})
    caplog.set_level("INFO", "raybench")

    results = raybench.run(sweep, bench.store, budget={"gpu_hours": 1e-9, "samples": 1000})

    assert 0 < len(bench.events("answer")) == sum(documents_of(results)) <= 3
    assert results.runs()[-1]["shortfall"]["budget"] == "gpu_hours=1e-09"
    assert "gpu_hours counts the hours of their cores" in caplog.text
    assert "`run` ignores it. A run is limited by --budget KIND=N" in caplog.text
    assert documents_of(raybench.run(sweep, bench.store, budget={"gpu_hours": 1})) == [30] * 3


def test_a_round_that_costs_far_more_than_its_forecast_is_cut_short_level_and_loses_nothing(bench):
    bench.task("long", [{"question": f"Is <{n}> {'hard' if n else 'easy'}?", "answer": "1"} for n in range(100)])
    bench.model(nfe=1, nfe_if={"hard": 40})
    sweep = bench.sweep(
        {"max_num_reqs": 2}, {"dataset_name": "long"}, grid={"accept_threshold": [0.1, 0.9]}, resources={"engines": 1}
    )

    results = raybench.run(sweep, bench.store, budget={"forwards": 400})

    documents = documents_of(results)
    assert len(bench.events("answer")) == sum(documents) and max(documents) - min(documents) <= 4
    assert 400 < results.runs()[-1]["forwards_asked"] <= 400 + 2 + 8 * 40


def test_a_backend_that_counts_no_forwards_refuses_a_budget_of_them(bench):
    bench.model(nfe=None)
    with pytest.raises(raybench.RunError, match=r"counts no forwards.*samples, device_s or gpu_hours"):
        raybench.run(bench.sweep(), bench.store, budget={"forwards": 100})
    assert bench.stored_samples() == 1


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("gpu_hour=2", "there is no budget of 'gpu_hour'. Did you mean 'gpu_hours'?"),
        ("device_s=-1", "device_s is -1, but must be a number above 0"),
        ("device_s=nan", "device_s is nan, but must be a number above 0"),
        ("gpu_hours=2h", "gpu_hours is '2h', but must be a number above 0"),
        ("samples=1.5", "samples is 1.5, but must be a whole number above 0"),
        ("100", "expected KIND=N"),
    ],
)
def test_a_bad_budget_is_refused_before_anything_runs(bench, capsys, flag, words):
    for command in ("run", "submit"):
        outcome = invoke(capsys, command, "no-such-sweep.yaml", "--out", bench.store, "--budget", flag)
        assert (outcome.status, f"--budget {flag}: {words}" in outcome.err) == (2, True)


def test_a_cut_short_sweep_can_be_read(bench, capsys):
    sweep = bench.sweep(grid={"accept_threshold": [0.1, 0.5, 0.9]}, reference={"accept_threshold": 0.9})
    raybench.run(sweep, bench.store, budget={"samples": 30})

    best = invoke(capsys, "best", bench.store, "--within", 100, "--format", "json")

    assert [row["accept_threshold"] for row in json.loads(best.out)] == [0.1]
    assert "its cases are compared on 10 of 30 documents" in best.err
    assert invoke(capsys, "pareto", bench.store).status == 0
