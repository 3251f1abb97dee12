"""References for each model and task, `per_task`, and axes of paths."""

import pytest

import raybench
from raybench.config.loading import parse_overrides, read_sweep

pytestmark = pytest.mark.usefixtures("in_process")


def lengths(plan):
    return {row["task"]: (row["sampling"]["max_tokens"], row["n_docs"]) for row in plan}


def test_each_model_and_adapter_gets_a_reference_and_one_that_has_none_a_notice(bench):
    models = [bench.model(name) for name in ("model", "b", "c")]
    sweep = bench.sweep(
        engine={"backend": "simulated", "backend_args": {}, "use_lora": True, "lora_path": "./x"},
        grid={"model_path": models, "lora_path": ["./x", "./y"], "accept_threshold": [0.5, 1], "buffer_size": [1, 4]},
        exclude=[{"model_path": models[2], "lora_path": "./y", "accept_threshold": 1}],
        reference={"accept_threshold": 1},
    )

    plan = raybench.plan(sweep)

    marked = [row["params"] for row in plan if row["reference"]]
    assert [each["model_path"][-1] + each["lora_path"][-1] for each in marked] == ["lx", "ly", "bx", "by", "cx"]
    assert {(each["accept_threshold"], each["buffer_size"]) for each in marked} == {(1, 4)}
    assert f"no reference for {models[2]} with {bench.folder}/y on sums" in " ".join(plan.notices)
    named = raybench.plan(raybench.load_sweep(sweep, {"reference.model_path": models[1]}))
    assert sum(row["reference"] for row in named) == 1 and "no reference" not in " ".join(named.notices)


def test_per_task_gives_the_cases_that_writing_each_task_out_would(bench):
    bench.task("other")
    own = {"max_tokens": 32, "dataset_limit": 3, "score_metric": "exact_match,last"}
    sweep = bench.sweep(eval={"dataset_name": ["sums", "other"], "max_tokens": 64}, per_task={"other": own})

    plan = raybench.plan(sweep)

    assert lengths(plan) == {"sums": (64, 30), "other": (32, 3)} and plan.cases[1]["params"] == {}
    (alone,) = raybench.plan(bench.sweep(name="alone", eval={"dataset_name": "other", **own}))
    assert plan.cases[1]["case_id"] == alone["case_id"]
    for override, expected in {
        "max_tokens=8": {"sums": (8, 30), "other": (8, 3)},
        "per_task.sums.max_tokens=8": {"sums": (8, 30), "other": (32, 3)},
        "dataset_name=sums": {"sums": (64, 30)},
    }.items():
        assert lengths(raybench.plan(read_sweep(sweep, parse_overrides([override])))) == expected


def test_per_task_reaches_a_groups_members_and_survives_in_the_store(bench):
    from raybench.runner.rescore import rescore

    bench.task("other")
    metrics = "[{metric: exact_match, filter_list: [strict]}]"
    (bench.tasks / "both.yaml").write_text(f"group: both\ntask: [sums, other]\naggregate_metric_list: {metrics}\n")
    per_task = {"both": {"max_tokens": 16, "dataset_limit": 2}, "other": {"max_tokens": 8, "num_fewshot": 1}}
    sweep = bench.sweep(eval={"dataset_name": "both"}, per_task=per_task)

    before = raybench.run(sweep, bench.store).cases()

    assert before["output_tokens"].to_pylist() == [24, 16, 40] and set(before["status"].to_pylist()) == {"done"}
    assert {entry["prompt"].count("Question") for entry in bench.events("answer") if "other" in entry["prompt"]} == {2}
    after = rescore(bench.store, name=None, sweep=None, overrides=parse_overrides([])).cases()
    assert after.select(["case_id", "score"]) == before.select(["case_id", "score"])


@pytest.mark.parametrize(
    ("per_task", "message"),
    [
        ({"sumz": {"max_tokens": 8}}, "Did you mean 'sums'"),
        ({"sums": {"max_token": 8}}, "Did you mean 'max_tokens'"),
        ({"sums": {"dataset_name": "x"}}, "cannot choose tasks"),
        ({"sums": 8}, "must be a mapping"),
    ],
)
def test_a_mistake_in_per_task_names_its_line(bench, per_task, message):
    with pytest.raises(raybench.ConfigError, match=rf"sweep.yaml:\d+.*{message}"):
        raybench.plan(bench.sweep(per_task=per_task))


def test_a_path_axis_takes_a_glob_in_natural_order(tmp_path):
    folder = tmp_path / "run [1]"
    for step in (4500, 500, 1000):
        (folder / f"checkpoints/step-{step}").mkdir(parents=True)
    (folder / "checkpoints/step-notes.txt").touch()
    (folder / "s.yaml").write_text("grid:\n  model_path: checkpoints/step-*\n")

    sweep = raybench.load_sweep(folder / "s.yaml")

    assert [sweep.portable[path] for (path,) in sweep.axes[0].rows] == [
        f"checkpoints/step-{n}" for n in (500, 1000, 4500)
    ]
    with pytest.raises(raybench.ConfigError, match="matches no folder"):
        raybench.load_sweep(folder / "s.yaml", {"grid.model_path": str(tmp_path / "none-*")})
