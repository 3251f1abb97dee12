"""Figures as Plotly's plain JSON. The page draws each one, and saves it as SVG."""

import dataclasses
import html
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from plotly.colors import qualitative, sample_colorscale

from raybench.analysis import effects
from raybench.analysis.documents import Row, describe
from raybench.analysis.points import Group, is_truncated
from raybench.analysis.stats import Z
from raybench.config.fields import is_number
from raybench.report.panels import SPEEDS, Panel, in_points

INK, MUTED, RULE, BLUE, ACCENT = "#1c2430", "#66707e", "#e6e9ee", "#2a5d9f", "#c8442a"
_CROWD = 150
_MOST_COLOURS = 12
_TICK_CHARACTERS = 44
_SYMBOLS = ("square", "triangle-up", "cross", "triangle-down", "pentagon", "x", "hexagon")
Json = dict[str, Any]


@dataclass(frozen=True)
class Figure:
    name: str
    """That of its SVG file."""
    caption: str
    data: list[Json]
    layout: Json


def text(value: object) -> str:
    """Plotly reads tags in every label."""
    return html.escape(str(value), quote=False)


def axis_style(title: str, **more: Any) -> Json:
    line = {"showline": True, "linecolor": INK, "ticks": "outside", "tickcolor": INK, "zeroline": False}
    return {
        "title": {"text": text(title), "standoff": 10, "font": {"size": 15}},
        "gridcolor": RULE,
        "automargin": True,
        **line,
        **more,
    }


def layout(height: int, **more: Any) -> Json:
    return {
        "height": height,
        "font": {"family": "Helvetica, Arial, sans-serif", "size": 14, "color": INK},
        "margin": {"l": 64, "r": 16, "t": 16, "b": 52},
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "white", "align": "left", "font": {"color": INK}},
        "showlegend": False,
        **more,
    }


def _levels_style(axis: effects.Axis) -> Json:
    labels = [text(label if len(label) <= 24 else "…" + label[-23:]) for label in axis.labels]
    step = math.ceil(sum(len(label) + 2 for label in labels) / _TICK_CHARACTERS) if axis.is_ordered else 1
    return axis_style(axis.name, tickvals=list(range(0, len(labels), step)), ticktext=labels[::step], showgrid=False)


def trade_off(panel: Panel, x: str) -> Figure | None:
    """Score against one speed, or None where it was not measured."""
    group = dataclasses.replace(panel.group, x=x, rows=[row for row in panel.group.rows if is_number(row[x])])
    if not group.rows:
        return None
    front, is_crowded = group.front(), len(group.rows) > _CROWD
    best, reference = panel.best.row, panel.best.reference
    line = {"mode": "lines", "line": {"color": INK, "width": 1.5, "shape": "vh"}, "hoverinfo": "skip"}
    cases = _coloured(panel, group, {"size": 5, "opacity": 0.75} if is_crowded else {"size": 10})
    marked = {
        "Not finished": (panel.unfinished, {"symbol": "circle-open", "size": 7, "color": MUTED}),
        "Mostly truncated": (list(filter(is_truncated, group.rows)), {"symbol": "x-thin-open", "size": 13}),
        "Reference": ([reference], {"symbol": "diamond-open", "size": 17}),
        f"Fastest within {panel.best.allowance}": ([best], {"symbol": "circle-open", "size": 21, "color": ACCENT}),
    }
    marks = [
        _trace(panel, rows, x, name=name, marker={"color": INK, "line": {"width": 1.6}, **marker})
        for name, (rows, marker) in marked.items()
    ]
    bars = _intervals(group, [*front, reference] if is_crowded else group.rows)
    data = [bars, _trace(panel, front, x, name="Front") | line, *cases, *marks, *_published(panel, x)]
    edge = (in_points(reference) or 0) - group.y_sign * panel.best.within
    dashes = {"color": ACCENT, "width": 1, "dash": "dash"}
    shapes = [{"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": edge, "y1": edge, "line": dashes}]
    for point in panel.published:
        if not point.speeds:
            label = {"text": text(point.series), "textposition": "end", "font": {"size": 12, "color": MUTED}}
            dots = {"color": MUTED, "width": 1, "dash": "dot"}
            shapes.append(shapes[0] | {"y0": point.score, "y1": point.score, "line": dots, "label": label})
    caption = (
        f"Each point is a case on {group.title}. Bars{' (on the front only)' if is_crowded else ''} are 95% intervals "
        f"of a score alone{' and the range of the timed rounds' if x != 'tpf' else ''}; differences between "
        "cases are known better, since they answer the same documents. "
        f"The dashed line is {panel.best.allowance} from the reference."
    )
    legend = {"font": {"size": 13}, "grouptitlefont": {"size": 13}, "itemsizing": "trace", "groupclick": "toggleitem"}
    axes = {"xaxis": axis_style(SPEEDS[x]), "yaxis": axis_style(panel.score_title)}
    # Inside the figure, so that it stays with a saved SVG.
    stamp = {"text": "Simulated", "xref": "paper", "yref": "paper", "x": 1, "y": 1, "showarrow": False}
    more = {"legend": legend, "shapes": shapes, "annotations": [stamp] if best["simulated"] else [], **axes}
    return Figure(f"score-{x}", caption, [trace for trace in data if trace["x"]], layout(460, showlegend=True, **more))


