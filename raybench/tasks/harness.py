"""lm-eval's `simple_evaluate`, taken apart so that documents can be generated and scored in any order."""

import inspect
import json
import random
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import lm_eval
import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.evaluator_utils import _compute_task_aggregations, get_sample_size
from lm_eval.tasks import TaskManager
from lm_eval.tasks._factory import TaskFactory

from raybench.config.settings import Settings
from raybench.errors import ConfigError, suggest
from raybench.keys import text_key
from raybench.tasks import chat, diffulex_bench, values
from raybench.tasks.catalog import Catalog, describe, is_local
from raybench.tasks.data_files import with_data
from raybench.tasks.protocol import DocumentMaker, Graded, Loaded, Outline, Reply, TaskError, TaskMissing, TaskSpec

_BOOTSTRAP_ITERS = 100_000
_PERCENT_METRICS = ("bleu", "chrf", "chrf++", "ter")
_SCORING_KEYS = ("metric_list", "filter_list", "process_results", "doc_to_choice", "repeats")
_NOTHING: tuple[Any, ...] = ("[invalid]", "", None, [])


class _Factory(TaskFactory):
    def __init__(self, settings: Settings) -> None:
        super().__init__(meta=settings.family("task_args"))
        self._settings = settings

    def _load_full_config(self, entry: Any, overrides: dict[str, Any] | None = None) -> dict[str, Any]:
        config: dict[str, Any] = super()._load_full_config(entry, overrides)
        return config if "group" in config or "class" in config else with_data(config, self._settings, entry.yaml_path)


def outline(spec: TaskSpec) -> Outline:
    settings = spec.settings
    catalog = Catalog(spec.name, settings["include_path"])
    leaves = []
    for name, config in catalog.configs.items():
        _check_task_args(name, config, settings)
        local = is_local(config) or bool(settings["dataset_data_files"])
        if "class" in config:
            config = {**config, **task_of(spec, name).as_config()}
        leaves.append(describe(name, config, local=local))
    notices = [notice for leaf in leaves for notice in diffulex_bench.missing_dependencies(leaf.name)]
    return Outline(leaves, catalog.groups, notices)


def _check_task_args(name: str, config: dict[str, Any], settings: Settings) -> None:
    """lm-eval hands a task's metadata to the function that makes its data, and to nothing else."""
    declared = (config.get("metadata") or {}).get("task_args")
    for argument in settings.family("task_args"):
        if not config.get("custom_dataset") and "class" not in config:
            raise TaskError(f"the task {name} takes no task_args. Remove {argument!r}.", f"task_args.{argument}")
        if declared is not None and argument not in declared:
            hint = suggest(argument, declared)
            raise TaskError(f"the task {name} has no argument {argument!r}. {hint}", f"task_args.{argument}")


def _seed() -> None:
    random.seed(0)
    np.random.seed(1234)


@cache
def _load(spec: TaskSpec) -> dict[str, Any]:
    settings = spec.settings
    manager = TaskManager(include_defaults=False)
    manager._index = dict(Catalog(spec.name, settings["include_path"]).index)
    manager._factory = _Factory(settings)
    _seed()
    try:
        loaded: dict[str, Any] = manager.load([spec.name])
    except ConfigError:
        raise
    except Exception as error:
        cause = error.__cause__ or error
        kind = TaskMissing if isinstance(error, OSError | ImportError | AttributeError) else TaskError
        raise kind(
            f"lm-eval cannot load the task {spec.name} ({type(cause).__name__}: {' '.join(str(cause).split())}). "
            "Check its task file and data, or give local files in dataset_data_files."
        ) from None
    return loaded


@cache
def task_of(spec: TaskSpec, name: str) -> "HarnessTask":
    return HarnessTask(_load(spec)["tasks"][name], spec)


def aggregate_group(spec: TaskSpec, name: str, results: dict[str, dict[str, Any]]) -> dict[str, Any]:
    spelt = {task: {k: "N/A" if v is None else v for k, v in own.items()} for task, own in results.items()}
    return _numbers(_load(spec)["groups"][name].aggregate(spelt))


