"""The report's table of cases, as columns for the page's script."""

from collections import defaultdict
from typing import Any

from raybench.analysis.labels import short_names, spelt
from raybench.analysis.rows import CaseRow, cost_columns, in_effect, without_task
from raybench.report.contents import Contents
from raybench.report.panels import Panel, in_points

Column = dict[str, Any]


def cases(report: Contents) -> dict[str, Any] | None:
    rows = [*report.source.rows, *(row for panel in report.panels for row in panel.group.rows if row.tasks)]
    if not rows:
        return None
    return {"table": {"columns": _columns(report, rows), "panels": _panel_numbers(report.panels, rows)}}


def _columns(report: Contents, rows: list[CaseRow]) -> list[Column]:
    """What was measured comes first, so that it is in sight however many axes follow."""

    def stored(name: str, decimals: int | None = None) -> Column:
        return _column(name, [row.get(name) for row in rows], decimals)

    def measured(**decimals: int) -> list[Column]:
        return [stored(name, digits) for name, digits in decimals.items() if report.source.first_of([name])]

    unit = {"unit": "%"} if any(row["score_scale"] for row in rows) else {}
    return [
        stored("case_id") | {"name": "case", "shown": [row.place or "mean" for row in rows]},
        _column("score", [in_points(row) for row in rows], 2) | unit,
        _column("stderr", [in_points(row, "score_stderr") for row in rows], 2) | unit,
        *measured(tpf=2, **dict.fromkeys(cost_columns(rows), 1), **dict.fromkeys(report.source.clocks, 1)),
        _column("notes", _notes(report.panels, rows)),
        *([stored("task")] if len({row["task"] for row in rows}) > 1 else []),
        *(_setting(name, rows) for name in without_task(report.source.swept)),
        stored("status"),
        *measured(ttft_p50_s=3, latency_p50_s=3, truncated=2, n_docs=0),
    ]


def _column(name: str, values: list[Any], decimals: int | None = None) -> Column:
    return {"name": name, "decimals": decimals, "values": values}


def _setting(name: str, rows: list[CaseRow]) -> Column:
    values = [row[name] if in_effect(row, name) else None for row in rows]
    short = short_names(name, values)
    return _column(name, values) | {"shown": [None if value is None else short[spelt(value)] for value in values]}


def _notes(panels: list[Panel], rows: list[CaseRow]) -> list[str]:
    notes = defaultdict(list)
    for advice in (advice for panel in panels for advice in panel.answers):
        for label, pick in advice.labelled_picks():
            notes[id(pick.row)].append(label.lower())
    for baseline in (baseline for panel in panels for baseline in panel.baselines):
        for row in baseline.group.front():
            notes[id(row)].append("front")
        if not baseline.is_marked:
            notes[id(baseline.row)].append("best score")
    for row in rows:
        flags = {"reference": row.is_reference, "truncated": row.is_truncated}
        flags["score not in percent"] = row["score"] is not None and row["score_scale"] is None
        notes[id(row)] += [flag for flag, is_set in flags.items() if is_set]
        notes[id(row)] += filter(None, [row["same_as"] and f"same as {row['same_as'][:8]}", row["pruned_reason"]])
    return [", ".join(dict.fromkeys(notes[id(row)])) for row in rows]


def _panel_numbers(panels: list[Panel], rows: list[CaseRow]) -> list[list[int]]:
    """The panels under which each row is listed. A case that is not finished goes with those of its task."""
    ranked_in = {id(row): [number] for number, panel in enumerate(panels) for row in panel.group.rows}

    def fits(row: CaseRow, panel: Panel) -> bool:
        return all(row.get(name) == value for name, value in panel.group.labels.items() if name != "n_docs")

    return [ranked_in.get(id(row)) or [n for n, panel in enumerate(panels) if fits(row, panel)] for row in rows]
