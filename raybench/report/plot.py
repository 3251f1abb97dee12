"""A figure for a paper, drawn with matplotlib. Shapes and dashes tell the curves apart, so it survives grey."""

import io
import logging
import math
import re
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from raybench.analysis.rows import CaseRow
from raybench.errors import ConfigError
from raybench.report.curves import Curve, Plot
from raybench.report.output import one_line, writing
from raybench.report.panels import Panel

COLUMN_INCHES, PAGE_INCHES = 3.3, 6.9
_NARROWEST_PANEL = 2.1
# With no date in it, the same data give the same file.
_FORMATS: dict[str, dict[str, Any]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#000000", "#cc79a7", "#b8860b", "#56b4e9")
_MARKERS = "os^vDPX<"
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (2, 2)), (0, (7, 1.5)))
_RING = {"linestyle": "none", "markerfacecolor": "none", "color": "black", "markeredgewidth": 0.8, "zorder": 4}
_STYLE: Any = {
    **{"font.size": 8, "axes.titlesize": 8, "legend.fontsize": 7, "xtick.labelsize": 7, "ytick.labelsize": 7},
    **{"axes.spines.top": False, "axes.spines.right": False, "axes.linewidth": 0.6, "axes.axisbelow": True},
    **{"axes.grid": True, "grid.color": "0.92", "grid.linewidth": 0.5, "axes.xmargin": 0.07, "axes.ymargin": 0.1},
    **{"lines.linewidth": 1.1, "lines.markersize": 3.6, "svg.hashsalt": "raybench", "svg.fonttype": "none"},
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    **{"text.parse_math": False, "text.usetex": False},  # a `$` in a label is a dollar
}
log = logging.getLogger(__name__)


def format_of(path: Path) -> str:
    form = path.suffix.lower().removeprefix(".")
    if form not in _FORMATS:
        raise ConfigError(f"--out {path}: the file's ending chooses the format. End it in .pdf, .svg or .png.")
    return form


def save(plot: Plot, path: Path, *, width: float | None, intervals: bool) -> None:
    form, drawn = format_of(path), io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        draw(plot, width, intervals).savefig(drawn, format=form, dpi=300, metadata=_FORMATS[form])
    with writing(path) as file:
        file.buffer.write(drawn.getvalue())
    _tell_plainly([str(each.message) for each in caught if each.category is UserWarning], form)


def _tell_plainly(complaints: list[str], form: str) -> None:
    """matplotlib warns of each missing glyph, each time that it lays the text out."""
    lacking: dict[str, None] = {}
    for complaint in dict.fromkeys(complaints):
        if glyph := re.match(r"Glyph (\d+)", complaint):
            lacking[chr(int(glyph[1]))] = None
        elif not complaint.startswith("Matplotlib currently does not support"):  # it follows one about a glyph
            log.warning(f"matplotlib says: {one_line(complaint)}")
    if lacking:
        outcome = "A viewer draws them in a font of its own" if form == "svg" else "They are drawn as boxes"
        log.warning(
            f"the figure's font lacks {' '.join(list(lacking)[:20])}. {outcome}. To choose another font, set "
            "font.family in a matplotlibrc file."
        )


def draw(plot: Plot, width: float | None, intervals: bool) -> Figure:
    count = len(plot.panels)
    width = width or (COLUMN_INCHES if count <= 2 else PAGE_INCHES)
    down = math.ceil(count / max(1, int(width / _NARROWEST_PANEL)))
    across = math.ceil(count / down)
    height = down * min(2.6, max(1.8, (0.68 if count == 1 else 0.55) * width / across))
    figure = Figure(figsize=(width, height), layout="constrained")
    theirs = list(dict.fromkeys(point.series for panel in plot.panels for point in panel.published))
    legend: dict[str, Line2D] = {}
    for index, (panel, curves) in enumerate(zip(plot.panels, plot.curves, strict=True)):
        axes = figure.add_subplot(down, across, index + 1)
        legend |= _curves(axes, panel, curves, plot.series, intervals)
        legend |= _published(axes, panel, theirs) | _marks(axes, panel)
        title = panel.title + (" (simulated)" if panel.is_simulated else "")
        axes.set_title(textwrap.fill(one_line(title), int(13 * width / across)))
        axes.set_ylabel(one_line(panel.score_title))
        if index + across >= count or plot.panels[index + across].group.x != panel.group.x:
            axes.set_xlabel(one_line(panel.speed_title))
    names = [name for name in dict.fromkeys([*plot.series, *legend]) if name in legend and name]
    labels = [textwrap.fill(one_line(name), int(13 * width)) for name in names]
    for columns in range(min(len(names), 6), 0, -1):
        # Given with its labels, since a legend that finds them itself skips one that begins with `_`.
        box = figure.legend(
            [legend[name] for name in names], labels, loc="outside lower center", ncols=columns, frameon=False
        )
        extent = box.get_window_extent().transformed(figure.dpi_scale_trans.inverted())
        if extent.width <= width or columns == 1:
            figure.set_figheight(height + extent.height)
            break
        box.remove()
    return figure


def _places(panel: Panel, rows: Sequence[CaseRow]) -> tuple[list[float], list[float]]:
    spots = list(map(panel.spot, rows))
    return [speed for speed, _ in spots], [score for _, score in spots]


def _curves(
    axes: Axes, panel: Panel, curves: dict[str, Curve], series: list[str], intervals: bool
) -> dict[str, Line2D]:
    lines = {}
    for name, curve in curves.items():
        index = series.index(name)
        style: Any = {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}
        axes.plot(*_places(panel, curve.beaten), linestyle="none", markersize=2, alpha=0.3, **style)
        if intervals and panel.group.y == "score":
            errors = list(map(panel.error_bar, curve.line))
            axes.errorbar(*_places(panel, curve.line), errors, fmt="none", color=style["color"], lw=0.6, alpha=0.45)
        (lines[name],) = axes.plot(*_places(panel, curve.line), linestyle=_DASHES[index % len(_DASHES)], **style)
    return lines


def _marks(axes: Axes, panel: Panel) -> dict[str, Line2D]:
    lines = {}
    ring: Any = _RING
    for baseline in panel.baselines:
        (lines[baseline.label],) = axes.plot(*_places(panel, [baseline.row]), marker="s", markersize=8, **ring)
    for advice in panel.answers:
        if advice.pick:
            (lines[advice.question],) = axes.plot(*_places(panel, [advice.pick.row]), marker="o", markersize=11, **ring)
    return lines


def _published(axes: Axes, panel: Panel, series: list[str]) -> dict[str, Line2D]:
    lines = {}
    for point in panel.published_levels:
        dashes: Any = _DASHES[(series.index(point.series) + 1) % len(_DASHES)]
        lines[f"{point.series} (published)"] = axes.axhline(point.score, color="0.45", lw=0.7, linestyle=dashes)
    for name, spots in panel.published_spots.items():
        marker = "*ph>d8x+"[series.index(name) % 8]
        style: Any = _RING | {"marker": marker, "markersize": 5.5, "color": "0.35"}
        (lines[f"{name} (published)"],) = axes.plot(*zip(*spots, strict=True), **style)
    return lines
