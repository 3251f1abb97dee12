"""A folder with a small task, a scripted model and sweeps, and the command run as a user would run it."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import yaml

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "raybench"]

SUMS = {
    "dataset_path": "json",
    "output_type": "generate_until",
    "test_split": "test",
    "fewshot_split": "train",
    "doc_to_text": "Question: {{question}}\nAnswer:",
    "doc_to_target": "{{answer}}",
    "generation_kwargs": {"until": ["Question:"], "do_sample": False},
    "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    "filter_list": [
        {
            "name": "strict",
            "filter": [{"function": "regex", "regex_pattern": r"#### (\d+)"}, {"function": "take_first"}],
        },
        {
            "name": "last",
            "filter": [
                {"function": "regex", "regex_pattern": r"(\d+)", "group_select": -1},
                {"function": "take_first"},
            ],
        },
    ],
}


def cli(*arguments, cwd=None, env=None):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=env and os.environ | env, capture_output=True, text=True, timeout=560)


def first_in_ci(first, *others):
    """The values of a test's parameter. Only `make test-full` runs those after the first."""
    rows = (each if isinstance(each, tuple) else (each,) for each in others)
    return [first, *(pytest.param(*row, marks=pytest.mark.full) for row in rows)]


def wait_for(condition, seconds=90, pause_s=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause_s)
    return result


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


class Workbench:
    def __init__(self, folder):
        self.folder = folder
        self.store = folder / "store"
        self.log = folder / "engine.log"
        self.tasks = folder / "tasks"
        self.tasks.mkdir()
        self.model()
        self.task()

    def model(self, name="model", **script):
        (self.folder / name).mkdir(exist_ok=True)
        (self.folder / name / "answers.json").write_text(json.dumps(script))
        return str(self.folder / name)

    def task(self, name="sums", rows=None, **config):
        """By default 30 questions, the nth of which has `<n>` in it."""
        rows = rows or [{"question": f"Is <{n}> odd in {name}?", "answer": str(n % 2)} for n in range(30)]
        examples = [{"question": f"Is {n} odd?", "answer": str(n % 2)} for n in range(100, 120)]
        files = {
            "test": write_lines(self.tasks / f"{name}.jsonl", rows),
            "train": write_lines(self.tasks / "examples.jsonl", examples),
        }
        text = yaml.safe_dump({"task": name, **SUMS, "dataset_kwargs": {"data_files": files}, **config})
        # A string such as "!function module.name" becomes lm-eval's tag.
        lines = (line.replace("'", "") if "!function" in line else line for line in text.splitlines())
        (self.tasks / f"{name}.yaml").write_text("\n".join(lines) + "\n")

    def sweep(self, engine=None, eval=None, name="sweep", backend_args=None, **rest):
        options = {"log": str(self.log), **(backend_args or {})}
        content = {
            "engine": {"backend": "scripted", "model_path": "model", "backend_args": options, **(engine or {})},
            "eval": {"dataset_name": "sums", "include_path": "tasks", **(eval or {})},
            **rest,
        }
        path = self.folder / f"{name}.yaml"
        path.write_text(yaml.safe_dump(content, sort_keys=False))
        return path

    def start(self, sweep, *arguments):
        """The command in a process group of its own. It hears a hang-up even if the tests run under `nohup`."""
        command = [*COMMAND, "run", str(sweep), "--out", str(self.store), *map(str, arguments)]
        with (self.folder / "output.txt").open("w") as output:
            return subprocess.Popen(
                command,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
            )

    def events(self, kind):
        lines = self.log.read_text().split("\n")[:-1] if self.log.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["event"] == kind]

    def cases(self):
        return pq.read_table(self.store / "cases.parquet").to_pylist()

    def stored_samples(self):
        """How many rows the store's parts hold, duplicates included."""
        from raybench.store.files import Files
        from raybench.store.parts import list_parts

        return sum(part.rows for part in list_parts(Files(self.store), "samples")[0])
