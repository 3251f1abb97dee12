"""`raybench merge`: nothing lost, nothing doubled, and rows that agree with the samples that were kept."""

import itertools
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import yaml

import raybench
from raybench.keys import joined_key
from raybench.store import parts
from raybench.store.files import Files
from raybench.store.writer import StoreWriter
from tests.kit import scripted
from tests.kit.in_process import engines_in_process
from tests.store import kit
from tests.store.kit import bytes_of, contents, generated, infill, rows_on_disk

pytestmark = pytest.mark.usefixtures("in_process")

RELEASED = Path(__file__).parent / "released/format-1"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Two halves of a grid that share the case 0.5. The first has it on 4 documents, and the second on 6."""
    folder = tmp_path_factory.mktemp("halves")
    with engines_in_process():
        raybench.run(infill([0.3, 0.5]), folder / "a")
        raybench.run(infill([0.5, 0.9], dataset_limit=6), folder / "b")
    return folder


@pytest.fixture
def halves(made, tmp_path):
    return [shutil.copytree(made / name, tmp_path / name) for name in "ab"]


@pytest.fixture
def abc(tmp_path):
    return [tmp_path / name for name in "abc"]


def cases(store, *names, sweep=None):
    rows = raybench.open_results(store, sweep=sweep).cases().to_pylist()
    return [tuple(row[name] for name in names) for row in rows]


def run_ids(store, sweep=None):
    return raybench.open_results(store, sweep=sweep).samples()["run_id"].to_pylist()


def assert_a_run_agrees(sweep, store):
    """A run works each row out afresh from the stored samples, with lm-eval."""
    merged = {row["case_id"]: row for row in raybench.open_results(store).cases().to_pylist()}
    results = raybench.run(sweep, store)
    assert results.runs()[-1]["samples_generated"] == 0
    for row in results.cases().to_pylist():
        for name in row.keys() - {"sweep", "config", "verdict_note"}:
            expected = pytest.approx(row[name]) if isinstance(row[name], float) else row[name]
            assert merged[row["case_id"]][name] == expected, name


def test_two_halves_of_a_grid_read_as_one_and_the_sources_stay_as_they_were(halves, tmp_path, command):
    before, out = list(map(bytes_of, halves)), tmp_path / "c"

    done = command("merge", *halves, "--out", out)

    assert (done.status, done.err.count("warning")) == (0, 0)
    assert "has 3 cases of 2 sweeps, and 16 samples. Left out as repeats: 4 samples." in done.words
    assert list(map(bytes_of, halves)) == before
    assert cases(out, "accept_threshold", "status", "n_docs") == [(0.3, "done", 4), (0.5, "done", 6), (0.9, "done", 6)]
    assert cases(out, "case_id", "score", sweep="all") == cases(out, "case_id", "score")
    assert len(rows_on_disk(out)) == len(run_ids(out)) == 16
    assert len({row["score_key"] for row in rows_on_disk(out, "scores")}) == len(rows_on_disk(out, "scores"))
    results = raybench.open_results(out)
    assert [run["samples_generated"] for run in results.runs()] == [8, 12]
    for half in halves:
        own = raybench.open_results(half).sweeps()[0]["id"]
        assert cases(out, "case_id", "n_docs", "score", sweep=own) == cases(half, "case_id", "n_docs", "score")
    assert command("report", out, "--out", tmp_path / "report.html").status == 0
    assert generated(infill([0.3, 0.5, 0.9], dataset_limit=6), out) == 2


def test_a_setting_that_each_half_fixes_becomes_a_column_and_best_sees_both(abc, command):
    a, b, out = abc
    raybench.run(infill([0.1]), a)  # an earlier sweep, which `show` of this store does not give either
    raybench.run(infill(buffer_size=1), a)
    raybench.run(infill(buffer_size=8), b)

    command("merge", a, b, "--out", out)

    assert cases(out, "buffer_size", "accept_threshold") == [(1, 0.3), (1, 0.9), (8, 0.3), (8, 0.9)]
    assert len(cases(out, "case_id", sweep="all")) == 5
    (best,) = command("best", out, "--within", 100, "--format", "json").rows
    assert (best["buffer_size"], best["accept_threshold"]) == (8, 0.3)
    assert_a_run_agrees(infill(grid={"accept_threshold": [0.3, 0.9], "buffer_size": [1, 8]}), out)
    assert len(cases(out, "case_id")) == 4 and len(cases(out, "case_id", sweep="all")) == 5


def run_with_faults(bench, store, *faults, **rest):
    """The sweep is the same whatever the faults are, since the environment switches them on."""
    known = {"3": {"prompt": "<3>"}, "5": {"prompt": "<5>"}, "start": {"at": "start"}}
    options = {"faults": [{"do": "broke", "env": f"FAULT_{name}", **when} for name, when in known.items()]}
    resources = {"engines": 1, "scorers": 1}
    sweep = bench.sweep({"max_num_reqs": 1}, backend_args=options, resources=resources, **rest)
    with mock.patch.dict("os.environ", {f"FAULT_{name}": "1" for name in faults}):
        raybench.run(sweep, store)
    return sweep


@pytest.mark.parametrize(("first", "second", "was"), [(["3"], ["5"], "partial"), (["start"], [], "failed")])
def test_what_one_store_lacks_of_a_case_comes_from_the_other(bench, abc, command, first, second, was):
    a, b, out = abc
    settings = {"eval": {"dataset_limit": 8, "baseline": 50, "threshold": 50}}
    run_with_faults(bench, a, *first, **settings)
    sweep = run_with_faults(bench, b, *second, **settings)
    assert cases(a, "status", "verdict") == [(was, "fail")]

    assert "1 case of 1 sweep, and 8 samples" in command("merge", a, b, "--out", out).words

    assert cases(out, "status", "n_docs", "n_errors", "error", "verdict") == [("done", 8, 0, None, "pass")]
    assert_a_run_agrees(sweep, out)


def test_a_document_that_failed_in_both_stores_is_still_named(bench, abc, command):
    a, b, out = abc
    run_with_faults(bench, a, "3", "5", eval={"dataset_limit": 8})
    run_with_faults(bench, b, "5", eval={"dataset_limit": 8})

    command("merge", a, b, "--out", out)

    names = ("status", "n_docs", "n_errors", "score", "nfe", "error_cause")
    assert cases(out, *names) == cases(b, *names) and cases(out, "error")[0][0].startswith("document 5: ")


def test_where_answers_differ_the_first_store_counts_and_the_rows_follow(bench, abc, command):
    a, b, out = abc
    with mock.patch.object(scripted, "hashed_answer", lambda *_: "#### 1"):
        raybench.run(bench.sweep(eval={"dataset_limit": 4}), a)
    with mock.patch.object(scripted, "hashed_answer", lambda *_: "#### 0"):
        raybench.run(sweep := bench.sweep(eval={"dataset_limit": 7}), b)

    done = command("merge", a, b, "--out", out)

    assert "answers differ in 4 of the samples. Each keeps that of the store named first." in done.words
    assert raybench.open_results(out).samples()["text"].to_pylist() == ["#### 1"] * 4 + ["#### 0"] * 3
    assert cases(out, "n_docs", "score") == [(7, pytest.approx(4 / 7))]
    assert_a_run_agrees(sweep, out)


def test_a_score_that_is_no_mean_is_taken_from_a_source_or_left_to_the_task(bench, abc, command):
    a, b, out = abc
    (bench.tasks / "own.py").write_text("def worst(values):\n    return min(values)\n")
    bench.task(metric_list=[{"metric": "exact_match", "aggregation": "!function own.worst", "higher_is_better": True}])
    with mock.patch.object(scripted, "hashed_answer", lambda *_: "#### 1"):
        run_with_faults(bench, a, "3", eval={"dataset_limit": 6})
        sweep = run_with_faults(bench, b, "5", eval={"dataset_limit": 6})

    assert "only the task can work out the score" in command("merge", a, b, "--out", out).words
    assert cases(out, "status", "n_docs", "score") == [("partial", 6, None)]
    assert generated(sweep, out) == 0 and cases(out, "status") == [("done",)]

    again = command("merge", a, out, "--out", out.with_name("d"))
    assert "warning" not in again.err and cases(out.with_name("d"), "status", "score") == cases(out, "status", "score")


def test_a_median_is_not_taken_for_a_mean_because_each_stores_scores_are_all_alike(bench, abc, command):
    a, b, out = abc
    rows = [{"question": f"Is <{n}> a number?", "answer": "1"} for n in range(5)]
    bench.task(rows=rows, metric_list=[{"metric": "exact_match", "aggregation": "median", "higher_is_better": True}])
    for store, text, limit in ((a, "#### 1", 2), (b, "#### 0", 5)):
        with mock.patch.object(scripted, "hashed_answer", lambda *_, text=text: text):
            raybench.run(bench.sweep(eval={"dataset_limit": limit}, resources={"engines": 1, "scorers": 1}), store)

    command("merge", a, b, "--out", out)

    assert cases(out, "status", "n_docs", "score") == [("partial", 5, None)]


def test_a_group_follows_its_members(bench, abc, command):
    a, b, out = abc
    bench.task("short", [{"question": f"Is {n} even?", "answer": str(1 - n % 2)} for n in range(3)])
    metric = {"metric": "exact_match", "aggregation": "mean", "weight_by_size": True, "filter_list": ["strict"]}
    group = {"group": "both", "task": ["sums", "short"], "aggregate_metric_list": [metric]}
    (bench.tasks / "both.yaml").write_text(yaml.safe_dump(group))
    run_with_faults(bench, a, "3", eval={"dataset_name": "both", "dataset_limit": 5})
    sweep = run_with_faults(bench, b, eval={"dataset_name": "both", "dataset_limit": 5})

    command("merge", a, b, "--out", out)

    assert cases(out, "task", "status", "n_docs") == [("sums", "done", 5), ("short", "done", 3), ("both", "done", 8)]
    assert_a_run_agrees(sweep, out)
    assert "Removed 2 cases and 3 samples" in command("rm", out, "--where", "task=short", "--yes").words
    assert cases(out, "task") == [("sums",)]


def test_one_sweep_on_other_weights_stays_apart(bench, abc, command):
    a, b, out = abc
    sweep = bench.sweep(eval={"dataset_limit": 3})
    for store, text in ((a, "#### 0"), (b, "#### 1")):
        bench.model(text=text)
        raybench.run(sweep, store)

    assert "ran 1 of the cases with different weights" in command("merge", a, b, "--out", out).words

    sweeps = [raybench.open_results(out, sweep=entry["id"]) for entry in raybench.open_results(out).sweeps()]
    assert [each.samples()["text"].to_pylist() for each in sweeps] == [["#### 0"] * 3, ["#### 1"] * 3]
    assert [len(each.runs()) for each in sweeps] == [1, 1]


def test_a_search_keeps_its_record_and_a_full_run_finishes_its_pruned_cases(abc, command):
    a, b, out = abc
    grid = infill([0.0, 0.5, 1.0], dataset_limit=64, reference={"accept_threshold": 1.0})
    found = raybench.search(grid, a, within=1)
    raybench.run(grid, b)
    searched = found.sweeps()[0]["id"]
    assert ("pruned",) in cases(a, "status")

    command("merge", a, b, "--out", out)

    assert cases(out, "status", "pruned_reason", sweep=searched) == [("done", None)] * 3
    assert raybench.open_results(out, sweep=searched).record() == found.record()
    assert_a_run_agrees(grid, out)


@pytest.mark.parametrize("markers", ["kept", "lost"])
def test_samples_that_were_set_aside_are_not_revived_and_those_of_others_still_count(abc, command, markers):
    a, b, out = abc
    earlier = raybench.run(infill([0.3]), a).runs()[-1]
    fresh = raybench.run(infill([0.3], dataset_limit=2), a, fresh=True).runs()[-1]["run_id"]
    theirs = raybench.run(infill([0.3], dataset_limit=3), b).runs()[-1]["run_id"]
    for path in a.glob("store*.json") if markers == "lost" else ():
        path.unlink()

    command("merge", a, b, "--out", out)

    assert run_ids(out) == [fresh, fresh, theirs]
    assert run_ids(out, earlier["sweep"]) == [earlier["run_id"]] * 4
    assert generated(infill([0.3]), out) == 1 and earlier["run_id"] not in run_ids(out)


def test_what_a_later_store_set_aside_does_not_join_the_samples_that_count(abc, command):
    a, b, out = abc
    ours = raybench.run(infill([0.3], dataset_limit=1), a).runs()[-1]["run_id"]
    earlier = raybench.run(infill([0.3]), b).runs()[-1]
    fresh = raybench.run(infill([0.3], dataset_limit=2), b, fresh=True).runs()[-1]["run_id"]

    command("merge", a, b, "--out", out)

    assert run_ids(out) == [ours, fresh] and run_ids(out, earlier["sweep"]) == [earlier["run_id"]] * 4
    assert generated(infill([0.3]), out) == 2
    command("rm", out, "--where", "status=done", "--sweep", "all", "--yes")
    assert rows_on_disk(out) == []


def test_of_two_copies_the_first_decides_what_is_set_aside(abc, command):
    a, b, out = abc
    first = raybench.run(infill([0.3]), a).runs()[-1]["run_id"]
    shutil.copytree(a, b)
    more = raybench.run(infill([0.3], dataset_limit=5), a).runs()[-1]["run_id"]
    fresh = raybench.run(infill([0.3]), b, fresh=True).runs()[-1]["run_id"]

    command("merge", b, a, "--out", out)
    command("merge", a, b, "--out", out.with_name("d"))

    assert run_ids(out) == [fresh] * 4 + [more]
    assert run_ids(out.with_name("d")) == [first] * 4 + [more]
    assert len(raybench.open_results(out, sweep="all").runs()) == 3
    assert_a_run_agrees(infill([0.3], dataset_limit=5), out)


def test_samples_of_a_server_with_other_files_are_not_mixed(made, abc, command):
    a, b, out = abc
    for store, files in ((a, "one"), (b, "other")):
        shutil.copytree(made / "a", store)
        key = cases(store, "generation_key")[0][0]
        with StoreWriter(store) as writer:
            writer.marker.notes.first_files[key] = files
            writer.save_marker()

    command("merge", a, b, "--out", out)

    keys = [row["generation_key"] for row in rows_on_disk(out)]
    assert (keys.count(key), keys.count(joined_key(key, "other")), len(keys)) == (4, 4, 12)


def test_a_timed_case_keeps_one_whole_pass(abc, command):
    a, b, out = abc
    timed = infill([0.3], timing=True, timing_rounds=1)
    raybench.run(timed, a)
    raybench.run(timed | {"label": "theirs"}, b, fresh=True)

    assert "several stores timed 1 of the cases" in command("merge", a, b, "--out", out).words

    for entry in raybench.open_results(out).sweeps():
        assert run_ids(out, entry["id"]) == run_ids(a)
        assert cases(out, "duration_s", "score", sweep=entry["id"]) == cases(a, "duration_s", "score")
    assert (len(rows_on_disk(out)), len(rows_on_disk(out, "timings"))) == (4, 1)
    assert_a_run_agrees(timed, out)


def test_a_released_store_is_merged_whole(halves, tmp_path, command):
    out = tmp_path / "c"
    before = bytes_of(RELEASED)

    assert command("merge", RELEASED / "store", halves[0], "--out", out).status == 0

    expected = json.loads((RELEASED / "expected.json").read_text())
    results = raybench.open_results(out, sweep="f92ab9d1")
    assert results.cases().select(list(expected["cases"][0])).to_pylist() == expected["cases"]
    assert results.samples(columns=list(expected["samples"][0])).to_pylist() == expected["samples"]
    assert bytes_of(RELEASED) == before and len(cases(out, "case_id")) == 7
    assert generated(RELEASED / "sweep.yaml", out) == 0


def test_merging_again_changes_nothing(halves, tmp_path, command):
    out, twice = tmp_path / "c", tmp_path / "d"
    command("merge", *halves, "--out", out)
    before = bytes_of(out)

    again = command("merge", *halves, "--out", out)
    command("merge", out, *halves, halves[0], "--out", twice)

    assert (again.status, bytes_of(out)) == (0, before) and "already holds this merge" in again.words
    assert contents(twice) == contents(out) and len(rows_on_disk(twice)) == 16


def test_a_place_that_is_taken_or_overlaps_a_source_is_refused_untouched(halves, tmp_path, command):
    a, b = halves
    (tmp_path / "link").symlink_to(a)
    (tmp_path / "mine/runs").mkdir(parents=True)
    (tmp_path / "file").touch()
    shutil.copytree(a, tmp_path / "other")
    before = bytes_of(tmp_path)
    refusals = {
        **dict.fromkeys(["a", "b/inner/most", "link", "link/inner", "b/../a", "."], "overlaps the source"),
        **dict.fromkeys(["mine", "file"], "neither new nor an empty folder"),
        "other": "already holds a store",
    }
    for name, reason in refusals.items():
        refused = command("merge", a, b, "--out", tmp_path / name)
        assert refused.status == 2 and reason in refused.words, name
    assert "is not a raybench store" in command("merge", a, tmp_path / "mine", "--out", tmp_path / "c").words
    assert bytes_of(tmp_path) == before


@pytest.mark.parametrize("pattern", ["samples/*", "scores/*", "documents/*", "sweeps/*.parquet", "sweeps/*.json"])
def test_a_damaged_source_is_told_of_and_a_run_makes_up_for_it(halves, tmp_path, command, pattern):
    a, b = halves
    for path in b.glob(pattern):
        path.write_bytes(path.read_bytes()[:50])
    before, out = bytes_of(b), tmp_path / "c"

    done = command("merge", a, b, "--out", out)

    assert done.status == 1 and "damaged" in done.words and bytes_of(b) == before
    assert generated(infill([0.5, 0.9], dataset_limit=6), out) == (8 if pattern == "samples/*" else 0)
    assert len(contents(out)["all"][1]) == 16


def test_a_source_that_a_run_writes_and_compacts_meanwhile_gives_what_it_held(halves, tmp_path, command):
    a, b = halves
    command("merge", a, b, "--out", tmp_path / "expected")
    other = tuple((rows_on_disk(b)[0] | {"generation_key": "0" * 16}).values())
    with StoreWriter(b) as writer:
        first_parts = parts.list_parts(Files(b), "samples")[0]

        def go_on():
            writer.samples.append(other)
            writer.samples.flush()
            writer.samples.compact(closing=True)

        with kit.before_each_change(go_on):
            done = command("merge", a, b, "--out", tmp_path / "c")

    assert not any((b / part.path).exists() for part in first_parts)
    assert done.status == 0 and "may be in use by a run" in done.words
    assert contents(tmp_path / "c") == contents(tmp_path / "expected")


@pytest.mark.slow
def test_a_merge_that_is_killed_at_any_point_is_whole_or_says_so_and_the_same_command_finishes_it(
    halves, tmp_path, command
):
    out = tmp_path / "c"
    states = kit.states_if_killed(lambda: command("merge", *halves, "--out", out), out)
    expected, said = contents(out), set()

    for state in states:
        try:
            assert contents(state) == expected
        except raybench.ConfigError as error:
            said.add(str(error).removeprefix(str(state)).partition(".")[0])
        assert command("merge", *halves, "--out", state).status == 0
        assert contents(state) == expected and len(rows_on_disk(state)) == 16 and not kit.temporaries(state)

    assert len(states) > 25 and said == {" is not a raybench store", " holds a merge that has not finished"}


def test_a_run_on_an_unfinished_merge_is_refused(halves, tmp_path, command):
    with kit.failing_operation(20):
        command("merge", *halves, "--out", tmp_path / "c")
    with pytest.raises(raybench.ConfigError, match="same `raybench merge` again"):
        StoreWriter(tmp_path / "c")


@pytest.mark.slow
def test_a_merge_whose_any_operation_fails_says_so_and_the_same_command_finishes_it(halves, tmp_path, command):
    command("merge", *halves, "--out", tmp_path / "whole")
    for number in itertools.count():
        out = tmp_path / str(number)
        with kit.failing_operation(number):
            stopped = command("merge", *halves, "--out", out)
        if stopped.status == 0:
            break
        assert stopped.status == 1 and "No space left" in stopped.words
        assert command("merge", *halves, "--out", out).status == 0
        assert contents(out) == contents(tmp_path / "whole")
    assert number > 25
