"""The report's figure of score against speed."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from plotly.colors import qualitative, sample_colorscale

from raybench.analysis import effects
from raybench.analysis.advice import SAFE_LABEL
from raybench.analysis.labels import points_in_words, short_names, spelt
from raybench.analysis.rows import CaseRow, in_effect
from raybench.analysis.timings import CLOCK, concurrency_of
from raybench.config.fields import is_number
from raybench.report.figures import ACCENT, BLUE, INK, MUTED, Figure, Json, axis_style, file_name, layout, text
from raybench.report.panels import Panel, Spot

_CROWD = 150
_MOST_COLOURS = 12
_TIES_TOLD = 4
_HOVER_CHARACTERS = 44
_RING = {"symbol": "circle-open", "size": 21, "color": ACCENT}
_SAFE_RING = {"symbol": "hexagon-open", "size": 27, "color": "#007a55"}
_MODEL_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#7f5a2b")
_MODEL_SYMBOLS = ("circle", "square", "triangle-up", "diamond", "triangle-down")
_PUBLISHED_SYMBOLS = ("star", "cross", "pentagon", "x", "hexagon", "hourglass", "bowtie")


def trade_off(panel: Panel) -> Figure:
    group, x = panel.group, panel.group.x
    is_crowded = len(_spots(panel, group.rows)) > _CROWD
    fronts = [baseline.group.front() for baseline in panel.baselines]
    line = {"mode": "lines", "line": {"color": INK, "width": 1.5, "shape": "vh"}, "legendgroup": "front"}
    lines = [_trace(panel, front, name="Front", showlegend=not index) | line for index, front in enumerate(fronts)]
    references = [baseline.row for baseline in panel.baselines if baseline.is_marked]
    stand_ins = [baseline.row for baseline in panel.baselines if not baseline.is_marked]
    picks = defaultdict(list)
    for label, pick in (each for advice in panel.answers for each in advice.labelled_picks()):
        picks[label].append(pick.row)
    marked = {
        "Not finished": (panel.unfinished, {"symbol": "circle-open", "size": 7, "color": MUTED}),
        "Mostly truncated": ([row for row in group.rows if row.is_truncated], {"symbol": "x-thin-open", "size": 13}),
        "Reference": (references, {"symbol": "diamond-open", "size": 19}),
        "Best score": (stand_ins, {"symbol": "square-open", "size": 17}),
        **{label: (rows, _SAFE_RING if label == SAFE_LABEL else _RING) for label, rows in picks.items()},
    }
    marks = [
        _trace(panel, rows, name=name, marker={"color": INK, "line": {"width": 1.6}, **marker})
        for name, (rows, marker) in marked.items()
    ]
    bars = _intervals(panel, [*(row for front in fronts for row in front), *references] if is_crowded else group.rows)
    cases = _cases(
        panel, {"size": 5, "opacity": 0.75} if is_crowded else {"size": 10, "line": {"color": "white", "width": 0.8}}
    )
    data = [bars, *lines, *cases, *marks, *_published(panel), _hover(panel)]
    caption = (
        f"Each point is a case on {panel.title}. Bars{' (on the front only)' if is_crowded else ''} are 95% intervals "
        f"of a score alone{' and the range of the timed rounds' if x == CLOCK else ''}; differences between "
        "cases are known better, since they answer the same documents."
    )
    if len(panel.baselines) > 1:
        caption += " Each reference has its own front and dashed line."
    if concurrency_of(x):
        caption += " Only the cases that could be the answer were timed, on a few documents."
    legend = {"font": {"size": 13}, "grouptitlefont": {"size": 13}, "itemsizing": "trace", "groupclick": "toggleitem"}
    axes = {"xaxis": axis_style(panel.speed_title), "yaxis": axis_style(panel.score_title)}
    styles = layout(
        480, panel.title, is_simulated=panel.is_simulated, showlegend=True, legend=legend, shapes=_levels(panel), **axes
    )
    return Figure(file_name("score", x, panel.title), caption, [trace for trace in data if trace["x"]], styles)


def _levels(panel: Panel) -> list[Json]:
    """The lowest score that each answer may have, and published scores that have no speed."""

    def level(y: float, **style: object) -> Json:
        return {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": y, "y1": y, **style}

    within = panel.goal.within
    shapes = [
        level(
            panel.spot(baseline.row)[1] - panel.group.y_sign * within,
            line={"color": ACCENT, "width": 1, "dash": "dash"},
            name=f"Margin of {points_in_words(within)}",
            showlegend=not index,
        )
        for index, baseline in enumerate(panel.baselines)
    ]
    for point in panel.published_levels:
        label = {"text": text(point.series), "textposition": "end", "font": {"size": 12, "color": MUTED}}
        shapes.append(level(point.score, line={"color": MUTED, "width": 1, "dash": "dot"}, label=label))
    return shapes


def _spots(panel: Panel, rows: Sequence[CaseRow]) -> dict[Spot, list[CaseRow]]:
    spots = defaultdict(list)
    for row in rows:
        if is_number(row[panel.group.x]):
            speed, score = panel.spot(row)
            spots[round(speed, 4), round(score, 4)].append(row)
    return spots


def _trace(panel: Panel, rows: Sequence[CaseRow], **style: object) -> Json:
    spots = _spots(panel, rows)
    places = {"x": [speed for speed, _ in spots], "y": [score for _, score in spots]}
    return {**places, "mode": "markers", "hoverinfo": "skip", **style}


def _hover(panel: Panel) -> Json:
    """One unseen marker for each spot, which tells of every case there, whatever its colour."""
    rows = [*panel.group.rows, *panel.unfinished]
    short = {name: short_names(name, (row[name] for row in rows)) for name in panel.swept}

    def settings(row: CaseRow) -> list[str]:
        return [f"{name}={short[name][spelt(row[name])]}" for name in panel.swept if in_effect(row, name)]

    def told(speed: float, score: float, tied: list[CaseRow]) -> str:
        """What the cases share, and then the rest of each one, so that no two cases' settings are mixed."""
        of_each = list(map(settings, tied))
        shared = [setting for setting in of_each[0] if all(setting in own for own in of_each)]
        lines = [*shared, f"{len(tied):,} cases tie:"] if len(tied) > 1 else [*shared]
        for row, own in zip(tied[:_TIES_TOLD], of_each, strict=False):
            rest = ", ".join(setting for setting in own if setting not in shared)
            lines += textwrap.wrap(f"{row.place} {rest}".strip(), _HOVER_CHARACTERS, subsequent_indent="    ")
        if len(tied) > _TIES_TOLD:
            lines.append(f"and {len(tied) - _TIES_TOLD:,} more, in the table of cases")
        head = f"{panel.score_title}: {score:.2f}, at {speed:.2f} {panel.speed_title.lower()}"
        return "<br>".join([f"<b>{text(head)}</b>", *map(text, lines)])

    hover = [told(*spot, tied) for spot, tied in _spots(panel, rows).items()]
    return _trace(panel, rows, name="Hover", showlegend=False, marker={"opacity": 0}, hovertext=hover, hoverinfo="text")