def _trace(panel: Panel, rows: Sequence[Row], x: str, **style: Any) -> Json:
    """Cases at one spot are one marker, which says how many it hides."""
    spots = defaultdict(list)
    for row in rows:
        if is_number(row[x]):
            spots[round(row[x], 4), round(in_points(row) or 0, 4)].append(row)
    hover = [
        f"{text(describe(own[0], panel.swept)).replace(', ', '<br>')}<br><b>{score:.2f} at {speed:.2f}</b> "
        + (own[0]["case_id"] or "")[:8]
        + (f" and {len(own) - 1:,} more" if len(own) > 1 else "")
        for (speed, score), own in spots.items()
    ]
    places = {"x": [speed for speed, _ in spots], "y": [score for _, score in spots]}
    return {**places, "mode": "markers", "hovertext": hover, "hoverinfo": "text", **style}


def _coloured(panel: Panel, group: Group, marker: Json) -> list[Json]:
    """The cases, coloured by the axis that moves the speed most."""
    marker = marker | {"line": {"color": "white", "width": 0.8 * (len(group.rows) <= _CROWD)}}
    if not panel.axes or (len(panel.axes[0].labels) > _MOST_COLOURS and not panel.axes[0].is_ordered):
        return [_trace(panel, group.rows, group.x, name="Cases", marker=marker | {"color": BLUE})]
    axis = panel.axes[0]
    count = len(axis.labels)
    colours = sample_colorscale("Viridis", np.linspace(0.05, 0.88, count)) if axis.is_ordered else qualitative.Safe * 2
    legend = {"legendgroup": "cases", "legendgrouptitle": {"text": text(axis.name)}, "legendrank": 1}
    named = {round(step) for step in np.linspace(0, count - 1, count if count <= _MOST_COLOURS else 6)}
    return [
        _trace(panel, [panel.group.rows[index] for index in np.flatnonzero(axis.levels == level)], group.x, **legend)
        | {"name": text(label), "marker": marker | {"color": colours[level]}, "showlegend": level in named}
        for level, label in enumerate(axis.labels)
    ]


def _intervals(group: Group, rows: Sequence[Row]) -> Json:
    x, style = group.x, {"color": "#c3c9d2", "thickness": 1, "width": 0}
    rows = list({(row[x], row["score"]): row for row in rows if is_number(row[x])}.values())
    ups, downs = ([abs((row.get(f"{x}_{end}") or row[x]) - row[x]) for row in rows] for end in ("max", "min"))
    return {
        **{"x": [row[x] for row in rows], "y": [in_points(row) for row in rows]},
        **{"mode": "markers", "marker": {"opacity": 0}, "hoverinfo": "skip", "showlegend": False},
        "error_y": {"array": [Z * (in_points(row, "score_stderr") or 0) for row in rows], **style},
        "error_x": {"array": ups, "arrayminus": downs, "visible": any(ups + downs), **style},
    }


