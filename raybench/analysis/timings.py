"""Speeds by the clock: those of timed cases, and those that `raybench time` measured for untimed ones."""

import json
import statistics
from collections import defaultdict
from collections.abc import Sequence

from raybench.analysis.rows import CaseRow, Row
from raybench.config import fields
from raybench.config.fields import is_number
from raybench.store.results import Results

CLOCK = "output_tokens_per_s"
_AT = "tokens_per_s_at_"
_OF_ACCEPTANCE = frozenset({"accept_rule", "rule_args", *fields.THRESHOLDS})


def column_at(concurrency: int) -> str:
    return f"{_AT}{concurrency}"


def concurrency_of(column: str) -> int | None:
    """None for a column that `raybench time` did not make."""
    number = column.removeprefix(_AT)
    return int(number) if column.startswith(_AT) and number.isdecimal() else None


def measure_in_words(column: str) -> str:
    if concurrency := concurrency_of(column):
        return f"tokens/s at concurrency {concurrency}"
    return {"tpf": "TPF", CLOCK: "tokens/s"}.get(column, column)


def shape_of(row: CaseRow) -> str:
    """Equal for cases whose forwards cost the same: they differ at most in which tokens they accept."""
    engine = {
        name: value
        for name, value in row.settings.changed().items()
        if not fields.is_eval(name) and name.partition(".")[0] not in _OF_ACCEPTANCE
    }
    return json.dumps(engine, sort_keys=True)


def join(results: Results, rows: Sequence[CaseRow]) -> list[str]:
    """Give the rows what `raybench time` measured of them, and return the names of those columns of speeds."""
    timed = list(results.timings())
    # Speeds compare only on the same documents, so the latest timing at a concurrency says which those are.
    n_docs = {(row["task"], link["concurrency"]): row["n_docs_total"] for link, row in timed}
    measured: dict[tuple[str, str], dict[int, Row]] = defaultdict(dict)
    for link, row in timed:
        is_whole = row["status"] == "done" and row["n_docs"] == n_docs[row["task"], link["concurrency"]]
        if is_whole and is_number(row[CLOCK]):
            measured[link["case_id"], link["generation_key"]][link["concurrency"]] = row
    of_case = {row["case_id"]: measured.get((row["case_id"], row["generation_key"]), {}) for row in rows if measured}
    concurrencies = sorted({concurrency for each in of_case.values() for concurrency in each})
    for concurrency in concurrencies:
        name = column_at(concurrency)
        for row in rows:
            parts = [of_case.get(case_id, {}).get(concurrency) for case_id in row["members"] or [row["case_id"]]]
            timings = list(filter(None, parts))
            row[name] = statistics.fmean(each[CLOCK] for each in timings) if len(timings) == len(parts) else None
            row["timed_on"] = timings[0]["device_model"] if timings else row.get("timed_on")
    return list(map(column_at, concurrencies))
