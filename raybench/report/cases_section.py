"""The report's table of cases, as columns for the page's script."""

from collections import defaultdict
from typing import Any

from raybench.analysis.documents import Row, in_effect, tasks_of
from raybench.analysis.labels import short_names, spelt
from raybench.analysis.points import is_truncated
from raybench.report.panels import Report, in_points


def cases(report: Report) -> dict[str, Any] | None:
    source = report.source
    rows = [*source.rows, *(row for panel in report.panels for row in panel.group.rows if tasks_of(row))]
    notes = defaultdict(list)
    panel_of: dict[int, list[int]] = {}
    for index, panel in enumerate(report.panels):
        panel_of |= {id(row): [index] for row in panel.group.rows}
        for answer in panel.answers:
            notes[id(answer.row)].append("best")
            for row in answer.group.front():
                notes[id(row)].append("front")
            if not answer.baseline.is_marked:
                notes[id(answer.reference)].append("best score")

    def panels_of(row: Row) -> list[int]:
        """A case that is not finished goes with the panels of its task."""
        labels = enumerate(panel.group.labels for panel in report.panels)
        own = (index for index, wanted in labels if all(row.get(n) == v for n, v in wanted.items() if n != "n_docs"))
        return panel_of.get(id(row)) or list(own)

    def note_of(row: Row) -> str:
        flags = ["reference" if row["reference"] else None, "truncated" if is_truncated(row) else None]
        more = [row["same_as"] and f"same as {row['same_as'][:8]}", row["pruned_reason"]]
        return ", ".join(filter(None, [*notes[id(row)], *flags, *more]))

    def column(name: str, decimals: int | None = None, values: list[Any] | None = None) -> dict[str, Any]:
        return {"name": name, "decimals": decimals, "values": values or [row.get(name) for row in rows]}

    def setting(name: str) -> dict[str, Any]:
        values = [row[name] if in_effect(row, name) else None for row in rows]
        short = short_names(name, values)
        shown = [value if value is None else short[spelt(value)] for value in values]
        return column(name, values=values) | {"shown": shown}

    def measured(**decimals: int) -> list[dict[str, Any]]:
        return [column(name, digits) for name, digits in decimals.items() if source.first_of([name])]

    # What was measured comes first, so that it is in sight however many axes follow.
    columns = [
        column("case_id") | {"name": "case", "shown": [(row["case_id"] or "mean")[:8] for row in rows]},
        column("score", 2, [in_points(row) for row in rows]),
        column("± stderr", 2, [in_points(row, "score_stderr") for row in rows]),
        *measured(tpf=2, output_tokens_per_s=1),
        column("notes", values=list(map(note_of, rows))),
        *([column("task")] if len({row["task"] for row in rows}) > 1 else []),
        *(setting(name) for name in source.swept if name != "dataset_name"),
        column("status"),
        *measured(ttft_p50_s=3, latency_p50_s=3, truncated=2, n_docs=0),
    ]
    return {"table": {"columns": columns, "panels": list(map(panels_of, rows))}} if rows else None
