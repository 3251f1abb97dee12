"""Random groups, overrides, filters, repeats and few-shot settings give `simple_evaluate`'s results."""

import contextlib
import io

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lm_eval.tasks import TaskManager

from tests.kit.task_calls import forget_tasks
from tests.kit.workbench import write_lines
from tests.tasks import referee

pytestmark = pytest.mark.usefixtures("tasks_in_process")

FIRST = {"function": "take_first"}
NUMBER = {"function": "regex", "regex_pattern": r"(\d+)", "group_select": -1}
FILTERS = [
    {"name": "none", "filter": [FIRST]},
    {"name": "last", "filter": [NUMBER, FIRST]},
    {"name": "strict", "filter": [{"function": "regex", "regex_pattern": r"#### (\d+)"}, FIRST]},
    {"name": "vote", "filter": [NUMBER, {"function": "majority_vote"}, FIRST]},
    {"name": "bare", "filter": [{"function": "remove_whitespace"}, {"function": "lowercase"}, FIRST]},
]
WRITTEN = [{"q": f"Written {n}?", "a": str(n)} for n in range(4)]
OVERRIDES = st.fixed_dictionaries(
    {},
    optional={
        "num_fewshot": st.integers(0, 3),
        "repeats": st.integers(1, 3),
        "description": st.sampled_from(["Count.\n", "About {{q}}\n"]),
        "gen_prefix": st.just("It is"),
        "filter_list": st.lists(st.sampled_from(FILTERS), min_size=1, max_size=2, unique_by=str),
        "generation_kwargs": st.sampled_from([{"until": "Question:"}, {"until": [".", "\n"]}, {"max_gen_toks": 9}]),
        "fewshot_delimiter": st.just("\n--\n"),
    },
)
EXAMPLES = st.sampled_from(
    [
        {"fewshot_split": "train"},
        {"training_split": "train"},
        {"fewshot_split": "test"},
        {},
        {"fewshot_config": {"sampler": "first_n", "split": "train", "doc_to_text": "Example {{q}}"}},
        {"training_split": "train", "fewshot_config": {"samples": WRITTEN}},
    ]
)
SWEEPS = st.fixed_dictionaries(
    {},
    optional={
        "num_fewshot": st.integers(0, 3),
        "fewshot_seed": st.integers(0, 9),
        "dataset_limit": st.sampled_from([1, 3, 0.5]),
        "system_instruction": st.just("Be brief."),
        "think_end_token": st.just("</think>"),
        "until": st.just(["answer is"]),
    },
)
THEIR_NAMES = {"fewshot_seed": "fewshot_random_seed", "dataset_limit": "limit"}


class Suite:
    """Draws a tree of groups, and writes its files."""

    def __init__(self, folder, draw):
        self._folder, self._draw, self._count = folder, draw, 0

    def _name(self, kind):
        self._count += 1
        return f"{kind}{self._count}"

    def _save(self, name, config):
        (self._folder / f"{name}.yaml").write_text(yaml.safe_dump(config))

    def task(self):
        name, size = self._name("drawn_task"), self._draw(st.integers(4, 7))
        files = {
            split: write_lines(
                self._folder / f"{name}-{split}.jsonl",
                [{"q": f"{split} {name} {n}?", "a": str(n)} for n in range(size)],
            )
            for split in ("test", "train")
        }
        config = {"task": name, "dataset_path": "json", "dataset_kwargs": {"data_files": files}, "test_split": "test"}
        config |= {"doc_to_text": "Question: {{q}}\nAnswer:", "doc_to_target": "a"}
        config["metric_list"] = [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}]
        return config | self._draw(EXAMPLES) | self._draw(OVERRIDES)

    def group(self, depth):
        config = {"group": self._name("drawn_group"), **self._draw(OVERRIDES)}
        config["task"] = [self.member(depth) for _ in range(self._draw(st.integers(1, 3)))]
        if self._draw(st.integers(0, 4)) < 4:
            named = self._draw(st.sampled_from([{}, {"filter_list": "none"}, {"filter_list": ["last", "none"]}]))
            weighted = {"weight_by_size": self._draw(st.booleans())}
            config["aggregate_metric_list"] = [{"metric": "exact_match", **weighted, **named}]
        return config

    def member(self, depth):
        kind = self._draw(st.sampled_from(["task", "task", "tag", *(["group"] if depth < 2 else [])]))
        config = self.group(depth + 1) if kind == "group" else self.task()
        if kind == "tag":
            self._save(config["task"], config | {"tag": (tag := self._name("drawn_tag"))})
            return tag
        form = self._draw(st.sampled_from(["name", "with overrides", "written inside"]))
        if form == "written inside":
            return config
        self._save(config[kind], config)
        return config[kind] if form == "name" else {kind: config[kind], **self._draw(OVERRIDES)}

    def root(self):
        config = self.group(0)
        self._save(config["group"], config)
        return config["group"]


def check(folder, data):
    name, sweep = Suite(folder, data.draw).root(), data.draw(SWEEPS)
    model = referee.Replay(sweep.get("think_end_token"), sweep.get("until", ()))
    options = {THEIR_NAMES.get(k, k): v for k, v in sweep.items() if k not in ("think_end_token", "until")}
    forget_tasks()

    with contextlib.redirect_stdout(io.StringIO()):
        expected = referee.theirs(model, name, TaskManager(include_path=folder, include_defaults=False), **options)

    referee.assert_equal({"dataset_name": name, "include_path": str(folder), **sweep}, model, expected)


@pytest.mark.parametrize("examples", [8, pytest.param(200, marks=[pytest.mark.slow, pytest.mark.one_core])])
def test_a_random_suite_has_lm_evals_prompts_scores_and_standard_errors(tmp_path_factory, examples):
    @settings(max_examples=examples, suppress_health_check=list(HealthCheck))
    @given(st.data())
    def run(data):
        check(tmp_path_factory.mktemp("suite"), data)

    run()