def _cases(panel: Panel, marker: Json) -> list[Json]:
    """Models differ in colour and shape. One model's cases are coloured by the axis that moves the speed most."""
    rows, x = panel.group.rows, panel.group.x

    def legend(title: str) -> Json:
        return {"legendgroup": "cases", "legendgrouptitle": {"text": text(title)}, "legendrank": 1}

    if 1 < len(panel.models) <= _MOST_COLOURS:
        looks = zip(panel.models.items(), _MODEL_COLOURS * 2, _MODEL_SYMBOLS * 3, strict=False)
        return [
            _trace(
                panel, members, name=text(name), marker=marker | {"color": colour, "symbol": symbol}, **legend("model")
            )
            for (name, members), colour, symbol in looks
        ]
    speeds = np.array([row[x] for row in rows])
    axis = max(effects.axes(rows, panel.swept), key=lambda axis: effects.spread(axis, speeds), default=None)
    if axis is None or (len(axis.labels) > _MOST_COLOURS and not axis.is_ordered):
        return [_trace(panel, rows, name="Cases", marker=marker | {"color": BLUE})]
    count = len(axis.labels)
    colours = sample_colorscale("Viridis", np.linspace(0.05, 0.88, count)) if axis.is_ordered else qualitative.Safe * 2
    named = {round(step) for step in np.linspace(0, count - 1, count if count <= _MOST_COLOURS else 6)}
    return [
        _trace(panel, [rows[index] for index in np.flatnonzero(axis.levels == level)], **legend(axis.name))
        | {"name": text(label), "marker": marker | {"color": colours[level]}, "showlegend": level in named}
        for level, label in enumerate(axis.labels)
    ]


def _intervals(panel: Panel, rows: Sequence[CaseRow]) -> Json:
    x = panel.group.x
    style = {"color": "#c3c9d2", "thickness": 1, "width": 0}
    rows = list({(row[x], row["score"]): row for row in rows if is_number(row[x])}.values())
    ups, downs = ([abs((row.get(f"{x}_{end}") or row[x]) - row[x]) for row in rows] for end in ("max", "min"))
    return {
        **{"x": [row[x] for row in rows], "y": [panel.spot(row)[1] for row in rows]},
        **{"mode": "markers", "marker": {"opacity": 0}, "hoverinfo": "skip", "showlegend": False},
        "error_y": {"array": list(map(panel.error_bar, rows)), **style},
        "error_x": {"array": ups, "arrayminus": downs, "visible": any(ups + downs), **style},
    }


def _published(panel: Panel) -> list[Json]:
    return [
        {
            **{"x": [speed for speed, _ in spots], "y": [score for _, score in spots], "mode": "markers"},
            **{"name": text(name), "hovertext": text(name), "hoverinfo": "text+x+y"},
            **{"legendgroup": "published", "legendgrouptitle": {"text": "Published"}},
            "marker": {"symbol": _PUBLISHED_SYMBOLS[index % 7], "size": 9, "color": qualitative.Dark2[index % 8]},
        }
        for index, (name, spots) in enumerate(panel.published_spots.items())
    ]
