"""The columns that every case has: the type of each, and how it is worked out. docs/store.md describes them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from raybench.store.schema import TIME

Row = dict[str, Any]
Place = tuple[str | None, str | None, str | None]
"""Where a sample was made: its node, its devices' ids and their model."""


@dataclass(slots=True, kw_only=True)
class Tally:
    """What a case's samples and scores come to. Totals cover the scored documents, as the score does."""

    n_docs: int
    n_docs_total: int
    n_unextracted: int
    counts: dict[str, list[int]]
    """For each of `schema.COUNTS` that all samples of the scored documents tell, its value in each of them."""
    errors: dict[int, str]
    """By the id of the document."""
    places: Collection[Place]
    first_at: int | None
    last_at: int | None
    """In milliseconds since 1970, as `first_at` is."""
    failure: str | None
    """What stopped the whole case."""
    pruned: str | None
    timing: Row | None

    def total(self, name: str) -> int | None:
        return sum(self.counts[name]) if name in self.counts else None

    def mean(self, name: str) -> float | None:
        return _ratio(self.total(name), len(self.counts.get(name, ())))


class Column(NamedTuple):
    """A column without `of_case` is filled from the case's settings or its task, or by `rows.py`."""

    type: pa.DataType
    of_case: Callable[[Tally], Any] | None = None
    of_group: Callable[[Sequence[Row], str], Any] | None = None
    """Is given the rows of the group's members, and the column's name."""


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None


def _tpf_mean(tally: Tally) -> float | None:
    pairs = zip(tally.counts.get("decode_tokens", ()), tally.counts.get("decode_nfe", ()), strict=False)
    each = [tokens / forwards for tokens, forwards in pairs if forwards]
    return _ratio(sum(each), len(each))


def _devices(tally: Tally) -> list[str]:
    return sorted({f"{node}:{ids}" if ids else node for node, ids, _ in tally.places if node})


def _device_model(tally: Tally) -> str | None:
    return ", ".join(sorted({model for _, _, model in tally.places if model})) or None


def _sum(members: Sequence[Row], name: str) -> Any:
    values: list[Any] = [member.get(name) for member in members]
    return None if None in values else sum(values)


def _mean_by_documents(members: Sequence[Row], name: str) -> float | None:
    if any(member.get(name) is None for member in members):
        return None
    return _ratio(sum(member[name] * member["n_docs"] for member in members), _sum(members, "n_docs"))


def _ratio_of_totals(top: str, bottom: str) -> Column:
    return Column(
        pa.float64(),
        lambda tally: _ratio(tally.total(top), tally.total(bottom)),
        lambda members, _: _ratio(_sum(members, top), _sum(members, bottom)),
    )


def _least(members: Sequence[Row], name: str) -> Any:
    return min((member[name] for member in members if member[name] is not None), default=None)


def _first(members: Sequence[Row], name: str) -> Any:
    return members[0][name]


_INT, _FLOAT, _TEXT, _BOOL = pa.int64(), pa.float64(), pa.string(), pa.bool_()
LEADING_COLUMNS = dict.fromkeys(("case_id", "task", "status"), Column(_TEXT))
"""The swept fields follow these, then `CASE_COLUMNS`, then the other metrics."""
CASE_COLUMNS = {
    "n_docs": Column(_INT, lambda tally: tally.n_docs, _sum),
    "n_docs_total": Column(_INT, lambda tally: tally.n_docs_total, _sum),
    "n_errors": Column(_INT, lambda tally: len(tally.errors), _sum),
    "n_unextracted": Column(_INT, lambda tally: tally.n_unextracted if tally.n_docs else None),
    **dict.fromkeys(("score", "score_stderr"), Column(_FLOAT)),
    "input_tokens": Column(_INT, lambda tally: tally.total("input_tokens"), _sum),
    "output_tokens": Column(_INT, lambda tally: tally.total("output_tokens"), _sum),
    "nfe": Column(_INT, lambda tally: tally.total("nfe"), _sum),
    "tpf": _ratio_of_totals("output_tokens", "nfe"),
    "tpf_mean": Column(_FLOAT, _tpf_mean, _mean_by_documents),
    "rows_asked": Column(_INT, lambda tally: tally.total("rows_asked"), _sum),
    "rows_per_token": _ratio_of_totals("rows_asked", "output_tokens"),
    "truncated": Column(_FLOAT, lambda tally: tally.mean("truncated"), _mean_by_documents),
    "output_tokens_per_s": Column(_FLOAT),
    **dict.fromkeys(("error", "error_cause", "pruned_reason", "same_as", "metric"), Column(_TEXT)),
    **dict.fromkeys(("verdict", "verdict_note"), Column(_TEXT)),
    "score_scale": Column(_FLOAT, of_group=_first),
    "higher_is_better": Column(_BOOL, of_group=_first),
    **dict.fromkeys(("reference", "timed", "simulated"), Column(_BOOL)),
    "members": Column(pa.list_(_TEXT)),
    "devices": Column(pa.list_(_TEXT), _devices),
    "backend": Column(_TEXT),
    "backend_version": Column(_TEXT, of_group=_first),
    "model_path": Column(_TEXT),
    "weights_key": Column(_TEXT, of_group=_first),
    "device_model": Column(_TEXT, _device_model),
    "first_sample_at": Column(TIME, lambda tally: tally.first_at, _least),
    "last_sample_at": Column(TIME, lambda tally: tally.last_at),
    **dict.fromkeys(("config", "sweep", "generation_key", "documents_key"), Column(_TEXT)),
}
