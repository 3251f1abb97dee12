"""The best case of a group, its config, and a group's AUP."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from raybench.analysis import front, ranking
from raybench.analysis.belief import SAFE
from raybench.analysis.documents import difference
from raybench.analysis.groups import Group
from raybench.analysis.outlook import Outlooks
from raybench.analysis.pick import Pick
from raybench.analysis.query import Query
from raybench.analysis.references import Baseline, baselines
from raybench.analysis.rows import CaseRow, Row
from raybench.analysis.selection import find_columns
from raybench.analysis.source import THROUGHPUTS, Source, number_column
from raybench.config import fields
from raybench.config.classes import dump_yaml
from raybench.config.fields import is_number
from raybench.config.settings import Settings
from raybench.errors import ConfigError

log = logging.getLogger(__name__)


def choose(source: Source, query: Query, within: float, *, each_task: bool = False, safe: bool = False) -> list[Pick]:
    """The answers of `raybench best`. A setting that must hold on each task is ranked by its mean speed."""
    if each_task and source.task_column:
        query = replace(query, average=True)
    found = best(source, ranking.rank(source, query), within, each_task=each_task, safe=safe)
    warn_of_stand_ins(found)
    return found


def warn_of_stand_ins(answers: Sequence[Pick]) -> None:
    for warning in filter(None, (answer.baseline.warning for answer in answers)):
        log.warning(warning)


def best(
    source: Source,
    groups: Sequence[Group],
    within: float,
    *,
    each_task: bool = False,
    safe: bool = False,
    by_model: bool = False,
) -> list[Pick]:
    """For each group, and each model with a reference of its own, the fastest row within that many points of it."""
    if not is_number(within) or within < 0:
        raise ConfigError(f"--within is {within}, but must be a number of points, 0 or more.")
    answers = []
    for baseline in (each for group in groups for each in baselines(source, group, by_model=by_model)):
        qualified = _qualified(source, baseline, within, each_task=each_task)
        if answer := _first_safe(source, qualified) if safe else next(qualified, None):
            answer.is_safe_pick = safe
            answers.append(answer)
        else:
            surely = f" with a chance of {SAFE:.0%}" if safe else ""
            where = baseline.group.title or source.label
            log.warning(f"nothing in {where} is within {within:g} points of the reference{surely}.")
    compared = [each for answer in answers for each in (answer, *answer.tasks) if not each.is_reference]
    if documents := source.documents:
        paired = [each for each in compared if each.group.y in ("score", each.row.get("metric"))]
        documents.load(row for answer in paired for row in (answer.row, answer.reference))
        for answer in paired:
            answer.against = difference(documents.scores(answer.reference), documents.scores(answer.row), answer.row)
    elif within >= 1 and all(0 <= row[group.y] <= 1 for group in groups for row in group.rows):
        log.warning(f"in a table a point is the column's own unit, and no score here is over 1. Try {within / 100:g}.")
    return answers


def _qualified(source: Source, baseline: Baseline, within: float, *, each_task: bool) -> Iterator[Pick]:
    """The rows that are within the margin on the documents at hand, the fastest first."""
    group = baseline.group
    outlooks = Outlooks(source.documents, baseline, within) if source.documents else None
    if each_task:
        rows = [row for row in group.rows if all(map(_is_within, _by_task(source, baseline, within, row)))]
        group = replace(group, rows=rows, scale=100 * group.point)
    for index in front.all_within(group.pairs(), group.y_sign * baseline.row[group.y], within * group.point):
        answer = _against(source, baseline, within, group.rows[index])
        answer.tasks = _by_task(source, baseline, within, answer.row)
        answer.each_task = each_task and bool(answer.tasks)
        answer.outlooks = outlooks
        yield answer


def _first_safe(source: Source, qualified: Iterator[Pick]) -> Pick | None:
    for place, answer in enumerate(qualified):
        if answer.outlook and answer.outlook.is_safe:
            return answer
        if answer.outlook is None and place == 0:
            why = f"{answer.group.y} is no mean of such scores" if source.documents else "a table has none"
            raise ConfigError(f"{source.label}: --safe needs each document's score, and {why}. Leave --safe out.")
    return None


def _against(source: Source, baseline: Baseline, within: float, row: CaseRow) -> Pick:
    documents = source.documents
    is_reference = row == baseline.row or bool(documents and documents.runs(row) == documents.runs(baseline.row))
    theirs = baseline.row.model
    other_model = None if theirs == row.model else str(theirs)
    return Pick(baseline, within, row, is_reference=is_reference, other_model=other_model)


def _by_task(source: Source, baseline: Baseline, within: float, row: CaseRow) -> list[Pick]:
    found = []
    for part, reference in zip(row.tasks, baseline.row.tasks, strict=True):
        scale = part.scale if baseline.group.scale is None else baseline.group.scale
        group = replace(baseline.group, rows=[part], scale=scale)
        found.append(_against(source, Baseline(group, reference), within, part))
    return found


def _is_within(answer: Pick) -> bool:
    group = answer.group
    score, bar = (group.y_sign * row[group.y] for row in (answer.row, answer.reference))
    return front.is_within(score, bar, answer.within * group.point)


def as_config(source: Source, row: CaseRow, *, as_json: bool = False) -> str:
    """A case as the text of a diffulex_bench config."""
    if source.documents is None:
        raise ConfigError(f"{source.label} is a table, and only a store knows a case's whole config. Leave --save out.")
    members = source.documents.members(row)
    settings = Settings(row.settings)
    given = {member["task"]: member.settings for member in reversed(members)}
    differing = {name for each in given.values() for name in each | settings if each.get(name) != settings.get(name)}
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
    if ignored := [name for name in settings if name.partition(".")[0] in fields.OWN and name != "label"]:
        log.info(f"diffulex_bench ignores {', '.join(ignored)}, which only raybench has.")
    return json.dumps(sections, indent=2) + "\n" if as_json else dump_yaml(sections)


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
