"""From samples and scores to a case's row. A run, `rescore` and `merge` all make their rows here."""

from collections.abc import Sequence

from raybench.config import targets
from raybench.config.settings import Settings
from raybench.errors import headline
from raybench.store.columns import CASE_COLUMNS, Row, Tally

_NAMED_ERRORS = 5
_OF_CASE = {name: column.of_case for name, column in CASE_COLUMNS.items() if column.of_case}
_OF_GROUP = {name: column.of_group for name, column in CASE_COLUMNS.items() if column.of_group}


def case_row(tally: Tally) -> Row:
    """All that is known without the task, which works out the metrics."""
    status = _status(tally)
    return {
        "status": status,
        "pruned_reason": tally.pruned if status == "pruned" else None,
        **failure_columns(None),
        **({} if status == "done" else _error_columns(tally)),
        **{name: of_case(tally) for name, of_case in _OF_CASE.items()},
        **(tally.timing or {}),
    }


def group_row(members: Sequence[Row]) -> Row:
    """The same for an lm-eval group, from the rows of its members."""
    statuses = {member["status"] for member in members}
    status = next(status for status in ("failed", "partial", "pruned", "done") if status in statuses)
    return {"status": status, **{name: of_group(members, name) for name, of_group in _OF_GROUP.items()}}


def _status(tally: Tally) -> str:
    if tally.n_docs == tally.n_docs_total:
        return "done"
    if tally.failure is not None or len(tally.errors) == tally.n_docs_total:
        return "failed"
    return "partial" if tally.pruned is None else "pruned"


def _error_columns(tally: Tally) -> Row:
    if tally.failure is not None or not tally.errors:
        return failure_columns(tally.failure)
    doc_ids = sorted(tally.errors)
    named = ", ".join(map(str, doc_ids[:_NAMED_ERRORS]))
    more = f" and {len(doc_ids) - _NAMED_ERRORS} more" if len(doc_ids) > _NAMED_ERRORS else ""
    first = failure_columns(tally.errors[doc_ids[0]])
    return first | {"error": f"document{'s' if len(doc_ids) > 1 else ''} {named}{more}: {first['error']}"}


def failure_columns(error: str | None) -> Row:
    if error is None:
        return {"error": None, "error_cause": None}
    cause = headline(error)
    return {"error": error if error.startswith(cause) else f"{cause}\n{error}", "error_cause": cause}


def score_columns(results: Row) -> Row:
    """From lm-eval's results, whose first key is the task's first metric and filter."""
    first = next(iter(results), None)
    if first is None:
        return {}
    return {"metric": first, "score": results[first], "score_stderr": results.get(stderr_name(first)), **results}


def stderr_name(name: str) -> str:
    metric, _, filter_name = name.rpartition(",")
    return f"{metric}_stderr,{filter_name}"


def verdict_columns(settings: Settings, row: Row) -> Row:
    """For a case that has a target, and to whose row nothing more will come."""
    passed, note = targets.judge(settings, row)
    return {"verdict": "pass" if passed else "fail", "verdict_note": note}
