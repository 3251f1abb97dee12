"""Small stores made by real runs, for the tests of the commands that read them."""

import json
import shutil
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq

import raybench
from raybench import cli
from tests.kit.in_process import engines_in_process
from tests.kit.workbench import Workbench

HOSTILE = '=cmd|"x"!A1 </script><img src=//x.invalid/a onerror="window.hacked=1"> \x1b[31m[red]{{7*7}} #### 0'
THRESHOLDS = {"accept_threshold": [0.5, 0.7, 0.9]}


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return json.loads(self.out, parse_constant=lambda name: 1 / 0)

    @property
    def words(self):
        """All that was printed, without its line breaks."""
        return " ".join((self.out + self.err).split())


def invoke(capsys, *arguments):
    capsys.readouterr()
    try:
        cli.main(list(map(str, arguments)))
    except SystemExit as end:
        return Outcome(end.code, *capsys.readouterr())
    raise AssertionError("the command did not exit")


@cache
def make_stores(folder):
    """Made once for both folders of tests.

    grid: two tasks; the case of `sums` with accept_threshold 0.7 and buffer_size 2 has an error.
    right, hostile: one timed case each, of a model that is always right and one that only writes markup.
    both: those two models in one sweep. simulated: infill, whose scores are fractions.
    """
    folder.mkdir()
    bench = Workbench(folder)
    bench.task("other", [{"question": f"And <{n}>?", "answer": "1"} for n in range(10)])
    fault = {"do": "<b>broke</b>", "when": {"accept_threshold": 0.7, "buffer_size": 2}, "prompt": "<3> odd"}
    right = bench.model("right", text="#### 1", nfe=12)
    hostile = bench.model("hostile<i>", text=HOSTILE, nfe=1, tokens=300)
    timed = {"dataset_name": "other", "timing": True}
    sweeps = {
        "grid": {
            "eval": {"dataset_name": ["sums", "other"]},
            "backend_args": {"faults": [fault]},
            "grid": {**THRESHOLDS, "buffer_size": [1, 2]},
            "reference": {"accept_threshold": 0.9, "buffer_size": 1},
        },
        "both": {"eval": timed, "grid": {"model_path": [right, hostile]}},
        "simulated": {
            "engine": {"backend": "simulated", "backend_args": {}},
            "eval": {"dataset_name": "infill"},
            "grid": {"accept_threshold": [0.1, 0.9, 1.0]},
        },
    }
    with engines_in_process():
        for name, sweep in sweeps.items():
            raybench.run(
                bench.sweep(name=name, resources={"engines": 1, "scorers": 1}, **sweep), folder / f"{name}.store"
            )
    made = SimpleNamespace(bench=bench, **{name: folder / f"{name}.store" for name in sweeps})
    made.right = edited(made.both, folder / "right.store", lambda row: row["model_path"] == right)
    made.hostile = edited(made.both, folder / "hostile.store", lambda row: row["model_path"] == hostile)
    return made


@cache
def make_paper_stores(folder):
    """paper: two models, the second with twice the TPF, on two tasks of different lengths. The base names the first.

    seeds: one task, sampled with three seeds.
    """
    folder.mkdir()
    bench = Workbench(folder)
    bench.task("other", [{"question": f"And <{n}>?", "answer": str(n % 2)} for n in range(10)])
    first, second = bench.model("step-500", tokens=12), bench.model("step-4500", tokens=24)
    sweeps = {
        "paper": {
            "engine": {"model_path": first},
            "eval": {"dataset_name": ["sums", "other"], "max_tokens": 64, "num_fewshot": 12},
            "per_task": {"other": {"max_tokens": 32}},
            "grid": {"model_path": [second, first], "accept_threshold": [0.3, 0.5, 0.7, 1.0]},
            "reference": {"accept_threshold": 1.0},
        },
        "seeds": {
            "engine": {"model_path": first},
            "eval": {"temperature": 1},
            "grid": {"accept_threshold": [0.5, 1.0], "seed": [0, 1, 2]},
            "reference": {"accept_threshold": 1.0},
        },
    }
    with engines_in_process():
        for name, sweep in sweeps.items():
            resources = {"engines": 1, "scorers": 1}
            raybench.run(bench.sweep(name=name, resources=resources, **sweep), folder / f"{name}.store")
    return SimpleNamespace(first=first, second=second, **{name: folder / f"{name}.store" for name in sweeps})


def cases_of(store):
    return raybench.open_results(store).cases().to_pylist()


def edited(store, target, change):
    """A copy of a store in which `change` has altered or dropped (by returning False) each case's row."""
    shutil.copytree(store, target)
    for path in [target / "cases.parquet", *target.glob("sweeps/*.parquet")]:
        table = pq.read_table(path)
        rows = [row for row in table.to_pylist() if change(row) is not False]
        pq.write_table(pa.Table.from_pylist(rows, table.schema), path)
    return target


def with_failed_reference(store, copy):
    return edited(store, copy, lambda row: row.update(status="failed") if row["reference"] else None)