def _published(panel: Panel, x: str) -> list[Json]:
    series = defaultdict(list)
    for point in panel.published:
        if x in point.speeds:
            series[point.series].append((point.speeds[x], point.score))
    return [
        {
            **{"x": [speed for speed, _ in own], "y": [score for _, score in own], "mode": "markers"},
            **{"name": text(name), "hovertext": text(name), "hoverinfo": "text+x+y"},
            **{"legendgroup": "published", "legendgrouptitle": {"text": "Published"}},
            "marker": {"symbol": _SYMBOLS[index % len(_SYMBOLS)], "size": 9, "color": qualitative.Dark2[index % 8]},
        }
        for index, (name, own) in enumerate(series.items())
    ]


def _measures(panel: Panel) -> list[tuple[str, str, Any]]:
    return [("score", panel.score_title, panel.scores), (panel.group.x, SPEEDS[panel.group.x], panel.speeds)]


def effect(panel: Panel, axes: Sequence[effects.Axis]) -> Figure:
    """A column for each axis, with the score above and the speed below."""
    data, styles = [], {}
    for row, ((_, title, values), colour) in enumerate(zip(_measures(panel), (BLUE, ACCENT), strict=True)):
        for column, axis in enumerate(axes):
            own = effects.by_level(axis, values)
            means = [float(each.mean()) for each in own]
            ups = [float(each.max()) - mean for each, mean in zip(own, means, strict=True)]
            downs = [mean - float(each.min()) for each, mean in zip(own, means, strict=True)]
            data.append(
                {
                    **{"y": means, "mode": "lines+markers" if axis.is_ordered else "markers"},
                    **{"hovertext": list(map(text, axis.labels)), "hoverinfo": "text+y"},
                    **{"xaxis": f"x{column + 1}", "yaxis": f"y{row + 1}", "marker": {"color": colour, "size": 8}},
                    "error_y": {"array": ups, "arrayminus": downs, "color": "#aab2be", "thickness": 1, "width": 3},
                }
            )
            styles[f"xaxis{column + 1}"] = _levels_style(axis) | {"range": [-0.5, len(own) - 0.5]}
        styles[f"yaxis{row + 1}"] = axis_style(title, hoverformat=".2f")
    grid = {"rows": 2, "columns": len(axes), "pattern": "coupled", "xgap": 0.12, "ygap": 0.12}
    caption = "The mean over the cases at each value, with bars from the lowest case to the highest."
    if not effects.is_full_grid(panel.axes):
        caption += " Some combinations have no finished case, so a mean also reflects which other settings it met."
    named = {name.replace("axis1", "axis"): style for name, style in styles.items()}
    return Figure("effects", caption, data, layout(500, grid=grid, **named))


def heat_maps(panel: Panel, across: effects.Axis, down: effects.Axis) -> list[Figure]:
    figures = []
    for (name, title, values), colours in zip(_measures(panel), ("Blues", "Oranges"), strict=True):
        means = effects.cell_means(across, down, values)
        digits = ".2f" if name == "tpf" else ".1f"
        trace = {
            **{"type": "heatmap", "z": means.round(4).tolist(), "xgap": 1, "ygap": 1, "hoverongaps": False},
            "colorscale": list(zip((0, 0.5, 1), sample_colorscale(colours, [0.08, 0.45, 0.85]), strict=True)),
            "colorbar": {
                "thickness": 12,
                "outlinewidth": 0,
                "title": {"text": text(title), "side": "right", "font": {"size": 14}},
            },
            **{"hoverinfo": "text+z", "zhoverformat": digits},
            "hovertext": [[text(f"{left} and {right}") for left in across.labels] for right in down.labels],
            **({"texttemplate": f"%{{z:{digits}}}", "textfont": {"size": 13}} if max(means.shape) <= 8 else {}),
        }
        bare = {"showline": False, "ticks": ""}
        styles = {"xaxis": _levels_style(across) | bare, "yaxis": _levels_style(down) | bare}
        caption = title + (", as the mean over the other axes." if len(panel.axes) > 2 else ".")
        figures.append(Figure(f"heat-{name}", caption, [trace], layout(min(460, 250 + 14 * len(means)), **styles)))
    return figures
