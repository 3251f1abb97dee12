"""`raybench rm`: it says what goes, asks, and keeps what other cases use."""

import io
import itertools
import shutil
import subprocess

import pyarrow.parquet as pq
import pytest

import raybench
from raybench.store import removal, schema
from raybench.store.reader import Reader
from raybench.store.writer import StoreWriter
from tests.kit.in_process import engines_in_process
from tests.kit.workbench import COMMAND, cli, wait_for
from tests.store import kit
from tests.store.kit import bytes_of, contents, generated, infill, rows_on_disk

pytestmark = pytest.mark.usefixtures("in_process")

EARLIER = infill([0.3], dataset_limit=2)
TIMED = {"accept_threshold": 0.5, "timing": True, "timing_rounds": 1, "dataset_limit": 3}
LATEST = infill(grid={"accept_threshold": [0.3, 0.9], "page_size": [16, 32]}, include=[TIMED])


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Cases that differ only in page_size are equivalent. The earlier sweep uses two of the samples of 0.3."""
    store = tmp_path_factory.mktemp("made") / "store"
    with engines_in_process():
        for sweep in (EARLIER, LATEST):
            raybench.run(sweep, store)
    return store


@pytest.fixture
def store(made, tmp_path):
    return shutil.copytree(made, tmp_path / "store")


def cases(store, *names, sweep=None):
    rows = raybench.open_results(store, sweep=sweep).cases().to_pylist()
    return [tuple(row[name] for name in names) for row in rows]


def on_disk(store):
    return {name: rows_on_disk(store, name) for name in ("samples", "scores", "timings")}


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_removed_samples_leave_the_disk_and_a_later_run_makes_only_them(store, command):
    before = contents(store)[None]
    gone = [row["case_id"] for row in before[0] if row["accept_threshold"] == 0.9]

    done = command("rm", store, "--where", "accept_threshold=0.9", "--yes")

    assert done.status == 0 and "To remove: 2 cases and 4 samples." in done.words
    assert [case_id[:6] in done.out for case_id in gone] == [True, True] and len(done.out.splitlines()) <= 4
    assert contents(store)[None][:2] == tuple([row for row in own if row["case_id"] not in gone] for own in before[:2])
    assert not set(gone) & set(pq.read_table(store / "cases.parquet")["case_id"].to_pylist())
    assert len(rows_on_disk(store)) == 7
    assert generated(LATEST, store) == 4 and len(cases(store, "case_id")) == 5


def test_samples_stay_for_an_equivalent_case_which_takes_the_removed_ones_place(store, command):
    before = on_disk(store)

    done = command("rm", store, "--where", "page_size=16", "--yes")

    assert "2 cases and 0 samples. Kept, since other cases use them: 8 samples." in done.words
    assert on_disk(store) == before and cases(store, "same_as") == [(None,)] * 3


def test_samples_stay_for_another_sweep_until_it_is_named_too(store, command):
    earlier = raybench.open_results(store).sweeps()[0]["id"]
    before = contents(store)[earlier]

    done = command("rm", store, "--where", "accept_threshold=0.3", "--yes")

    assert "2 cases and 2 samples. Kept, since other cases use them: 2 samples." in done.words
    assert contents(store)[earlier] == before
    assert "--sweep all" in command("rm", store, "--where", "accept_threshold=0.3", "--yes").words
    done = command("rm", store, "--where", "accept_threshold=0.3", "--sweep", "all", "--yes")
    assert "Removed 1 case and 2 samples" in done.words and contents(store)[earlier][:2] == ([], [])


def test_samples_stay_for_another_task_with_the_same_prompts(bench, command):
    bench.task("twin", [{"question": f"Is <{n}> odd in sums?", "answer": "1"} for n in range(2)])
    sweep = bench.sweep(eval={"dataset_name": ["sums", "twin"], "dataset_limit": 5})
    assert generated(sweep, bench.store) == 5

    assert "Removed 1 case and 3 samples" in command("rm", bench.store, "--where", "task=sums", "--yes").words

    assert len(contents(bench.store)[None][1]) == len(rows_on_disk(bench.store, "scores")) == 2
    assert generated(sweep, bench.store) == 3


def test_removing_every_case_leaves_no_answer_and_a_store_that_works(store, command):
    raybench.run(LATEST, store, fresh=True)

    assert command("rm", store, "--where", "status=done", "--sweep", "all", "--yes").status == 0

    assert on_disk(store) == {"samples": [], "scores": [], "timings": []} and not list(store.glob("documents/*"))
    assert "has no cases" in command("show", store).words
    assert "0 cases of 2 sweeps" in command("merge", store, "--out", store.with_name("c")).words
    assert generated(LATEST, store) == 11


def test_what_an_earlier_sweep_shows_of_samples_that_were_set_aside_is_not_revived(store, command):
    raybench.run(LATEST, store, fresh=True)
    for path in store.glob("store*.json"):
        path.unlink()

    command("rm", store, "--where", "accept_threshold=0.3", "--yes")

    assert len(contents(store)["all"][1]) == 2 + 8 + 3
    assert generated(LATEST, store) == 4


@pytest.mark.parametrize("lost", ["cases.parquet", "store*.json", "sweeps/{}.parquet"])
def test_removed_cases_do_not_come_back_through_a_repair(store, command, lost):
    command("rm", store, "--where", "accept_threshold=0.9", "--yes")
    expected = sorted(cases(store, "case_id", sweep="all"))
    for path in store.glob(lost.format(raybench.open_results(store).sweeps()[-1]["id"])):
        path.unlink()

    raybench.run(EARLIER, store)

    assert sorted(cases(store, "case_id", sweep="all")) == expected


def test_removed_cases_do_not_come_back_through_rescore(store, command):
    command("rm", store, "--where", "accept_threshold=0.9", "--yes")

    assert command("rescore", store).status == 0

    assert cases(store, "accept_threshold") == [(0.3,), (0.3,), (0.5,)]


def test_it_removes_from_both_halves_of_a_merge(store, tmp_path, command):
    raybench.run(infill([0.1, 0.9], page_size=16), tmp_path / "b")
    command("merge", store, tmp_path / "b", "--out", tmp_path / "c")

    done = command("rm", tmp_path / "c", "--where", "accept_threshold=0.9", "--yes")

    assert "Removed 2 cases and 4 samples" in done.words
    assert cases(tmp_path / "c", "accept_threshold") == [(0.3,), (0.3,), (0.5,), (0.1,)]


@pytest.mark.parametrize(("answer", "status", "left"), [("y\n", 0, 4), ("n\n", 1, 5), ("\n", 1, 5), ("", 1, 5)])
def test_it_asks_on_a_terminal(store, command, monkeypatch, answer, status, left):
    monkeypatch.setattr("sys.stdin", Terminal(answer))

    asked = command("rm", store, "--where", "timed=true")

    assert "1 case and 3 samples. Remove them? [y/N]" in " ".join(asked.err.split())
    assert (asked.status, len(cases(store, "case_id")), len(rows_on_disk(store, "timings"))) == (status, left, left - 4)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--where", "timed=true"], "Add --yes"),
        (["--yes"], "say which cases to remove"),
        (["--yes", "--where", "timed=true", "--where", "score>1"], "no case meets 'timed=true' and 'score>1'"),
        (["--yes", "--where", "statsu=done"], "Did you mean 'status'?"),
        (["--yes", "--where", "timed=true", "--sweep", "other"], "has no sweep 'other'"),
    ],
)
def test_a_refusal_changes_nothing(store, command, monkeypatch, arguments, reason):
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    before = bytes_of(store)

    refused = command("rm", store, *arguments)

    assert refused.status == 2 and reason in refused.words and bytes_of(store) == before


def test_it_is_refused_while_a_run_holds_the_store(store, command):
    with StoreWriter(store):
        refused = command("rm", store, "--where", "timed=true", "--yes")
    assert refused.status == 2 and "in use by another driver" in refused.words and len(cases(store, "case_id")) == 5


def test_it_stops_if_it_lost_the_lock_while_it_asked(store, command, monkeypatch):
    monkeypatch.setattr("sys.stdin", Terminal())
    monkeypatch.setattr("typer.confirm", lambda *_, **__: shutil.rmtree(store / "locks") or True)

    stopped = command("rm", store, "--where", "timed=true")

    assert stopped.status == 1 and "taken over" in stopped.words and len(cases(store, "case_id")) == 5


def test_a_reader_that_a_removal_overtakes_gives_no_wrong_rows(tmp_path, command):
    store, out = tmp_path / "store", tmp_path / "one part"
    raybench.run(infill([0.1, 0.5, 0.9]), store)
    command("merge", store, "--out", out)
    results = raybench.open_results(out)
    reader = Reader(results.files, "samples", schema.SAMPLES, print)
    numbers = reader.find_all(["generation_key"])["number"].to_numpy()

    command("rm", out, "--where", "accept_threshold=0.1", "--yes")

    with pytest.raises(raybench.RunError, match="keep changing"):
        next(reader.fetch(["raw_text"], [numbers[:4]]))


REMOVAL = ("--where", "accept_threshold<0.9", "--yes")


@pytest.mark.slow
def test_a_removal_that_is_killed_at_any_point_leaves_a_whole_store_and_the_same_command_finishes_it(store, command):
    samples = contents(store)["all"][1]
    states = kit.states_if_killed(lambda: command("rm", store, *REMOVAL), store)
    expected = contents(store), on_disk(store)
    assert len(states) > 15 and len(rows_on_disk(store)) == 6

    for state in states:
        assert all(sample in samples for _, own, *_ in contents(state).values() for sample in own)
        was_done = (contents(state), on_disk(state)) == expected and not (state / removal.JOURNAL).exists()
        assert command("rm", state, *REMOVAL).status == (2 if was_done else 0)
        assert (contents(state), on_disk(state)) == expected and not kit.temporaries(state)


def test_a_run_finishes_a_removal_that_was_cut_short_and_a_merge_refuses_it(store, tmp_path, command):
    states = kit.states_if_killed(lambda: command("rm", store, *REMOVAL), store)
    state = next(state for state in states if (state / removal.JOURNAL).exists())

    assert "removal that has not finished" in command("merge", state, "--out", tmp_path / "c").words
    assert generated(LATEST, state) == 5 and not (state / removal.JOURNAL).exists()


@pytest.mark.slow
def test_a_removal_whose_any_operation_fails_says_so_and_the_same_command_finishes_it(made, store, tmp_path, command):
    command("rm", store, *REMOVAL)
    for number in itertools.count():
        copy = shutil.copytree(made, tmp_path / str(number))
        with kit.failing_operation(number):
            stopped = command("rm", copy, *REMOVAL)
        if stopped.status == 0:
            break
        assert stopped.status == 1 and "No space left" in stopped.words and contents(copy)
        assert command("rm", copy, *REMOVAL).status == 0
        assert (contents(copy), on_disk(copy)) == (contents(store), on_disk(store))
    assert number > 15


def killed_at(sign, *arguments):
    process = subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: sign.exists() or process.poll() is not None, pause_s=0.001)
    finally:
        process.kill()
        process.wait()


@pytest.mark.slow
def test_after_a_real_kill_the_same_commands_finish(tmp_path):
    a, b, out = (tmp_path / name for name in "abc")
    raybench.run(infill([n / 100 for n in range(50)], dataset_limit=64), a)
    raybench.run(infill([n / 100 for n in range(40, 100)], dataset_limit=64), b)
    merge, rm = ("merge", a, b, "--out", out), ("rm", out, "--where", "accept_threshold<0.3", "--yes")

    killed_at(out / "store.json", *merge)
    assert cli(*merge).returncode == 0 and len(contents(out)[None][1]) == len(rows_on_disk(out)) == 6400
    killed_at(out / removal.JOURNAL, *rm)
    assert contents(out)
    cli(*rm)
    assert len(contents(out)[None][1]) == len(rows_on_disk(out)) == 70 * 64
