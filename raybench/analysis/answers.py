"""The best case of a group with what the data say of it, and a group's AUP."""

import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from raybench.analysis import front, ranking
from raybench.analysis.documents import Difference, Row, difference, scale_of, settings_of, tasks_of
from raybench.analysis.points import TASKS, Group, Source, number_column
from raybench.analysis.references import Baseline, baselines
from raybench.config import fields
from raybench.config.classes import dump_yaml
from raybench.config.fields import is_number
from raybench.errors import ConfigError

log = logging.getLogger(__name__)


@dataclass
class Best:
    baseline: Baseline
    within: float
    row: Row
    each_task: bool = False
    is_reference: bool = False
    """Also true of an equivalent case, which has the very same samples."""
    other_model: str | None = None
    """The reference's model, where it is not the row's."""
    against: Difference | None = None
    """None without scores for single documents."""
    tasks: list["Best"] = field(default_factory=list)
    """For a mean over tasks, the same setting against the reference on each."""

    @property
    def group(self) -> Group:
        return self.baseline.group

    @property
    def reference(self) -> Row:
        return self.baseline.row

    @property
    def allowance(self) -> str:
        return f"{self.within:g} point{'' if self.within == 1 else 's'}{' on each task' if self.each_task else ''}"

    @property
    def points(self) -> float:
        return self.baseline.points(self.row)

    @property
    def speedup(self) -> float | None:
        return self.baseline.speedup(self.row)

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.against is None:
            return None
        return self.against.paired.low / self.group.point, self.against.paired.high / self.group.point

    @property
    def task(self) -> str:
        return next((str(self.row[name]) for name in TASKS if self.row.get(name) is not None), "")

    @property
    def worst_task(self) -> "Best | None":
        return min(self.tasks, key=lambda task: self.group.y_sign * task.points, default=None)

    @property
    def possible_loss(self) -> float | None:
        """The far end of the interval: of the mean's, or with `each_task` of any task's."""
        if self.is_reference:
            return 0.0
        if self.each_task:
            losses = [loss for task in self.tasks if (loss := task.possible_loss) is not None]
            return max(losses) if len(losses) == len(self.tasks) else None
        return None if self.interval is None else -min(self.group.y_sign * end for end in self.interval)

    @property
    def settled(self) -> bool | None:
        """Whether the whole interval is within the allowance."""
        return None if self.possible_loss is None else self.possible_loss <= self.within

    def as_row(self) -> Row:
        low, high = self.interval or (None, None)
        worst = self.worst_task
        return {
            **self.row,
            "reference_case_id": self.reference.get("case_id"),
            "speedup": self.speedup,
            "difference_points": self.points,
            "difference_low": low,
            "difference_high": high,
            "settled": self.settled,
            **({"worst_task": worst.task, "worst_task_points": worst.points} if worst else {}),
        }

    def finding(self) -> str:
        """The result in a sentence, and in others what it hides and whether the data settle it."""
        reference = self.baseline.name
        if self.is_reference:
            return f"This is {reference}: nothing faster is within {self.allowance} of it."
        speed = f" is {self.speedup:.2f} times as fast as {reference} by {self.group.x}, and" if self.speedup else ""
        result = f"It{speed} scores {_change(self.points)}{' in the mean over tasks' if self.tasks else ''}"
        if self.against and self.interval:
            low, high = self.interval
            result += f" (95% paired interval {low:+.2f} to {high:+.2f}, on {self.against.paired.n:,} documents)"
        sentences = [f"{result}."]
        if worst := self.worst_task:
            is_beyond = -self.group.y_sign * worst.points > self.within + 1e-9
            hint = " That is beyond the allowance: --each-task holds every task to it." if is_beyond else ""
            sentences.append(f"On its worst task, {worst.task}, it scores {_change(worst.points)}.{hint}")
        if self.other_model:
            sentences.append(f"This is a comparison across models: {reference} is of {self.other_model}.")
        if self.possible_loss is None:
            sentences.append("There are no scores of single documents to tell how much of that is noise.")
        elif self.settled:
            sentences.append(f"The data settle it: the whole interval is within {self.allowance}.")
        else:
            loss = f"the loss could be {self.possible_loss:.2f} points"
            sentences.append(f"The data do not settle it: {loss}. More documents would tell.")
        return " ".join(sentences)


def _change(points: float) -> str:
    return f"{abs(points):.2f} points {'lower' if points < 0 else 'higher'}" if points else "the same"


def choose(source: Source, query: ranking.Query, within: float, *, each_task: bool = False) -> list[Best]:
    """The answers of `raybench best`. A setting that must hold on each task is ranked by its mean speed."""
    if each_task and source.first_of(TASKS):
        query = replace(query, average=True)
    found = best(source, ranking.rank(source, query), within, each_task=each_task)
    warn_of_stand_ins(found)
    return found


