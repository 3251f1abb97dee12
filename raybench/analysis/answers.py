"""The best case of a group with what the data say of it, and a group's AUP."""

import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from raybench.analysis import front
from raybench.analysis.documents import Difference, Row, difference, settings_of
from raybench.analysis.points import TASKS, Group, Source, number_column
from raybench.config import fields
from raybench.config.classes import dump_yaml
from raybench.config.fields import is_number
from raybench.errors import ConfigError

log = logging.getLogger(__name__)


@dataclass
class Best:
    group: Group
    within: float
    row: Row
    reference: Row
    against: Difference | None = None
    """None without scores for single documents."""

    @property
    def allowance(self) -> str:
        return f"{self.within:g} point{'' if self.within == 1 else 's'}"

    @property
    def points(self) -> float:
        return float((self.row[self.group.y] - self.reference[self.group.y]) / self.group.point)

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.against is None:
            return None
        return self.against.paired.low / self.group.point, self.against.paired.high / self.group.point

    @property
    def speedup(self) -> float | None:
        top, bottom = (self.row[self.group.x], self.reference[self.group.x])[:: self.group.x_sign]
        return top / bottom if top > 0 and bottom > 0 else None

    @property
    def is_reference(self) -> bool:
        """Also true of an equivalent case, which has the very same samples."""
        runs = [(row.get("same_as") or row.get("case_id")) for row in (self.row, self.reference)]
        return self.row is self.reference or (runs[0] is not None and runs[0] == runs[1])

    @property
    def settled(self) -> bool | None:
        """Whether the whole interval is within the allowance."""
        if self.is_reference:
            return True
        if self.interval is None:
            return None
        return min(self.group.y_sign * end for end in self.interval) >= -self.within

    def columns(self) -> Row:
        low, high = self.interval or (None, None)
        return {
            "reference_case_id": self.reference.get("case_id"),
            "speedup": self.speedup,
            "difference_points": self.points,
            "difference_low": low,
            "difference_high": high,
            "settled": self.settled,
        }

    def finding(self) -> str:
        """The result in a sentence, and in another whether the data settle it."""
        reference = "the reference" if self.reference.get("reference") is True else "the best-scoring one"
        if self.is_reference:
            return f"This is {reference}: nothing faster is within {self.allowance} of it."
        speed = f" is {self.speedup:.2f} times as fast as {reference} by {self.group.x}, and" if self.speedup else ""
        change = f"{abs(self.points):.2f} points {'lower' if self.points < 0 else 'higher'}"
        result = f"It{speed} scores {change if self.points else 'the same'}"
        if self.against is None or self.interval is None:
            return f"{result}. There are no scores of single documents to tell how much of that is noise."
        low, high = self.interval
        result += f" (95% paired interval {low:+.2f} to {high:+.2f}, on {self.against.paired.n:,} documents)."
        if self.settled:
            return f"{result} The data settle it: the whole interval is within {self.allowance}."
        worst = -min(self.group.y_sign * low, self.group.y_sign * high)
        return f"{result} The data do not settle it: the loss could be {worst:.2f} points. More documents would tell."


def best(source: Source, groups: Sequence[Group], within: float) -> list[Best]:
    """For each group, its fastest row within that many points of its reference."""
    if not is_number(within) or within < 0:
        raise ConfigError(f"--within is {within}, but must be a number of points, 0 or more.")
    marked = [row for row in source.rows if row.get("reference") is True]
    answers = []
    for group in groups:
        reference = _reference(source, group, groups, marked)
        index = front.fastest_within(group.pairs(), group.y_sign * reference[group.y], within * group.point)
        if index is None:
            log.info(f"nothing in {group.title} is within {within:g} points of the reference.")
        else:
            answers.append(Best(group, within, group.rows[index], reference))
    documents = source.documents
    paired = [a for a in answers if not a.is_reference and a.group.y in ("score", a.row.get("metric"))]
    if documents:
        documents.load(row for answer in paired for row in (answer.row, answer.reference))
        for answer in paired:
            answer.against = difference(documents.scores(answer.reference), documents.scores(answer.row), answer.row)
    elif within >= 1 and all(0 <= row[group.y] <= 1 for group in groups for row in group.rows):
        log.warning(f"in a table a point is the column's own unit, and no score here is over 1. Try {within / 100:g}.")
    return answers


def _reference(source: Source, group: Group, groups: Sequence[Group], marked: list[Row]) -> Row:
    """The best of the group's marked rows. A group that `--by` cut off from its task's reference still uses it."""
    candidates = [row for row in group.rows if row.get("reference") is True]
    if not candidates and marked:
        exam = _exam(source, group)
        kin = (other for other in groups if _exam(source, other) == exam)
        candidates = [row for other in kin for row in other.rows if row.get("reference") is True]
        if not candidates:
            log.warning(f"{group.title or source.label} has no finished reference, so its best score stands in.")
    return max(candidates or group.rows, key=lambda row: (group.y_sign * row[group.y], group.x_sign * row[group.x]))


def _exam(source: Source, group: Group) -> str:
    row = group.rows[0]
    documents = source.documents.exam(row) if source.documents else row.get("documents_key")
    return repr([documents, *(row.get(name) for name in (*TASKS, "family"))])


def as_config(source: Source, row: Row, *, as_json: bool = False) -> str:
    """A case as the text of a diffulex_bench config."""
    if source.documents is None:
        raise ConfigError(f"{source.label} is a table, and only a store knows a case's whole config. Leave --save out.")
    members = source.documents.members(row)
    settings = settings_of(row)
    if any(settings_of(member).sampling() != settings.sampling() for member in members):
        log.warning(f"the tasks differ in their sampling settings, and the config has those of {members[0]['task']}.")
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
        exam = _exam(source, group)
        highest[exam] = max(highest[exam], *(score for _, score in curve))
    if not source.documents and max(highest.values()) <= 1:
        log.warning("AUP is defined on accuracy in percent, and no score here is over 1. Multiply them by 100.")
    rows = []
    for group, curve in zip(groups, curves, strict=True):
        top = highest[_exam(source, group)] if y_max is None else _given_y_max(source, group, y_max)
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
