"""What `raybench plot` draws: panels, their curves, and the rows to mark."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from raybench.analysis import answers, effects, ranking
from raybench.analysis.documents import Row, tasks_of
from raybench.analysis.labels import heading, short_names, spelt
from raybench.analysis.pick import Best
from raybench.analysis.points import TASKS, Group, Source
from raybench.analysis.selection import Names, find_columns
from raybench.config.order import natural
from raybench.errors import ConfigError
from raybench.report.published import Published, read_published

MOST_CURVES, MOST_PANELS = 24, 36
_MODELS = ("model_path", "lora_path", "model")
_METHODS = ("accept_rule", "method")


@dataclass(frozen=True)
class Curve:
    line: list[Row]
    """Slowest first."""
    beaten: list[Row]
    """Where the curve's cases differ in several settings, its line is their front, and these are the others."""


@dataclass(frozen=True)
class Panel:
    title: str
    group: Group
    curves: dict[str, Curve]
    answers: list[Best]
    published: list[Published]


@dataclass(frozen=True)
class Plot:
    panels: list[Panel]
    series: list[str]
    """The names of the curves, in the legend's order."""


def arrange(
    source: Source, query: ranking.Query, *, series: Names, facet: Names, within: float, published: Sequence[str]
) -> Plot:
    facets = find_columns(facet, source.columns, source.label)
    groups = ranking.rank(source, replace(query, by=[*facets, *filter(None, [source.first_of(TASKS)])]))
    rows = [row for group in groups for row in group.rows]

    def varying(names: Sequence[str]) -> list[str]:
        return [name for name in names if any(len({repr(row.get(name)) for row in g.rows}) > 1 for g in groups)]

    # A line never runs from one model to another, unless the models are all that differs.
    asked = find_columns(series, source.columns, source.label)
    has_settings = len(set(map(source.model, groups[0].rows))) < len(groups[0].rows)
    models = varying(_MODELS) if has_settings or not asked else []
    columns = list(dict.fromkeys([*models, *(asked or varying(_METHODS))]))
    rows.sort(key=lambda row: [natural(row[name]) for name in columns])
    short = {name: short_names(name, (row[name] for row in rows)) for name in columns}

    def label(row: Row) -> str:
        return ", ".join(_named(name, row[name], short[name]) for name in columns)

    names = list(dict.fromkeys(map(label, rows)))
    for count, most, what, flag in ((names, MOST_CURVES, "curves", "series"), (groups, MOST_PANELS, "panels", "facet")):
        if len(count) > most:
            raise ConfigError(f"{len(count):,} {what} are over the limit of {most}. Use --where, or another --{flag}.")
    tasks = [str(group.labels[name]) for group in groups for name in TASKS if name in group.labels]
    points = [point for path in published for point in read_published(path, list(dict.fromkeys(tasks)))]
    panels = []
    for group in groups:
        members = defaultdict(list)
        for row in group.rows:
            members[label(row)].append(row)
        curves = {name: _curve(source, replace(group, rows=members[name])) for name in names if name in members}
        own = [point for point in points if point.task in (None, *map(group.labels.get, TASKS))]
        found = answers.best(source, [group], within, by_model=True)
        answers.warn_of_stand_ins(found)
        panels.append(Panel(title_of(group, groups), group, curves, found, own))
    return Plot(panels, names)


def _named(name: str, value: object, short: dict[str, str]) -> str:
    text = short[spelt(value)]
    return text if isinstance(value, str) else f"{heading(name)} {text}"


def title_of(group: Group, groups: Sequence[Group]) -> str:
    parts = []
    for name, value in group.labels.items():
        if name in TASKS and (tasks := tasks_of(group.rows[0])):
            parts.append("mean of " + (", ".join(str(row[name]) for row in tasks) if len(tasks) < 4 else "all tasks"))
        else:
            parts.append(_named(name, value, short_names(name, (other.labels.get(name) for other in groups))))
    return ", ".join(parts)


def _curve(source: Source, group: Group) -> Curve:
    if len(effects.axes(group.rows, source.swept)) <= 1:
        return Curve(sorted(group.rows, key=lambda row: (group.x_sign * row[group.x], -row[group.y])), [])
    front = group.front()
    standing = set(map(id, front))
    return Curve(front, [row for row in group.rows if id(row) not in standing])
