"""Several models, tasks and seeds: the right reference, and one answer from the command and from Python."""

import json
import statistics

import pytest

import raybench
from raybench.analysis import stats
from raybench.report.rows import strict_json
from tests.analysis.stores import cases_of, edited

TASKS = "method,task,tpf,score,reference\n" + "\n".join(
    ["slow,a,1,80,true", "slow,b,1,50,true", "even,a,2,79,", "even,b,2,49.5,", "lopsided,a,4,85,", "lopsided,b,4,44,"]
)


def test_each_model_and_task_is_held_against_its_own_reference(command, papers):
    cases = {row["case_id"]: row for row in cases_of(papers.paper)}

    rows = command("best", papers.paper, "--within", 100, "--format", "json").rows

    assert [(row["task"], row["model_path"]) for row in rows] == [
        (task, model) for task in ("other", "sums") for model in (papers.first, papers.second)
    ]
    for row in rows:
        reference = cases[row["reference_case_id"]]
        assert (reference["model_path"], reference["task"]) == (row["model_path"], row["task"])
        assert row["speedup"] == pytest.approx(12 / 5)


def test_a_store_that_marks_only_the_bases_model_gets_the_same_answers(papers, tmp_path):
    def as_first_released(row):
        row["reference"] &= row["model_path"] == papers.first

    store = edited(papers.paper, tmp_path / "s", as_first_released)
    assert raybench.open_results(store).best(100) == raybench.open_results(papers.paper).best(100)


def test_a_model_whose_reference_failed_does_not_borrow_anothers(command, papers, tmp_path):
    def fail(row):
        row.update(status="failed") if row["reference"] and row["model_path"] == papers.second else None

    store = edited(papers.paper, tmp_path / "s", fail)
    outcome = command("best", store, "--task", "sums", "--within", 100, "--format", "json")

    models = {row["case_id"]: row["model_path"] for row in cases_of(store)}
    assert [models[row["reference_case_id"]] for row in outcome.rows] == [papers.first, papers.second]
    assert "step-4500 has no finished reference" in outcome.err


def test_one_answer_for_all_models_is_against_the_best_of_their_references(papers):
    (row,) = raybench.open_results(papers.paper).best(100, task="sums", across_models=True)
    assert (row["model_path"], row["accept_threshold"]) == (papers.second, 0.3)


@pytest.mark.parametrize(("name", "values"), [("max_tokens", [6, 12]), ("num_fewshot", [0, 2])])
def test_each_value_of_a_setting_that_changes_the_question_has_its_reference(bench, in_process, tmp_path, name, values):
    settings, grid = {"dataset_limit": 2, name: values[0]}, {name: values, "accept_threshold": [0.5, 1]}
    results = raybench.run(bench.sweep(eval=settings, grid=grid, reference={"accept_threshold": 1}), bench.store)

    def as_released(row):
        row["reference"] &= row[name] == values[0]

    assert sum(results.cases()["reference"].to_pylist()) == 2
    for each in (results, raybench.open_results(edited(bench.store, tmp_path / "old", as_released))):
        assert [row["sums speedup"] for row in each.table()] == [1.71, 1] * 2
        across = each.table(rows="accept_threshold", columns=name, values="speedup")
        assert [[row[f"{name}={value} speedup"] for value in values] for row in across] == [[1.71] * 2, [1] * 2]
        assert [(row[name], round(row["speedup"], 2)) for row in each.best(200)] == [(v, 1.71) for v in values]


@pytest.mark.parametrize(
    ("grid", "named"),
    [
        ({"max_tokens": [6, 12]}, {"max_tokens": 12}),
        ({"model_path, max_tokens": [["model", 12], ["other", 6]]}, {"model_path": "model"}),
    ],
)
def test_a_length_that_the_reference_names_or_that_goes_with_a_model_shares_it(bench, in_process, grid, named):
    bench.model("other", nfe=3)
    sweep = bench.sweep(eval={"dataset_limit": 2}, grid=grid, reference=named)
    assert len(raybench.run(sweep, bench.store).best(200)) == 1


def test_a_comparison_across_models_says_so(command, stores):
    assert (
        "comparison across models" in command("best", stores.both, "--within", 100, "--as-measured", "--x", "tpf").words
    )
    assert "Compared across models" in command("table", stores.both).out


def test_where_chooses_among_the_cases_and_keeps_their_reference(command, papers, tmp_path):
    where = ["--where", "model_path=step-4500", "--where", "accept_threshold=0.7", "--where", "task=sums"]

    (row,) = command(
        "best", papers.paper, *where, "--within", 100, "--save", tmp_path / "b.yaml", "--format", "json"
    ).rows

    assert (row["model_path"], row["speedup"]) == (papers.second, pytest.approx(12 / 9))
    assert f"model_path: {papers.second}\n" in (tmp_path / "b.yaml").read_text()  # the sweep wrote it so
    assert "no row meets --where 'tpf>99'" in command("best", papers.paper, "--where", "tpf>99").err


def test_a_case_that_ran_without_the_prefix_cache_is_saved_without_it(command, stores, tmp_path):
    store = edited(stores.simulated, tmp_path / "s", lambda row: row.update(backend="diffulex"))
    command("best", store, "--save", tmp_path / "best.json")
    assert json.loads((tmp_path / "best.json").read_text())["engine"]["enable_prefix_caching"] is False


