"""Whatever file of a store is missing, empty or cut short: readers say so or are unharmed, and `run` repairs it."""

import shutil
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import raybench
from tests.analysis.stores import invoke
from tests.kit.in_process import engines_in_process

pytestmark = pytest.mark.usefixtures("in_process")

RELEASED = Path(__file__).parent / "released/format-1"
HARMS = {
    "missing": Path.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
}
KINDS = [
    "store.json",
    "store.copy.json",
    "cases.parquet",
    "documents",
    "runs",
    "samples",
    "scores",
    "sweeps",
    "timings",
]
SWEEP = {"backend": "simulated", "dataset_name": "infill", "dataset_limit": 3, "resources": {"engines": 1}}
SWEEPS = [SWEEP | {"timing": True, "timing_rounds": 1}, SWEEP | {"grid": {"accept_threshold": [0.3, 0.9]}}]
CASES = ["case_id", "status", "n_docs", "score", "nfe"]
SAMPLES = ["case_id", "doc_id", "text", "output_ids", "score"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A store of two sweeps. The first samples of the second were set aside, twice."""
    store = tmp_path_factory.mktemp("whole") / "store"
    with engines_in_process():
        raybench.run(SWEEPS[0], store)
        for fresh in (False, True, True):
            results = raybench.run(SWEEPS[1], store, fresh=fresh)
    return store, [run["run_id"] for run in results.runs()[:2]]


def read_with_every_command(command, store):
    """For each reader: its status, what it gave, and what it said."""
    out = store.parent / "export"
    shutil.rmtree(out, ignore_errors=True)
    outcomes = {
        "show": command("show", store, "--format", "csv"),
        "show all": command("show", store, "--sweep", "all", "--format", "csv"),
        "samples": command("show", store, "--samples", "--format", "csv"),
        "best": command("best", store, "--within", 50, "--format", "csv"),
        "export": command("export", store, "--out", out),
    }
    outcomes["export"].out = [path.read_text() for path in sorted(out.glob("*.csv"))]
    return outcomes


def contents(store):
    results = raybench.open_results(store, sweep="all")
    everything = pq.read_table(store / "cases.parquet")
    return everything.select(CASES).to_pylist(), results.samples(columns=SAMPLES).to_pylist()


def test_every_file_of_a_store_is_of_a_kind_that_is_tried(whole):
    store, _ = whole
    assert {path.relative_to(store).parts[0] for path in store.rglob("*") if path.is_file()} == set(KINDS)


@pytest.mark.parametrize("harm", [pytest.param(h, marks=[] if h == "missing" else pytest.mark.slow) for h in HARMS])
@pytest.mark.parametrize("kind", KINDS)
def test_a_harmed_file_is_told_of_and_repaired(whole, tmp_path, capsys, kind, harm):
    original, set_aside_runs = whole
    command, store = partial(invoke, capsys), shutil.copytree(original, tmp_path / "store")
    before, expected = read_with_every_command(command, store), contents(store)
    for path in [store / kind] if "." in kind else sorted((store / kind).iterdir()):
        shutil.rmtree(store)
        shutil.copytree(original, store)
        HARMS[harm](path)

        for reader, outcome in read_with_every_command(command, store).items():
            if outcome.out != before[reader].out:
                assert any(word in outcome.err for word in ("damaged", "has lost")), (path, reader, outcome.err)
                assert reader != "export" or outcome.status, path
        if kind == "runs":
            assert path.name in command("report", store, "--sweep", "all", "--out", tmp_path / "report.html").err
        assert len(raybench.plan(SWEEPS[1], store)) == 2
        runs = [raybench.run(sweep, store).runs()[-1] for sweep in SWEEPS]

        assert contents(store) == expected, path
        if kind not in ("samples", "timings"):
            assert [run["samples_generated"] for run in runs] == [0, 0], path
        repaired = raybench.open_results(store)
        assert not set(repaired.samples()["run_id"].to_pylist()) & set(set_aside_runs), path
        assert repaired.record() and repaired.runs() and not repaired.losses, path
        assert [outcome.err for outcome in read_with_every_command(command, store).values()] == [
            outcome.err for outcome in before.values()
        ], path


@pytest.mark.parametrize("text", [None, "", '{"format": 1}'])
def test_without_either_marker_nothing_that_was_set_aside_comes_back(whole, tmp_path, text):
    """Stores of the first release have no copy of theirs, and its advice was to write `{"format": 1}`."""
    store = shutil.copytree(whole[0], tmp_path / "store")
    expected = raybench.open_results(store).samples()
    (store / "store.copy.json").unlink()
    (store / "store.json").unlink() if text is None else (store / "store.json").write_text(text)

    assert raybench.open_results(store).samples() == expected
    raybench.run(SWEEPS[0], store)  # the repair must last, though this sweep has no use for the other's salts
    results = raybench.run(SWEEPS[1], store)

    assert results.samples() == expected and results.runs()[-1]["samples_generated"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("harm", HARMS)
def test_every_file_of_a_released_store_is_repaired(tmp_path, harm):
    expected = contents(RELEASED / "store")
    for number, name in enumerate(path.relative_to(RELEASED) for path in RELEASED.glob("store/**/*.*")):
        folder = shutil.copytree(RELEASED, tmp_path / str(number))
        HARMS[harm](folder / name)

        results = raybench.run(folder / "sweep.yaml", folder / "store")

        assert contents(folder / "store") == expected, name
        assert name.parts[1] in ("samples", "timings") or not results.runs()[-1]["samples_generated"], name


def test_a_run_says_what_it_makes_again(whole, tmp_path, caplog):
    store = shutil.copytree(whole[0], tmp_path / "store")
    shutil.rmtree(store / "samples")

    raybench.run(SWEEPS[1], store)

    assert "has lost the samples of 6 documents" in caplog.text


def test_the_rows_of_another_sweep_outlive_the_loss_of_its_table(whole, tmp_path):
    store = shutil.copytree(whole[0], tmp_path / "store")
    expected = contents(store)
    (store / f"sweeps/{raybench.open_results(store).sweeps()[0]['id']}.parquet").unlink()

    raybench.run(SWEEPS[1], store)

    assert contents(store) == expected
