"""Which curves `raybench plot` draws in each panel."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from raybench.analysis import effects, ranking
from raybench.analysis.answers import Goal
from raybench.analysis.groups import Group
from raybench.analysis.labels import short_names
from raybench.analysis.query import Names, Query
from raybench.analysis.rows import CaseRow
from raybench.analysis.selection import find_columns
from raybench.analysis.source import MODELS, Source
from raybench.config.order import natural
from raybench.config.references import OF_THE_QUESTION
from raybench.errors import ConfigError
from raybench.report.panels import Panel, make_panels, named

MOST_CURVES, MOST_PANELS = 24, 36
_METHODS = ("decoding_strategy", "accept_rule", "method")


@dataclass(frozen=True)
class Curve:
    line: list[CaseRow]
    """Slowest first."""
    beaten: list[CaseRow]
    """Where the curve's cases differ in several settings, its line is their front, and these are the others."""


@dataclass(frozen=True)
class Plot:
    panels: list[Panel]
    curves: list[dict[str, Curve]]
    """For each panel, by name."""
    series: list[str]
    """The names of the curves, in the legend's order."""


def arrange(source: Source, query: Query, *, series: Names, facet: Names, goal: Goal, published: Sequence[str]) -> Plot:
    facets = find_columns(facet, source.columns, source.label)
    groups = ranking.rank(source, replace(query, by=[*facets, *filter(None, [source.task_column])]))
    panels = [
        ranked for panel in make_panels(source, groups, goal, published, by_model=True) for ranked in _ranked(panel)
    ]
    groups = [panel.group for panel in panels]
    columns = _series_columns(groups, find_columns(series, source.columns, source.label))
    rows = sorted((row for group in groups for row in group.rows), key=lambda row: [natural(row[n]) for n in columns])
    short = {name: short_names(name, (row[name] for row in rows)) for name in columns}

    def label(row: CaseRow) -> str:
        return ", ".join(named(name, row[name], short[name]) for name in columns)

    names = list(dict.fromkeys(map(label, rows)))
    for count, most, what, flag in ((names, MOST_CURVES, "curves", "series"), (groups, MOST_PANELS, "panels", "facet")):
        if len(count) > most:
            raise ConfigError(f"{len(count):,} {what} are over the limit of {most}. Use --where, or another --{flag}.")
    curves = []
    for group in groups:
        members = defaultdict(list)
        for row in group.rows:
            members[label(row)].append(row)
        curves.append({name: _curve(source, replace(group, rows=members[name])) for name in names if name in members})
    return Plot(panels, curves, names)


def _ranked(panel: Panel) -> list[Panel]:
    """The panel with each speed that ranks its cases: tokens per second where they were timed."""
    speeds = dict.fromkeys(each.group.x for baseline in panel.baselines for each in baseline.by_the_clock())
    return list(filter(None, map(panel.by_speed, speeds)))


def _series_columns(groups: list[Group], asked: list[str]) -> list[str]:
    """A line never runs from one model or question to another, unless those are all that differs."""

    def varying(names: Sequence[str]) -> list[str]:
        return [name for name in names if any(len({repr(row.get(name)) for row in g.rows}) > 1 for g in groups)]

    has_settings = len({row.model for row in groups[0].rows}) < len(groups[0].rows)
    models = varying([*MODELS, *OF_THE_QUESTION]) if has_settings or not asked else []
    return list(dict.fromkeys([*models, *(asked or varying(_METHODS))]))


def _curve(source: Source, group: Group) -> Curve:
    if len(effects.axes(group.rows, source.swept)) <= 1:
        return Curve(sorted(group.rows, key=lambda row: (group.x_sign * row[group.x], -row[group.y])), [])
    front = group.front()
    standing = set(map(id, front))
    return Curve(front, [row for row in group.rows if id(row) not in standing])
