"""What the sections of a report draw on: the store's rows, and a panel for each set of cases that rank together."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from raybench.analysis import answers, effects, means, points, ranking
from raybench.analysis.documents import Row
from raybench.analysis.points import Group, Source
from raybench.config import targets
from raybench.config.fields import is_number
from raybench.errors import ConfigError
from raybench.report.published import Published, read_published
from raybench.store.results import Results

SPEEDS = {"tpf": "Tokens per forward (TPF)", "output_tokens_per_s": "Output tokens per second"}
log = logging.getLogger(__name__)


def in_points(row: Row, name: str = "score") -> float | None:
    """A score whose scale is not known stays as it is."""
    return 100 * row[name] / (row["score_scale"] or 100) if is_number(row[name]) else None


@dataclass
class Panel:
    best: answers.Best
    swept: list[str]
    unfinished: list[Row]
    published: list[Published]
    caveats: list[str]

    @property
    def group(self) -> Group:
        return self.best.group

    @property
    def score_title(self) -> str:
        row = self.best.row
        name = (row["metric"] or "score").partition(",")[0].replace("_", " ")
        return name[:1].upper() + name[1:] + (" (%)" if row["score_scale"] == 1 else "")

    @cached_property
    def scores(self) -> NDArray[np.float64]:
        return np.array([in_points(row) for row in self.group.rows], float)

    @cached_property
    def speeds(self) -> NDArray[np.float64]:
        return np.array([row[self.group.x] for row in self.group.rows], float)

    @cached_property
    def axes(self) -> list[effects.Axis]:
        """The one that moves the speed most comes first."""
        return sorted(effects.axes(self.group.rows, self.swept), key=lambda axis: -effects.spread(axis, self.speeds))


@dataclass
class Report:
    results: Results
    source: Source
    panels: list[Panel]


def gather(results: Results, within: float, tables: Sequence[str]) -> Report:
    source = points.store_source(results)
    tasks = list(dict.fromkeys(row["task"] for row in source.rows))
    published = [point for path in tables for point in read_published(path, tasks)]
    x = source.first_of(SPEEDS) or "tpf"
    done = [row for row in source.rows if row["status"] == "done" and is_number(row["score"]) and is_number(row[x])]
    unscaled = {row["task"]: row["score"] for row in done if row["score_scale"] is None}
    for task, score in unscaled.items():
        log.warning(f"{targets.unknown_scale(task, score)} Until then it is only in the table of cases.")
    done = [row for row in done if row["task"] not in unscaled]
    groups = ranking.split(source, done, x, "score")
    if len({row["task"] for row in done if not row["members"]}) > 1:
        with contextlib.suppress(ConfigError):  # scores that point different ways have no mean
            groups += ranking.split(source, means.over_tasks(source, done, x, "score"), x, "score")
    unfinished = [row for row in source.rows if row["status"] != "done" and is_number(row["score"])]
    panels = []
    for best in answers.best(source, groups, within):
        keys = {row["documents_key"] for row in best.group.rows}
        panels.append(
            Panel(
                best,
                [name for name in source.swept if name != "dataset_name"],
                [row for row in unfinished if row["task"] == best.row["task"] and row["documents_key"] in keys],
                [point for point in published if point.task in (None, best.row["task"])],
                ranking.caveats(source, best.group),
            )
        )
    return Report(results, source, panels)
