"""Each case's score on each document, in a form that pairs across cases and stores."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from raybench.analysis import stats
from raybench.analysis.rows import CaseRow, MeanRow
from raybench.keys import int_key, text_key
from raybench.store.results import Results


@dataclass(frozen=True)
class DocumentSet:
    doc_ids: NDArray[np.int64]
    keys: NDArray[np.int64]
    """Of each document's content and target. Unlike `doc_key` it leaves the prompt out, which a model's chat
    template or the number of examples changes while the question stays the same."""
    content: str
    prompts: str
    scoring: str
    """Differs, for equal prompts, only if the scorer does."""


@dataclass(frozen=True)
class DocumentScores:
    keys: NDArray[np.int64]
    doc_ids: NDArray[np.int64]
    values: NDArray[np.float64]


@dataclass(frozen=True)
class Difference:
    """New against old, on the documents that both have a score for. Lost and gained ids are the new case's."""

    paired: stats.Paired
    lost: list[int]
    gained: list[int]


class DocumentReader:
    """The documents and scores of one store. What was read is kept."""

    def __init__(self, results: Results, rows: Iterable[CaseRow]) -> None:
        self._results = results
        self._rows = {row["case_id"]: row for row in rows}
        self._sets: dict[str, DocumentSet] = {}
        self._scores: dict[str, DocumentScores] = {}

    def set_of(self, row: CaseRow) -> DocumentSet:
        key = row["documents_key"]
        if key not in self._sets:
            table = self._results.documents(key)
            table = table.filter(pc.equal(table["repeat"], 0))
            seen: Counter[tuple[str, str]] = Counter()
            keys = []
            for content in zip(table["doc"].to_pylist(), table["target"].to_pylist(), strict=True):
                keys.append(int_key(row["task"], content, seen[content]))
                seen[content] += 1
            prompts, scoring = (text_key(sorted(table[name].to_pylist())) for name in ("doc_key", "document_salt"))
            ids = table["doc_id"].to_numpy()
            self._sets[key] = DocumentSet(ids, np.array(keys, np.int64), text_key(sorted(keys)), prompts, scoring)
        return self._sets[key]

    def members(self, row: CaseRow) -> list[CaseRow]:
        """The cases with samples that a row stands for: itself, unless it is a group or a mean."""
        return [self._rows[case_id] for case_id in row["members"] if case_id in self._rows] if row["members"] else [row]

    def runs(self, row: CaseRow) -> tuple[str, ...]:
        """Equal for equivalent rows, which have the very same samples."""
        return tuple(case["same_as"] or case["case_id"] for case in self.members(row))

    def exam(self, row: CaseRow) -> tuple[Any, ...]:
        """Equal for cases that were asked the same questions."""
        arguments = row.settings.family("task_args")
        contents = dict.fromkeys(self.set_of(member).content for member in self.members(row))
        return json.dumps(arguments, sort_keys=True), *contents

    def load(self, rows: Iterable[CaseRow]) -> None:
        """Read these rows' scores in one pass over the store."""
        wanted = {member["case_id"]: member for row in rows for member in self.members(row)}
        missing = [case_id for case_id in wanted if case_id not in self._scores]
        if not missing:
            return
        self._scores |= dict.fromkeys(
            missing, DocumentScores(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))
        )
        for batch in self._results.sample_batches(case_ids=missing, columns=["case_id", "doc_id", "repeat", "score"]):
            batch = batch.filter(pc.and_(pc.equal(batch["repeat"], 0), pc.is_finite(batch["score"])))
            doc_ids, values = batch["doc_id"].to_numpy(), batch["score"].to_numpy()
            runs = pc.run_end_encode(batch["case_id"].combine_chunks())
            start = 0
            for case_id, end in zip(runs.values.to_pylist(), runs.run_ends.to_pylist(), strict=True):
                documents = self.set_of(wanted[case_id])
                _, known, scored = np.intersect1d(documents.doc_ids, doc_ids[start:end], True, return_indices=True)
                self._scores[case_id] = DocumentScores(
                    documents.keys[known], documents.doc_ids[known], values[start + scored]
                )
                start = end

    def scores(self, row: CaseRow) -> DocumentScores | None:
        """Values whose mean is the row's score, or None where it is no such mean, as with BLEU."""
        self.load([row])
        members = row.parts if isinstance(row, MeanRow) else self.members(row)
        found = [
            self.scores(member) if isinstance(row, MeanRow) else self._scores[member["case_id"]] for member in members
        ]
        parts = [part for part in found if part is not None and len(part.values)]
        if not parts or len(parts) < len(members) or row["score"] is None:
            return None
        if isinstance(row, MeanRow) and not row.over_tasks:
            return _mean_by_document(parts)
        sizes = [len(part.values) for part in parts]
        # A group weighs its tasks by their size or equally, and only its score tells which.
        scales = [row.scale / member.scale for member in members]
        equally = [scale * sum(sizes) / len(sizes) / size for scale, size in zip(scales, sizes, strict=True)]
        for weights in [equally] if isinstance(row, MeanRow) else [scales, equally]:
            values = np.concatenate([part.values * weight for part, weight in zip(parts, weights, strict=True)])
            if row["status"] not in ("done", "cut short") or math.isclose(
                values.mean(), row["score"], rel_tol=1e-6, abs_tol=1e-9
            ):
                keys, doc_ids = zip(*((part.keys, part.doc_ids) for part in parts), strict=True)
                return DocumentScores(np.concatenate(keys), np.concatenate(doc_ids), values)
        return None

    def keys(self, row: CaseRow) -> NDArray[np.int64]:
        return np.concatenate([self.set_of(member).keys for member in self.members(row)])


def _mean_by_document(repeats: Sequence[DocumentScores]) -> DocumentScores:
    keys, doc_ids, values = map(np.concatenate, zip(*((r.keys, r.doc_ids, r.values) for r in repeats), strict=True))
    distinct, first, place, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    return DocumentScores(distinct, doc_ids[first], np.bincount(place, values) / counts)


def difference(old: DocumentScores | None, new: DocumentScores | None, row: CaseRow) -> Difference | None:
    """`row` tells the scale of the score, and which way is better."""
    if old is None or new is None:
        return None
    _, in_old, in_new = np.intersect1d(old.keys, new.keys, return_indices=True)
    if not len(in_old):
        return None
    before, after, doc_ids = old.values[in_old], new.values[in_new], new.doc_ids[in_new]
    gain = (after - before) * row.direction
    lost, gained = (sorted(doc_ids[chosen].tolist()) for chosen in (gain < 0, gain > 0))
    return Difference(stats.paired(before, after, scale=row.scale), lost, gained)
