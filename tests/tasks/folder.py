"""A folder with the task `qa`, whose nth question is "Qn?" and has the answer "An"."""

import yaml

import raybench
from raybench.planner.planner import Planner
from raybench.tasks.pool import TaskPool
from tests.kit.workbench import write_lines

ROWS = [{"q": f"Q{n}?", "a": f"A{n}"} for n in range(10)]
EXACT = {"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}
QA = {
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": "qa.jsonl"},
    "test_split": "train",
    "doc_to_text": "q",
    "doc_to_target": "a",
    "generation_kwargs": {"until": ["\n\n"]},
    "metric_list": [EXACT],
}


def write(bench, name, config):
    """A string such as "!function module.name" becomes lm-eval's tag."""
    lines = (line.replace("'", "") if "!function" in line else line for line in yaml.safe_dump(config).splitlines())
    (bench.tasks / f"{name}.yaml").write_text("\n".join(lines) + "\n")


def task(bench, name="qa", **config):
    write_lines(bench.tasks / "qa.jsonl", ROWS)
    write(bench, name, {"task": name, **QA, **config})


def group(bench, name, *members, metric="exact_match", **config):
    write(bench, name, {"group": name, "task": list(members), "aggregate_metric_list": [{"metric": metric}], **config})


def planned(bench, engine=None, grid=None, **settings):
    """The planner, with each case's documents loaded."""
    sweep = raybench.load_sweep(bench.sweep(engine, {"dataset_name": "qa", **settings}, grid=grid))
    with TaskPool(1) as pool:
        planner = Planner(sweep, pool)
        for case in planner.add_grid():
            planner.documents(case)
    return planner


def documents(bench, engine=None, **settings):
    planner = planned(bench, engine, **settings)
    return planner.documents(next(iter(planner.cases.values()))).documents


def notices(bench, engine=None, **settings):
    return "\n".join(planned(bench, engine, **settings).notices)


def run(bench, engine=None, rest=None, **settings):
    sweep = bench.sweep(engine, {"dataset_name": "qa", **settings}, **rest or {})
    return raybench.run(sweep, bench.store).cases().to_pylist()
