"""Scores and standard errors are lm-eval's, to the last digit."""

import json
import logging

import lm_eval
import pytest
import yaml
from lm_eval.api.model import LM
from lm_eval.tasks import TaskManager
from transformers import AutoTokenizer

import raybench
from raybench.cli import main
from tests.kit.scripted import hashed_answer

pytestmark = pytest.mark.usefixtures("in_process")

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}{% if add_generation_prompt %}[you]{% endif %}"
)


class HashedLM(LM):
    tokenizer_name = "hashed"

    def __init__(self, tokenizer=None, replay=None):
        super().__init__()
        self._tokenizer, self._replay = tokenizer, replay

    def generate_until(self, requests):
        texts = self._replay or [hashed_answer(request.args[0]) for request in requests]
        return [text.split("Question:")[0] for text in texts]

    def apply_chat_template(self, chat_history, add_generation_prompt=True):
        return self._tokenizer.apply_chat_template(
            chat_history, tokenize=False, add_generation_prompt=add_generation_prompt
        )

    def loglikelihood(self, requests):
        raise NotImplementedError

    loglikelihood_rolling = loglikelihood


def simple_evaluate(bench, task, model=None, **options):
    manager = TaskManager(include_path=str(bench.tasks), include_defaults=False)
    return lm_eval.simple_evaluate(model or HashedLM(), tasks=[task], task_manager=manager, **options)


def assert_same_metrics(row, expected):
    metrics = {key: None if value == "N/A" else value for key, value in expected.items() if "," in key}
    assert len(metrics) >= 2
    assert {key: row[key] for key in metrics} == metrics


@pytest.mark.parametrize("engines", [1, 2, 3, 5])
def test_prompts_and_scores_do_not_depend_on_the_number_of_actors_or_scorers(bench, engines):
    sweep = bench.sweep(
        {"max_num_reqs": 1},
        {"num_fewshot": 3},
        backend_args={"delay_s": 0.04 * (engines - 1), "company": engines},
        resources={"engines": engines, "scorers": engines},
    )

    results = raybench.run(sweep, bench.store)

    expected = simple_evaluate(bench, "sums", num_fewshot=3)
    (case,) = results.cases().to_pylist()
    assert_same_metrics(case, expected["results"]["sums"])
    assert (case["score"], case["score_stderr"]) == (case["exact_match,strict"], case["exact_match_stderr,strict"])
    assert 0 < case["score"] < 1
    logged = [sample for sample in expected["samples"]["sums"] if sample["filter"] == "strict"]
    assert results.samples(columns=["doc_id", "prompt", "text", "score"]).to_pylist() == [
        {"doc_id": s["doc_id"], "prompt": s["arguments"][0][0], "text": s["resps"][0][0], "score": s["exact_match"]}
        for s in logged
    ]
    assert len(bench.events("start")) == engines
    assert len({answer["engine"] for answer in bench.events("answer")}) >= min(engines, 2)


@pytest.mark.parametrize("multiturn", [True, False])
def test_chat_templates_give_lm_evals_prompts(bench, tiny_models, multiturn):
    tokenizer = AutoTokenizer.from_pretrained(tiny_models / "sdar")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(bench.folder / "model")
    options = {"apply_chat_template": True, "system_instruction": "Be brief.", "fewshot_as_multiturn": multiturn}
    sweep = bench.sweep(eval={"num_fewshot": 2, "dataset_limit": 0.5, "fewshot_seed": 7, **options})

    results = raybench.run(sweep, bench.store)

    expected = simple_evaluate(
        bench, "sums", HashedLM(tokenizer), num_fewshot=2, limit=0.5, fewshot_random_seed=7, **options
    )
    assert_same_metrics(results.cases().to_pylist()[0], expected["results"]["sums"])
    prompts = results.samples(columns=["prompt"])["prompt"].to_pylist()
    assert prompts == [sample["arguments"][0][0] for sample in expected["samples"]["sums"][:15]]
    assert prompts[0].startswith("[system] Be brief.")


def test_repeats_are_voted_on_and_bootstraps_match(bench, monkeypatch):
    monkeypatch.setenv("DISABLE_MULTIPROC", "1")
    steps = [{"function": "regex", "regex_pattern": r"#### (\d+)"}, {"function": "majority_vote"}]
    bench.task(
        "voted",
        repeats=5,
        generation_kwargs={"until": ["Question:"], "do_sample": True, "temperature": 0.7},
        filter_list=[{"name": "vote", "filter": [*steps, {"function": "take_first"}]}],
        metric_list=[{"metric": "exact_match", "aggregation": "median", "higher_is_better": True}],
    )

    results = raybench.run(bench.sweep(eval={"dataset_name": "voted", "dataset_limit": 9}), bench.store)

    samples = results.samples().to_pylist()
    assert [(s["doc_id"], s["repeat"]) for s in samples] == [(doc, repeat) for doc in range(9) for repeat in range(5)]
    assert len({sample["text"] for sample in samples[:5]}) > 1
    expected = simple_evaluate(bench, "voted", HashedLM(replay=[sample["raw_text"] for sample in samples]), limit=9)
    assert_same_metrics(results.cases().to_pylist()[0], expected["results"]["voted"])
    assert [sample["score"] for sample in samples[::5]] == [s["exact_match"] for s in expected["samples"]["voted"]]


