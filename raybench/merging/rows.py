"""Bringing the sources' rows into line with the samples and scores that the merged store keeps."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybench.config import targets
from raybench.config.settings import Settings
from raybench.merging.choice import Choice
from raybench.merging.holdings import Held
from raybench.merging.keys import Keys
from raybench.merging.metrics import Metrics, metric_columns
from raybench.merging.source import Row, Source
from raybench.records import TRUNCATIONS
from raybench.runner import columns
from raybench.store.index import DocumentKeys

NOT_AGGREGATED = "its score over the merged samples is not known yet. Run or rescore its sweep on this store."
_NO_SCORE = {"status": "partial", "error": NOT_AGGREGATED, "error_cause": NOT_AGGREGATED}


class Rows:
    def __init__(self, sources: Sequence[Source], keys: Keys, choice: Choice) -> None:
        self._sources, self._keys, self._choice = sources, keys, choice
        self._timing_names = {name for each in sources for text in each.timings.values() for name in json.loads(text)}
        self._metrics: dict[str, Metrics] = {}
        self._of_documents: dict[str, list[tuple[Source, Row]]] = defaultdict(list)
        self._groups: dict[str, Row] = {}
        """The sources' rows of groups, by what their members scored."""
        for source in sources:
            for sweep in source.sweeps:
                for group, members in _groups(sweep.rows):
                    if group["n_docs"] == sum(member["n_docs"] for member in members):
                        self._groups[_scored(group, members)] = group
                for row in sweep.rows:
                    self._of_documents[row["documents_key"]].append((source, row))

    def documents(self, key: str) -> DocumentKeys | None:
        return next(filter(None, (source.documents(key) for source in self._sources)), None)

    def case(self, source: Source, row: Row) -> Row:
        """A row of a source, as the merged store has it."""
        if row["generation_key"] is None:
            return row
        key = self._keys.of_row(source, row["generation_key"])
        moved = row | {"generation_key": key}
        documents = self.documents(row["documents_key"])
        if documents is None:
            return moved
        own, kept = source.holdings.of(row["generation_key"], documents), self._choice.holdings.of(key, documents)
        if kept.n_docs < row["n_docs"] and own.n_docs < row["n_docs"]:
            source.note_loss(f"{source.files.label} has lost samples or scores that its cases count.")
        if own == kept and own.n_docs == row["n_docs"]:
            return moved
        moved |= dict.fromkeys([*metric_columns(row).keys() - {"score_scale"}, *(self._timing_names & row.keys())])
        moved |= _origins(kept) | _totals(kept, documents) | _progress(row, kept, documents)
        moved |= json.loads(self._choice.timings.get(key, "{}"))
        if kept.n_docs:
            moved |= self._metrics_on(row["documents_key"], documents).of(kept) or _NO_SCORE
        return moved

    def _metrics_on(self, documents_key: str, documents: DocumentKeys) -> Metrics:
        if documents_key not in self._metrics:
            self._metrics[documents_key] = metrics = Metrics()
            for source, row in self._of_documents[documents_key]:
                held = source.holdings.of(row["generation_key"], documents)
                if held.n_docs == row["n_docs"]:
                    metrics.learn(row, held)
        return self._metrics[documents_key]

    def with_groups_and_verdicts(self, rows: list[Row]) -> list[Row]:
        """`rows` are all those of one sweep, after `case`."""
        groups = {group["case_id"]: self._group(group, members) for group, members in _groups(rows)}
        in_groups = {member for group in groups.values() for member in group["members"]}
        return [_judged(groups.get(row["case_id"], row), is_member=row["case_id"] in in_groups) for row in rows]

    def _group(self, group: Row, members: list[Row]) -> Row:
        example = self._groups.get(_scored(group, members))
        row = group | columns.group_columns(members)
        row |= dict.fromkeys([*metric_columns(group).keys() - {"score_scale"}, "error", "error_cause"])
        if example is not None:
            failure = {"status": example["status"], "error": example["error"]} if example["error"] else {}
            return row | metric_columns(example) | failure
        return row | _NO_SCORE if row["status"] == "done" else row


