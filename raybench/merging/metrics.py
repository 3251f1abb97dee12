"""A case's metrics over the answers that a merge kept, worked out without its task.

A colleague's task files may not be on this machine. So the rows of the sources serve as examples: one of them may
cover the very same answers, or they may all show that each metric is a mean.
"""

import json
import math
from collections import defaultdict
from typing import Any

import numpy as np

from raybench.keys import text_key
from raybench.merging.held import Held
from raybench.store.columns import Row
from raybench.store.rows import stderr_name


def metric_columns(row: Row) -> Row:
    names = (name for name in row if "," in name or name in ("metric", "score", "score_stderr", "score_scale"))
    return {name: row[name] for name in names}


class Metrics:
    """For the cases on one set of documents."""

    def __init__(self) -> None:
        self._of_answers: dict[str, Row] = {}
        self._of_means: Row | None = None
        self._are_means = True
        self._have_varied: set[str] = set()
        """Equal values are their own mean, median and maximum, so only a metric whose values differed shows which."""

    def learn(self, row: Row, held: Held) -> None:
        """`row` counts exactly the documents that `held` has scores for."""
        if row["metric"] is None:
            return
        columns = self._of_answers[_key(held)] = metric_columns(row)
        if held.n_docs > 1:
            means = _means(held)
            given = {name: value for name, value in columns.items() if "," in name and value is not None}
            self._are_means &= given.keys() == means.keys() and all(_is_close(given[n], means[n]) for n in means)
            self._of_means = columns
            self._have_varied |= _varying(means)

    def of(self, held: Held) -> Row | None:
        """None where only the task can tell."""
        if (columns := self._of_answers.get(_key(held))) is not None:
            return columns
        if self._of_means is None or not self._are_means:
            return None
        means, metric = _means(held), self._of_means["metric"]
        if metric not in means or not _varying(means) <= self._have_varied:
            return None
        first = {"score": means[metric], "score_stderr": means[stderr_name(metric)]}
        return self._of_means | means | first


def _key(held: Held) -> str:
    return text_key(held.scores.select(["score_key", "numbers"]).drop_null().to_pydict())


def _means(held: Held) -> dict[str, Any]:
    """With their standard errors, as lm-eval gives them."""
    values = defaultdict(list)
    for text in held.scores["numbers"].drop_null().to_pylist():
        for name, value in json.loads(text).items():
            values[name].append(value)
    means: dict[str, Any] = {}
    for name, each in values.items():
        if None not in each:
            means[name] = math.fsum(each) / len(each)
            means[stderr_name(name)] = float(np.std(each, ddof=1)) / math.sqrt(len(each)) if len(each) > 1 else None
    return means


def _varying(means: dict[str, Any]) -> set[str]:
    return {name for name in means if means.get(stderr_name(name))}


def _is_close(given: float, mean: float | None) -> bool:
    return mean is not None and math.isclose(given, mean, rel_tol=1e-6, abs_tol=1e-12)
