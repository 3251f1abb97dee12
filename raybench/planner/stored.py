"""What a store already has of a sweep's cases, read without its lock."""

import contextlib
import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raybench.engines import weights
from raybench.engines.protocol import Identity
from raybench.errors import Missing
from raybench.planner import generations
from raybench.planner.case import Case
from raybench.planner.planner import Planner, one_per_model
from raybench.store import case_table, holdings
from raybench.store.files import Files
from raybench.store.holdings import Holdings, is_answer, is_final
from raybench.store.marker import read_marker
from raybench.tasks.protocol import Loaded

Samples = NDArray[np.void]
_NUMBERS = ("prompt_key", "nfe", "output_tokens", "created_at")
_SAMPLE = np.dtype([*((name, np.int64) for name in _NUMBERS), ("run", np.int32)])
"""A count that the backend does not tell is 0. `run` is a place in `StoredCases.run_ids`."""
_NONE: Samples = np.zeros(0, _SAMPLE)
log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Stored:
    """What the store has of one case. Equivalent cases have the same object."""

    n_docs: int
    """The documents that have all their samples."""
    missing: NDArray[np.bool_] | None
    """For each prompt, whether a run would generate it. None if the data is not on this machine."""
    pilot: Samples
    """The answers to its prompts. Those of a timed case may be from a pass over fewer documents."""


class StoredCases:
    def __init__(self, cases: list[Case], planner: Planner, files: Files, *, shortcuts: bool) -> None:
        self.of: dict[Case, Stored] = {}
        """Without the cases whose weights neither this machine nor the store knows."""
        self.run_ids: list[str] = []
        marker = read_marker(files)
        if marker is None:
            return
        columns = ["case_id", "n_docs", "generation_key", "backend", "backend_version", "model_path", "weights_key"]
        table = case_table.last_published(files, columns)
        if table is None and marker.sweeps:
            notice = f"{files.label}/cases.parquet is missing or damaged. `raybench run` writes it again."
            planner.notices[notice] = None
        rows = [] if table is None else table.to_pylist()
        row_of, identities = {row["case_id"]: row for row in rows}, _identities(cases, rows)
        self._read(files)
        found: dict[tuple[str, int], Stored] = {}
        overruns, suspects = generations.Overruns(marker), {}
        for case in cases:
            if (identity := identities.get(case.model)) is None:
                continue
            loaded, row = planner.documents(case), row_of.get(case.case_id, {})
            key = generations.key_of(case, identity, loaded, marker, planner.notices.setdefault, shortcuts=shortcuts)
            key = marker.salted(key)
            if overruns.may_concern(case):
                suspects[key] = case
            if loaded is None:
                self.of[case] = Stored(row["n_docs"] if row.get("generation_key") == key else 0, None, _NONE)
                continue
            if (key, id(loaded)) not in found:
                stored = self._match(key, loaded)
                if case.settings["timing"] and stored.n_docs < len(loaded.documents):
                    # The timing starts over. A pass over fewer documents has another key, which the case's row has.
                    pilot_key = row["generation_key"] if row.get("weights_key") == identity.weights else key
                    stored = Stored(stored.n_docs, np.ones_like(stored.missing), self._match(pilot_key, loaded).pilot)
                found[key, id(loaded)] = stored
            self.of[case] = found[key, id(loaded)]
        if suspects and overruns.keys_in(holdings.samples_of(files, overruns.COLUMNS, list(suspects)), suspects):
            planner.notices[f"{overruns.FAULT}. `run` corrects those samples, or generates them again."] = None

    def _read(self, files: Files) -> None:
        self._holdings = Holdings.read(
            files, log.warning, ["run_id", "permanent", "nfe", "output_tokens", "created_at"]
        )
        table = self._holdings.table
        runs = table["run_id"].combine_chunks().dictionary_encode()
        self.run_ids = runs.dictionary.to_pylist()
        self._samples = np.zeros(len(table), _SAMPLE)
        for name in _NUMBERS:
            self._samples[name] = table[name].cast(pa.int64()).fill_null(0).to_numpy()
        self._samples["run"] = runs.indices.to_numpy()
        # The last entry of each is for the row -1, which is no sample.
        self._is_answer, self._is_final = np.append(is_answer(table), False), np.append(is_final(table), False)
        self._prompts: dict[int, tuple[NDArray[np.int64], NDArray[np.int64]]] = {}
        """For each set of documents, the keys of its prompts and the place of each document's first."""

    def _match(self, key: str, loaded: Loaded) -> Stored:
        if id(loaded) not in self._prompts:
            keys = [prompt.key for document in loaded.documents for prompt in document.prompts]
            ends = np.cumsum([0, *(len(document.prompts) for document in loaded.documents)])
            self._prompts[id(loaded)] = np.array(keys, np.int64), ends[:-1]
        prompt_keys, firsts = self._prompts[id(loaded)]
        if key not in self._holdings.keys:
            return Stored(0, np.broadcast_to(True, len(prompt_keys)), _NONE)
        rows = self._holdings.rows(key, prompt_keys)
        answered = self._is_answer[rows]
        n_docs = int(np.logical_and.reduceat(answered, firsts).sum())
        return Stored(n_docs, ~self._is_final[rows], self._samples[rows[answered]])


def _identities(cases: list[Case], rows: list[dict[str, Any]]) -> dict[tuple[Any, ...], Identity]:
    """What would run here. Where this machine lacks the weights, what the store last saw."""
    remembered = {(row["backend"], row["model_path"]): row for row in reversed(rows)}
    identities = {}
    for case in one_per_model(cases):
        if row := remembered.get(case.model[:2]):
            identities[case.model] = Identity(row["backend_version"], row["weights_key"])
        with contextlib.suppress(Missing):
            identities[case.model] = weights.identify(case.backend, case.settings, download=False)
    return identities
