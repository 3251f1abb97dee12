"""The report's sections. Each function gives the variables of the template of its name, or None to stay out."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from datetime import datetime
from typing import Any

from raybench.analysis import costs
from raybench.report import figures
from raybench.report import trade_off as trade_offs
from raybench.report.cases_section import cases
from raybench.report.contents import Contents
from raybench.report.flips_section import LONGEST_TEXT, flips
from raybench.report.panels import Panel
from raybench.report.search_section import search_section

_AXES_IN_A_FIGURE = 4
_AXES_IN_HEAT_MAPS = 5
_FAILURES_SHOWN = 30
_VERDICTS_SHOWN = 200
Variables = dict[str, Any] | None


def answer(report: Contents) -> Variables:
    return {"statuses": Counter(row["status"] for row in report.source.rows)}


def targets(report: Contents) -> Variables:
    rows = sorted((row for row in report.source.rows if row.get("verdict")), key=lambda row: row["verdict"] != "fail")
    n_failed = sum(row["verdict"] == "fail" for row in rows)
    return {"rows": rows[:_VERDICTS_SHOWN], "total": len(rows), "n_failed": n_failed} if rows else None


def trade_off(report: Contents) -> Variables:
    speeds = [*report.source.clocks, "tpf"]
    drawn = [[trade_offs.trade_off(each) for each in map(panel.by_speed, speeds) if each] for panel in report.panels]
    return {"drawn": drawn} if drawn else None


def effects(report: Contents) -> Variables:
    def of(panel: Panel) -> list[figures.Figure]:
        starts = range(0, len(panel.axes), _AXES_IN_A_FIGURE)
        return [figures.effect(panel, panel.axes[start : start + _AXES_IN_A_FIGURE]) for start in starts]

    drawn = list(map(of, report.panels))
    return {"drawn": drawn} if any(drawn) else None


def heat_maps(report: Contents) -> Variables:
    drawn = [
        {
            f"{across.name} and {down.name}": figures.heat_maps(panel, across, down)
            for across, down in itertools.combinations(panel.axes[:_AXES_IN_HEAT_MAPS], 2)
        }
        for panel in report.panels
    ]
    return {"drawn": drawn} if any(drawn) else None


def failures(report: Contents) -> Variables:
    by_cause = defaultdict(list)
    for row in report.source.rows:
        if row["error"]:
            by_cause[(row.get("error_cause") or row["error"].partition("\n")[0])[:300]].append(row)
    causes = sorted(by_cause.items(), key=lambda item: -len(item[1]))
    return {"causes": causes[:_FAILURES_SHOWN], "more": len(causes[_FAILURES_SHOWN:]), "longest": LONGEST_TEXT}


def cost(report: Contents) -> Variables:
    runs = report.results.runs()
    for run in runs:
        start, end = (text and datetime.fromisoformat(text) for text in (run["started_at"], run["finished_at"]))
        run["wall_s"] = (end - start).total_seconds() if end else None
    ended = [run for run in runs if run["finished_at"]]
    counted = [run for run in ended if run["forwards_run"] is not None]
    rows = [row for row in report.source.rows if not row["members"]]
    return {
        "runs": runs,
        "is_open": len(ended) < len(runs),
        "total": {name: sum(run[name] for run in ended) for name in ("samples_generated", "engine_starts", "device_s")},
        "asked": sum(run["forwards_asked"] for run in counted),
        "ran": sum(run["forwards_run"] for run in counted),
        "rows": costs.rows_of(ended),
        "audits": costs.audits_in_words(ended),
        "n_cases": len(rows),
        "n_equivalent": sum(bool(row["same_as"]) for row in rows),
        "hardware": sorted({row["device_model"] for row in rows if row["device_model"]}),
        "versions": {name: version for run in runs for name, version in run["versions"].items()},
    }


SECTIONS: dict[str, Callable[[Contents], Variables]] = {
    "Answer": answer,
    "Targets": targets,
    "Search": search_section,
    "Score and speed": trade_off,
    "Effect of each axis": effects,
    "Heat maps": heat_maps,
    "Cases": cases,
    "Failures": failures,
    "Flipped samples": flips,
    "Cost": cost,
}
