"""The report: one HTML file with all that it needs inside."""

from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from raybench.analysis.answers import Goal, timing_command
from raybench.analysis.labels import short_names
from raybench.analysis.query import Query
from raybench.analysis.rows import CaseRow, describe
from raybench.analysis.timings import measure_in_words
from raybench.report.contents import gather
from raybench.report.panels import in_points, speed_title
from raybench.report.rows import strict_json
from raybench.report.sections import SECTIONS
from raybench.store.results import Results


def _script_json(value: Any) -> Markup:
    # With no "<" left, no text can close the script element that holds it.
    return Markup(strict_json(value).replace("<", "\\u003c"))


def _duration(seconds: float) -> str:
    return next(
        f"{seconds / size:,.1f} {unit}"
        for size, unit in ((3600, "h"), (60, "min"), (1, "s"))
        if size <= max(1, seconds)
    )


def render(results: Results, *, within: float | None = None, safe: bool = True, published: Sequence[str] = ()) -> str:
    """`within` is by default what the sweep's search asked for, or else 1."""
    if within is None:
        within = results.record().get("search", {}).get("within")
    goal = Goal(1.0 if within is None else within, safe=safe)
    report = gather(results, goal, published)
    swept = report.source.swept
    short = {name: short_names(name, (row[name] for row in report.source.rows)) for name in swept}

    def described(row: CaseRow) -> str:
        return (
            describe(
                {
                    **row,
                    **{name: short[name].get(row[name], row[name]) for name in swept if isinstance(row[name], str)},
                },
                swept,
            )
            or row.place
        )

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("raybench.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"json": _script_json, "duration": _duration, "number": "{:,}".format, "points": in_points}
    environment.globals |= {"panels": report.panels, "describe": described, "speed_title": speed_title}
    command = timing_command(results.files.label, results.asked_for, Query(), goal)
    environment.globals |= {"measure": measure_in_words, "timing_command": command}
    sections = [
        (section.__name__, title, Markup(environment.get_template(f"{section.__name__}.html").render(variables)))
        for title, section in SECTIONS.items()
        if (variables := section(report)) is not None
    ]
    rows = report.source.rows
    sweep_ids = {row["sweep"] for row in rows}
    assets = resources.files("raybench.report") / "templates"
    return environment.get_template("page.html").render(
        name=", ".join(dict.fromkeys(s["name"] for s in results.sweeps() if s["id"] in sweep_ids)) or "Sweep",
        facts={name: list(dict.fromkeys(row[name] for row in rows)) for name in ("model_path", "backend", "task")},
        n_cases=len(rows),
        is_simulated=any(row["simulated"] for row in rows),
        written_at=datetime.now(UTC),
        sections=sections,
        style=Markup((assets / "report.css").read_text(encoding="utf-8")),
        scripts=[Markup(get_plotlyjs()), Markup((assets / "report.js").read_text(encoding="utf-8"))],
    )
