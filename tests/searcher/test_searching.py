"""Whole searches."""

import json
import signal

import pytest

import raybench
from raybench import api
from raybench.config.loading import parse_overrides
from raybench.report.page import render
from raybench.runner.rescore import rescore
from raybench.searcher import outcome, questions, settings
from raybench.searcher.driver import run_search
from raybench.searcher.settings import read_search
from tests.kit.workbench import cli

pytestmark = pytest.mark.usefixtures("in_process")

SPACE = {"accept_threshold": {"uniform": [0.0, 0.9]}}
COLUMNS = ["case_id", "status", "n_docs", "score", "pruned_reason"]


@pytest.fixture
def sweep(tmp_path):
    """The simulated score falls by 40 points times the square of (1 - accept_threshold)."""
    texts = tmp_path / "texts.txt"
    texts.write_text("".join(" ".join(f"w{line}x{word}" for word in range(40)) + "\n" for line in range(100)))

    def make(engines=1, **rest):
        return {
            "engine": {"backend": "simulated"},
            "eval": {"dataset_name": "infill", "dataset_data_files": str(texts), "task_args": {"hidden_tokens": 32}},
            "reference": {"accept_threshold": 1.0},
            "resources": {"engines": engines, "scorers": 1},
            **rest,
        }

    return make


def generated(results):
    return sum(run["samples_generated"] for run in results.runs())


@pytest.mark.slow
def test_the_answer_is_the_same_on_three_engines_and_after_an_interruption(sweep, tmp_path):
    search = {"space": SPACE, "within": 5, "budget": {"trials": 20}}
    paced = {"backend": "simulated", "backend_args": {"tokens_per_s": 5000}}
    one, three = (sweep(engines, search=search, engine=paced) for engines in (1, 3))
    notes = []

    def interrupt(progress):
        notes.append(progress.note)
        if progress.samples_done > 70 and "stop" not in notes:
            notes.append("stop")
            signal.raise_signal(signal.SIGINT)

    alone = raybench.search(one, tmp_path / "one")
    options = {
        "fresh": False,
        "pool": api.pool_for(raybench.load_sweep(three), None),
        "shortcuts": True,
        "on_progress": interrupt,
    }
    with pytest.raises(KeyboardInterrupt):
        run_search(read_search(raybench.load_sweep(three)), tmp_path / "three", **options)
    assert not raybench.open_results(tmp_path / "three").record()["search"]["ended"]
    resumed = raybench.search(three, tmp_path / "three")

    assert resumed.cases().select(COLUMNS) == alone.cases().select(COLUMNS)
    assert resumed.summary() == alone.summary()
    assert 0 < resumed.runs()[0]["samples_generated"] < generated(resumed) == generated(alone) < 21 * 100 / 2
    assert alone.runs()[0]["engine_starts"] == 1
    assert 1 < max(run["engine_starts"] for run in resumed.runs()) <= 3
    assert any("leader: accept_threshold=" in note and "still in the race" in note for note in notes)


def test_a_later_run_completes_the_pruned_cases_and_agrees(sweep, tmp_path):
    content, store = sweep(search={"space": SPACE, "within": 5, "budget": {"trials": 8}}), tmp_path / "store"

    found = raybench.search(content, store, confirm=0, safe=False)

    (answer,) = found.answer()
    before = found.cases().to_pylist()
    pruned = [row for row in before if row["status"] == "pruned"]
    assert len(pruned) > 4
    assert all(row["pruned_reason"].endswith(f"after {row['n_docs']} documents") for row in pruned)
    assert answer["confirm_score"] is None
    page = render(found, within=5, published=())
    assert "Not confirmed" in page
    assert "Forwards spent" in page
    rescored = rescore(store, name=None, sweep=None, overrides=parse_overrides([]))
    assert rescored.cases().select(COLUMNS) == found.cases().select(COLUMNS)

    whole = raybench.run(content, store)

    rows = whole.cases().to_pylist()
    assert {row["case_id"]: row["status"] for row in rows} == {row["case_id"]: "done" for row in before}
    assert generated(whole) == 9 * 100 - generated(found)
    bar = next(row["score"] for row in rows if row["reference"]) - 0.05
    assert answer["tpf"] == max(row["tpf"] for row in rows if row["score"] >= bar)


@pytest.mark.parametrize("has_space", [False, True])
def test_a_search_that_another_race_finished_stands_until_its_documents_change(sweep, tmp_path, monkeypatch, has_space):
    cases = (
        {"search": {"space": SPACE, "budget": {"trials": 5}}}
        if has_space
        else {"grid": {"accept_threshold": [0.2, 0.8, 1.0]}}
    )
    content, store = sweep(**cases), tmp_path / "store"
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(outcome, "RACE_VERSION", 1)
        first = raybench.search(content, store, within=5)
    rows, summary, count = first.cases().select(COLUMNS), first.summary(), generated(first)
    monkeypatch.setattr(questions, "RISK", -1)  # this race would stop no case

    again = raybench.search(content, store, within=5)

    assert (again.cases().select(COLUMNS), again.summary(), generated(again)) == (rows, summary, count)
    texts = tmp_path / "texts.txt"
    texts.write_text(texts.read_text().replace("w", "v"))
    assert generated(raybench.search(content, store, within=5)) > 2 * count


