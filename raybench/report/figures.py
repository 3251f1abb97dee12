"""Figures as Plotly's plain JSON. The page draws each one, and saves it as SVG."""

import html
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from plotly.colors import sample_colorscale

from raybench.analysis import effects
from raybench.report.panels import Panel

INK, MUTED, RULE, BLUE, ACCENT = "#1c2430", "#66707e", "#e6e9ee", "#2a5d9f", "#c8442a"
_TICK_CHARACTERS = 44
Json = dict[str, Any]


@dataclass(frozen=True)
class Figure:
    name: str
    """That of its SVG file."""
    caption: str
    data: list[Json]
    layout: Json


def file_name(*parts: str) -> str:
    """From all that tells a figure from the others, so that none is saved over another."""
    return re.sub(r"[^\w.=]+", "-", " ".join(parts))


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


def layout(height: int, title: str, *, is_simulated: bool, **more: Any) -> Json:
    """The title is inside the figure, so that it stays with a saved SVG."""
    stamped = text(title)
    stamped = f"<b>Simulated</b> · {stamped}" if is_simulated else stamped
    return {
        "title": {
            "text": stamped,
            "x": 0,
            "xref": "container",
            "y": 1,
            "yanchor": "top",
            "pad": {"t": 8, "l": 4},
            "font": {"size": 14},
        },
        "height": height,
        "font": {"family": "Helvetica, Arial, sans-serif", "size": 14, "color": INK},
        "margin": {"l": 64, "r": 16, "t": 40, "b": 52},
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "white", "align": "left", "font": {"color": INK}},
        "showlegend": False,
        **more,
    }


def _levels_style(axis: effects.Factor) -> Json:
    labels = [text(label if len(label) <= 24 else "…" + label[-23:]) for label in axis.labels]
    step = math.ceil(sum(len(label) + 2 for label in labels) / _TICK_CHARACTERS) if axis.is_ordered else 1
    return axis_style(axis.name, tickvals=list(range(0, len(labels), step)), ticktext=labels[::step], showgrid=False)


def _related_title(panel: Panel) -> str:
    return panel.title if len(panel.related) == len(panel.group.rows) else panel.task


def _measures(panel: Panel) -> list[tuple[str, str, Any]]:
    return [("score", panel.score_title, panel.scores), (panel.group.x, panel.speed_title, panel.speeds)]


def effect(panel: Panel, axes: Sequence[effects.Factor]) -> Figure:
    """A column for each axis, with the score above and the speed below."""
    data, styles = [], {}
    for row, ((_, title, values), colour) in enumerate(zip(_measures(panel), (BLUE, ACCENT), strict=True)):
        for column, axis in enumerate(axes):
            levels = effects.by_level(axis, values)
            means = [float(each.mean()) for each in levels]
            ups = [float(each.max()) - mean for each, mean in zip(levels, means, strict=True)]
            downs = [mean - float(each.min()) for each, mean in zip(levels, means, strict=True)]
            data.append(
                {
                    **{"y": means, "mode": "lines+markers" if axis.is_ordered else "markers"},
                    **{"hovertext": list(map(text, axis.labels)), "hoverinfo": "text+y"},
                    **{"xaxis": f"x{column + 1}", "yaxis": f"y{row + 1}", "marker": {"color": colour, "size": 8}},
                    "error_y": {"array": ups, "arrayminus": downs, "color": "#aab2be", "thickness": 1, "width": 3},
                }
            )
            styles[f"xaxis{column + 1}"] = _levels_style(axis) | {"range": [-0.5, len(levels) - 0.5]}
        styles[f"yaxis{row + 1}"] = axis_style(title, hoverformat=".2f")
    grid = {"rows": 2, "columns": len(axes), "pattern": "coupled", "xgap": 0.12, "ygap": 0.12}
    caption = "The mean over the cases at each value, with bars from the lowest case to the highest."
    if not effects.is_full_grid(panel.axes):
        caption += " Some combinations have no finished case, so a mean also reflects which other settings it met."
    if len(panel.related) > len(panel.group.rows):
        caption += " Cases that were asked different questions of this task are all counted."
    named = {name.replace("axis1", "axis"): style for name, style in styles.items()}
    return Figure(
        file_name("effects", panel.title, *(axis.name for axis in axes)),
        caption,
        data,
        layout(520, _related_title(panel), is_simulated=panel.is_simulated, grid=grid, **named),
    )


def heat_maps(panel: Panel, across: effects.Factor, down: effects.Factor) -> list[Figure]:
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
        figures.append(
            Figure(
                file_name("heat", name, panel.title, across.name, down.name),
                caption,
                [trace],
                layout(
                    min(480, 270 + 14 * len(means)), _related_title(panel), is_simulated=panel.is_simulated, **styles
                ),
            )
        )
    return figures
