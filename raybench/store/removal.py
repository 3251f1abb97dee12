"""Taking cases out of a store, with the samples and scores that no other case uses.

What is to go is first written to a journal. Every later step can be repeated, so whoever next holds the lock
finishes a removal that was cut short. Rows go before samples, so no reader misses what a row counts.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybench.store import case_table, holdings, parts, schema
from raybench.store.files import Files, to_bytes
from raybench.store.holdings import DocumentKeys, Holdings
from raybench.store.marker import Marker, read_marker
from raybench.store.reader import Numbers
from raybench.store.results import Results

JOURNAL = "removal.json"
Uses = dict[str, list[str]]
"""For each generation key, the keys of the documents that cases ask of it."""
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Journal:
    cases: dict[str, list[str]]
    """The ids to remove from each sweep."""
    ending: Uses
    """Those of the removed cases, with the keys of their samples that `--fresh` set aside."""
    staying: Uses


class Removal:
    """What removing these cases from the sweeps that `results` reads would do. Hold the lock while using it."""

    def __init__(self, results: Results, case_ids: Collection[str]) -> None:
        self._files = results.files
        self.label = results.files.label
        self._marker = _marker(self._files)
        cases: dict[str, list[str]] = {}
        ending: list[dict[str, Any]] = []
        staying: list[dict[str, Any]] = []
        for entry in results.sweeps():
            rows = results.cases_of(entry["id"]).select(["case_id", "members", "generation_key", "documents_key"])
            chosen = set(case_ids) if entry["id"] in results.sweep_ids else set()
            for row in rows.to_pylist():
                # A group's score is over its members, so it goes with any of them.
                goes = not chosen.isdisjoint([row["case_id"], *(row["members"] or ())])
                (ending if goes else staying).append(row)
                if goes:
                    cases.setdefault(entry["id"], []).append(row["case_id"])
        self.case_ids = {row["case_id"] for row in ending}
        self.in_other_sweeps = len(self.case_ids & {row["case_id"] for row in staying})
        samples = Holdings.read(self._files, log.warning)
        self._journal = Journal(cases, self._with_set_aside(_uses(ending), _uses(staying), samples), _uses(staying))
        unused = _Unused(self._files, self._journal, samples)
        self.samples = sum(map(len, unused.prompt_keys.values()))
        self.samples_kept = unused.kept

    def _with_set_aside(self, ending: Uses, staying: Uses, samples: Holdings) -> Uses:
        made_of = self._marker.unsalted({*samples.keys, *ending})
        documents = {made_of[key][0]: sets for key, sets in ending.items()}
        set_aside = {
            key: documents[base]
            for key, (base, _) in made_of.items()
            if base in documents and key != self._marker.salted(base) and key not in staying
        }
        return set_aside | ending

    def carry_out(self, run_id: str) -> None:
        # The store is no longer what a merge made. And salts that were lost cannot be found once their samples go.
        self._marker.merge = None
        self._marker.write()
        self._files.write_json(JOURNAL, asdict(self._journal))
        finish(self._files, run_id)


def finish(files: Files, run_id: str) -> int:
    """Do what the journal says, if there is one. Returns the number of cases that it names."""
    content = files.read_mapping(JOURNAL)
    if content is None:
        files.delete(JOURNAL)
        return 0
    journal = Journal(**content)
    _remove_rows(files, journal)
    unused = _Unused(files, journal, Holdings.read(files, lambda _: None))
    # Scores are found through their samples, so they go first.
    scores = pa.array(unused.score_keys())
    parts.drop_rows(files, "scores", ["score_key"], lambda rows: pc.is_in(rows[0], scores), run_id)
    timings = pa.array(journal.ending.keys() - journal.staying.keys(), pa.string())
    parts.drop_rows(files, "timings", ["generation_key"], lambda rows: pc.is_in(rows[0], timings), run_id)
    parts.drop_rows(files, "samples", holdings.KEYS, unused.among, run_id)
    for key in _documents(journal.ending) - _documents(journal.staying):
        files.delete(f"documents/{key}.parquet")
    files.delete(JOURNAL)
    return len({case_id for case_ids in journal.cases.values() for case_id in case_ids})


def _remove_rows(files: Files, journal: Journal) -> None:
    sweeps = []
    for entry in _marker(files).sweeps:
        table = case_table.of_sweep(files, entry, log.warning)
        if case_ids := journal.cases.get(entry["id"]):
            path = f"sweeps/{entry['id']}"
            if record := files.read_mapping(f"{path}.json"):
                files.write_json(f"{path}.json", record | {"removed": sorted({*record.get("removed", ()), *case_ids})})
            table = _with_new_firsts(case_table.without_ids(table, case_ids), set(case_ids))
            files.write(f"{path}.parquet", to_bytes(table))
        sweeps.append((entry, table))
    files.write(schema.CASES, to_bytes(case_table.newest_rows(sweeps)))


def _with_new_firsts(table: pa.Table, removed: set[str]) -> pa.Table:
    """Of the cases that were `same_as` a removed one, the first takes its place."""
    heirs: dict[str, str] = {}
    same_as = []
    for case_id, first in zip(table["case_id"].to_pylist(), table["same_as"].to_pylist(), strict=True):
        heir = heirs.setdefault(first, case_id) if first in removed else first
        same_as.append(None if heir == case_id else heir)
    return table.set_column(table.column_names.index("same_as"), "same_as", pa.array(same_as, pa.string()))


class _Unused:
    """The samples and scores that only the removed cases lead to."""

    def __init__(self, files: Files, journal: Journal, samples: Holdings) -> None:
        self._journal, self._samples = journal, samples
        self._documents = cache(partial(DocumentKeys.read, files))
        self.prompt_keys: dict[str, Numbers] = {}
        self.kept = 0
        """How many samples of the removed cases stay for other cases."""
        prompt_keys = samples.table["prompt_key"].to_numpy()
        for key, sets in journal.ending.items():
            needed = self._rows(key, journal.staying.get(key, ()))
            self.prompt_keys[key] = prompt_keys[np.setdiff1d(samples.rows_of(key), needed)]
            self.kept += len(np.intersect1d(self._rows(key, sets), needed))

    def _rows(self, key: str, documents_keys: Iterable[str]) -> Numbers:
        """Documents whose file is lost may be any."""
        sets = map(self._documents, documents_keys)
        rows = _joined(
            self._samples.rows(key, each.prompt_keys) if each else self._samples.rows_of(key) for each in sets
        )
        return rows[rows >= 0]

    def score_keys(self) -> Numbers:
        return np.setdiff1d(self._score_keys(self._journal.ending), self._score_keys(self._journal.staying))

    def _score_keys(self, uses: Uses) -> Numbers:
        pairs = ((key, self._documents(each)) for key, sets in uses.items() for each in sets)
        held = self._samples
        return _joined(held.score_keys(held.rows(key, each.prompt_keys), each) for key, each in pairs if each)

    def among(self, rows: pa.Table) -> pa.Array:
        keys = rows["generation_key"].combine_chunks().dictionary_encode()
        codes, prompt_keys = keys.indices.to_numpy(), rows["prompt_key"].to_numpy()
        is_unused = np.zeros(len(rows), bool)
        for code, key in enumerate(keys.dictionary.to_pylist()):
            if key in self.prompt_keys:
                has_key = codes == code
                is_unused[has_key] = np.isin(prompt_keys[has_key], self.prompt_keys[key])
        return pa.array(is_unused)


def _marker(files: Files) -> Marker:
    return read_marker(files, warn=False) or Marker(files, {})


def _uses(rows: Iterable[dict[str, Any]]) -> Uses:
    uses = defaultdict(set)
    for row in rows:
        if row["generation_key"] is not None:
            uses[row["generation_key"]].add(row["documents_key"])
    return {key: sorted(sets) for key, sets in uses.items()}


def _documents(uses: Uses) -> set[str]:
    return {key for sets in uses.values() for key in sets}


def _joined(arrays: Iterable[Numbers]) -> Numbers:
    return np.concatenate([np.empty(0, np.int64), *arrays])