def test_a_search_is_safe_unless_an_earlier_release_finished_it_as_measured(sweep, tmp_path, monkeypatch):
    content = sweep(grid={"accept_threshold": [0.2, 0.5, 0.8, 1.0]})
    measured = raybench.search(content, tmp_path / "new", within=30, safe=False, confirm=0)
    edge = 0.1 - measured.answer()[0]["search_difference_points"]

    def answer(store, **options):
        found = raybench.search(content, tmp_path / store, within=edge, confirm=0, **options)
        return found.answer()[0]["accept_threshold"], found.runs()[-1]["samples_generated"], found.summary()

    def as_released(sweep, given):
        search = read_search(sweep, given)
        del search.sweep.search["safe"]
        return search

    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(outcome, "RACE_VERSION", 3)
        earlier_release.setattr(settings, "read_search", as_released)
        hasty, _, summary = answer("old", safe=False)

    assert answer("old") == answer("old", safe=False) == (hasty, 0, summary)
    assert answer("new", safe=False)[0] == hasty == 0.2
    for level, _, words in (answer("new"), answer("old", safe=True)):
        assert level == 0.5 and "Safe to ship: accept_threshold=0.5 (" in words


def test_the_winner_is_confirmed_on_documents_that_no_stopped_case_saw(sweep, tmp_path):
    found = raybench.search(sweep(grid={"accept_threshold": [0.2, 0.5, 0.8, 0.9, 1.0]}), tmp_path / "store", within=5)

    (answer,) = found.answer()
    assert (answer["accept_threshold"], answer["status"], answer["decided"]) == (0.8, "done", True)
    assert (answer["search_n_docs"], answer["confirm_n_docs"]) == (80, 20)
    assert answer["score"] == pytest.approx(0.8 * answer["search_score"] + 0.2 * answer["confirm_score"])
    assert answer["confirm_difference_low"] < answer["confirm_difference_points"] < answer["confirm_difference_high"]
    stopped = [row["case_id"] for row in found.cases().to_pylist() if row["status"] == "pruned"]
    seen = [set(found.samples(case_ids=[case_id])["doc_id"].to_pylist()) for case_id in stopped]
    assert set.union(*seen) == max(seen, key=len) != set(range(len(max(seen, key=len))))


@pytest.mark.slow
def test_a_search_says_when_its_budget_is_too_small_or_nothing_qualifies(sweep, tmp_path):
    content, store = sweep(grid={"accept_threshold": [0.3, 0.5, 1.0]}), tmp_path / "store"

    short = raybench.search(content, store, within=1, budget={"samples": 30})
    assert "budget of samples is too small to decide" in short.summary()
    assert generated(short) <= 30
    assert not short.answer()[0]["decided"]

    content["engine"]["backend_args"] = {"tokens_per_s": 100}
    assert "budget of device_s is too small" in raybench.search(content, store, budget={"device_s": 0.3}).summary()

    del content["engine"]["backend_args"]
    assert "accept_threshold=1.0 (the reference itself)" in raybench.search(content, store, within=1).summary()


@pytest.mark.slow
def test_any_tune_searcher_proposes_and_is_told(sweep, tmp_path):
    from ray import tune
    from ray.tune.search import ConcurrencyLimiter, Searcher
    from ray.tune.search.optuna import OptunaSearch

    class Listed(Searcher):
        def __init__(self):
            super().__init__(metric="score", mode="max")
            self.left, self.told = [0.8, 0.2, 0.8, 0.5], []

        def suggest(self, trial_id):
            return {"engine": {"accept_threshold": self.left.pop()}} if self.left else Searcher.FINISHED

        def on_trial_complete(self, trial_id, result=None, error=False):
            self.told.append(result["score"])

    listed = Listed()
    found = raybench.search(sweep(), tmp_path / "store", within=5, sampler=ConcurrencyLimiter(listed, 2))
    assert found.cases()["accept_threshold"].to_pylist() == [1.0, 0.5, 0.8, 0.2]
    assert listed.told == pytest.approx([0.7, 0.784, 0.544, 0.784], abs=0.06)

    space = {"accept_threshold": tune.quniform(0.1, 0.9, 0.1)}
    found = raybench.search(
        sweep(), tmp_path / "store", front=True, space=space, sampler=OptunaSearch(seed=0), budget={"trials": 3}
    )
    assert len(found.cases()) == 4
    assert [row["tpf"] for row in found.answer()] == sorted(found.cases()["tpf"].to_pylist())


@pytest.mark.slow
def test_the_command_leaves_out_a_failed_case_and_pays_once_for_equivalent_ones(bench):
    bench.model(text="#### 1")
    bench.task("more")
    path = bench.sweep(
        eval={"dataset_name": ["sums", "more"]},
        backend_args={"faults": [{"do": "broken", "when": {"accept_threshold": 0.1}}]},
        grid={"accept_threshold": [0.1, 0.5, 0.7, 0.9], "page_size": [16, 32]},
        reference={"accept_threshold": 0.9},
        search={"metric": "exact_match,last"},
        resources={"engines": 1},
    )

    done = cli("search", path, "--out", bench.store, "--within", 1, "--as-measured", "--format", "json")

    assert done.returncode == 1, done.stderr
    rows = json.loads(done.stdout)
    assert [(row["task"], row["accept_threshold"], row["score"]) for row in rows] == [
        ("sums", 0.5, 0.5),
        ("more", 0.5, 0.5),
    ]
    assert "Left out because they failed: 1 of 4 cases" in done.stderr
    assert {row["score"] for row in bench.cases() if row["accept_threshold"] == 0.1} == {None}
    answers = [(event["accept_threshold"], event["prompt"]) for event in bench.events("answer")]
    assert len(answers) == len(set(answers))
