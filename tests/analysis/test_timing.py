"""`raybench time`, and ranking by the clock. The speeds that decide a test are written into the store."""

import json
import shlex
import shutil

import pytest
import yaml

import raybench
from raybench.merging.merge import merge
from tests.analysis.stores import cases_of, edited
from tests.kit.in_process import engines_in_process
from tests.kit.workbench import Workbench
from tests.report.pages import body, figures

GRID = {"accept_threshold": [0.3, 0.6, 1.0], "buffer_size": [1, 4]}
REFERENCE = {"accept_threshold": 1.0, "buffer_size": 1}


def with_speeds(store, target):
    """A forward of the larger buffer is slow alone, and fast in a batch."""

    def set_speed(row):
        if row["timed"]:
            config = json.loads(row["config"])
            cost = {(1, 1): 1, (4, 1): 3, (1, 4): 0.5, (4, 4): 0.25}[config["buffer_size"], config["batch_size"]]
            row["output_tokens_per_s"] = 100 * row["tpf"] / cost

    return edited(store, target, set_speed)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    bench = Workbench(tmp_path_factory.mktemp("timing"))
    with engines_in_process():
        raybench.run(bench.sweep(grid=GRID, reference=REFERENCE, resources={"engines": 1}), bench.store)
        bench.untimed = shutil.copytree(bench.store, bench.folder / "untimed")
        raybench.time(bench.store, within=100, concurrency=[1, 4])
    bench.timed = with_speeds(bench.store, bench.folder / "timed")
    return bench


def test_only_the_reference_and_the_fastest_case_of_each_shape_are_timed(job):
    timed = raybench.open_results(job.store, sweep="sweep-timed")

    rows = timed.cases().to_pylist()

    assert {(r["accept_threshold"], r["buffer_size"], r["batch_size"], r["n_docs"]) for r in rows} == {
        (*case, *load) for case in ((1, 1), (0.3, 1), (0.3, 4)) for load in ((1, 8), (4, 16))
    }
    assert all(row["output_tokens_per_s"] > 0 for row in rows)
    assert timed.runs()[0]["engine_starts"] == 2
    assert cases_of(job.store) == cases_of(job.untimed)


def test_best_ranks_by_the_clock_for_each_concurrency_with_the_scores_of_all_documents(command, job):
    (before,) = command("best", job.untimed, "--within", 100, "--where", "buffer_size=4", "--format", "json").rows

    outcome = command("best", job.timed, "--within", 100, "--format", "json")

    alone, batched = outcome.rows
    assert [(row["concurrency"], row["buffer_size"]) for row in outcome.rows] == [(1, 1), (4, 4)]
    assert (alone["speedup"], batched["speedup"]) == pytest.approx((2.4, 4.8))
    assert (alone["output_tokens_per_s"], alone["speedup_by"]) == (pytest.approx(240), "output_tokens_per_s")
    for name in ("case_id", "n_docs", "score", "chance_within"):
        assert batched[name] == before[name]
    assert "4.80x by tokens/s at concurrency 4" in outcome.words and "raybench time" not in outcome.words
    assert raybench.open_results(job.timed).best(100, x="tpf")[0]["speedup_by"] == "tpf"
    for asked in ({"x": "output_tokens_per_s"}, {}):
        rows = raybench.open_results(job.timed, sweep="all").best(100, **asked)
        assert [row["case_id"] for row in rows] == [alone["case_id"], batched["case_id"]]


def test_save_needs_a_concurrency_where_the_answers_differ(command, job, tmp_path):
    save = ["best", job.timed, "--within", 100, "--save", tmp_path / "b.yaml"]

    assert "--concurrency" in command(*save).err and not list(tmp_path.iterdir())
    assert "only at 1, 4" in command(*save, "--concurrency", 16).err
    assert command(*save, "--concurrency", 4).status == 0

    saved = yaml.safe_load((tmp_path / "b.yaml").read_text())
    assert saved["engine"]["buffer_size"] == 4 and saved["eval"].keys().isdisjoint({"timing", "batch_size"})


def test_best_gives_the_command_that_it_needs_and_that_command_resumes(command, job, tmp_path, in_process):
    store = shutil.copytree(job.untimed, tmp_path / "my store")
    asked = ["best", store, "--within", 100, "--where", "accept_threshold>0.5"]
    assert "raybench time" not in command(*asked, "--where", "buffer_size=1").err

    reason, _, given = command(*asked).err.strip().rpartition(": raybench ")

    assert "differ in cost" in reason
    first, again = (command(*shlex.split(given)) for _ in range(2))
    assert (first.status, again.status) == (0, 0) and "by tokens/s at concurrency 16" in first.words
    assert "114 samples generated" in first.err and "0 samples generated; 114 reused" in again.err
    assert "raybench time" not in command(*asked).err
    assert "could be faster are not timed" in command("best", store, "--within", 100).err


