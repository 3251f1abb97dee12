"""lm-eval's `simple_evaluate`, taken apart so that documents can be generated and scored in any order."""

import contextlib
import copy
import json
from collections import defaultdict
from collections.abc import Sequence, Sized
from dataclasses import replace
from functools import cache, cached_property
from typing import Any
from unittest.mock import patch

import dill
from lm_eval.api.instance import Instance
from lm_eval.api.task import ConfigurableTask
from lm_eval.evaluator_utils import _compute_task_aggregations, get_sample_size

from raybench.config.settings import Settings
from raybench.errors import suggest
from raybench.keys import text_key
from raybench.records import Document
from raybench.tasks import chance, chat, code, diffulex_bench, doubts, failures, loading, metrics, values
from raybench.tasks.catalog import Catalog, catalog_of, describe, is_local, is_stock
from raybench.tasks.protocol import (
    Asked,
    DocumentMaker,
    Graded,
    Loaded,
    Outline,
    Reply,
    TaskError,
    TaskSpec,
    content_of,
)

MAX_PROMPTS = 5_000_000
_BOOTSTRAP_ITERS = 100_000
_NOTHING: tuple[Any, ...] = ("[invalid]", "", None, [])


def outline(spec: TaskSpec) -> Outline:
    settings = spec.settings
    catalog = catalog_of(spec.name, settings["include_path"])
    _check_task_args(catalog, settings)
    leaves = []
    for name, definition in catalog.tasks.items():
        config = definition.config
        local = is_local(config) or bool(settings["dataset_data_files"])
        if "class" in config:
            config = {**config, **task_of(spec, name).as_config()}
        catalog.check_generates(name, config)
        leaves.append(describe(name, config, definition.variant, local=local))
    notices = [notice for leaf in leaves for notice in diffulex_bench.missing_dependencies(leaf.name)]
    notices += metrics.check_groups(catalog)
    if settings["score_metric"]:
        notices += metrics.check_choice(catalog, settings["score_metric"])
    return Outline(leaves, {name: group.members for name, group in catalog.groups.items()}, notices)


def _check_task_args(catalog: Catalog, settings: Settings) -> None:
    """lm-eval hands a task's metadata to the function that makes its data, and to nothing else."""
    configs = (task.config for task in catalog.tasks.values())
    takers = [config for config in configs if config.get("custom_dataset") or "class" in config]
    declared: list[Any] = [(config.get("metadata") or {}).get("task_args") for config in takers]
    for argument in settings.family("task_args"):
        place = f"task_args.{argument}"
        if not takers:
            advice = f"Remove {argument!r}, or give it to another task under per_task."
            raise TaskError(f"the task {catalog.name} takes no task_args. {advice}", place)
        if None not in declared and not any(argument in names for names in declared):
            hint = suggest(argument, {name for names in declared for name in names})
            raise TaskError(f"the task {catalog.name} has no argument {argument!r}. {hint}", place)


@cache
def task_of(spec: TaskSpec, name: str) -> "HarnessTask":
    return HarnessTask(spec, name)


