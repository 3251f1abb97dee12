"""The columns that say which case a row is of. `store/rows.py` makes those that come from its samples."""

import json

from raybench.config import fields, targets
from raybench.planner.case import Case
from raybench.runner.job import Job
from raybench.store.columns import Row

_ONLY_IF_WRITTEN = (
    fields.ALLOTTED | fields.SERVING | targets.FIELDS | {"output_dir", "job_name", "benchmark_name", "top_p"}
)
_RESOLVED = {name: value for name, value in fields.DEFAULTS.items() if name not in _ONLY_IF_WRITTEN}
_OF_EVERY_BACKEND = (
    (fields.EVAL - fields.INCIDENTAL)
    | {"backend", "model_name", "decoding_strategy", "block_size", "buffer_size", "max_model_len", "dataset_limit"}
    | {"tensor_parallel_size", "data_parallel_size", "add_block_threshold", "semi_complete_threshold"}
    | {"accept_threshold"}
)
_RESOLVED_ELSEWHERE = {name: value for name, value in _RESOLVED.items() if name in _OF_EVERY_BACKEND}
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def identity_columns(case: Case, swept: tuple[str, ...]) -> Row:
    """What is known of a case before it runs."""
    defaults = _RESOLVED if case.backend.name == "diffulex" else _RESOLVED_ELSEWHERE
    return {
        **case.params(swept),
        "case_id": case.case_id,
        "task": case.task,
        "same_as": case.same_as,
        "reference": case.is_reference,
        "timed": case.settings["timing"],
        "simulated": case.backend.is_simulated,
        "backend": case.backend.name,
        "model_path": case.settings["model_path"],
        "config": _encode(defaults | case.settings),
    }


def origin_columns(job: Job) -> Row:
    """What a case's task, weights and keys turned out to be."""
    loaded = job.documents.loaded
    return {
        "higher_is_better": loaded.higher_is_better,
        "score_scale": loaded.scale,
        "backend_version": job.identity.version,
        "weights_key": job.identity.weights,
        "generation_key": job.key,
        "documents_key": job.documents.key,
    }
