"""Engines that share work between cases: what they are given, and what a run records of them."""

from collections import defaultdict

import pytest

import raybench
from raybench.cli import main
from raybench.report.page import render

pytestmark = pytest.mark.usefixtures("in_process")


def sweep_of(bench, cases=5, limit=4, engines=1, tasks=("sums",), **options):
    return bench.sweep(
        {"max_num_reqs": 2},
        {"dataset_limit": limit, "dataset_name": list(tasks)},
        backend_args={"shared_documents": 1, **options},
        grid={"accept_threshold": [n / 100 for n in range(cases)]},
        resources={"engines": engines},
    )


def test_the_rows_and_the_audit_are_recorded_and_told_and_verifying_does_not_distort_them(bench, capfd):
    sweep = sweep_of(bench, audit={"requests": 4, "rounding": 1, "fallback": "the two ways differ"})

    with pytest.raises(SystemExit) as exit:
        main(["run", str(sweep), "--out", str(bench.store), "--verify"])

    results, told = raybench.open_results(bench.store), capfd.readouterr().err
    (run,) = results.runs()
    assert (exit.value.code, run["rows_asked"], run["rows_run"], run["engine_starts"]) == (0, 200, 40, 4)
    node = results.samples()["node"][0].as_py()
    assert run["audits"] == [{"node": node, "requests": 4, "rounding": 1, "fallback": "the two ways differ"}]
    assert told.count("the two ways differ") == told.count("1 of 4 audited requests") == 1
    assert "200 rows asked for, 40 run (5.00x); audit: 4 requests run both ways, 1 parted by rounding" in told
    assert [answer["sharing"] for answer in bench.events("answer")] == [[1, 1]] * 20 + [[0, 0]] * 12
    page = render(results, within=1, published=())
    assert "5.00x" in page and "rows run: 200 to 40" in page


def test_without_shortcuts_neither_engines_nor_requests_share(bench):
    (run,) = raybench.run(sweep_of(bench, cases=2), bench.store, shortcuts=False).runs()

    assert [answer["sharing"] for answer in bench.events("answer")] == [[0, 0]] * 8
    assert (run["rows_asked"], run["rows_run"], run["audits"]) == (80, 80, [])


def test_the_cases_of_a_document_meet_on_one_engine_across_tasks_and_after_a_resume(bench):
    bench.task("other")
    raybench.run(sweep_of(bench, cases=10, limit=3), bench.store)
    bench.log.unlink()

    sweep = sweep_of(bench, cases=40, limit=6, engines=2, tasks=("sums", "other"), company=2, delay_s=0.001)
    run = raybench.run(sweep, bench.store).runs()[-1]

    engines_of = defaultdict(set)
    for answer in bench.events("answer"):
        engines_of[answer["prompt"]].add(answer["engine"])
    assert len(set.union(*engines_of.values())) == 2
    # The last document is split if it finds both engines idle.
    assert [len(engines) for engines in engines_of.values()][:-1] == [1] * 11
    assert run["rows_asked"] == 10 * (40 * 12 - 30) and run["rows_run"] <= 10 * 13