class HarnessTask:
    def __init__(self, task: Any, spec: TaskSpec) -> None:
        self._task = task
        self._spec = spec
        self._settings = settings = spec.settings
        own = task.get_config("num_fewshot")
        # As in lm-eval, a task that says 0 stays at 0.
        wanted = own if settings["num_fewshot"] is None or own == 0 else settings["num_fewshot"]
        task.set_config(key="num_fewshot", value=wanted or 0)
        self._first_metric = next(iter(task.aggregation()), None)
        diffulex_bench.warm_up(task.task_name)

    def as_config(self) -> dict[str, Any]:
        """For a task written as a class, what its YAML file would have said."""
        self._build(1)
        other = [item.request_type for item in self._task.instances if item.request_type != "generate_until"]
        return {
            "output_type": other[0] if other else "generate_until",
            "generation_kwargs": {} if other else self._task.instances[0].args[1],
            "unsafe_code": getattr(self._task, "UNSAFE_CODE", False),
        }

    def load(self, limit: float | None) -> Loaded:
        self._build(limit)
        by_doc = defaultdict(list)
        for instance in sorted(self._task.instances, key=lambda item: (item.doc_id, item.idx)):
            by_doc[instance.doc_id].append(instance)
        maker = DocumentMaker()
        is_messages = self._settings["apply_chat_template"] and self._spec.tokenizer is None
        documents = []
        for doc_id, instances in by_doc.items():
            prompts = [
                maker.prompt(instance.args[0], _until(instance.args[1]), is_messages=is_messages)
                for instance in instances
                for _ in range(instance.repeats)
            ]
            doc = instances[0].doc
            documents.append(maker.document(doc_id, prompts, doc, self._task.doc_to_target(doc)))
        higher_is_better = self._task.higher_is_better().get(self._first_metric) is not False
        scale = 100.0 if self._first_metric in _PERCENT_METRICS else 1.0
        return Loaded(documents, self._scorer_key(), higher_is_better, scale)

    def _build(self, limit: float | None) -> None:
        settings = self._settings
        template = None
        if settings["apply_chat_template"]:
            template = chat.template_of(self._spec.tokenizer) if self._spec.tokenizer else chat.as_messages
        # Few-shot examples come from one running stream, so every build starts it again.
        _seed()
        self._task.set_fewshot_seed(seed=settings["fewshot_seed"])
        try:
            self._task.build_all_requests(
                limit=get_sample_size(self._task, limit),
                system_instruction=settings["system_instruction"],
                apply_chat_template=template is not None,
                fewshot_as_multiturn=settings["fewshot_as_multiturn"],
                chat_template=template,
            )
        except Exception as error:
            raise TaskError(
                f"lm-eval cannot build the prompts of {self._task.task_name} ({type(error).__name__}: {error}). "
                "Check the task file against its data, and num_fewshot against the number of examples."
            ) from None

    def _scorer_key(self) -> str:
        config = self._task.config
        modules: set[str] = set()

        def spelt(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: spelt(item) for key, item in value.items()}
            if isinstance(value, list):
                return [spelt(item) for item in value]
            if callable(value):
                # The whole module, since a scorer calls the helpers beside it.
                code = getattr(inspect.unwrap(value), "__code__", None)
                file = code.co_filename if code else getattr(inspect.getmodule(value), "__file__", None)
                if file and Path(file).is_file():
                    modules.add(text_key(Path(file).read_bytes().hex()))
                return getattr(value, "__qualname__", type(value).__qualname__)
            return value

        definition = spelt([type(self._task), *(config[key] for key in _SCORING_KEYS)])
        return text_key(lm_eval.__version__, definition, sorted(modules))

    @cached_property
    def _docs(self) -> Any:
        return self._task.eval_docs

    def grade(self, doc_id: int, replies: Sequence[Reply]) -> Graded:
        task, repeats = self._task, self._task.config.repeats
        texts = [reply.text for reply in replies]
        instances = [
            Instance("generate_until", self._docs[doc_id], (), index, resps=texts[start : start + repeats])
            for index, start in enumerate(range(0, len(texts), repeats))
        ]
        metrics: dict[str, Any] = {}
        filtered: dict[str, Any] = {}
        for ensemble in task._filters:
            ensemble.apply(instances)
            filtered[ensemble.name] = [instance.filtered_resps[ensemble.name] for instance in instances]
            found = task.process_results(self._docs[doc_id], filtered[ensemble.name])
            for metric in sorted(found, key=lambda name: name != self._first_metric):
                metrics[f"{metric},{ensemble.name}"] = found[metric]
        unextracted = [name for name, found in filtered.items() if name != "none" and _is_nothing(found[0])]
        return Graded(
            values.dump(metrics),
            values.as_score(next(iter(metrics.values()), None)),
            ",".join(unextracted),
            json.dumps(filtered, ensure_ascii=False, default=str),
        )

    def aggregate(self, metrics: Sequence[str], *, final: bool) -> dict[str, Any]:
        task = self._task
        raw: dict[tuple[str, str], list[Any]] = defaultdict(list)
        for document in metrics:
            for key, value in values.load(document).items():
                metric, _, name = key.rpartition(",")
                raw[metric, name].append(value)
        if not all(metric in task.aggregation() for metric, _ in raw) and task.config.process_results is None:
            # A metric that returns a mapping registers the aggregations of its keys when it is first called.
            self.grade(0, [Reply("")] * task.config.repeats)
        is_quick = all(getattr(function, "__name__", "") == "mean" for function in task.aggregation().values())
        results, _ = _compute_task_aggregations(task, raw, _BOOTSTRAP_ITERS if final or is_quick else 0)
        return _numbers(results)


def _numbers(results: dict[str, Any]) -> dict[str, float | None]:
    return {key: values.as_score(value) for key, value in results.items() if "," in key}


def _until(generation: dict[str, Any]) -> list[str]:
    until = generation.get("until") or []
    return [stop for stop in ([until] if isinstance(until, str) else until) if stop]


def _is_nothing(value: Any) -> bool:
    if isinstance(value, list) and value:
        return all(map(_is_nothing, value))
    return isinstance(value, str | list | None) and value in _NOTHING
