"""The report's section on the documents that the answer gets right or wrong where the reference does not."""

import difflib
import re
import shlex
from collections import defaultdict
from typing import Any

from raybench.analysis.references import Baseline
from raybench.analysis.rows import CaseRow, Row, describe
from raybench.analysis.traces import spell_ids
from raybench.report import traces
from raybench.report.contents import Contents
from raybench.report.panels import Panel

LONGEST_TEXT = 4000
_SHOWN = 3
_MOST_MODELS = 4
Answers = dict[str, dict[int, Row]]


def flips(report: Contents) -> dict[str, Any] | None:
    """The answer against the reference. Where that is the reference, a faster case shows what speed would cost."""
    pairs: dict[int, list[tuple[Baseline, CaseRow]]] = defaultdict(list)
    for index, panel in enumerate(report.panels):
        for advice in panel.answers[:_MOST_MODELS]:
            answer = advice.pick if advice.pick and not advice.pick.is_reference else advice.measured
            other = answer.group.front()[-1] if answer.is_reference else answer.row
            is_shown = any(other is earlier for _, earlier in pairs.get(index, ()))
            if other is not answer.reference and not other["members"] and not is_shown:
                pairs[index].append((answer.baseline, other))
    if not pairs:
        return None
    answers: Answers = defaultdict(dict)
    case_ids = [
        row["case_id"] for of_panel in pairs.values() for baseline, other in of_panel for row in (baseline.row, other)
    ]
    columns = ["case_id", "doc_id", "repeat", "text", "score", "nfe", "target_ids"]
    for batch in report.results.sample_pieces(case_ids=case_ids, columns=columns):
        for sample in batch.to_pylist():
            if sample["repeat"] == 0 and sample["score"] is not None:
                answers[sample["case_id"]][sample["doc_id"]] = sample
    return {
        "pairs": {
            index: [
                _flips(report, report.panels[index], baseline.row, other, answers)
                | {"against": baseline.name, "side": baseline.label}
                for baseline, other in of_panel
            ]
            for index, of_panel in pairs.items()
        }
    }


def _flips(report: Contents, panel: Panel, reference: CaseRow, other: CaseRow, answers: Answers) -> dict[str, Any]:
    assert report.source.documents is not None
    was, now = (report.source.documents.set_of(row) for row in (reference, other))
    old_id = dict(zip(was.keys.tolist(), was.doc_ids.tolist(), strict=True))
    changes = []
    for key, doc_id in zip(now.keys.tolist(), now.doc_ids.tolist(), strict=True):
        before, after = answers[reference["case_id"]].get(old_id[key]), answers[other["case_id"]].get(doc_id)
        if before and after and before["score"] != after["score"]:
            changes.append(((after["score"] - before["score"]) * other.direction, doc_id, before, after))
    changes.sort(key=lambda change: (-abs(change[0]), change[1]))
    lost, gained = [c for c in changes if c[0] < 0], [c for c in changes if c[0] > 0]
    documents = report.results.documents(other["documents_key"]).to_pylist()
    document_of = {row["doc_id"]: row for row in reversed(documents)}
    chosen = [*lost[:_SHOWN], *gained[:_SHOWN]]
    pairs = [(before["doc_id"], after["doc_id"]) for _, _, before, after in chosen]
    drawn = traces.drawn(report.results, panel, (reference, other), pairs)
    shown = [
        {
            "is_lost": gain < 0,
            "doc_id": doc_id,
            "prompt": document_of[doc_id]["prompt"][-LONGEST_TEXT:],
            "target": document_of[doc_id]["target"][:LONGEST_TEXT],
            "hidden": spell_ids(other, after["target_ids"] or []),
            "sides": list(zip((before, after), _marked(before["text"], after["text"]), strict=True)),
            "trace": trace,
        }
        for (gain, doc_id, before, after), trace in zip(chosen, drawn, strict=True)
    ]
    store, first = report.results.files.label, changes[-1][1] if changes else 0
    reading = ["show", store, "--sweep", other["sweep"], "--samples", "--where", f"doc_id={first}"]
    tracing = ["trace", *(f"{store}@{row['case_id'][:8]}" for row in (reference, other)), "--doc", str(first)]
    return {
        "name": describe(other, report.source.swept) or other["case_id"],
        **{"lost": [c[1] for c in lost], "gained": [c[1] for c in gained], "shown": shown},
        "command": shlex.join(["raybench", *(tracing if any(drawn) else reading)]),
    }


def _marked(*texts: str) -> tuple[list[tuple[str, bool]], ...]:
    """Each of two texts in pieces, with whether the other lacks that piece."""
    half = LONGEST_TEXT // 2
    cut = (text if len(text) <= LONGEST_TEXT else f"{text[:half]} […] {text[-half:]}" for text in texts)
    old, new = (re.findall(r"\w+\s*|\W\s*", text) for text in cut)
    steps = difflib.SequenceMatcher(None, old, new).get_opcodes()
    return (
        [("".join(old[start:end]), kind != "equal") for kind, start, end, _, _ in steps if end > start],
        [("".join(new[start:end]), kind != "equal") for kind, _, _, start, end in steps if end > start],
    )
