import json
import os
import shutil
import subprocess
import sys
import uuid
from collections import defaultdict

import pytest

import raybench
from raybench.cluster import connection
from raybench.engines.diffulex import source
from tests.kit import make_tiny_models
from tests.kit.workbench import ROOT

QUESTIONS = ["Hi", "What is 2 + 2?", "Sixteen letters.", "Count from one to ten, and then back to one.", "x" * 32]


def _forget_the_install():
    source.installed_version.cache_clear()
    source._registered.cache_clear()


@pytest.fixture(scope="module")
def installed(diffulex_checkout, tmp_path_factory):
    """Unmodified Diffulex on the CPU harness, for this process and all that it starts."""
    with pytest.MonkeyPatch.context() as patch:
        path = [str(ROOT / "tests/kit/cpu_harness"), str(diffulex_checkout), os.environ["PYTHONPATH"]]
        patch.setenv("PYTHONPATH", os.pathsep.join(path))
        patch.setenv("PYTHONDONTWRITEBYTECODE", "1")
        patch.setenv("RAYBENCH_TEST_SEMAPHORES", f"mp-{uuid.uuid4().hex[:8]}")
        patch.setenv("RAYBENCH_TEST_MEETING", str(tmp_path_factory.mktemp("harness") / "meeting"))
        patch.syspath_prepend(str(diffulex_checkout))
        _forget_the_install()
        yield diffulex_checkout
    _forget_the_install()


@pytest.fixture(scope="module")
def on_gpus(installed):
    """A Ray with four logical GPUs, which the harness counts as devices."""
    with connection.embedded(cpus=2, logical={"GPU": 4}):
        yield


@pytest.fixture(scope="session")
def models(tiny_models, tmp_path_factory):
    """The plain tiny models, and a dense LLaDA2 of their shape."""
    folder = tmp_path_factory.mktemp("diffulex") / "models"
    shutil.copytree(tiny_models, folder)
    make_tiny_models.write(folder / "llada2", "llada2", make_tiny_models.Shape())
    return folder


@pytest.fixture
def interpreted(monkeypatch):
    """The processes that this test starts run Diffulex's own Triton kernels."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")


@pytest.fixture
def sweep_of(bench, models):
    """Sweeps over five prompts, of which two are a whole number of blocks long."""
    bench.task(rows=[{"question": question, "answer": "1"} for question in QUESTIONS], doc_to_text="{{question}}")

    def make(model="dream", **parts):
        settings = {
            "model_path": str(models / model),
            "model_name": model,
            "decoding_strategy": "multi_bd",
            "block_size": 8,
            "buffer_size": 2,
            "max_model_len": 256,
            "skip_warmup": True,
            "dataset_name": "sums",
            "include_path": str(bench.tasks),
            "max_tokens": 48,
            "resources": {"engines": 2},
        }
        return raybench.load_sweep(settings | parts)

    return make


@pytest.fixture
def drive(installed, tmp_path):
    """Run jobs on raybench's Diffulex engine, in a process of their own and with no Ray."""

    def run(*jobs):
        (tmp_path / "jobs.json").write_text(json.dumps(jobs))
        command = [sys.executable, "-m", "tests.real_diffulex.drive", tmp_path / "jobs.json", tmp_path / "results.json"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads((tmp_path / "results.json").read_text())

    return run


@pytest.fixture
def assert_as_alone(tmp_path):
    """Check that every case has the tokens, NFE and finish reason of a fresh Diffulex that runs it alone."""

    def check(sweep, results):
        assert set(results.cases()["status"].to_pylist()) == {"done"}, results.cases()["error"].drop_null()[0].as_py()
        assert not [audit for audit in results.runs()[-1]["audits"] if audit["fallback"]]
        ours, prompts = defaultdict(list), defaultdict(list)
        for row in results.samples(columns=["case_id", "prompt", "output_ids", "nfe", "finish_reason"]).to_pylist():
            prompts[row["case_id"]].append(row["prompt"])
            ours[row["case_id"]].append([row["output_ids"], row["nfe"], row["finish_reason"]])
        cases = [row | {"prompts": prompts[row["case_id"]]} for row in raybench.plan(sweep)]
        (tmp_path / "asked.json").write_text(json.dumps(cases))
        command = [sys.executable, "-m", "tests.real_diffulex.oracle", tmp_path / "asked.json", tmp_path / "told.json"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        assert ours == json.loads((tmp_path / "told.json").read_text())
        return ours

    return check