def test_a_group_gets_a_row_with_lm_evals_group_score(bench):
    bench.task("short", [{"question": f"Is {n} even?", "answer": str(1 - n % 2)} for n in range(7)])
    metric = {"metric": "exact_match", "aggregation": "mean", "weight_by_size": True, "filter_list": ["strict"]}
    group = {"group": "both", "task": ["sums", "short"], "aggregate_metric_list": [metric]}
    (bench.tasks / "both.yaml").write_text(yaml.safe_dump(group))

    rows = raybench.run(bench.sweep(eval={"dataset_name": "both"}), bench.store).cases().to_pylist()

    expected = simple_evaluate(bench, "both")["results"]
    assert [(row["task"], row["n_docs"]) for row in rows] == [("sums", 30), ("short", 7), ("both", 37)]
    for row in rows:
        assert_same_metrics(row, expected[row["task"]])
    assert rows[2]["members"] == [rows[0]["case_id"], rows[1]["case_id"]]


def test_a_stock_task_runs_on_local_files(bench, outside_data):
    files = {split: str(outside_data / "gsm8k" / f"{split}.jsonl") for split in ("test", "train")}
    sweep = bench.sweep(eval={"dataset_name": "gsm8k", "dataset_data_files": files, "dataset_limit": 40})

    results = raybench.run(sweep, bench.store)

    stock = f"{lm_eval.__path__[0]}/tasks/gsm8k/gsm8k.yaml"
    local = {"include": stock, "dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": files}}
    (bench.tasks / "gsm8k.yaml").write_text(yaml.safe_dump(local))
    expected = simple_evaluate(bench, "gsm8k", limit=40)
    assert_same_metrics(results.cases().to_pylist()[0], expected["results"]["gsm8k"])
    assert results.samples(columns=["prompt"])["prompt"].to_pylist() == [
        sample["arguments"][0][0] for sample in expected["samples"]["gsm8k"][:40]
    ]


def test_a_filter_that_extracts_nothing_is_reported_and_can_be_corrected_without_an_engine(bench, caplog):
    bench.model(text=r"\boxed{7}")
    rows = [{"question": f"What is {n} + {7 - n}?", "answer": "7"} for n in range(10)]
    bench.task(rows=rows)

    with caplog.at_level(logging.WARNING):
        (case,) = raybench.run(bench.sweep(), bench.store).cases().to_pylist()
    assert (case["score"], case["n_unextracted"]) == (0.0, 10)
    assert "'strict' extracted nothing 10 of 10 times" in caplog.text

    boxed = [{"function": "regex", "regex_pattern": r"boxed\{(\d+)"}, {"function": "take_first"}]
    bench.task(rows=rows, filter_list=[{"name": "boxed", "filter": boxed}])
    (bench.folder / "model" / "answers.json").unlink()
    with pytest.raises(SystemExit) as exit:
        main(["rescore", str(bench.store)])

    assert exit.value.code == 0
    assert [case["score"] for case in bench.cases()] == [1.0]
    assert raybench.open_results(bench.store).samples()["score"].to_pylist() == [1.0] * 10
    assert (len(bench.events("start")), len(bench.events("answer"))) == (1, 10)


SCORER = """
import asyncio, os, pathlib, time

async def right():
    return 1

def score(doc, results):
    if (pathlib.Path(__file__).parent / "broken").exists():
        if "<1>" in doc["question"]:
            time.sleep(3600)
        if "<3>" in doc["question"]:
            os.abort()
        if "<4>" in doc["question"]:
            raise KeyError("no such field")
    return {"exact_match": asyncio.run(right())}
"""


@pytest.mark.slow
@pytest.mark.alone
def test_a_scorer_that_hangs_or_crashes_costs_one_score_and_no_generation(bench):
    (bench.tasks / "scorer.py").write_text(SCORER)
    (bench.tasks / "broken").touch()
    bench.task(process_results="!function scorer.score")
    sweep = bench.sweep(eval={"dataset_limit": 6, "score_timeout_s": 2})

    results = raybench.run(sweep, bench.store)

    (case,) = results.cases().to_pylist()
    assert (case["status"], case["n_docs"], case["n_errors"], case["score"]) == ("partial", 3, 3, 1.0)
    samples = results.samples().to_pylist()
    assert [sample["score"] for sample in samples] == [1, None, 1, None, None, 1]
    assert all(sample["text"] for sample in samples)
    for doc_id, cause in {1: "no result in 2.0 s", 3: "ended with status", 4: "no such field"}.items():
        assert cause in samples[doc_id]["error"]

    (bench.tasks / "broken").unlink()
    (case,) = raybench.run(sweep, bench.store).cases().to_pylist()
    assert (case["status"], case["n_docs"]) == ("done", 6)
    assert len(bench.events("answer")) == 6


def test_output_tokens_leave_out_the_prompt(bench):
    bench.model(tokens=40, nfe=10)
    for name, words in (("code", 500), ("math", 20)):
        bench.task(name, [{"question": "x " * words, "answer": "1"}], doc_to_text="{{question}}")

    results = raybench.run(bench.sweep(eval={"dataset_name": "code, math"}), bench.store)

    columns = ["task", "input_tokens", "output_tokens", "tpf", "output_tokens_per_s", "score_stderr"]
    assert [list(row.values()) for row in results.cases().select(columns).to_pylist()] == [
        ["code", 500, 40, 4.0, None, None],
        ["math", 20, 40, 4.0, None, None],
    ]
    assert json.loads(results.cases()["config"][0].as_py())["max_tokens"] == 256
