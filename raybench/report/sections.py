"""The report's sections. Each function gives the variables of the template of its name, or None to stay out."""

import difflib
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from datetime import datetime
from typing import Any

from raybench.analysis import costs
from raybench.analysis.documents import Row, describe, direction
from raybench.analysis.points import is_truncated
from raybench.report import figures, traces
from raybench.report.panels import SPEEDS, Panel, Report, in_points
from raybench.report.search_section import search_section

_AXES_IN_A_FIGURE = 4
_AXES_IN_HEAT_MAPS = 5
_FLIPS_SHOWN = 3
_FAILURES_SHOWN = 30
_VERDICTS_SHOWN = 200
_LONGEST_TEXT = 4000
Variables = dict[str, Any] | None


def answer(report: Report) -> Variables:
    return {"statuses": Counter(row["status"] for row in report.source.rows)}


def targets(report: Report) -> Variables:
    rows = sorted((row for row in report.source.rows if row.get("verdict")), key=lambda row: row["verdict"] != "fail")
    n_failed = sum(row["verdict"] == "fail" for row in rows)
    return {"rows": rows[:_VERDICTS_SHOWN], "total": len(rows), "n_failed": n_failed} if rows else None


def trade_off(report: Report) -> Variables:
    drawn = [[figures.trade_off(panel, x) for x in SPEEDS] for panel in report.panels]
    return {"drawn": drawn} if drawn else None


def effects(report: Report) -> Variables:
    def of(panel: Panel) -> list[figures.Figure]:
        starts = range(0, len(panel.axes), _AXES_IN_A_FIGURE)
        return [figures.effect(panel, panel.axes[start : start + _AXES_IN_A_FIGURE]) for start in starts]

    drawn = list(map(of, report.panels))
    return {"drawn": drawn} if any(drawn) else None


def heat_maps(report: Report) -> Variables:
    drawn = [
        {
            f"{across.name} and {down.name}": figures.heat_maps(panel, across, down)
            for across, down in itertools.combinations(panel.axes[:_AXES_IN_HEAT_MAPS], 2)
        }
        for panel in report.panels
    ]
    return {"drawn": drawn} if any(drawn) else None


def cases(report: Report) -> Variables:
    source = report.source
    notes = defaultdict(list)
    for panel in report.panels:
        named = {"best": [panel.best.row], "reference": [panel.best.reference], "front": panel.group.front()}
        for note, rows in named.items():
            for row in rows:
                notes[row["case_id"]].append(note)

    def note_of(row: Row) -> str:
        more = ["truncated" if is_truncated(row) else None, row["same_as"] and f"same as {row['same_as'][:8]}"]
        return ", ".join([*notes[row["case_id"]], *filter(None, [*more, row["pruned_reason"]])])

    def column(name: str, decimals: int | None = None) -> dict[str, Any]:
        return {"name": name, "decimals": decimals, "values": [row.get(name) for row in source.rows]}

    measured = {"tpf": 2, "output_tokens_per_s": 1, "ttft_p50_s": 3, "latency_p50_s": 3, "truncated": 2, "n_docs": 0}
    columns = [
        column("case_id") | {"name": "case", "values": [row["case_id"][:8] for row in source.rows]},
        *([column("task")] if len({row["task"] for row in source.rows}) > 1 else []),
        *(column(name) for name in source.swept if name != "dataset_name"),
        column("status"),
        {"name": "score", "decimals": 2, "values": [in_points(row) for row in source.rows]},
        {"name": "± stderr", "decimals": 2, "values": [in_points(row, "score_stderr") for row in source.rows]},
        *(column(name, decimals) for name, decimals in measured.items() if source.first_of([name])),
        {"name": "notes", "decimals": None, "values": list(map(note_of, source.rows))},
    ]
    return {"columns": columns} if source.rows else None


