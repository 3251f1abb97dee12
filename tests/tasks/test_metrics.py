"""Which metric is the score, and its scale."""

import pytest

import raybench
from raybench import ConfigError
from tests.kit.workbench import write_lines
from tests.tasks.folder import EXACT, group, notices, planned, run, task

pytestmark = pytest.mark.usefixtures("in_process", "tasks_in_process")

SCORER = """
def score(doc, results):
    return {"points": 80.0, "bleu": 0.5, "loss": 0.25, "unlisted": 1.0, **({"rare": 1.0} if doc["a"] == "A3" else {})}
"""


def scored_by_code(bench, *names, **config):
    (bench.tasks / "scorer.py").write_text(SCORER)
    metrics = [{"metric": name, "aggregation": "mean", "higher_is_better": name != "loss"} for name in names]
    task(bench, process_results="!function scorer.score", metric_list=metrics, **config)


def test_changing_score_metric_changes_each_score_and_generates_nothing(bench):
    bench.model(text="It is 1.")
    (strict,) = run(bench, dataset_name="sums")
    (last,) = run(bench, dataset_name="sums", score_metric="exact_match, last")

    assert [(row["metric"], row["score"]) for row in (strict, last)] == [
        ("exact_match,strict", 0.0),
        ("exact_match,last", 0.5),
    ]
    assert last["score_stderr"] == last["exact_match_stderr,last"] > 0
    assert raybench.open_results(bench.store).samples()["score"].to_pylist() == [0, 1] * 15
    assert len(bench.events("answer")) == 30


def test_the_chosen_metric_brings_its_direction_also_to_a_group(bench):
    scored_by_code(bench, "points", "loss")
    group(bench, "suite", "qa", aggregate_metric_list=[{"metric": "points"}, {"metric": "loss"}])

    rows = run(bench, dataset_name="suite", score_metric="loss")

    assert [(row["score"], row["higher_is_better"], row["score_scale"]) for row in rows] == [(0.25, False, 1)] * 2


def test_a_metric_that_the_task_lacks_is_refused_before_anything_runs(bench):
    task(bench)
    with pytest.raises(ConfigError, match=r"sweep.yaml:\d+: qa has no metric 'acc'. It has: exact_match,none"):
        planned(bench, score_metric="acc")
    with pytest.raises(ConfigError, match="It has: exact_match,strict; exact_match,last"):
        planned(bench, dataset_name="sums", score_metric="exact_match,flexible")
    scored_by_code(bench, "points")
    with pytest.raises(ConfigError, match=r"no metric 'unlsted'.*unlisted,none"):
        planned(bench, score_metric="unlsted")
    assert run(bench, score_metric="unlisted")[0]["score"] == 1


def test_a_member_that_lacks_the_metric_keeps_its_own_with_a_notice(bench):
    task(bench)
    group(bench, "mixed", "qa", "sums")
    assert "qa: there is no metric" in notices(bench, dataset_name="mixed", score_metric="exact_match,last")


def test_a_document_that_lacks_the_metric_does_not_take_another(bench):
    scored_by_code(bench, "rare", "loss")

    (row,) = run(bench)

    assert (row["metric"], row["score"]) == ("rare,none", 1)
    assert raybench.open_results(bench.store).samples()["score"].to_pylist() == [None] * 3 + [1] + [None] * 6


@pytest.mark.slow
def test_a_stock_metric_in_percent_is_gated_in_points(bench):
    right = "It is the fourth of the list"
    bench.model(text=right + ".")
    rows = [{"question": f"Which is {n}?", "correct_answers": [right], "incorrect_answers": ["No"]} for n in range(2)]
    settings = {"dataset_name": "truthfulqa_gen", "dataset_data_files": write_lines(bench.folder / "t.jsonl", rows)}

    (row,) = run(bench, **settings, baseline=99, threshold=5)

    assert (row["score"], row["score_scale"], row["verdict"]) == (pytest.approx(100), 100, "pass")
    assert run(bench, **settings, score_metric="bleu_acc")[0]["score_scale"] == 1


def test_a_scale_that_cannot_be_known_is_asked_for(bench):
    scored_by_code(bench, "points")
    group(bench, "suite", "qa", metric="points")
    target = {"baseline": 80, "threshold": 1}

    (row,) = run(bench, **target)
    assert (row["score"], row["score_scale"], row["verdict"]) == (80, None, "fail")
    assert "Set eval.score_scale" in row["verdict_note"]
    assert [row["score_scale"] for row in run(bench, dataset_name="suite")] == [None, None]

    assert [(row["score_scale"], row["verdict"]) for row in run(bench, **target, score_scale=100)] == [(100, "pass")]
    scored_by_code(bench, "points", metadata={"score_scale": 100})
    assert [row["score_scale"] for row in run(bench, dataset_name="suite")] == [100, 100]


def test_the_scale_follows_what_computes_a_metric_and_not_its_name(bench):
    scored_by_code(bench, "bleu")
    assert run(bench)[0]["score_scale"] == 1

    task(bench, metric_list=[EXACT, {"metric": "chrf", "aggregation": "chrf", "higher_is_better": True}])
    group(bench, "suite", "qa", metric="chrf")
    assert [row["score_scale"] for row in run(bench, dataset_name="suite", dataset_limit=2)] == [1, 100]