def test_tasks_of_different_lengths_average_as_one_setting_with_their_counts_summed(papers):
    cases = cases_of(papers.paper)

    row, _ = raybench.open_results(papers.paper).best(100, average=True)

    ours, theirs = (
        {
            case["task"]: case
            for case in cases
            if (case["model_path"], case["accept_threshold"]) == (papers.first, level)
        }
        for level in (0.3, 1)
    )
    assert (row["n_docs"], row["n_docs_total"], row["nfe"]) == (40, 40, 200)
    worst = min((100 * (ours[task]["score"] - theirs[task]["score"]), task) for task in ours)
    assert (row["worst_task_points"], row["worst_task"]) == (pytest.approx(worst[0]), worst[1])


def test_the_mean_names_its_worst_task_and_each_task_refuses_it(command, tmp_path):
    (tmp_path / "t.csv").write_text(TASKS)

    mean, each = (command("best", tmp_path / "t.csv", flag).words for flag in ("--average", "--each-task"))

    assert "lopsided" in mean and "0.50 points lower" in mean and "task, b, the answer scores 6.00 points" in mean
    assert "even" in each and "lopsided" not in each


def test_an_axis_that_is_linked_to_the_task_is_part_of_it_and_another_is_not(bench, in_process):
    bench.task("other")
    grid = {
        "dataset_name, max_tokens": [["sums", 64], ["other", 32]],
        "accept_threshold": [0.5, 1],
        "block_size": [8, 16],
    }
    settings = {"max_tokens": 64, "dataset_limit": 2}
    per_task = {"other": {"block_size": 4}}
    sweep = bench.sweep(eval=settings, grid=grid, per_task=per_task, reference={"accept_threshold": 1, "block_size": 8})

    rows = raybench.run(sweep, bench.store).table(average=True)

    assert [(row["accept_threshold"], row["block_size"], row["average speedup"]) for row in rows] == [
        *((0.5, 8, 1.71), (0.5, 16, 1.71), (1, 8, 1), (1, 16, 1))
    ]
    assert all(row["other score"] is not None for row in rows)


def test_seeds_are_repeats_with_a_spread_and_are_paired_by_document(command, papers):
    results = raybench.open_results(papers.seeds)
    hasty, careful = ([c for c in cases_of(papers.seeds) if c["accept_threshold"] == level] for level in (0.5, 1))

    (row,) = results.best(100, mean_over="seed")

    scores = [case["score"] for case in hasty]
    assert (row["score"], row["score_std"]) == pytest.approx((statistics.fmean(scores), statistics.stdev(scores)))
    assert row["score_std"] > 0 and (row["n_repeats"], row["seed"], row["n_docs"]) == (3, None, 30)
    by_document = (
        results.samples(case_ids=[case["case_id"] for case in own])["score"].to_numpy().reshape(3, -1).mean(axis=0)
        for own in (careful, hasty)
    )
    assert row["difference_low"] == pytest.approx(100 * stats.paired(*by_document).low)
    assert "Use --mean-over seed" in command("best", papers.seeds).err
    metric = "exact_match,last"
    mean = statistics.fmean(case[metric] for case in hasty)
    assert results.table(mean_over="seed", values=metric)[0][f"sums {metric}"] == round(mean, 2)
    assert results.table(mean_over="seed")[0]["sums score ±"] == round(100 * row["score_std"], 1)


def test_a_case_counts_once_however_its_sweeps_spell_their_paths(bench, in_process):
    for name, path in (("near", "tasks"), ("far", str(bench.tasks))):
        raybench.run(bench.sweep(name=name, eval={"include_path": path, "dataset_limit": 2}), bench.store)

    results = raybench.open_results(bench.store, sweep="all")

    assert (len(results.cases()), len(results.pareto())) == (2, 1)


def test_cases_under_different_loads_are_not_comparable(stores, tmp_path):
    def at_rate(rate):
        def change(row):
            row["config"] = json.dumps(json.loads(row["config"]) | {"request_rate": rate})

        return edited(stores.right, tmp_path / str(rate), change)

    (row,) = raybench.compare(at_rate(1), at_rate(5))
    assert (row["verdict"], row["throughput_ratio"]) == ("not comparable", None) and "request_rate" in row["reason"]


def test_checkpoints_sort_in_natural_order(command, papers):
    rows = command("show", papers.paper, "--sort", "model_path", "--format", "json").rows
    assert [row["model_path"] for row in rows] == [papers.first] * 8 + [papers.second] * 8


def test_python_gives_the_rows_of_the_commands(command, papers):
    results = raybench.open_results(papers.paper)
    asked = {
        ("best", "--each-task", "--within", 30): results.best(within=30, each_task=True),
        ("pareto", "--average", "--by", "model_path"): results.pareto(average=True, by=["model_path"]),
        ("table", "--where", "tpf>1", "--values", "score"): results.table(values="score", where="tpf>1"),
        ("compare", papers.paper): raybench.compare(results, papers.paper),
    }
    assert isinstance(results, raybench.Results)
    for (name, *flags), rows in asked.items():
        assert rows and command(name, papers.paper, *flags, "--format", "json").rows == json.loads(strict_json(rows))


@pytest.mark.slow
def test_results_show_as_a_table_in_a_notebook(stores):
    import nbclient
    import nbformat

    cell = nbformat.v4.new_code_cell(f"import raybench\nraybench.open_results({str(stores.both)!r})")

    notebook = nbclient.execute(nbformat.v4.new_notebook(cells=[cell]))

    page = notebook.cells[0].outputs[-1].data["text/html"]
    assert page.count("<tr>") == 3 and "<th>score</th>" in page
    assert "hostile&lt;i&gt;" in page and "<i>" not in page
