"""No command takes results out of view unless it was clearly asked to, and `--fresh` has a way back."""

import json
import shutil
from pathlib import Path

import pytest

import raybench
from tests.kit.in_process import engines_in_process
from tests.store.kit import bytes_of, contents, generated, infill, rows_on_disk

pytestmark = pytest.mark.usefixtures("in_process")

RELEASED = Path(__file__).parent / "released"
SWEEP = infill([0.5, 0.9], reference={"accept_threshold": 0.9})
OTHER = infill([0.1])


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A finished store, a copy of it on which a `--fresh` got one document far, and a store of another sweep."""
    folder = tmp_path_factory.mktemp("made")
    with engines_in_process():
        raybench.run(SWEEP, folder / "finished")
        raybench.run(SWEEP, shutil.copytree(folder / "finished", folder / "cut"), fresh=True, budget={"samples": 2})
        raybench.run(OTHER, folder / "other")
    return folder


@pytest.fixture
def store(made, tmp_path):
    return shutil.copytree(made / "finished", tmp_path / "store")


@pytest.fixture
def cut(made, tmp_path):
    return shutil.copytree(made / "cut", tmp_path / "cut")


def view(store, sweep=None):
    """The rows, and the run that made each sample."""
    results = raybench.open_results(store, sweep=sweep)
    rows = results.cases().select(["case_id", "status", "n_docs", "score", "reference"]).to_pylist()
    return sorted(rows, key=lambda row: row["case_id"]), sorted(results.samples()["run_id"].to_pylist())


def test_undo_fresh_brings_back_what_an_unfinished_fresh_hid_and_the_run_says_so(store, tmp_path, command):
    (file := tmp_path / "sweep.json").write_text(json.dumps(SWEEP))
    before = view(store)

    stopped = command("run", file, "--out", store, "--fresh", "--budget", "samples=2")
    assert "`run --undo-fresh` brings back" in stopped.words and view(store) != before
    undone = command("run", file, "--out", store, "--undo-fresh")

    assert undone.status == 0 and "0 samples generated; 8 reused" in undone.words
    assert view(store) == before and generated(SWEEP, store) == 0 and view(store) == before
    again = command("run", file, "--out", store, "--undo-fresh")
    assert again.status == 2 and "nothing is changed" in again.words and view(store) == before


def test_each_undo_goes_back_one_fresh_and_passes_over_those_that_were_undone(store):
    first = view(store)
    raybench.run(SWEEP, store, fresh=True)
    second = view(store)
    for _ in range(2):
        raybench.run(SWEEP, store, fresh=True)
        assert generated(SWEEP, store, undo_fresh=True) == 0 and view(store) == second
    assert generated(SWEEP, store, undo_fresh=True) == 0 and view(store) == first != second


def test_undo_fresh_leaves_the_cases_that_the_last_fresh_did_not_touch(store):
    raybench.run(SWEEP, store, fresh=True)
    raybench.run(OTHER, store)
    before, other = view(store, raybench.open_results(store).sweeps()[0]["id"]), view(store)
    raybench.run(infill([0.5], dataset_limit=1), store, fresh=True)
    raybench.run(OTHER, store, fresh=True)

    assert generated(SWEEP, store, undo_fresh=True) == 0 and view(store) == before
    assert generated(OTHER, store) == 0 and view(store) != other


def test_undo_fresh_passes_over_a_fresh_that_got_no_answer(bench, monkeypatch):
    faults = {"faults": [{"do": "broke", "env": "FAULT", "at": "start"}]}
    sweep = bench.sweep(eval={"dataset_limit": 2}, backend_args=faults, resources={"engines": 1, "scorers": 1})
    raybench.run(sweep, bench.store)
    before = view(bench.store)
    monkeypatch.setenv("FAULT", "1")
    for _ in range(2):
        assert raybench.run(sweep, bench.store, fresh=True).cases()["status"].to_pylist() == ["failed"]

    assert generated(sweep, bench.store, undo_fresh=True) == 0 and view(bench.store) == before


def test_a_fresh_of_the_last_release_is_undone_with_its_timing(tmp_path):
    folder = shutil.copytree(RELEASED / "format-1-f8ae3de", tmp_path / "copy")
    results = raybench.open_results(folder / "store")
    first_run, speed = results.runs()[0]["run_id"], results.cases()["output_tokens_per_s"][-1].as_py()

    undone = raybench.run(folder / "sweep.yaml", folder / "store", undo_fresh=True)

    assert undone.runs()[-1]["samples_generated"] == 0 and set(view(folder / "store")[1]) == {first_run}
    assert undone.cases()["output_tokens_per_s"][-1].as_py() not in (None, speed)


def test_undo_fresh_is_refused_with_fresh_and_without_a_store(cut, tmp_path):
    with pytest.raises(raybench.ConfigError, match="opposites"):
        raybench.run(SWEEP, cut, fresh=True, undo_fresh=True)
    with pytest.raises(raybench.ConfigError, match="not a raybench store"):
        raybench.run(SWEEP, tmp_path / "none", undo_fresh=True)
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize("is_merged", [False, True])
def test_samples_that_an_undo_gave_up_go_with_their_case(cut, tmp_path, command, is_merged):
    raybench.run(SWEEP, cut, undo_fresh=True)
    if is_merged:
        command("merge", cut, "--out", cut := tmp_path / "merged")
    assert len(rows_on_disk(cut)) == 10

    command("rm", cut, "--where", "status=done", "--yes")

    assert rows_on_disk(cut) == []


def test_a_backup_that_is_named_first_keeps_its_results(store, cut, tmp_path, command):
    out = tmp_path / "merged"

    done = command("merge", store, cut, "--out", out)

    assert done.status == 0 and view(out) == view(out, "all") == view(store)
    assert len(rows_on_disk(out)) == 8 and generated(SWEEP, out) == 0


def test_a_backup_that_is_named_last_is_told_of_and_can_be_brought_back(store, cut, tmp_path, command):
    out = tmp_path / "merged"

    done = command("merge", cut, store, "--out", out)

    assert "8 of the samples count in one store, and stay set aside" in done.words and view(out) == view(cut)
    assert generated(SWEEP, out, undo_fresh=True) == 0 and view(out) == view(store)


def test_an_undo_in_the_store_named_first_holds_against_a_copy_from_before_it(store, cut, made, tmp_path, command):
    raybench.run(SWEEP, cut, undo_fresh=True)

    command("merge", cut, made / "cut", "--out", tmp_path / "a")
    command("merge", made / "cut", cut, "--out", tmp_path / "b")

    assert view(tmp_path / "a") == view(store)
    assert view(tmp_path / "b") == view(made / "cut")


def test_a_timed_case_of_a_backup_named_first_keeps_its_whole_pass(tmp_path, command):
    timed, backup = infill([0.3], timing=True, timing_rounds=1), tmp_path / "backup"
    speed = raybench.run(timed, backup).cases()["output_tokens_per_s"]
    raybench.run(timed, shutil.copytree(backup, tmp_path / "store"), fresh=True)

    command("merge", backup, tmp_path / "store", "--out", tmp_path / "c")

    assert view(tmp_path / "c") == view(backup)
    assert raybench.run(timed, tmp_path / "c").cases()["output_tokens_per_s"] == speed


@pytest.mark.parametrize(
    "setting",
    [
        "accept_threshold=0.9",
        "dataset_limit=2",
        "grid.accept_threshold=[0.6, 0.9]",
        "exclude=[{accept_threshold: 0.5}]",
    ],
)
def test_rescore_refuses_a_setting_that_would_take_answers_out_of_the_rows(store, command, setting):
    before = contents(store)

    refused = command("rescore", store, "--set", setting)

    assert refused.status == 2 and "would lose 4 scored documents" in refused.words and contents(store) == before


def test_rescore_takes_a_setting_of_the_scorer(store, command):
    before = view(store)

    done = command("rescore", store, "--set", "score_scale=1", "--set", "baseline=50", "--set", "threshold=50")

    assert done.status == 0 and view(store)[1] == before[1]
    assert raybench.open_results(store).cases()["verdict"].to_pylist() == ["pass"] * 2


def test_rescore_refuses_to_blank_the_rows_of_documents_whose_prompts_changed(tmp_path, command):
    (texts := tmp_path / "texts.txt").write_text("The cat sat on the mat.\nRain fell all night long.\n")
    raybench.run(infill(dataset_data_files=str(texts)), tmp_path / "store")
    before = contents(tmp_path / "store")
    texts.write_text("The cat sat on the mat.\nSnow fell all night long.\n")

    assert "would lose 2 scored" in command("rescore", tmp_path / "store").words
    assert contents(tmp_path / "store") == before


def test_a_merged_store_stays_one_when_it_is_rescored_or_one_of_its_sweeps_is_run(store, made, tmp_path, command):
    out = tmp_path / "merged"
    command("merge", store, made / "other", "--out", out)
    before, first = view(out), raybench.open_results(out).sweeps()[0]["id"]

    assert len(command("rescore", out, "--format", "json").rows) == 3
    assert [run["command"] for run in raybench.open_results(out).runs()].count("rescore") == 2
    assert command("rescore", out, "--sweep", first).status == 0
    assert generated(SWEEP, out) == 0

    assert view(out) == view(out, "all") == before


def test_an_earlier_sweep_that_is_rescored_keeps_its_place_and_the_samples_that_it_shows(store, command):
    earlier = raybench.open_results(store).sweeps()[0]["id"]
    raybench.run(SWEEP | {"dataset_limit": 1}, store, fresh=True)
    before = [view(store, sweep) for sweep in (None, "all", earlier)]

    assert command("rescore", store, "--sweep", earlier).status == 0

    assert [view(store, sweep) for sweep in (None, "all", earlier)] == before


def test_a_sweeps_name_goes_before_the_beginning_of_an_id(tmp_path, command):
    store, later = tmp_path / "store", raybench.run(OTHER, tmp_path / "probe").sweeps()[0]["id"]
    for name in (later[:1], later[:6]):
        (tmp_path / f"{name}.json").write_text(json.dumps(SWEEP))
        raybench.run(tmp_path / f"{name}.json", store)
    raybench.run(OTHER, store)

    assert [len(view(store, name)[0]) for name in (later[:1], later[:6], later[:7], later)] == [2, 2, 1, 1]
    assert "Removed 2 cases" in command("rm", store, "--sweep", later[:1], "--where", "status=done", "--yes").words
    assert "has no sweep" in command("show", store, "--sweep", later[:2]).words


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        *((["--where", text], "has no value") for text in ("case_id=", "task~", "status!=", "task~ ")),
        (["--where", "case_id!=nosuchid"], "0 ids begin so"),
        (["--where", "status=done", "--sweep", ""], "has no sweep ''"),
    ],
)
def test_rm_refuses_what_an_unset_variable_or_a_slip_leaves(store, command, arguments, reason):
    before = bytes_of(store)

    refused = command("rm", store, *arguments, "--yes")

    assert refused.status == 2 and reason in refused.words and bytes_of(store) == before


def test_rm_takes_neither_the_beginning_of_several_ids_nor_an_empty_name_of_a_store(tmp_path, command, monkeypatch):
    ids = raybench.run(infill([n / 20 for n in range(17)], dataset_limit=1), tmp_path).cases()["case_id"].to_pylist()
    shared = max("0123456789abcdef", key=[case_id[0] for case_id in ids].count)
    monkeypatch.chdir(tmp_path)

    assert "ids begin so" in command("rm", tmp_path, "--where", f"case_id={shared}", "--yes").words
    assert "name is empty" in command("rm", "", "--where", "status=done", "--yes").words
    assert "Removed 1 case " in command("rm", tmp_path, "--where", f"case_id={ids[0][:8]}", "--yes").words


def test_samples_are_shown_and_sorted_by_the_columns_of_their_cases(store, command):
    chosen = (
        "--columns",
        "accept_threshold,doc_id,status",
        "--sort",
        "-accept_threshold,doc_id",
        "--where",
        "doc_id<1",
    )

    rows = command("show", store, "--samples", *chosen, "--format", "json").rows

    assert rows == [{"accept_threshold": value, "doc_id": 0, "status": "done"} for value in (0.9, 0.5)]