def test_the_table_the_plot_and_the_report_go_by_the_clock_and_say_so(command, job, tmp_path):
    rows = raybench.open_results(job.timed).table(concurrency=1)
    assert [row["sums speedup"] for row in rows] == [2.4, 0.8, None, None, 1, None]
    assert rows[0]["sums speedup by"] == "tokens_per_s_at_1"
    table = command("table", job.timed, "--format", "markdown").out
    assert "| sums Speed-up (Tokens/s at 1) | sums Speed-up (Tokens/s at 4) |" in table
    assert "| **2.40**\u00d7 | 2.40\u00d7 |" in table and "| 0.80\u00d7 | **4.80**\u00d7 |" in table

    command("plot", job.timed, "--within", 100, "--out", tmp_path / "f.svg")
    command("report", job.timed, "--within", 100, "--out", tmp_path / "r.html")

    for concurrency, fastest in ((1, 240), (4, 960)):
        assert f"Tokens per second at concurrency {concurrency}" in (tmp_path / "f.svg").read_text()
        (traces,) = figures(tmp_path / "r.html", f"score-tokens_per_s_at_{concurrency}")
        assert traces["Safe to ship"]["x"] == [fastest]
    assert "4.80x by tokens/s at concurrency 4" in body(tmp_path / "r.html")


def test_timings_outlast_a_larger_grid_and_a_merge(job, tmp_path, in_process):
    store = shutil.copytree(job.timed, tmp_path / "store")
    larger = job.sweep(name="larger", grid=GRID | {"accept_threshold": [0.3, 0.8, 1.0]}, reference=REFERENCE)
    raybench.run(larger, store)
    merge([str(store), str(job.untimed)], str(tmp_path / "merged"))

    for each in (store, tmp_path / "merged"):
        assert [row["speedup"] for row in raybench.open_results(each).best(100)] == pytest.approx([2.4, 4.8])


def test_other_weights_are_not_timed_for_old_scores_and_do_not_inherit_old_timings(bench, in_process):
    sweep = bench.sweep(grid=GRID, reference=REFERENCE, eval={"dataset_limit": 2})
    raybench.run(sweep, bench.store)
    assert raybench.time(bench.store, 100, concurrency=1).best(100)[0]["concurrency"] == 1

    bench.model(tokens=24)

    with pytest.raises(raybench.ConfigError, match="has changed since"):
        raybench.time(bench.store, 100, concurrency=1)
    assert raybench.run(sweep, bench.store).best(100)[0]["speedup_by"] == "tpf"


def test_a_model_that_is_not_timed_keeps_its_answer_by_tpf(papers, tmp_path, in_process):
    store = shutil.copytree(papers.paper, tmp_path / "store")

    results = raybench.time(store, 100, concurrency=2, documents=2, each_task=True, where="model_path=step-500")

    assert [row["speedup_by"] for row in results.best(100, each_task=True)] == ["output_tokens_per_s", "tpf"]


def test_a_task_is_timed_with_the_prompts_that_its_group_gives_it(bench, in_process):
    bench.task("other")
    metric = {"metric": "exact_match", "filter_list": "strict"}
    group = {"group": "both", "task": [{"task": "sums", "num_fewshot": 3}, "other"], "aggregate_metric_list": [metric]}
    (bench.tasks / "both.yaml").write_text(yaml.safe_dump(group))
    untimed = raybench.run(bench.sweep(eval={"dataset_name": "both", "dataset_limit": 2}), bench.store)

    raybench.time(bench.store, task="sums", concurrency=1)

    timed = raybench.open_results(bench.store, sweep="sweep-timed").samples(columns=["prompt"])["prompt"].to_pylist()
    assert len(timed) == 2 and {*timed} < {*untimed.samples(columns=["prompt"])["prompt"].to_pylist()}
    assert [row["concurrency"] for row in raybench.time(bench.store, concurrency=1).best()] == [1, 1, 1]


def test_a_timed_sweep_is_ranked_by_its_clock(command, stores, tmp_path):
    store = edited(stores.both, tmp_path / "s", lambda row: row.update(output_tokens_per_s=600 / row["tpf"]))

    (row,) = command("best", store, "--within", 200, "--format", "json").rows

    assert (row["tpf"], row["speedup_by"]) == (1, "output_tokens_per_s")
    assert "Speed-up (Tokens/s)" in command("table", store).out


@pytest.mark.parametrize("flag", [("--concurrency", "0"), ("--concurrency", "1;16"), ("--documents", "0")])
def test_a_bad_load_is_refused(command, job, flag):
    outcome = command("time", job.untimed, *flag)
    assert outcome.status == 2 and flag[0] in outcome.err