def warn_of_stand_ins(answers: Sequence[Best]) -> None:
    for warning in filter(None, (answer.baseline.warning for answer in answers)):
        log.warning(warning)


def best(
    source: Source, groups: Sequence[Group], within: float, *, each_task: bool = False, by_model: bool = False
) -> list[Best]:
    """For each group, and each model with a reference of its own, the fastest row within that many points of it."""
    if not is_number(within) or within < 0:
        raise ConfigError(f"--within is {within}, but must be a number of points, 0 or more.")
    answers = []
    for baseline in (each for group in groups for each in baselines(source, group, by_model=by_model)):
        group = baseline.group
        if each_task:
            rows = [row for row in group.rows if all(map(_is_within, _by_task(source, baseline, within, row)))]
            group = replace(group, rows=rows, scale=100 * group.point)
        index = front.fastest_within(group.pairs(), group.y_sign * baseline.row[group.y], within * group.point)
        if index is None:
            log.warning(f"nothing in {group.title or source.label} is within {within:g} points of the reference.")
            continue
        row = group.rows[index]
        answer = _against(source, baseline, within, row)
        answer.tasks = _by_task(source, baseline, within, row)
        answer.each_task = each_task and bool(answer.tasks)
        answers.append(answer)
    compared = [each for answer in answers for each in (answer, *answer.tasks) if not each.is_reference]
    if documents := source.documents:
        paired = [each for each in compared if each.group.y in ("score", each.row.get("metric"))]
        documents.load(row for answer in paired for row in (answer.row, answer.reference))
        for answer in paired:
            answer.against = difference(documents.scores(answer.reference), documents.scores(answer.row), answer.row)
    elif within >= 1 and all(0 <= row[group.y] <= 1 for group in groups for row in group.rows):
        log.warning(f"in a table a point is the column's own unit, and no score here is over 1. Try {within / 100:g}.")
    return answers


def _against(source: Source, baseline: Baseline, within: float, row: Row) -> Best:
    def runs(row: Row) -> list[str]:
        return (
            [case["same_as"] or case["case_id"] for case in source.documents.members(row)] if source.documents else []
        )

    is_reference = row == baseline.row or (bool(runs(row)) and runs(row) == runs(baseline.row))
    theirs = source.model(baseline.row)
    other_model = None if theirs == source.model(row) else str(theirs)
    return Best(baseline, within, row, is_reference=is_reference, other_model=other_model)


def _by_task(source: Source, baseline: Baseline, within: float, row: Row) -> list[Best]:
    found = []
    for part, reference in zip(tasks_of(row), tasks_of(baseline.row), strict=True):
        scale = scale_of(part) if baseline.group.scale is None else baseline.group.scale
        group = replace(baseline.group, rows=[part], scale=scale)
        found.append(_against(source, Baseline(group, reference), within, part))
    return found


def _is_within(answer: Best) -> bool:
    group = answer.group
    score, bar = (group.y_sign * row[group.y] for row in (answer.row, answer.reference))
    return front.is_within(score, bar, answer.within * group.point)


def as_config(source: Source, row: Row, *, as_json: bool = False) -> str:
    """A case as the text of a diffulex_bench config."""
    if source.documents is None:
        raise ConfigError(f"{source.label} is a table, and only a store knows a case's whole config. Leave --save out.")
    members = source.documents.members(row)
    settings = settings_of(row)
    given = {member["task"]: settings_of(member) for member in reversed(members)}
    differing = {name for own in given.values() for name in own | settings if own.get(name) != settings.get(name)}
    if differing - {"dataset_name"}:
        log.warning(f"the tasks differ in their settings, and the config has those of {members[0]['task']}.")
    if row["backend"] == "diffulex" and not row["timed"]:
        settings["enable_prefix_caching"] = False  # as the case ran: the cache changes tokens and NFE
    settings["dataset_name"] = ",".join(dict.fromkeys(member["task"] for member in members))
    for name, value in list(settings.items()):
        # diffulex_bench passes on a null as it is, and knows none of raybench's own fields.
        if value is None or (name in fields.OWN and value == fields.DEFAULTS.get(name)):
            del settings[name]
    sections = settings.nested()
    known = {*fields.TYPES, "decoding_thresholds"}
    if unknown := {name: value for name, value in sections["engine"].items() if name not in known}:
        log.info(f"{', '.join(unknown)} will load only where the installed Diffulex has such a field.")
    if own := [name for name in settings if name.partition(".")[0] in fields.OWN and name != "label"]:
        log.info(f"diffulex_bench ignores {', '.join(own)}, which only raybench has.")
    return json.dumps(sections, indent=2) + "\n" if as_json else dump_yaml(sections)


def aup_rows(source: Source, groups: Sequence[Group], y_max: str | None) -> list[Row]:
    """One row for each curve. `y_max` is a number, a column, or by default the best of the task and family."""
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
