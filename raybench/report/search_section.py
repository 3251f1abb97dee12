"""The report's section on a search: its answer, its history, and what it saved."""

from typing import Any

from raybench.analysis.labels import some
from raybench.analysis.rows import CaseRow
from raybench.report import figures
from raybench.report.contents import Contents
from raybench.report.figures import ACCENT, BLUE, Figure


def search_section(report: Contents) -> dict[str, Any] | None:
    found = report.results.record().get("search")
    if found is None or len({row["sweep"] for row in report.source.rows}) != 1:
        return None
    return {"found": found, "history": _history(found, report.source.rows) if found["history"] else None}


def _history(found: dict[str, Any], rows: list[CaseRow]) -> Figure:
    rounds = found["history"]
    cost = "forwards" if found["forwards"] else "samples"

    def trace(steps: list[dict[str, Any]], **style: Any) -> dict[str, Any]:
        hover = [
            figures.text(f"{step['racing']:,} in the race, leader: {step['leader'] or 'the front'}").replace(
                ", ", "<br>"
            )
            for step in steps
        ]
        places = {"x": [step[cost] for step in steps], "y": [step["racing"] for step in steps]}
        return {**places, "hovertext": hover, "hoverinfo": "text", **style}

    befores = [None, *(step["leader"] for step in rounds)]
    changes = [step for step, before in zip(rounds, befores, strict=False) if step["leader"] != before]
    data = [
        trace(rounds, name="Cases in the race", mode="lines", line={"color": BLUE, "width": 2, "shape": "hv"}),
        trace(changes, name="A new leader", mode="markers", marker={"color": ACCENT, "size": 9}),
    ]
    axes = {
        "xaxis": figures.axis_style(f"{cost.capitalize()} spent", rangemode="tozero"),
        "yaxis": figures.axis_style("Cases in the race", rangemode="tozero"),
    }
    caption = "After each round. The count rises when new cases are proposed, or a stopped one is in doubt again."
    title = f"Search on {some(list(dict.fromkeys(row['task'] for row in rows)))}"
    styles = figures.layout(360, title, is_simulated=any(row["simulated"] for row in rows), showlegend=True, **axes)
    return Figure("search", caption, [each for each in data if each["x"]], styles)
