"""What a figure of score against speed shows. `trade_off` draws it with Plotly, and `plot` with matplotlib."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from raybench.analysis import effects, ranking
from raybench.analysis.advice import Advice
from raybench.analysis.answers import Goal, best
from raybench.analysis.groups import Group
from raybench.analysis.labels import heading, short_names, spelt
from raybench.analysis.references import Baseline, baselines
from raybench.analysis.rows import CaseRow, without_task
from raybench.analysis.source import TASKS, THROUGHPUTS, Source
from raybench.analysis.stats import Z
from raybench.analysis.timings import concurrency_of
from raybench.config.fields import is_number
from raybench.config.order import natural
from raybench.report.published import Published, read_published

SPEEDS = {"tpf": "Tokens per forward", "output_tokens_per_s": "Tokens per second"}
Spot = tuple[float, float]
"""A speed, and a score in points."""


def in_points(row: CaseRow, name: str = "score") -> float | None:
    """A score whose scale is not known stays as it is."""
    return 100 * row[name] / (row["score_scale"] or 100) if is_number(row[name]) else None


def speed_title(x: str) -> str:
    if concurrency := concurrency_of(x):
        return f"{SPEEDS[THROUGHPUTS[0]]} at concurrency {concurrency}"
    return SPEEDS.get(THROUGHPUTS[0] if x in THROUGHPUTS else x, x)


@dataclass
class Panel:
    source: Source
    group: Group
    title: str
    goal: Goal
    answers: list[Advice]
    """One for each reference, and each concurrency at which it was timed."""
    published: list[Published]
    by_model: bool = False
    """Whether each model gets an answer also where the sweep names no reference."""
    unfinished: list[CaseRow] = field(default_factory=list)
    related: list[CaseRow] = field(default_factory=list)
    """Its rows, and those of the same task that were asked other questions, as along an axis of `task_args`."""

    @property
    def swept(self) -> list[str]:
        return without_task(self.source.swept)

    @property
    def task(self) -> str:
        return _task_in_words(self.group.rows[0], "task")

    @property
    def speed_title(self) -> str:
        return speed_title(self.group.x)

    @property
    def is_timed(self) -> bool:
        return any(self.group.by_speed(clock).rows for clock in self.source.clocks)

    @property
    def score_title(self) -> str:
        row, y = self.group.rows[0], self.group.y
        name = (row.get("metric") or y) if y == "score" else y
        words = ("mean " if row.tasks else "") + name.partition(",")[0].replace("_", " ")
        return words[:1].upper() + words[1:] + (" (%)" if self.group.point == 0.01 else "")

    @cached_property
    def is_simulated(self) -> bool:
        return any(row.get("simulated") for row in (*self.group.rows, *self.related))

    def spot(self, row: CaseRow) -> Spot:
        return row[self.group.x], row[self.group.y] / self.group.point

    def error_bar(self, row: CaseRow) -> float:
        """Half the 95% interval of the row's score, in points."""
        return Z * (row.get("score_stderr") or 0) / self.group.point

    @cached_property
    def baselines(self) -> list[Baseline]:
        return baselines(self.source, self.group, by_model=self.by_model)

    @property
    def published_spots(self) -> dict[str, list[Spot]]:
        """By series, the published points that have this panel's speed."""
        x = THROUGHPUTS[0] if self.group.x in (*THROUGHPUTS, *self.source.clocks) else self.group.x
        spots = defaultdict(list)
        for point in self.published:
            if x in point.speeds:
                spots[point.series].append((point.speeds[x], point.score))
        return spots

    @property
    def published_levels(self) -> list[Published]:
        """The published scores that have no speed, and are drawn as lines."""
        return [point for point in self.published if not point.speeds]

    @cached_property
    def caveats(self) -> list[str]:
        warnings = (baseline.warning for baseline in self.baselines)
        return [*filter(None, warnings), *ranking.caveats(self.source, self.group)]

    @cached_property
    def models(self) -> dict[str, list[CaseRow]]:
        """The rows of each model, by its short name."""
        of_row = [row.model for row in self.group.rows]
        paths, adapters = (short_names("model_path", names) for names in zip(*of_row, strict=True))
        found: dict[str, list[CaseRow]] = {}
        for model, row in zip(of_row, self.group.rows, strict=True):
            name = paths[model.model_path] + (f" with {adapters[model.lora_path]}" if model.lora_path else "")
            found.setdefault(name, []).append(row)
        return dict(sorted(found.items(), key=lambda item: natural(item[0])))

    def subject_of(self, advice: Advice) -> str:
        """The title, with what tells this answer from the panel's others."""
        labels = advice.baseline.group.labels.items()
        own = (f"{heading(name)} {value}" for name, value in labels if name not in self.group.labels)
        return ", ".join([self.title, *own])

    def by_speed(self, x: str) -> "Panel | None":
        """The same panel with another speed and the answers by that speed, or None where it was not measured."""
        if x == self.group.x:
            return self
        group = self.group.by_speed(x)
        answers = [advice for advice in self.answers if advice.baseline.group.x == x]
        return replace(self, group=group, answers=answers) if group.rows else None

    @cached_property
    def scores(self) -> NDArray[np.float64]:
        return np.array([in_points(row) for row in self.related], float)

    @cached_property
    def speeds(self) -> NDArray[np.float64]:
        return np.array([row[self.group.x] for row in self.related], float)

    @cached_property
    def axes(self) -> list[effects.Factor]:
        """Over `related`. The one that moves the speed most comes first."""
        return sorted(effects.axes(self.related, self.swept), key=lambda axis: -effects.spread(axis, self.speeds))


def make_panels(
    source: Source, groups: Sequence[Group], goal: Goal, tables: Sequence[str], *, by_model: bool = False
) -> list[Panel]:
    """One for each group. `tables` are files of published points."""
    column = source.task_column or "task"
    tasks = list(dict.fromkeys(str(row[column]) for row in source.rows if row.get(column) is not None))
    published = [point for path in tables for point in read_published(path, tasks)]
    panels = []
    for group in groups:
        points = [point for point in published if point.task in (None, group.labels.get(column))]
        answers = best(source, [group], goal, by_model=by_model)
        panels.append(Panel(source, group, _title(group, groups), goal, answers, points, by_model))
    return panels


def named(name: str, value: object, short: dict[str, str]) -> str:
    """A setting's value in a title or a legend. A name speaks for itself, and a number does not."""
    text = short[spelt(value)]
    return text if isinstance(value, str) else f"{heading(name)}={text}"


def _title(group: Group, groups: Sequence[Group]) -> str:
    parts = []
    for name, value in group.labels.items():
        if name in TASKS:
            parts.append(_task_in_words(group.rows[0], name))
        else:
            parts.append(named(name, value, short_names(name, (other.labels.get(name) for other in groups))))
    return ", ".join(parts)


def _task_in_words(row: CaseRow, column: str) -> str:
    if not row.tasks:
        return str(row[column])
    *others, last = (str(part[column]) for part in row.tasks)
    return f"the mean of {', '.join(others)} and {last}" if len(row.tasks) < 4 else "the mean of all tasks"
