"""What `best` says of new documents, and `best --safe`."""

import pytest

import raybench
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


def test_best_keeps_a_pick_on_the_edge_and_says_what_to_expect_of_it(command, store, edge):
    outcome = command("best", store, "--within", edge, "--format", "json")

    (row,) = outcome.rows
    assert (row["accept_threshold"], row["settled"]) == (0.5, False)
    assert row["expected_loss_low"] < 40 * 0.5**2 < row["expected_loss_high"]
    assert 0.2 < row["chance_within"] < 0.7
    assert f"expect a loss of {row['expected_loss_points']:.2f} points" in outcome.words
    assert row["documents_to_settle"] > 150 and f"{row['documents_to_settle']:,} documents" in outcome.words
    assert "--safe gives" in outcome.err


def test_safe_takes_the_next_case_and_python_and_the_report_agree(command, store, edge):
    outcome = command("best", store, "--within", edge, "--safe", "--format", "json")

    (row,) = outcome.rows
    assert (row["accept_threshold"], row["documents_to_settle"]) == (0.8, None)
    assert row["chance_within"] > 0.99 and "Fastest safely within" in outcome.words
    results = raybench.open_results(store)
    assert results.best(edge, safe=True)[0]["case_id"] == row["case_id"]
    answer = render(results, within=edge, published=()).partition('id="answer"')[2].partition("</section>")[0]
    assert answer.index("accept_threshold=0.5") < answer.index("safely") < answer.index("accept_threshold=0.8")


def test_where_no_faster_case_is_safe_the_answer_is_the_reference_or_none(command, store, edge):
    assert "This is the reference" in command("best", store, "--within", 0, "--safe").words
    outcome = command("best", store, "--within", edge, "--safe", "--where", "accept_threshold<0.6", "--format", "json")
    assert outcome.rows == [] and "with a chance of 90%" in outcome.err


def test_safe_is_refused_without_scores_of_single_documents(command, store, tmp_path):
    (tmp_path / "points.csv").write_text("tpf,accuracy\n1,80\n2,79.5\n")
    for arguments in ([tmp_path / "points.csv"], [store, "--y", "output_tokens", "--within", 100]):
        outcome = command("best", *arguments, "--safe")
        assert outcome.status == 2 and "Leave --safe out" in outcome.err


def test_on_each_task_the_chance_is_that_of_all_tasks_together(papers):
    results, first = raybench.open_results(papers.paper), "model_path=step-500"

    (both,) = results.best(60, each_task=True, where=first)

    alone = results.best(60, where=first)
    assert [row["accept_threshold"] for row in alone] == [both["accept_threshold"]] * 2
    assert both["chance_within"] == pytest.approx(alone[0]["chance_within"] * alone[1]["chance_within"])
    assert both["expected_loss_points"] == pytest.approx(max(row["expected_loss_points"] for row in alone))
