"""Whatever a group says about a member, and whatever a sweep says about a group, reaches that member."""

import pytest

import raybench
from raybench import ConfigError
from tests.kit.workbench import write_lines
from tests.tasks.folder import QA, documents, group, notices, planned, run, task

pytestmark = pytest.mark.usefixtures("in_process", "tasks_in_process")


def first_prompts(planner):
    return [planner.documents(case).documents[0].prompts[0].text for case in planner.cases.values()]


def test_two_groups_that_hold_one_task_differently_have_a_case_each(bench):
    task(bench, fewshot_split="train")
    group(bench, "zero", {"task": "qa", "num_fewshot": 0})
    group(bench, "three", {"task": "qa", "num_fewshot": 3})
    group(bench, "described", "qa", description="Think.\n")
    group(bench, "plain", {"task": "qa", "task_alias": "questions"})

    planner = planned(bench, grid={"dataset_name": ["zero", "three", "described", "plain", "qa"]})

    assert [text.count("?") for text in first_prompts(planner)] == [1, 4, 1, 1]
    assert first_prompts(planner)[2] == "Think.\nQ0?"
    assert [[member.case_id for member in each.members] for each in planner.groups.values()] == [
        [case_id] for case_id in planner.cases
    ]
    assert list(planner.cases)[3:] == list(planned(bench).cases), "a group that changes nothing keeps the task's id"


def test_overrides_reach_the_members_of_a_group_or_tag_within_a_group(bench):
    task(bench, fewshot_split="train", tag="tagged")
    task(bench, "other", fewshot_split="train", tag="tagged")
    group(bench, "inner", "qa", "other")
    for name in ("inner", "tagged"):
        group(bench, "outer", {"task": name, "num_fewshot": 2})
        assert [text.count("?") for text in first_prompts(planned(bench, dataset_name="outer"))] == [3, 3]


def test_the_sweeps_data_reaches_a_task_that_is_written_inside_its_group(bench):
    task(bench)
    group(bench, "outer", {"task": "inside", **QA})
    write_lines(bench.folder / "mine.jsonl", [{"q": "Mine?", "a": "yes"}])

    assert len(documents(bench, dataset_name="outer")) == 10
    assert [doc.target for doc in documents(bench, dataset_name="outer", dataset_data_files="mine.jsonl")] == ["yes"]


def test_a_group_of_ones_own_can_hold_lm_evals_tasks(bench):
    group(bench, "mine", "gsm8k", {"task": "nq_open", "num_fewshot": 1})
    assert [row["task"] for row in raybench.plan(bench.sweep(eval={"dataset_name": "mine"}))] == ["gsm8k", "nq_open"]


def test_each_group_and_task_is_held_against_its_own_target(bench):
    bench.model(text="A0")
    task(bench)
    task(bench, "other")
    group(bench, "both", "qa", "other")
    group(bench, "one", "qa")
    grid = {"dataset_name, baseline": [["both", 10], ["one", 50], ["qa", 11]]}

    rows = run(bench, rest={"grid": grid, "reference": {"dataset_name": "one"}}, threshold=1)

    assert [(row["task"], row["dataset_name"], row["baseline"], row["verdict"], row["reference"]) for row in rows] == [
        ("qa", "qa", 11, "pass", True),
        ("other", "other", 10, None, False),
        ("both", "both", 10, "pass", False),
        ("one", "one", 50, "fail", True),
    ]


def test_a_group_that_aggregates_what_its_tasks_lack_says_so_and_fails(bench):
    task(bench)
    group(bench, "wrong", "qa", metric="acc")

    assert "the group wrong aggregates 'acc', which is no metric of qa" in notices(bench, dataset_name="wrong")
    member, row = run(bench, dataset_name="wrong")
    assert (member["status"], row["status"], row["score"]) == ("done", "failed", None)
    assert "They have: exact_match,none" in row["error"]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (["qa", "qaa"], "unknown task 'qaa' in the group bad. Did you mean 'qa'"),
        (["bad"], "holds itself"),
        ([], "needs a list of names"),
        (["qa", {"task": "qa", "num_fewshot": 1}], "holds the task qa twice"),
    ],
)
def test_a_group_that_cannot_be_scored_is_refused(bench, members, message):
    task(bench)
    group(bench, "bad", *members)
    with pytest.raises(ConfigError, match=message):
        planned(bench, dataset_name="bad")


def test_a_task_named_by_its_path_is_pointed_to_include_path(bench):
    task(bench)
    with pytest.raises(ConfigError, match="Set include_path: tasks, and set dataset_name to the name"):
        planned(bench, dataset_name="tasks/qa.yaml", include_path=None)


def test_examples_that_hold_the_answer_get_a_notice(bench):
    task(bench)
    leaks = sum(doc.prompts[0].text.count(f"Q{doc.doc_id}?") > 1 for doc in documents(bench, num_fewshot=5))
    assert leaks and f"qa: {leaks} of 10 prompts hold their own answer" in notices(bench, num_fewshot=5)

    task(bench, fewshot_split="train")
    assert notices(bench, num_fewshot=5) == ""


def test_examples_in_the_task_file_need_no_training_file(bench):
    hub = {"dataset_path": "someone/sums", "dataset_kwargs": None, "test_split": "test", "num_fewshot": 1}
    task(bench, **hub, training_split="train", fewshot_config={"samples": [{"q": "1+1?", "a": "2"}]})
    assert documents(bench, dataset_data_files="tasks/qa.jsonl")[0].prompts[0].text == "1+1? 2\n\nQ0?"

    for source in ({"validation_split": "dev"}, {"fewshot_config": {"split": "dev"}}):
        task(bench, **hub, **source)
        with pytest.raises(ConfigError, match="examples from the split 'dev', which dataset_data_files lacks"):
            planned(bench, dataset_data_files="tasks/qa.jsonl")
        assert len(documents(bench, dataset_data_files="tasks/qa.jsonl", num_fewshot=0)) == 10


def test_members_that_take_their_whole_definition_from_the_group_are_tasks(bench):
    task(bench)
    group(bench, "wordings", {"task": "plain"}, {"task": "polite", "doc_to_text": "Please: {{q}}"}, "bare", **QA)
    write_lines(bench.folder / "mine.jsonl", [{"q": "Mine?", "a": "yes"}])

    planner = planned(bench, dataset_name="wordings", dataset_data_files="mine.jsonl")

    assert [case.task for case in planner.cases.values()] == ["wordings::plain", "wordings::polite", "wordings::bare"]
    assert first_prompts(planner) == ["Mine?", "Please: Mine?", "Mine?"]


def test_task_args_are_for_those_members_that_take_them(bench):
    task(bench)
    (bench.tasks / "sums.yaml").unlink()
    group(bench, "mixed", "qa", "sums")

    planner = planned(bench, dataset_name="mixed", task_args={"documents": 3})

    assert [len(planner.documents(case).documents) for case in planner.cases.values()] == [10, 3]
    with pytest.raises(ConfigError, match=r"no argument 'document'. Did you mean 'documents'"):
        planned(bench, dataset_name="mixed", task_args={"document": 3})
