"""Real task workers: they trust no cache, give way to engines, and fail their calls when they cannot start."""

import errno
import os
import py_compile
import subprocess

import psutil
import pytest

import raybench
from raybench.config.settings import Settings
from raybench.tasks.code import is_users
from raybench.tasks.pool import TaskPool
from raybench.tasks.protocol import Asked, Reply, TaskRef, TaskSpec
from tests.tasks.folder import documents, planned, task

INFILL = TaskRef(TaskSpec.of("infill", Settings(), None), "infill")
HOOKS = """
import pathlib, datasets

def ask(row):
    return {"q": "old " + row["q"]}

def process(table):
    return table.map(ask)

def lines():
    yield {"q": pathlib.Path(__file__).with_name("line.txt").read_text(), "a": "x"}

def load(**_):
    own = datasets.load_dataset("json", data_files=str(pathlib.Path(__file__).with_name("qa.jsonl")))["train"]
    return {"train": datasets.concatenate_datasets([datasets.Dataset.from_generator(lines), own])}
"""


def edit_unseen(path, old, new):
    """Keeps the size and the time of change, as `cp -p` or a quick second edit does."""
    before = path.stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.slow
def test_no_cache_outlives_an_edit_to_code_or_data(bench, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    (bench.tasks / "hooks.py").write_text(HOOKS)
    (bench.tasks / "line.txt").write_text("old line")
    py_compile.compile(str(bench.tasks / "hooks.py"))
    task(bench, process_docs="!function hooks.process", custom_dataset="!function hooks.load")

    def prompts():
        return [document.prompts[0].text for document in documents(bench, dataset_limit=2)]

    assert prompts() == ["old old line", "old Q0?"]
    edit_unseen(bench.tasks / "hooks.py", "old", "new")
    edit_unseen(bench.tasks / "line.txt", "old", "new")
    edit_unseen(bench.tasks / "qa.jsonl", "Q0", "R0")
    assert prompts() == ["new new line", "new R0?"]


def test_an_edit_to_a_module_that_the_scorer_imports_changes_its_key(bench, tasks_in_process):
    (bench.tasks / "marking.py").write_text("def score(doc, results):\n    from lib import near\n    return near.go()")
    (bench.tasks / "lib").mkdir()
    task(bench, process_results="!function marking.score")

    def key_after(name, text):
        (bench.tasks / name).write_text(text)
        planner = planned(bench)
        return planner.documents(*planner.cases.values()).scorer_key

    keys = [key_after("lib/near.py", "from . import far"), key_after("lib/far.py", "A = 1")]
    keys += [key_after("lib/far.py", "A = 2"), key_after("unrelated.py", "B = 1")]
    assert len(set(keys)) == 3 and keys[2] == keys[3]


def test_packages_that_pip_put_in_any_folder_are_not_taken_for_the_users_code(tmp_path, monkeypatch):
    (tmp_path / "libs/big-1.dist-info").mkdir(parents=True)
    (tmp_path / "libs/big-1.dist-info/RECORD").touch()
    monkeypatch.syspath_prepend(tmp_path / "libs")
    assert not is_users(tmp_path / "libs/big/core.py") and is_users(tmp_path / "tasks/scorer.py")


def test_a_scorer_runs_below_rays_workers_and_leaves_no_temporary_folder():
    with TaskPool(1) as pool:
        pool.call("grade", INFILL, 1, Asked("{}"), [Reply("", [1], [1])])
        (worker,) = pool._workers
        process = psutil.Process(worker._process.pid)
        assert process.nice() > 15 and os.getsid(process.pid) == os.getsid(0)
        scratch = process.environ()["TMPDIR"]
        assert os.path.isdir(scratch)
    assert not os.path.exists(scratch)


@pytest.mark.timeout(30)
def test_a_scorer_that_cannot_be_spawned_fails_its_call_and_the_next_call_tries_again(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EAGAIN, "Resource temporarily unavailable")

    with TaskPool(1) as pool:
        with monkeypatch.context() as patch, pytest.raises(raybench.ConfigError, match="no scorer process could be"):
            patch.setattr(subprocess, "Popen", refuse)
            pool.call("load", INFILL, 1)
        assert len(pool.call("load", INFILL, 1).documents) == 1
