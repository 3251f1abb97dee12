"""Bringing the sources' rows into line with the samples and scores that the merged store keeps."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence

from raybench.config import targets
from raybench.config.settings import Settings
from raybench.merging.choice import Precedence
from raybench.merging.held import Held
from raybench.merging.keys import Keys
from raybench.merging.metrics import Metrics, metric_columns
from raybench.merging.source import SourceStore
from raybench.store.columns import Row
from raybench.store.holdings import DocumentKeys
from raybench.store.rows import case_row, failure_columns, group_row, verdict_columns

NOT_AGGREGATED = "its score over the merged samples is not known yet. Run or rescore its sweep on this store."
_NO_SCORE = {"status": "partial", **failure_columns(NOT_AGGREGATED)}


class MergedRows:
    def __init__(self, sources: Sequence[SourceStore], keys: Keys, choice: Precedence) -> None:
        self._sources, self._keys, self._choice = sources, keys, choice
        self._timing_names = {name for each in sources for text in each.timings.values() for name in json.loads(text)}
        self._metrics: dict[str, Metrics] = {}
        self._of_documents: dict[str, list[tuple[SourceStore, Row]]] = defaultdict(list)
        self._groups: dict[str, Row] = {}
        """The sources' rows of groups, by what their members scored."""
        for source in sources:
            for sweep in source.sweeps:
                for group, members in _groups(sweep.rows):
                    if group["n_docs"] == sum(member["n_docs"] for member in members):
                        self._groups[_scored(group, members)] = group
                for row in sweep.rows:
                    self._of_documents[row["documents_key"]].append((source, row))

    def case(self, source: SourceStore, row: Row) -> Row:
        """A row of a source, as the merged store has it."""
        if row["generation_key"] is None:
            return row
        key = self._keys.of_row(source, row["generation_key"])
        moved = row | {"generation_key": key}
        documents = next(filter(None, (each.documents(row["documents_key"]) for each in self._sources)), None)
        if documents is None:
            return moved
        had = Held.of(source.holdings, source.scores, row["generation_key"], documents)
        kept = Held.of(self._choice.holdings, self._choice.scores, key, documents)
        if kept.n_docs < row["n_docs"] and had.n_docs < row["n_docs"]:
            source.note_loss(f"{source.files.label} has lost samples or scores that its cases count.")
        if had == kept and had.n_docs == row["n_docs"]:
            return moved
        # A case that failed as a whole stays failed, unless another store adds to it.
        has_failed = row["status"] == "failed" and row["n_errors"] < row["n_docs_total"]
        tally = kept.tally(
            documents,
            failure=row["error"] if has_failed and kept.n_docs <= row["n_docs"] else None,
            pruned=row["pruned_reason"],
            timing=json.loads(self._choice.timings.get(key, "{}")),
        )
        moved |= _without_scores(row) | dict.fromkeys(self._timing_names & row.keys()) | case_row(tally)
        if kept.n_docs:
            moved |= self._metrics_on(row["documents_key"], documents).of(kept) or _NO_SCORE
        return moved

    def _metrics_on(self, documents_key: str, documents: DocumentKeys) -> Metrics:
        if documents_key not in self._metrics:
            self._metrics[documents_key] = metrics = Metrics()
            for source, row in self._of_documents[documents_key]:
                held = Held.of(source.holdings, source.scores, row["generation_key"], documents)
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
        row = group | group_row(members) | _without_scores(group) | failure_columns(None)
        if example is not None:
            failure = {"status": example["status"], "error": example["error"]} if example["error"] else {}
            return row | metric_columns(example) | failure
        return row | _NO_SCORE if row["status"] == "done" else row


def _without_scores(row: Row) -> Row:
    return dict.fromkeys(metric_columns(row).keys() - {"score_scale"})


def _groups(rows: list[Row]) -> Iterator[tuple[Row, list[Row]]]:
    by_id = {row["case_id"]: row for row in rows}
    for row in rows:
        if row["members"] and by_id.keys() >= set(row["members"]):
            yield row, [by_id[case_id] for case_id in row["members"]]


def _scored(group: Row, members: list[Row]) -> str:
    scores = [sorted(item for item in metric_columns(member).items() if item[1] is not None) for member in members]
    return repr([group["case_id"], [member["n_docs"] for member in members], scores])


def _judged(row: Row, *, is_member: bool) -> Row:
    """A run gives no verdict on a case that it has not finished with, nor on a score whose target is its group's."""
    settings = Settings(json.loads(row["config"]))
    is_due = row["status"] == "done" and (targets.is_performance(settings) or not is_member)
    if not targets.is_judged(settings) or (row["verdict"] is None and not is_due):
        return row
    verdict = verdict_columns(settings, row)
    return row if (row["verdict_note"] or "").startswith(verdict["verdict_note"]) else row | verdict
