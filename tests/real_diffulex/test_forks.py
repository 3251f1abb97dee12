"""A Diffulex that differs from the checked source."""

import io
import json
import os
import shutil
import subprocess
import tarfile

import pytest

import raybench
from raybench.engines.diffulex import parts, source
from tests.kit.workbench import ROOT, cli

pytestmark = pytest.mark.diffulex

OWN_RULE = ("sampler/dream.py", "initial_confidence > accept_threshold", "initial_confidence**2 > accept_threshold")
COMMENT = ("sampler/dream.py", "        accept_threshold =", "        # A remark.\n        accept_threshold =")


@pytest.fixture
def fork(installed, bench):
    """Copies Diffulex with some edits, and gives the environment in which that copy is the installed one."""

    def make(*edits):
        folder = bench.folder / "fork"
        shutil.rmtree(folder, ignore_errors=True)
        for package in ("diffulex", "diffulex_kernel"):
            shutil.copytree(installed / package, folder / package)
        for name, old, new in edits:
            text = (folder / "diffulex" / name).read_text()
            assert old in text
            (folder / "diffulex" / name).write_text(text.replace(old, new, 1))
        return {"PYTHONPATH": f"{folder}{os.pathsep}{os.environ['PYTHONPATH']}"}

    return make


@pytest.fixture
def run(sweep_of, bench):
    def go(environment, store="store", **parts):
        sweep = sweep_of(**{"resources": {"engines": 1}} | parts).to_dict()
        (bench.folder / "sweep.json").write_text(json.dumps(sweep))
        done = cli("run", "sweep.json", "--out", store, env=environment or None, cwd=bench.folder)
        assert done.returncode == 0, done.stderr
        results = raybench.open_results(bench.folder / store)
        return results.runs()[-1], results.samples(columns=["output_ids", "nfe"]).to_pylist(), done.stderr

    return go


def test_only_the_code_of_a_cases_model_and_strategy_counts(fork, bench):
    def changed(*edits):
        fork(*edits)
        found = parts.digests(bench.folder / "fork" / name for name in ("diffulex", "diffulex_kernel"))
        return {part for part, key in json.loads(source._CHECKED_PARTS.read_text()).items() if found[part] != key}

    docstring = ("engine/model_runner.py", "Main inference pipeline.", "The pipeline.")
    assert changed(COMMENT, docstring, ("server/launch.py", "import ", "import os, ")) == set()
    assert changed(OWN_RULE) == {"model.dream", "model.diffucoder"}
    assert changed(("strategy/d2f/engine/model_runner.py", "= True", "= False")) == {"strategy.d2f"}
    assert changed(("sampler/base/core.py", "1e-10", "1e-9")) == {"core"}


@pytest.mark.full
def test_a_comment_or_another_models_code_leaves_samples_and_shortcuts(fork, run):
    grid = {"accept_threshold": [0.4, 0.9]}
    run({}, grid=grid)

    record, _, said = run(fork(COMMENT, ("sampler/sdar.py", "0.95", "0.5")), grid={"accept_threshold": [0.4, 0.9, 0.6]})

    assert (record["samples_reused"], record["samples_generated"]) == (10, 5)
    assert record["audits"][0]["requests"] == 3 and "not the source" not in said


@pytest.mark.full
def test_declared_fields_change_on_one_engine_once_the_audit_bears_them_out(fork, run):
    environment = fork(OWN_RULE)
    grid = {"buffer_size": [1, 2], "accept_threshold": [0.2, 0.5, 0.9]}
    live = {"live_fields": ["accept_threshold", "buffer_size"]}

    record, samples, _ = run(environment, grid=grid, backend_args=live)

    assert record["engine_starts"] == 1
    assert [(audit["requests"], audit["fallback"]) for audit in record["audits"]] == [(4, None)]
    _, alone, said = run(environment, "alone", grid={"buffer_size": [2], "accept_threshold": [0.5, 0.9]})
    assert samples[20:] == alone and "unless backend_args.live_fields" in said


@pytest.mark.full
def test_a_declared_field_that_is_not_live_is_found_out_and_changes_no_answer(fork, run):
    remembers = 'self.__dict__.setdefault("first", block.thresholds.accept_threshold)'
    environment = fork(("sampler/dream.py", "block.thresholds.accept_threshold", remembers))
    grid = {"accept_threshold": [0.2, 0.5, 0.9]}

    record, samples, said = run(environment, grid=grid, backend_args={"live_fields": ["accept_threshold"]})

    assert "Remove it from backend_args.live_fields" in record["audits"][0]["fallback"] and "live_fields" in said
    assert samples == run({}, "checked", grid=grid)[1]


@pytest.fixture
def released(installed, bench):
    """Gives the environment in which a released raybench is the installed one."""

    def make(commit, environment):
        archive = subprocess.run(["git", "archive", commit, "raybench"], cwd=ROOT, capture_output=True)
        if archive.returncode:
            pytest.skip("needs the project's git history")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
            tar.extractall(bench.folder / commit, filter="data")
        path = f"{bench.folder / commit}{os.pathsep}{environment['PYTHONPATH']}"
        return {"PYTHONPATH": path, "DIFFULEX_REFERENCE_RMSNORM": "1"}  # which they left to the user

    return make


@pytest.mark.full
@pytest.mark.parametrize("edits", [(), (OWN_RULE,)], ids=["checked", "fork"])
def test_a_store_of_the_first_release_generates_nothing_again(fork, run, released, edits):
    environment = fork(*edits)
    record, samples, _ = run(released("4d1fcb6", environment), add_block_threshold=0.9)
    assert "audits" not in record

    again, same, _ = run(environment, add_block_threshold=0.9)
    commented, *_ = run(fork(*edits, COMMENT), add_block_threshold=0.9)

    assert (again["samples_generated"], commented["samples_generated"], same) == (0, 0, samples)
    assert run({}, "new", add_block_threshold=0.9)[1] == samples or edits


@pytest.mark.full
def test_a_store_of_the_second_release_generates_again_only_what_is_wrong_and_says_why(
    run, released, models, published, bench
):
    (bench.folder / "mine.py").write_text("def sure(block):\n    return block.confidence > 0.5\n")
    stops_early = {"buffer_size": 1, "max_repetition_run": 8}
    right = [
        {},
        {"add_block_threshold": 0.9, "semi_complete_threshold": 0.5},
        {"add_block_threshold": 0.9, "semi_complete_threshold": 0.7, "dataset_limit": 4},
        {"add_block_threshold": 0.9, "accept_rule": f"{bench.folder / 'mine.py'}:sure"},
        stops_early | {"accept_threshold": 0.5},
        {"model_path": str(models / "llada2"), "model_name": "llada2"},
    ]
    merged = [stops_early | {"add_block_threshold": share} for share in (0, 0.5)]
    wrong = [*merged, published("sdar", dtype="float32", vocabulary=104)]
    sweep = {"include": right + wrong, "dataset_limit": 3}
    _, before, _ = run(released("f8ae3de", os.environ), **sweep)

    record, after, said = run({}, **sweep)
    again, _, quiet = run({}, **sweep)

    assert (record["samples_generated"], again["samples_generated"]) == (3 * len(wrong), 0)
    assert after[:-9] == before[:-9] and after[-3:] != before[-3:]
    assert before[-9:-6] == before[-6:-3] and after[-9:-6] != after[-6:-3]
    assert "rope_theta of 10,000" in said and "add_block_threshold 0 and" in said and "earlier release" not in quiet
