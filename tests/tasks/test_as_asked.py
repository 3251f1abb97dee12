"""An answer is scored against the very document that its prompt was made from, and as lm-eval would score it."""

import pytest

import raybench
from raybench.cli import main
from tests.runner.test_scores import HashedLM, simple_evaluate
from tests.tasks.folder import planned, run, task

pytestmark = pytest.mark.usefixtures("in_process")

HOOKS = """
import os, random, secrets, time
import numpy as np

OPTIONS = ["good", "bad", "worse", "worst"]
OF_MODULE = random.Random()
NOTES = {}

def shuffled():
    options = sorted(set(OPTIONS), key=hash)
    for shuffle in (SHUFFLES):
        shuffle(options)
    return options

def prepare(docs):
    return docs.map(lambda doc: {"options": shuffled()}, num_proc=PROCESSES)

def ask(doc):
    return " ".join([doc["q"], *doc["options"]])

def grade(doc, answers):
    with open(__file__ + ".pids", "a") as file:
        print(os.getpid(), file=file)
    time.sleep(0.02)  # or one scorer would do it all
    return {"acc": float(doc["options"][0] == "good")}

def ask_and_note(doc):
    NOTES[doc["q"]] = shuffled()
    return ask(doc | {"options": NOTES[doc["q"]]})

def grade_by_note(doc, answers):
    return grade({"options": NOTES[doc["q"]]}, answers)
"""
UNSEEDED = (
    "random.shuffle, np.random.shuffle, random.Random().shuffle, np.random.default_rng().shuffle, "
    "np.random.RandomState().shuffle, secrets.SystemRandom().shuffle, random.Random(os.urandom(8)).shuffle, "
    "OF_MODULE.shuffle"
)
BY_THE_CLOCK = "random.Random(time.time_ns()).shuffle,"
MEAN = [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}]
IN_THE_DATA = {"process_docs": "prepare", "doc_to_text": "ask", "process_results": "grade"}
IN_THE_PROMPT = {"doc_to_text": "ask_and_note", "process_results": "grade_by_note"}
ROWS = [{"question": f"Q{n}?", "q": f"Q{n}?", "answer": "0"} for n in range(40)]


def shuffling(bench, shuffles, processes=None, hooks=IN_THE_DATA, **settings):
    """The sweep of a task whose document scores 1 if its first option is the good one."""
    (bench.tasks / "hooks.py").write_text(HOOKS.replace("SHUFFLES", shuffles).replace("PROCESSES", str(processes)))
    functions = {key: f"!function hooks.{name}" for key, name in hooks.items()}
    bench.task(rows=ROWS, metric_list=MEAN, filter_list=None, fewshot_split=None, **functions)
    return bench.sweep(eval=settings, resources={"scorers": 2})


def scored_as_asked(bench):
    samples = raybench.open_results(bench.store).samples(columns=["prompt", "score"]).to_pylist()
    assert [sample["score"] for sample in samples] == [float("? good" in sample["prompt"]) for sample in samples]
    assert len({sample["prompt"].partition("?")[2] for sample in samples}) > 4, "the options are still shuffled"
    return samples


@pytest.mark.parametrize(
    ("shuffles", "processes", "hooks"),
    [(UNSEEDED, 4, IN_THE_DATA), (UNSEEDED, None, IN_THE_PROMPT)],
    ids=["in the data", "in the prompt"],
)
def test_a_shuffle_is_scored_as_asked_by_each_scorer_and_resumes_and_rescores(bench, shuffles, processes, hooks):
    sweep = shuffling(bench, shuffles, processes, hooks)

    raybench.run(sweep, bench.store)
    first = scored_as_asked(bench)
    assert len(set((bench.tasks / "hooks.py.pids").read_text().split())) == 2

    assert raybench.run(sweep, bench.store).runs()[-1]["samples_generated"] == 0
    with pytest.raises(SystemExit, match="0"):
        main(["rescore", str(bench.store)])
    assert scored_as_asked(bench) == first


def test_a_shuffle_by_the_clock_is_scored_as_asked_and_a_second_run_says_why_it_starts_over(bench, caplog):
    caplog.set_level("INFO")
    for _ in range(2):
        raybench.run(shuffling(bench, BY_THE_CLOCK), bench.store)
        scored_as_asked(bench)

    assert "give it a fixed seed" in caplog.text


def test_scores_that_an_earlier_release_took_against_its_scorers_own_data_do_not_count(bench, tasks_in_process):
    def scorer_key():
        planner = planned(bench)
        return planner.documents(*planner.cases.values()).scorer_key

    (bench.tasks / "hooks.py").write_text("def same(docs):\n    return docs")
    task(bench)
    plain = scorer_key()
    task(bench, process_docs="!function hooks.same")

    assert scorer_key() != plain


ODD_VALUES = """
import collections, concurrent.futures, dataclasses, datetime, multiprocessing.pool

JUDGES, OLD_JUDGES = concurrent.futures.ThreadPoolExecutor(2), multiprocessing.pool.ThreadPool(2)

@dataclasses.dataclass
class Verdict:
    right: bool

def dated(docs):
    return docs.map(lambda doc: {"day": datetime.date(2020, 1, 1 + len(doc["question"]) % 2)})

def grade(doc, answers):
    right = answers[0].strip().endswith(doc["answer"]) and doc["day"].day == 1
    return {name: make(right) for name, (make, _) in KINDS.items()}

KINDS = {
    "future": (lambda right: JUDGES.submit(int, right), lambda value: value.result()),
    "pending": (lambda right: OLD_JUDGES.apply_async(int, [right]), lambda value: value.get()),
    "verdict": (Verdict, lambda value: value.right),
    "counts": (lambda right: {1: int(right)}, lambda value: value[1]),
    "later": (lambda right: (right for _ in "a"), sum),
}
for name, (_, read) in KINDS.items():
    globals()[name] = lambda values, read=read: sum(map(read, values)) / len(values)
"""


def test_whatever_a_scorer_hands_to_its_aggregation_gives_lm_evals_score(bench):
    kinds = ["future", "pending", "verdict", "counts", "later"]
    (bench.tasks / "odd.py").write_text(ODD_VALUES)
    metrics = [{"metric": kind, "aggregation": f"!function odd.{kind}", "higher_is_better": True} for kind in kinds]
    hooks = {"process_docs": "!function odd.dated", "process_results": "!function odd.grade"}
    bench.task(metric_list=metrics, filter_list=None, **hooks)
    expected = simple_evaluate(bench, "sums", HashedLM(), log_samples=False)["results"]["sums"]["future,none"]

    for _ in ("run", "resumed"):
        (row,) = run(bench, rest={"resources": {"scorers": 2}}, dataset_name="sums")
        assert [row[f"{kind},none"] for kind in kinds] == [expected] * len(kinds)
    scores = raybench.open_results(bench.store).samples(columns=["score"])["score"].to_pylist()
    assert 0 < expected == sum(scores) / len(scores) < 1


def test_a_scorer_gets_the_document_as_the_data_have_it_although_its_prompt_changed_it(bench):
    (bench.tasks / "hooks.py").write_text("def ask(doc):\n    doc['a'] = doc['a'].lower()\n    return doc['q']")
    bench.model(text="A0")
    task(bench, doc_to_text="!function hooks.ask")

    assert run(bench)[0]["score"] == 0.1
