"""What `best` says of new documents, and its safe pick."""

import numpy as np
import pytest

import raybench
from raybench.analysis import pick, stats
from raybench.report.page import render
from tests.kit.in_process import engines_in_process


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """The simulated score falls by 40 points times the square of (1 - accept_threshold)."""
    folder = tmp_path_factory.mktemp("safe")
    texts = folder / "texts.txt"
    texts.write_text("".join(" ".join(f"w{line}x{word}" for word in range(12)) + "\n" for line in range(150)))
    sweep = {
        "engine": {"backend": "simulated"},
        "eval": {"dataset_name": "infill", "dataset_data_files": str(texts), "task_args": {"hidden_tokens": 8}},
        "grid": {"accept_threshold": [0.2, 0.5, 0.8, 1.0]},
        "reference": {"accept_threshold": 1.0},
        "resources": {"engines": 1, "scorers": 1},
    }
    with engines_in_process():
        raybench.run(sweep, folder / "store")
    return folder / "store"


@pytest.fixture(scope="module")
def edge(store):
    """A margin that the case at 0.5 is only just within."""
    (row,) = raybench.open_results(store).best(100, where="accept_threshold=0.5")
    return round(0.1 - row["difference_points"], 2)


def test_as_measured_keeps_a_pick_on_the_edge_and_says_what_to_expect_of_it(command, store, edge):
    outcome = command("best", store, "--within", edge, "--as-measured", "--format", "json")

    (row,) = outcome.rows
    assert (row["accept_threshold"], row["settled"], row["safe"]) == (0.5, False, False)
    assert row["expected_loss_low"] < 40 * 0.5**2 < row["expected_loss_high"]
    assert 0.2 < row["chance_within"] < 0.7
    assert f"loss {row['expected_loss_points']:.1f} points" in outcome.words
    assert row["documents_to_settle"] > 150 and f"{row['documents_to_settle']:,} documents" in outcome.words


def test_the_default_is_the_next_case_in_every_command_and_in_python(command, store, edge, tmp_path):
    outcome = command("best", store, "--within", edge, "--save", tmp_path / "b.yaml", "--format", "json")

    (row,) = outcome.rows
    assert (row["accept_threshold"], row["safe"], row["documents_to_settle"]) == (0.8, True, None)
    assert "accept_threshold: 0.8" in (tmp_path / "b.yaml").read_text()
    ship, passed = (line for line in outcome.err.splitlines() if line.startswith("  "))
    assert ship.startswith(f"  Safe to ship: accept_threshold=0.8 ({row['speedup']:.2f}x by TPF; on new documents")
    assert ship.endswith("chance over 99%)") and passed.startswith("  Passed only here: accept_threshold=0.5 (")
    results = raybench.open_results(store)
    assert results.best(edge)[0]["case_id"] == row["case_id"]
    assert results.best(edge, safe=False)[0]["case_id"] == row["faster_case_id"]
    assert 'class="settings">Safe to ship: accept_threshold=0.8' in render(results, within=edge)
    assert 'class="settings">Passed only here: accept_threshold=0.5' in render(results, within=edge, safe=False)
    for flags, legend in (([], "Fastest safely within"), (["--as-measured"], "Fastest within")):
        command("plot", store, "--within", edge, "--out", tmp_path / "f.svg", *flags)
        assert legend in (tmp_path / "f.svg").read_text()


def test_a_case_that_the_model_trusts_is_not_safe_until_its_own_documents_bound_its_loss(store, monkeypatch):
    monkeypatch.setattr(pick, "SAFE", 0)
    results = raybench.open_results(store)
    ids = {row["accept_threshold"]: row["case_id"] for row in results.cases().to_pylist()}
    old, new = (np.array(results.samples(case_ids=[ids[level]])["score"]) for level in (1.0, 0.5))
    bound = 100 * stats.paired(old, new).loss_bound()

    assert [results.best(bound + step)[0]["accept_threshold"] for step in (-0.01, 0.01)] == [0.8, 0.5]


def test_what_is_said_of_a_case_does_not_depend_on_which_others_are_chosen(store, edge):
    results = raybench.open_results(store)

    (among_all,) = results.best(edge, safe=False)

    for options in ({"where": "accept_threshold=0.5"}, {"where": "accept_threshold<0.9"}, {"by": "accept_threshold"}):
        assert results.best(edge, safe=False, **options)[0] == among_all


def test_where_no_faster_case_is_safe_the_answer_is_the_reference_or_none(command, store, edge, tmp_path):
    assert "Safe to ship: accept_threshold=1.0 (the reference itself)" in command("best", store, "--within", 0).words
    hasty = ["best", store, "--within", edge, "--where", "accept_threshold<0.6", "--format", "json"]
    outcome = command(*hasty, "--save", tmp_path / "b.yaml")
    assert (outcome.status, outcome.rows, list(tmp_path.iterdir())) == (1, [], [])
    assert "none of these cases Passed only here: accept_threshold=0.5" in outcome.words


def test_without_scores_of_single_documents_the_pick_is_as_measured_and_no_more(command, store, tmp_path):
    (tmp_path / "points.csv").write_text("tpf,accuracy\n1,80\n2,79.5\n")
    for arguments in ([tmp_path / "points.csv"], [store, "--y", "output_tokens", "--within", 100]):
        outcome = command("best", *arguments, "--format", "json")
        assert outcome.rows[0]["tpf"] > 1 and not outcome.rows[0].get("safe")
        assert "As measured:" in outcome.err and "Safe" not in outcome.err and "how much of that is luck" in outcome.err


def test_on_each_task_the_chance_is_that_of_all_tasks_together(papers):
    results, first = raybench.open_results(papers.paper), "model_path=step-500"

    (both,) = results.best(60, each_task=True, safe=False, where=first)

    alone = results.best(60, safe=False, where=first)
    assert [row["accept_threshold"] for row in alone] == [both["accept_threshold"]] * 2
    assert both["chance_within"] == pytest.approx(alone[0]["chance_within"] * alone[1]["chance_within"])
    assert both["expected_loss_points"] == pytest.approx(max(row["expected_loss_points"] for row in alone))
