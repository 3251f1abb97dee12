"""`export --format sweep`: the file runs the same cases from another folder."""

import shutil

import pytest

import raybench
from tests.store.kit import bytes_of, infill

pytestmark = pytest.mark.usefixtures("in_process")

RULE = "def keen(block, tau=0.5):\n    return block.confidence > tau\n"
SWEEP = """
engine: {backend: simulated}
eval: {dataset_name: infill, dataset_limit: 1, output_dir: out, label: "1e3"}
grid:
  accept_rule: [mine/rules.py:keen, ../rules.py:keen, threshold]
reference: {accept_rule: mine/rules.py:keen}
resources: {engines: 1, scorers: 1}
"""


def ids(results):
    return results.cases().select(["case_id", "generation_key", "reference", "score"]).to_pylist()


def test_the_export_has_the_rules_as_they_ran_and_needs_nothing_of_the_first_folder(tmp_path, command):
    (home := tmp_path / "old/home/mine").mkdir(parents=True)
    (home / "rules.py").write_text(RULE)
    (tmp_path / "old/rules.py").write_text(RULE.replace("0.5", "0.7"))
    (home.parent / "night.yaml").write_text(SWEEP)
    before = ids(raybench.run(home.parent / "night.yaml", tmp_path / "store"))
    shutil.rmtree(tmp_path / "old")

    done = command("export", tmp_path / "store", "--format", "sweep", "--out", tmp_path / "export")
    moved = shutil.move(tmp_path / "export", tmp_path / "elsewhere")

    assert done.status == 0 and "3 files" in done.words
    assert (moved / "mine/rules.py").read_text() == RULE and str(tmp_path) not in (moved / "night.yaml").read_text()
    again = raybench.run(moved / "night.yaml", tmp_path / "store")
    assert ids(again) == before and again.runs()[-1]["samples_generated"] == 0
    assert raybench.load_sweep(moved / "night.yaml").common.values["label"] == "1e3"


def test_each_sweep_of_a_merge_gets_a_folder_and_says_what_it_lacks(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts.txt").write_text("The cat sat on the mat.\n")
    sweeps = {"a": infill(dataset_data_files="texts.txt"), "b": infill(envs={"HF_TOKEN": "hush-hush"})}
    before = {name: raybench.run(sweep, name) for name, sweep in sweeps.items()}
    command("merge", "a", "b", "--out", "c")

    done = command("export", "c", "--format", "sweep", "--out", "export")

    assert "not copied" in done.words and "texts.txt" in done.words and "keeps no secrets" in done.words
    for results in before.values():
        file = tmp_path / "export" / results.sweeps()[0]["id"] / "sweep.yaml"
        assert [row["case_id"] for row in raybench.plan(file)] == results.cases()["case_id"].to_pylist()
        assert "hush" not in file.read_text()


def test_the_export_does_not_replace_a_file_of_the_users(tmp_path, command):
    raybench.run(infill(), tmp_path / "store")
    export = ("export", tmp_path / "store", "--format", "sweep", "--out", tmp_path / "mine")
    assert command(*export).status == command(*export).status == 0
    (tmp_path / "mine/sweep.yaml").write_text("# mine\n")
    before = bytes_of(tmp_path / "mine")

    refused = command(*export)

    assert refused.status == 2 and "other content" in refused.words and bytes_of(tmp_path / "mine") == before
