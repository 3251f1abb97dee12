"""What the sections of a report draw on: the store's rows, and a panel for each set of cases that rank together."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from raybench.analysis import effects, means, points, ranking
from raybench.analysis.answers import best, warn_of_stand_ins
from raybench.analysis.documents import Row, tasks_of
from raybench.analysis.labels import short_names
from raybench.analysis.pick import Best
from raybench.analysis.points import Group, Source
from raybench.config import targets
from raybench.config.fields import is_number
from raybench.config.order import natural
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
    source: Source
    group: Group
    within: float
    kin: list[Row]
    """Its rows, and those of the same task that were asked other questions, as along an axis of `task_args`."""
    unfinished: list[Row]
    published: list[Published]

    @property
    def swept(self) -> list[str]:
        return [name for name in self.source.swept if name != "dataset_name"]

    @property
    def task(self) -> str:
        tasks = [row["task"] for row in tasks_of(self.group.rows[0])]
        if not tasks:
            return str(self.group.rows[0]["task"])
        return f"the mean of {', '.join(tasks[:-1])} and {tasks[-1]}" if len(tasks) < 4 else "the mean of all tasks"

    @property
    def title(self) -> str:
        return replace(self.group, labels=self.group.labels | {"task": self.task}).title

    @property
    def score_title(self) -> str:
        row = self.group.rows[0]
        name = ("mean " if tasks_of(row) else "") + (row["metric"] or "score").partition(",")[0].replace("_", " ")
        return name[:1].upper() + name[1:] + (" (%)" if row["score_scale"] == 1 else "")

    @cached_property
    def is_simulated(self) -> bool:
        return any(row["simulated"] is not False for row in self.kin)

    @cached_property
    def answers(self) -> list[Best]:
        """One for each model that has a reference of its own."""
        return best(self.source, [self.group], self.within)

    @cached_property
    def safe_answers(self) -> list[Best | None]:
        """What `--safe` gives in place of each of `answers`. None without scores for single documents."""
        can_tell = all(answer.outlook for answer in self.answers)
        found = best(self.source, [self.group], self.within, safe=True) if can_tell else []
        by_title = {answer.group.title: answer for answer in found}
        return [by_title.get(answer.group.title) for answer in self.answers]

    @cached_property
    def caveats(self) -> list[str]:
        warnings = (answer.baseline.warning for answer in self.answers)
        return [*filter(None, warnings), *ranking.caveats(self.source, self.group)]

    @cached_property
    def models(self) -> dict[str, list[Row]]:
        """The rows of each model, by its short name."""
        of_row = [self.source.model(row) for row in self.group.rows]
        paths, adapters = (short_names("model_path", names) for names in zip(*of_row, strict=True))
        found: dict[str, list[Row]] = {}
        for model, row in zip(of_row, self.group.rows, strict=True):
            name = paths[model.model_path] + (f" with {adapters[model.lora_path]}" if model.lora_path else "")
            found.setdefault(name, []).append(row)
        return dict(sorted(found.items(), key=lambda item: natural(item[0])))

    def model_of(self, answer: Best) -> str:
        """Empty where the panel has one answer for all its models."""
        if len(self.answers) == 1:
            return ""
        return next(name for name, rows in self.models.items() if any(row is answer.row for row in rows))

    def by_speed(self, x: str) -> "Panel | None":
        """The same panel ranked by another speed, or None where that was not measured."""
        rows, references = ([r for r in own if is_number(r[x])] for own in (self.group.rows, self.group.references))
        if x == self.group.x:
            return self
        return replace(self, group=replace(self.group, x=x, rows=rows, references=references)) if rows else None

    @cached_property
    def scores(self) -> NDArray[np.float64]:
        return np.array([in_points(row) for row in self.kin], float)

    @cached_property
    def speeds(self) -> NDArray[np.float64]:
        return np.array([row[self.group.x] for row in self.kin], float)

    @cached_property
    def axes(self) -> list[effects.Axis]:
        """Over `kin`. The one that moves the speed most comes first."""
        return sorted(effects.axes(self.kin, self.swept), key=lambda axis: -effects.spread(axis, self.speeds))


@dataclass
class Report:
    results: Results
    source: Source
    panels: list[Panel]


def gather(results: Results, within: float, tables: Sequence[str]) -> Report:
    source = points.store_source(results)
    source.rows = ranking.distinct(source, source.rows)
    tasks = list(dict.fromkeys(row["task"] for row in source.rows))
    published = [point for path in tables for point in read_published(path, tasks)]
    x = source.first_of(SPEEDS) or "tpf"
    done = [
        row for row in source.rows if row["status"] in points.RANKED and is_number(row["score"]) and is_number(row[x])
    ]
    unscaled = {row["task"]: row["score"] for row in done if row["score_scale"] is None}
    for task, score in unscaled.items():
        log.warning(f"{targets.unknown_scale(task, score)} Until then it is only in the table of cases.")
    done = [row for row in done if row["task"] not in unscaled]
    groups = ranking.split(source, done, x, "score")
    if len({row["task"] for row in done if not row["members"]}) > 1:
        with contextlib.suppress(ConfigError):  # scores that point different ways have no mean
            groups += ranking.split(source, means.over_tasks(source, done, x, "score"), x, "score")
    unfinished = [row for row in source.rows if row["status"] not in points.RANKED and is_number(row["score"])]
    panels = []
    for group in groups:
        task, metric = group.rows[0]["task"], group.rows[0]["metric"]
        keys = {row["documents_key"] for row in group.rows}
        kin = [row for other in groups for row in other.rows if (row["task"], row["metric"]) == (task, metric)]
        left = [row for row in unfinished if row["task"] == task and row["documents_key"] in keys]
        panel = Panel(source, group, within, kin, left, [point for point in published if point.task in (None, task)])
        warn_of_stand_ins(panel.answers)
        panels.append(panel)
    return Report(results, source, panels)