def failures(report: Report) -> Variables:
    by_cause = defaultdict(list)
    for row in report.source.rows:
        if row["error"]:
            by_cause[(row.get("error_cause") or row["error"].partition("\n")[0])[:300]].append(row)
    causes = sorted(by_cause.items(), key=lambda item: -len(item[1]))
    return {"causes": causes[:_FAILURES_SHOWN], "more": len(causes[_FAILURES_SHOWN:]), "longest": _LONGEST_TEXT}


def flips(report: Report) -> Variables:
    """The best case against the reference. Where that is the reference, the fastest shows what speed would cost."""
    pairs = {}
    for index, panel in enumerate(report.panels):
        other = panel.group.front()[-1] if panel.best.is_reference else panel.best.row
        if other is not panel.best.reference and not other["members"]:
            pairs[index] = panel.best.reference, other
    if not pairs:
        return None
    answers: dict[str, dict[int, Row]] = defaultdict(dict)
    columns = ["case_id", "doc_id", "repeat", "text", "score", "nfe"]
    for batch in report.results.sample_pieces(
        case_ids=[row["case_id"] for pair in pairs.values() for row in pair], columns=columns
    ):
        for sample in batch.to_pylist():
            if sample["repeat"] == 0 and sample["score"] is not None:
                answers[sample["case_id"]][sample["doc_id"]] = sample
    return {"pairs": {index: _flips(report, *pair, answers) for index, pair in pairs.items()}}


def _flips(report: Report, reference: Row, other: Row, answers: dict[str, dict[int, Row]]) -> dict[str, Any]:
    assert report.source.documents is not None
    was, now = (report.source.documents.set_of(row) for row in (reference, other))
    old_id = dict(zip(was.keys.tolist(), was.doc_ids.tolist(), strict=True))
    changes = []
    for key, doc_id in zip(now.keys.tolist(), now.doc_ids.tolist(), strict=True):
        before, after = answers[reference["case_id"]].get(old_id[key]), answers[other["case_id"]].get(doc_id)
        if before and after and before["score"] != after["score"]:
            changes.append(((after["score"] - before["score"]) * direction(other), doc_id, before, after))
    changes.sort(key=lambda change: (-abs(change[0]), change[1]))
    lost, gained = [c for c in changes if c[0] < 0], [c for c in changes if c[0] > 0]
    documents = report.results.documents(other["documents_key"]).to_pylist()
    document_of = {row["doc_id"]: row for row in reversed(documents)}
    chosen = [*lost[:_FLIPS_SHOWN], *gained[:_FLIPS_SHOWN]]
    pairs = [(before["doc_id"], after["doc_id"]) for _, _, before, after in chosen]
    drawn = traces.drawn(report.results, (reference, other), pairs)
    shown = [
        {
            "is_lost": gain < 0,
            "doc_id": doc_id,
            "prompt": document_of[doc_id]["prompt"][-_LONGEST_TEXT:],
            "target": document_of[doc_id]["target"][:_LONGEST_TEXT],
            "sides": list(zip((before, after), _marked(before["text"], after["text"]), strict=True)),
            "trace": trace,
        }
        for (gain, doc_id, before, after), trace in zip(chosen, drawn, strict=True)
    ]
    name = describe(other, report.source.swept) or other["case_id"]
    return {"name": name, "lost": [c[1] for c in lost], "gained": [c[1] for c in gained], "shown": shown}


def _marked(*texts: str) -> tuple[list[tuple[str, bool]], ...]:
    """Each of two texts in pieces, with whether the other lacks that piece."""
    half = _LONGEST_TEXT // 2
    cut = (text if len(text) <= _LONGEST_TEXT else f"{text[:half]} […] {text[-half:]}" for text in texts)
    old, new = (re.findall(r"\w+\s*|\W\s*", text) for text in cut)
    steps = difflib.SequenceMatcher(None, old, new).get_opcodes()
    return (
        [("".join(old[start:end]), kind != "equal") for kind, start, end, _, _ in steps if end > start],
        [("".join(new[start:end]), kind != "equal") for kind, _, _, start, end in steps if end > start],
    )


def cost(report: Report) -> Variables:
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


SECTIONS: dict[str, Callable[[Report], Variables]] = {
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
