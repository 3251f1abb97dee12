"""Which of a task's metrics is its score, and on what scale."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lm_eval.api import metrics as stock_metrics
from lm_eval.api.registry import metric_registry

from raybench.tasks.catalog import Catalog, is_stock
from raybench.tasks.code import file_of
from raybench.tasks.protocol import TaskError

_PERCENT_AGGREGATIONS = (stock_metrics.bleu, stock_metrics.chrf, stock_metrics.chrfpp, stock_metrics.ter)
_PERCENT_IN_STOCK = re.compile(r"(bleu|rouge[12L])_(max|diff|avg)|smoothed_bleu_4|eqbench|percent_parseable")
"""The other metrics that lm-eval's own tasks give in percent."""
_NAMED = 8
_AVERAGES = (stock_metrics.mean, stock_metrics.nanmean, stock_metrics.median)
_UNBOUNDED_SHARES = ("wer", "cer")


def matching(keys: Iterable[str], wanted: str) -> str | None:
    """The first "metric,filter" key that is `wanted`, which may leave the filter out."""
    return next((key for key in keys if wanted in (key, key.rpartition(",")[0])), None)


def with_first(results: dict[str, Any], key: str | None) -> dict[str, Any]:
    return {key: results[key], **results} if key in results else results


def not_reported(subject: str, wanted: str, keys: Iterable[str]) -> TaskError:
    known = [key for key in keys if "_stderr," not in key]
    nearest = difflib.get_close_matches(wanted, known, n=_NAMED, cutoff=0)
    choices = "; ".join(key for key in known if key in nearest) + ("; and more" if len(known) > _NAMED else "")
    advice = "Set score_metric to one of them, or to null for the task's first."
    return TaskError(f"{subject} has no metric {wanted!r}. It has: {choices}. {advice}", "score_metric")


def declared_keys(config: dict[str, Any]) -> list[str]:
    """The "metric,filter" keys that a task file names."""
    return [f"{metric},{name}" for name in _filters(config) for metric in _declared(config)]


def may_report(config: dict[str, Any], wanted: str) -> bool:
    """As far as the task file shows. Code can report metrics that the file does not name."""
    _, comma, name = wanted.partition(",")
    has_code = config.get("process_results") or "class" in config
    is_open = has_code or not all(metric in metric_registry for metric in _declared(config))
    return bool(matching(declared_keys(config), wanted) or (is_open and (not comma or name in _filters(config))))


def check_choice(catalog: Catalog, wanted: str) -> Iterator[str]:
    """Raise if no task has `score_metric`, and give a notice for the tasks and groups that lack it."""
    lacking = [name for name, task in catalog.tasks.items() if not may_report(task.config, wanted)]
    if len(lacking) == len(catalog.tasks):
        keys = (key for task in catalog.tasks.values() for key in declared_keys(task.config))
        raise not_reported(catalog.name, wanted, dict.fromkeys(keys))
    for name, group in catalog.groups.items():
        aggregated = list(_aggregated(group.aggregates))
        if not matching(aggregated, wanted) and wanted.partition(",")[0] not in aggregated:
            lacking.append(name)
    if lacking:
        yield f"{_some(lacking)}: there is no metric {wanted!r}, so the score is the first metric instead."


def check_groups(catalog: Catalog) -> Iterator[str]:
    """A notice for each metric that a group aggregates and its tasks lack. lm-eval leaves them out in silence."""
    for name, group in catalog.groups.items():
        for wanted in _aggregated(group.aggregates):
            lacking = [task for task in group.members if not may_report(catalog.tasks[task].config, wanted)]
            if lacking:
                outcome = "has no such score" if len(lacking) == len(group.members) else "leaves them out of it"
                yield (
                    f"the group {name} aggregates {wanted!r}, which is no metric of {_some(lacking)}, so it "
                    f"{outcome}. Check its aggregate_metric_list."
                )


def known_scale(task: Any, metric: str | None) -> float | None:
    """The score of a perfect answer, where the task's definition shows it."""
    stated = (task.config.metadata or {}).get("score_scale")
    if isinstance(stated, int | float) and stated > 0:
        return float(stated)
    if task.aggregation().get(metric) in _PERCENT_AGGREGATIONS:
        return 100.0
    if _PERCENT_IN_STOCK.fullmatch(metric or ""):
        function = task.config.process_results or task._metric_fn_list.get(metric)
        file = file_of(getattr(function, "__self__", function))
        if file and is_stock(file):
            return 100.0
    return 1.0 if metric in _UNBOUNDED_SHARES else None


def may_be_shares(task: Any, metric: str, score: float | None, of_documents: Sequence[float | None] = ()) -> bool:
    """Whether these results fit the usual scale, on which a perfect answer scores 1."""
    is_average = task.aggregation().get(metric, stock_metrics.mean) in _AVERAGES
    scores = [score, *(of_documents if is_average else ())]
    return not any(value is not None and abs(value) > 1 + 1e-6 for value in scores)


def _declared(config: dict[str, Any]) -> list[str]:
    entries = config.get("metric_list") or [{"metric": "exact_match"}]
    names = (str(entry.get("metric")) for entry in entries if isinstance(entry, dict))
    return [name.rpartition(".")[2] if name.startswith("/") else name for name in names]  # a function, by its path


def _filters(config: dict[str, Any]) -> list[str]:
    return [str(entry.get("name")) for entry in config.get("filter_list") or () if isinstance(entry, dict)] or ["none"]


def _aggregated(aggregates: list[dict[str, Any]]) -> Iterator[str]:
    for entry in aggregates:
        metric, filters = str(entry.get("metric")), entry.get("filter_list")
        names = [filters] if isinstance(filters, str) else filters
        yield from [f"{metric},{name}" for name in names] if names else [metric]


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
