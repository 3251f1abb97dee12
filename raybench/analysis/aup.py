"""Accuracy under parallelism, for each curve of a source."""

import logging
from collections import defaultdict
from dataclasses import replace

from raybench.analysis import front, ranking
from raybench.analysis.groups import Group
from raybench.analysis.query import Query
from raybench.analysis.rows import Row
from raybench.analysis.selection import find_columns
from raybench.analysis.source import THROUGHPUTS, Source, number_column
from raybench.config import fields
from raybench.config.fields import is_number
from raybench.errors import ConfigError

log = logging.getLogger(__name__)


def aup_rows(source: Source, query: Query, y_max: str | None) -> list[Row]:
    """One row for each curve. `y_max` is a number, a column, or by default the best of the task and family."""
    x = number_column(source, query.x, ["tpf"], "--x")
    if x in THROUGHPUTS:
        log.warning(f"AUP is defined on TPF, so a figure from {x} compares with no published one.")
    by = [*find_columns(query.by, source.columns, source.label), *filter(None, [source.first_of(["family"])])]
    groups = ranking.rank(source, replace(query, x=x, by=by))
    if any(group.x_sign < 0 or group.y_sign < 0 for group in groups):
        raise ConfigError("AUP needs a speed and a score of which more is better. Name others with --x and --y.")
    curves = [[(row[group.x], row[group.y] / group.point) for row in group.rows] for group in groups]
    highest: dict[str, float] = defaultdict(float)
    for group, curve in zip(groups, curves, strict=True):
        if min(min(point) for point in curve) < 0:
            raise ConfigError(f"{source.label}: AUP needs {group.x} and {group.y} of 0 or more. Correct the rows.")
        exam = source.exam(group.rows[0])
        highest[exam] = max(highest[exam], *(score for _, score in curve))
    if not source.documents and max(highest.values()) <= 1:
        log.warning("AUP is defined on accuracy in percent, and no score here is over 1. Multiply them by 100.")
    rows = []
    for group, curve in zip(groups, curves, strict=True):
        top = highest[source.exam(group.rows[0])] if y_max is None else _given_y_max(source, group, y_max)
        counted = len(front.aup_curve(curve))
        rows.append(
            group.labels
            | {"aup": front.aup(curve, top), "y_max": top, "n_points": counted, "n_dropped": len(curve) - counted}
            | ({"simulated": any(row["simulated"] for row in group.rows)} if source.documents else {})
        )
    return rows


def _given_y_max(source: Source, group: Group, written: str) -> float:
    value = fields.number(written.removesuffix("%"))
    if isinstance(value, str):
        name = number_column(source, written, (), "--y-max")
        value = max((row[name] / group.point for row in group.rows if is_number(row[name])), default=None)
    elif source.documents and 0 < value <= 1 and not written.endswith("%"):
        value /= group.point  # on the scale of the store's own scores
    if not is_number(value) or value <= 0:
        raise ConfigError(f"--y-max {written} gives {value} for {group.title or source.label}, but must be above 0.")
    return float(value)
