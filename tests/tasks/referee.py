"""One name scored twice, by raybench's planner and task calls and by `simple_evaluate`, from the same answers."""

import math
import zlib
from collections import Counter
from unittest import mock

import lm_eval.evaluator
import numpy as np
from lm_eval.api.model import LM
from lm_eval.models.utils import postprocess_generated_text

import raybench
from raybench.planner.planner import Planner
from raybench.tasks.pool import TaskPool
from raybench.tasks.protocol import Asked, Reply

FORMS = (
    "{}",
    "{}",
    "So the answer is {}.\n#### {}\n\nQuestion: and then?",
    "The best answer is ({}).",
    " \\boxed{{{}}}",
    "{} and a few words more",
    "No idea at all, perhaps 7",
)


def scripted(prompt, target, repeat):
    """Right, nearly right or wrong, as a hash decides."""
    return FORMS[zlib.crc32(f"{repeat} {prompt}".encode()) % len(FORMS)].format(target, target)


def ours(sweep, answers):
    """The prompts by (task, doc_id, repeat), and the results and the scale of each task and group."""
    prompts, results, scales, sizes = {}, {}, {}, {}
    pool = TaskPool()
    planner = Planner(raybench.load_sweep({"backend": "simulated", **sweep}), pool)
    for case in planner.add_grid():
        loaded, graded = planner.documents(case), []
        for document in loaded.documents:
            replies = []
            for repeat, prompt in enumerate(document.prompts):
                prompts[case.task, document.doc_id, repeat] = prompt.text
                replies.append(Reply(prompt.cut(answers[case.task, document.doc_id, repeat])))
            graded.append(pool.call("grade", case.ref, len(loaded.documents), Asked.of(document), replies).metrics)
        results[case.task] = pool.call("aggregate", case.ref, graded, True)
        scales[case.task] = results[case.task].pop("score_scale", loaded.scale)
        sizes[case.task] = len(graded)
    for group in planner.groups.values():
        members = {case.task: results[case.task] | {"sample_len": sizes[case.task]} for case in group.members}
        try:
            results[group.ref.task] = pool.call("aggregate_group", group.ref, members)
            scales[group.ref.task] = results[group.ref.task]["score_scale"]
        except raybench.ConfigError as error:
            assert "has no score" in str(error)
    return prompts, results, scales


class Replay(LM):
    """A scripted model that keeps its prompts and its answers, and cuts them with lm-eval's own function."""

    tokenizer_name = "replay"

    def __init__(self, think_end_token=None, until=()):
        super().__init__()
        self.prompts, self.answers, self.tasks = {}, {}, {}
        self._think_end_token, self._until = think_end_token, list(until)

    def generate_until(self, requests):
        seen, texts = Counter(), []
        for request in requests:
            (prompt, options), key = request.args, (request.task_name, request.doc_id)
            repeat = seen[key]
            seen[key] += 1
            target = self.tasks[request.task_name].doc_to_target(request.doc)
            answer = scripted(prompt, target[0] if isinstance(target, list) and target else target, repeat)
            if self._think_end_token:
                answer = f"<think>One idea.\n\nQuestion: or #### 3?{self._think_end_token}\n\n{answer}"
            self.prompts[*key, repeat], self.answers[*key, repeat] = prompt, answer
            until = [options["until"]] if isinstance(options["until"], str) else options["until"] or []
            texts.append(postprocess_generated_text(answer, self._until + until, self._think_end_token))
        return texts

    def loglikelihood(self, requests):
        raise NotImplementedError

    loglikelihood_rolling = loglikelihood


def theirs(model, name, manager, **options):
    def load(names):
        loaded = type(manager).load(manager, names)
        model.tasks = loaded["tasks"]
        return loaded

    # What these two add to the results takes longer to collect than a small task takes to run.
    quick = mock.patch.multiple(lm_eval.evaluator, add_env_info=lambda _: None, get_git_commit_hash=lambda: None)
    with quick, mock.patch.object(manager, "load", load):
        return lm_eval.simple_evaluate(model, tasks=[name], task_manager=manager, **options)["results"]


def numbers(results):
    """With "N/A" as None, and NaN as a word, so that `==` compares them."""
    kept = {key: value for key, value in results.items() if "," in key}
    kept = {key: float(value) if isinstance(value, int | float | np.number) else None for key, value in kept.items()}
    return {key: "nan" if value is not None and math.isnan(value) else value for key, value in kept.items()}


def assert_equal(sweep, model, expected):
    """Returns the score and the scale of each task and group."""
    prompts, results, scales = ours(sweep, model.answers)
    assert prompts == model.prompts, sweep["dataset_name"]
    assert {name: numbers(own) for name, own in results.items() if own} == {
        name: numbers(own) for name, own in expected.items() if numbers(own)
    }, sweep["dataset_name"]
    return {name: (next(iter(own.values()), None), scales[name]) for name, own in results.items()}
