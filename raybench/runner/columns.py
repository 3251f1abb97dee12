"""The columns of one case's row in the cases table."""

import json
from datetime import UTC, datetime
from typing import Any

from raybench.config import fields, targets
from raybench.planner.case import Case
from raybench.runner.job import COUNTS, UNKNOWN, Job
from raybench.runner.messages import headline

_ONLY_IF_WRITTEN = fields.ALLOTTED | fields.SERVING | targets.FIELDS | {"output_dir", "job_name", "benchmark_name"}
_RESOLVED = {name: value for name, value in fields.DEFAULTS.items() if name not in _ONLY_IF_WRITTEN}
_OF_EVERY_BACKEND = (
    (fields.EVAL - fields.INCIDENTAL)
    | {"backend", "model_name", "decoding_strategy", "block_size", "buffer_size", "max_model_len", "dataset_limit"}
    | {"tensor_parallel_size", "data_parallel_size", "add_block_threshold", "semi_complete_threshold"}
    | {"accept_threshold"}
)
_RESOLVED_ELSEWHERE = {name: value for name, value in _RESOLVED.items() if name in _OF_EVERY_BACKEND}
_NAMED_ERRORS = 5
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def identity_columns(case: Case, swept: tuple[str, ...]) -> dict[str, Any]:
    """What is known of a case before it runs."""
    defaults = _RESOLVED if case.backend.name == "diffulex" else _RESOLVED_ELSEWHERE
    return {
        **case.params(swept),
        "case_id": case.case_id,
        "task": case.task,
        "same_as": case.same_as,
        "reference": case.is_reference,
        "timed": case.settings["timing"],
        "simulated": case.backend.name == "simulated",
        "backend": case.backend.name,
        "model_path": case.settings["model_path"],
        "config": _encode(defaults | case.settings),
    }


def progress_columns(job: Job) -> dict[str, Any]:
    """All that a job knows without lm-eval. Totals cover the scored documents, as the score does."""
    loaded = job.documents.loaded
    models = sorted({model for _, _, model in job.origins if model})
    return {
        "status": job.status,
        "n_docs": len(job.graded),
        "n_docs_total": len(loaded.documents),
        "n_errors": len(job.errors),
        **_error_columns(job),
        "pruned_reason": job.pruned if job.status == "pruned" else None,
        "higher_is_better": loaded.higher_is_better,
        "score_scale": loaded.scale,
        "backend_version": job.identity.version,
        "weights_key": job.identity.weights,
        "devices": sorted({f"{node}:{ids}" if ids else node for node, ids, _ in job.origins}),
        "device_model": ", ".join(models) or None,
        "first_sample_at": job.first_at,
        "last_sample_at": job.last_at,
        "generation_key": job.key,
        "documents_key": job.documents.key,
        **_totals(job),
        **(job.timing or {}),
    }


def score_columns(results: dict[str, Any]) -> dict[str, Any]:
    """From lm-eval's results, whose first key is the task's first metric and filter."""
    first = next(iter(results), None)
    if first is None:
        return {}
    metric, _, name = first.rpartition(",")
    return {"metric": first, "score": results[first], "score_stderr": results.get(f"{metric}_stderr,{name}"), **results}


def verdict_columns(case: Case, row: dict[str, Any], run_began_at: int) -> dict[str, Any]:
    """For a row to which nothing more will come. `run_began_at` is in milliseconds, like a sample's time."""
    if not (case.is_judged and targets.is_judged(case.settings)):
        return {}
    passed, note = targets.judge(case.settings, row)
    if (row.get("first_sample_at") or run_began_at) < run_began_at:
        date = datetime.fromtimestamp(row["first_sample_at"] / 1000, UTC)
        note += f"; it rests on older samples, from {date:%Y-%m-%d %H:%M} UTC (--fresh measures again)"
    return {"verdict": "pass" if passed else "fail", "verdict_note": note}


def group_columns(members: list[dict[str, Any]]) -> dict[str, Any]:
    """A group's row apart from its id and scores."""
    statuses = {member["status"] for member in members}
    status = next(status for status in ("failed", "partial", "pruned", "done") if status in statuses)

    def total(name: str) -> Any:
        values: list[Any] = [member.get(name) for member in members]
        return None if None in values else sum(values)

    def mean(name: str) -> float | None:
        known = all(member.get(name) is not None for member in members)
        return sum(member[name] * member["n_docs"] for member in members) / total("n_docs") if known else None

    sums = {
        name: total(name) for name in ("n_docs", "n_docs_total", "n_errors", "input_tokens", "output_tokens", "nfe")
    }
    shared = ("higher_is_better", "score_scale", "backend_version", "weights_key")
    return {
        **sums,
        **{name: members[0][name] for name in shared},
        "status": status,
        "first_sample_at": min(filter(None, (member["first_sample_at"] for member in members)), default=None),
        "tpf": _ratio(sums["output_tokens"], sums["nfe"]),
        "tpf_mean": mean("tpf_mean"),
        "truncated": mean("truncated"),
    }


def _totals(job: Job) -> dict[str, Any]:
    if job.counts is None or not job.graded:
        return {}
    counts = job.counts
    if len(job.graded) < len(job.documents.items):
        counts = counts[[index in job.graded for index in job.documents.index_of]]
    columns = {name: None if UNKNOWN in own else own for name, own in zip(COUNTS, counts.T.tolist(), strict=True)}
    sums = {name: None if own is None else sum(own) for name, own in columns.items()}
    pairs = zip(columns["decode_tokens"] or (), columns["decode_nfe"] or (), strict=False)
    each = [tokens / forwards for tokens, forwards in pairs if forwards]
    return {
        "input_tokens": sums["input_tokens"],
        "output_tokens": sums["output_tokens"],
        "nfe": sums["nfe"],
        "tpf": _ratio(sums["output_tokens"], sums["nfe"]),
        "tpf_mean": _ratio(sum(each), len(each)),
        "truncated": _ratio(sums["truncated"], len(counts)),
        "n_unextracted": sum(bool(graded.unextracted) for graded in job.graded.values()),
    }


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None


def failure_columns(error: str) -> dict[str, Any]:
    cause = headline(error)
    return {"error": error if error.startswith(cause) else f"{cause}\n{error}", "error_cause": cause}


def _error_columns(job: Job) -> dict[str, Any]:
    if job.status == "done" or not (job.failure or job.errors):
        return {"error": None}
    if job.failure is not None:
        return failure_columns(job.failure)
    spoilt = sorted(job.errors)
    named = ", ".join(str(job.documents.items[index].doc_id) for index in spoilt[:_NAMED_ERRORS])
    more = f" and {len(spoilt) - _NAMED_ERRORS} more" if len(spoilt) > _NAMED_ERRORS else ""
    first = failure_columns(job.errors[spoilt[0]])
    return first | {"error": f"document{'s' if len(spoilt) > 1 else ''} {named}{more}: {first['error']}"}