def _groups(rows: list[Row]) -> Iterator[tuple[Row, list[Row]]]:
    by_id = {row["case_id"]: row for row in rows}
    for row in rows:
        if row["members"] and by_id.keys() >= set(row["members"]):
            yield row, [by_id[case_id] for case_id in row["members"]]


def _scored(group: Row, members: list[Row]) -> str:
    scores = [sorted(item for item in metric_columns(member).items() if item[1] is not None) for member in members]
    return repr([group["case_id"], [member["n_docs"] for member in members], scores])


def _progress(row: Row, kept: Held, documents: DocumentKeys) -> Row:
    places = np.flatnonzero(pc.is_valid(kept.samples["error"]).to_numpy(zero_copy_only=False))
    spoilt = np.searchsorted(documents.firsts, places, side="right") - 1
    errors = {int(index): kept.samples["error"][place].as_py() for index, place in zip(spoilt, places, strict=True)}
    errors |= {index: error for index, error in enumerate(kept.scores["error"].to_pylist()) if error}
    counts: Row = {"n_docs": kept.n_docs, "n_errors": len(errors)}
    if kept.n_docs == row["n_docs_total"]:
        return counts | {"status": "done", "error": None, "error_cause": None, "pruned_reason": None}
    if row["status"] == "failed" and kept.n_docs <= row["n_docs"]:
        return counts
    counts |= {"status": "pruned" if row["status"] == "pruned" else "partial"}
    if not errors:
        return counts | {"error": None, "error_cause": None}
    first = min(errors)
    failure = columns.failure_columns(errors[first])
    named = f"document {documents.doc_ids[first]}" + (f" and {len(errors) - 1} more" if len(errors) > 1 else "")
    return counts | failure | {"error": f"{named}: {failure['error']}"}


def _origins(kept: Held) -> Row:
    answers = kept.samples.filter(pc.and_(pc.is_valid(kept.samples["run_id"]), pc.is_null(kept.samples["error"])))
    places = answers.group_by(["node", "device_ids"]).aggregate([]).to_pylist()
    return {
        "devices": sorted(":".join(filter(None, place.values())) for place in places),
        "device_model": ", ".join(sorted(filter(None, answers["device_model"].unique().to_pylist()))) or None,
        "first_sample_at": pc.min(answers["created_at"]).as_py(),
        "last_sample_at": pc.max(answers["created_at"]).as_py(),
    }


def _totals(kept: Held, documents: DocumentKeys) -> Row:
    """As a run counts them: over the scored documents, and null where any sample does not tell."""
    is_scored = pc.is_valid(kept.scores["numbers"]).to_numpy(zero_copy_only=False)
    samples = kept.samples.filter(np.repeat(is_scored, np.diff([*documents.firsts, len(kept.samples)])))
    sums = {name: pc.sum(samples[name], skip_nulls=False).as_py() for name in ("input_tokens", "output_tokens", "nfe")}
    decoding = samples.filter(pc.not_equal(samples["decode_nfe"], 0), null_selection_behavior="emit_null")
    each = pc.divide(decoding["decode_tokens"].cast(pa.float64()), decoding["decode_nfe"])
    is_cut = pc.is_in(samples["finish_reason"], pa.array(sorted(TRUNCATIONS)))
    return {
        **sums,
        "tpf": sums["output_tokens"] / sums["nfe"] if sums["output_tokens"] is not None and sums["nfe"] else None,
        "tpf_mean": pc.mean(each, skip_nulls=False).as_py(),
        "truncated": None if samples["finish_reason"].null_count else pc.mean(is_cut).as_py(),
        "n_unextracted": pc.sum(pc.not_equal(kept.scores["unextracted"], "")).as_py(),
    }


def _judged(row: Row, *, is_member: bool) -> Row:
    """A run gives no verdict on a case that it has not finished with, nor on a score whose target is its group's."""
    settings = Settings(json.loads(row["config"]))
    if not targets.is_judged(settings):
        return row
    is_due = row["status"] == "done" and (targets.is_performance(settings) or not is_member)
    if row["verdict"] is None and not is_due:
        return row
    passed, note = targets.judge(settings, row)
    is_same = (row["verdict_note"] or "").startswith(note)
    return row if is_same else row | {"verdict": "pass" if passed else "fail", "verdict_note": note}
