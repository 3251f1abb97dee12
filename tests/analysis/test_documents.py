"""Sweeps whose cases do not all answer the same prompts."""

import pytest
import yaml

import raybench

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_process")]


def test_cases_that_were_asked_other_questions_are_ranked_apart(command, bench):
    engine = {"backend": "simulated", "backend_args": {}}
    grid = {"task_args.hidden_tokens": [4, 8], "accept_threshold": [0.1, 1.0]}
    raybench.run(bench.sweep(engine, {"dataset_name": "infill"}, grid=grid), bench.store)

    outcome = command("best", bench.store, "--within", 100, "--format", "json")

    assert sorted(row["task_args.hidden_tokens"] for row in outcome.rows) == [4, 8]
    assert "ranked apart" in outcome.err
    assert "Not comparable" in command("compare", *(f"{bench.store}@{row['case_id']}" for row in outcome.rows)).out


@pytest.mark.parametrize("weight_by_size", [True, False])
def test_a_group_pairs_through_its_members_under_any_prompts(command, bench, tmp_path, weight_by_size):
    bench.task("other", [{"question": f"And <{n}>?", "answer": "1"} for n in range(10)])
    metric = {"metric": "exact_match", "filter_list": "strict", "weight_by_size": weight_by_size}
    group = {"group": "both", "task": ["sums", "other"], "aggregate_metric_list": [metric]}
    (bench.tasks / "both.yaml").write_text(yaml.safe_dump(group))
    grid = {"num_fewshot": [1, 2], "accept_threshold": [0.5, 0.9]}
    reference = {"accept_threshold": 0.9, "num_fewshot": 1}
    raybench.run(bench.sweep(eval={"dataset_name": "both"}, grid=grid, reference=reference), bench.store)

    outcome = command("best", bench.store, "--within", 100, "--format", "json")

    assert [row["task"] for row in outcome.rows] == ["both", "other", "sums"]
    assert all(row["difference_low"] < row["difference_points"] < row["difference_high"] for row in outcome.rows)
    assert "same documents, but not the same prompts" in outcome.err
    for arguments in (["report", "--out", tmp_path], ["export", "--format", "lm-eval", "--out", tmp_path]):
        assert command(*arguments, bench.store).status == 0
    assert command("compare", bench.store, bench.store).status == 0