def aggregate_group(spec: TaskSpec, name: str, results: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """A group's results from those of its tasks, with the scale and the direction of its own score."""
    spelt = {task: {k: "N/A" if v is None else v for k, v in figures.items()} for task, figures in results.items()}
    scores = _numbers(loading.load(spec).groups[name].aggregate(spelt))
    if not scores:
        known = dict.fromkeys(
            key for figures in results.values() for key in figures if "," in key and "_stderr," not in key
        )
        raise TaskError(
            f"the group {name} has no score: its aggregate_metric_list names no metric of its tasks. "
            f"They have: {'; '.join(known)}."
        )
    key = metrics.matching(scores, spec.settings["score_metric"] or "") or next(iter(scores))
    metric = key.rpartition(",")[0]
    members = {task_of(spec, task): figures[key] for task, figures in results.items() if key in figures}
    scales = {member.scale_shown_by(metric, score) for member, score in members.items()}
    return {
        **metrics.with_first(scores, key),
        "score_scale": scales.pop() if len(scales) == 1 else None,
        "higher_is_better": next(iter(members)).is_higher_better(metric),
    }


class HarnessTask:
    def __init__(self, spec: TaskSpec, name: str) -> None:
        self._spec = spec
        self._name = name
        self._settings = settings = spec.settings
        self._suite = loading.load(spec)
        self._task = task = self._suite.tasks[name]
        self._files = self._suite.files.get(name)
        of_task = task.get_config("num_fewshot")
        # As in lm-eval, a task that says 0 stays at 0.
        shots = of_task if settings["num_fewshot"] is None or of_task == 0 else settings["num_fewshot"]
        task.set_config(key="num_fewshot", value=shots or 0)
        self._declared = list(task.aggregation())
        catalog = catalog_of(spec.name, settings["include_path"])
        self._folders = catalog.folders
        self._built = 0
        """How many documents this process has made the prompts of."""
        chosen, definition = settings["score_metric"], catalog.tasks[name]
        self._chosen: str | None = chosen if chosen and metrics.may_report(definition.config, chosen) else None
        self._metric = self._chosen.partition(",")[0] if self._chosen else next(iter(self._declared), "")
        diffulex_bench.warm_up(name)

    def as_config(self) -> dict[str, Any]:
        """For a task written as a class, what its YAML file would have said."""
        self._build(1, None)
        other = [item.request_type for item in self._task.instances if item.request_type != "generate_until"]
        return {
            "output_type": other[0] if other else "generate_until",
            "generation_kwargs": {} if other else self._task.instances[0].args[1],
            "unsafe_code": getattr(self._task, "UNSAFE_CODE", False),
        }

    def load(self, limit: float | None) -> Loaded:
        task, template = self._task, self._template()
        docs, examples = self._build(limit, template)
        of_data = self._docs if type(task) is ConfigurableTask else docs
        by_doc = defaultdict(list)
        for instance in sorted(task.instances, key=lambda item: (item.doc_id, item.idx)):
            by_doc[instance.doc_id].append(instance)
        maker = DocumentMaker()
        is_messages = template is not None and self._spec.tokenizer is None
        documents = []
        for doc_id, instances in by_doc.items():
            prompts = [
                maker.prompt(instance.args[0], _until(instance.args[1]), is_messages=is_messages)
                for instance in instances
                for _ in range(instance.repeats)
            ]
            doc = instances[0].doc
            document = maker.document(doc_id, prompts, doc, task.doc_to_target(doc))
            documents.append(_with_exact_copy(document, doc, of_data[doc_id]))
        notices = [
            *doubts.own_answers(self._name, [instances[0].doc for instances in by_doc.values()], examples),
            *(doubts.against_files(task, self._files, documents) if self._files else ()),
            *(template.notices if template else ()),
        ]
        self._check_chosen_metric(documents[0])
        key = code.scorer_key(task)
        return Loaded(
            documents,
            text_key(key, self._chosen) if self._chosen else key,
            self.is_higher_better(self._metric),
            self._known_scale(self._metric) or 1.0,
            tuple(notices),
        )

    def _template(self) -> chat.Template | None:
        return chat.Template(self._spec.tokenizer, self._settings) if self._settings["apply_chat_template"] else None

    def prepare(self, count: int) -> None:
        """Code that makes a prompt can leave a note for the scorer in its module, such as the order of the options."""
        if count > self._built and not all(map(is_stock, code.outside_code(self._task, "doc_to_text"))):
            self._build(count, self._template())

    def _build(self, limit: float | None, template: chat.Template | None) -> tuple[dict[int, Any], list[Sequence[Any]]]:
        """Make the task's instances. Returns the documents by their ids, and the few-shot examples of each."""
        task, settings = self._task, self._settings
        size = get_sample_size(task, limit)
        count = min(size or len(self._docs), len(self._docs)) * task.config.repeats
        if count > MAX_PROMPTS:
            raise TaskError(
                f"{self._name} has {count:,} prompts with its repeats, over the limit of {MAX_PROMPTS:,}. "
                "Lower its repeats, or set dataset_limit."
            )
        # Few-shot examples come from one running stream, so every build starts it again.
        self._suite.rewind()
        task.set_fewshot_seed(seed=settings["fewshot_seed"])
        task.sampler = watched = doubts.WatchedSampler(getattr(task, "sampler", None))
        try:
            with chance.seeded("prompts", self._folders):
                # A class can shuffle each time that it is asked for its documents, so it is asked once.
                docs = dict(task.doc_iterator(limit=size))
                with patch.object(task, "doc_iterator", return_value=docs.items()):
                    task.build_all_requests(
                        limit=size,
                        system_instruction=settings["system_instruction"],
                        apply_chat_template=template is not None,
                        fewshot_as_multiturn=settings["fewshot_as_multiturn"],
                        chat_template=template,
                    )
        except Exception as error:
            usual = "Check the task file against its data, and num_fewshot against the number of examples."
            raise TaskError(
                f"lm-eval cannot build the prompts of {self._name} ({type(error).__name__}: {error}). "
                f"{failures.advice(error, self._folders) or usual} "
                f"{self._files.describe() if self._files else ''}".strip()
            ) from None
        finally:
            if watched.sampler is None:
                del task.sampler
            else:
                task.sampler = watched.sampler
        self._built = max(self._built, len(docs))
        return docs, watched.drawn

    def _check_chosen_metric(self, document: Document) -> None:
        """Only its code knows a metric that the task file does not name, so it is asked before anything runs."""
        if not self._chosen or self._metric in self._declared or getattr(self._task, "UNSAFE_CODE", False):
            return
        try:
            reported = self._results(Asked.of(document), [""] * len(document.prompts))[0]
        except Exception:
            return  # an empty answer may be too much for it, and `aggregate` checks again
        if not metrics.matching(reported, self._chosen):
            raise metrics.not_reported(self._name, self._chosen, reported)

    def is_higher_better(self, metric: str) -> bool:
        return self._task.higher_is_better().get(metric) is not False

    def _known_scale(self, metric: str) -> float | None:
        return self._settings["score_scale"] or metrics.known_scale(self._task, metric)

    def scale_shown_by(self, metric: str, score: float | None, each: Sequence[float | None] = ()) -> float | None:
        """A scale that nobody stated is taken to be 1, until results show that it is not."""
        return self._known_scale(metric) or (1.0 if metrics.may_be_shares(self._task, metric, score, each) else None)

    @cached_property
    def _docs(self) -> Any:
        self._suite.rewind()
        with chance.seeded("documents", self._folders):
            docs = self._task.eval_docs
            return docs if isinstance(docs, Sized) else list(docs)

    def _results(self, asked: Asked, answers: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The value of each "metric,filter", and what each filter made of the answers."""
        task, repeats = self._task, self._task.config.repeats
        for_filters, for_scorer = _copies_of(asked)
        task._instances = instances = [
            Instance("generate_until", for_filters, (), index, resps=answers[start : start + repeats])
            for index, start in enumerate(range(0, len(answers), repeats))
        ]
        task.apply_filters()
        filtered = {name: [each.filtered_resps[name] for each in instances] for name in instances[0].filtered_resps}
        results: dict[str, Any] = {}
        for name, texts in filtered.items():
            found = task.process_results(copy.deepcopy(for_scorer) if len(filtered) > 1 else for_scorer, texts)
            results |= {f"{metric},{name}": value for metric, value in found.items()}
        return results, filtered

    def grade(self, asked: Asked, replies: Sequence[Reply]) -> Graded:
        answers = [reply.text for reply in replies]
        results, filtered = self._results(asked, answers)
        key = metrics.matching(results, self._chosen or self._metric)
        if key is None and not self._chosen and not any(metrics.matching(results, name) for name in self._declared):
            key = next(iter(results), None)  # a metric such as pass_at_k reports under other names than its own
        unextracted = [name for name, found in filtered.items() if name != "none" and _is_nothing(found[0])]
        return Graded(
            values.dump(metrics.with_first(results, key), values.Unstored(asked.content, answers)),
            values.as_score(results[key]) if key else None,
            ",".join(unextracted),
            json.dumps(filtered, ensure_ascii=False, skipkeys=True, default=str),
        )

    def _asked_as(self, content: str) -> Asked:
        """A store keeps a document as JSON. Its dates and the like come from this process's copy, if that is equal."""
        document = self._docs_by_content.get(content)
        return Asked(content, document and dill.dumps((document, document)))

    @cached_property
    def _docs_by_content(self) -> dict[str, Any]:
        return {content_of(doc): doc for doc in self._docs}

    def aggregate(self, graded: Sequence[str], *, final: bool) -> dict[str, Any]:
        task = self._task
        raw: dict[tuple[str, str], list[Any]] = defaultdict(list)
        for document in map(values.load, graded):
            if source := next((value for value in document.values() if isinstance(value, values.Unstored)), None):
                if not final:
                    return {}  # scoring every document again is worth it only once
                self.prepare(len(graded))
                document = self._results(self._asked_as(source.content), source.answers)[0]
            for key, value in document.items():
                metric, _, name = key.rpartition(",")
                raw[metric, name].append(value)
        if not all(metric in task.aggregation() for metric, _ in raw) and task.config.process_results is None:
            # A metric that returns a mapping registers the aggregations of its keys when it is first called.
            task.process_results(self._docs[0], [""])
        is_quick = all(getattr(function, "__name__", "") == "mean" for function in task.aggregation().values())
        results = _numbers(_compute_task_aggregations(task, raw, _BOOTSTRAP_ITERS if final or is_quick else 0)[0])
        first = metrics.matching(results, self._chosen or self._metric)
        if first is None and self._chosen:
            if final:
                raise metrics.not_reported(self._name, self._chosen, results)
            return {}
        first = first or next(iter(results), None)
        if first is None:
            return results
        metric, _, name = first.rpartition(",")
        scale = self.scale_shown_by(metric, results[first], list(map(values.as_score, raw[metric, name])))
        return metrics.with_first(results, first) | ({} if scale else {"score_scale": None})


def _with_exact_copy(document: Document, of_prompt: Any, of_data: Any) -> Document:
    """lm-eval's filters get a document as making its prompt has left it, and its scorer gets it as the data have it."""
    with contextlib.suppress(ValueError):  # which arrays raise when they are compared
        if json.loads(document.content) == of_prompt == of_data:
            return document
    return replace(document, pickled=dill.dumps((of_prompt, of_data)))


def _copies_of(asked: Asked) -> tuple[Any, Any]:
    if asked.pickled is None:
        return json.loads(asked.content), json.loads(asked.content)
    for_filters, for_scorer = dill.loads(asked.pickled)
    return for_filters, for_scorer


def _numbers(results: dict[str, Any]) -> dict[str, float | None]:
    return {key: values.as_score(value) for key, value in results.items() if "," in key}


def _until(generation: dict[str, Any]) -> list[str]:
    until = generation.get("until") or []
    return [stop for stop in ([until] if isinstance(until, str) else until) if stop]


def _is_nothing(value: Any) -> bool:
    if isinstance(value, list) and value:
        return all(map(_is_nothing, value))
    return isinstance(value, str | list | None) and value in _NOTHING
