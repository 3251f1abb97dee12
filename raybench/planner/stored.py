"""What a store already has of a sweep's cases, read without its lock."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raybench.engines.protocol import Identity
from raybench.errors import Missing
from raybench.planner import generations
from raybench.planner.case import Case
from raybench.planner.planner import Planner, one_per_model
from raybench.records import NO_ANSWER
from raybench.store import case_table, parts
from raybench.store.files import Files
from raybench.store.marker import read_marker
from raybench.tasks.protocol import Loaded

Samples = NDArray[np.void]
_NUMBERS = ("prompt_key", "nfe", "output_tokens", "created_at")
_SAMPLE = np.dtype([*((name, np.int64) for name in _NUMBERS), ("key", np.int32), ("run", np.int32), ("ok", np.bool_)])
"""A count that the backend does not tell is 0. `run` is a place in `Holdings.run_ids`."""
_NONE: Samples = np.zeros(0, _SAMPLE)


@dataclass(frozen=True, eq=False)
class Stored:
    """What the store has of one case. Equivalent cases have the same object."""

    n_docs: int
    """The documents that have all their samples."""
    missing: NDArray[np.bool_] | None
    """For each prompt, whether a run would generate it. None if the data is not on this machine."""
    pilot: Samples
    """The answers to its prompts. Those of a timed case may be from a pass over fewer documents."""


class Holdings:
    def __init__(self, cases: list[Case], planner: Planner, files: Files) -> None:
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
        samples = self._read(files)
        prompts: dict[int, _Prompts] = {}
        found: dict[tuple[str, int], Stored] = {}
        for case in cases:
            if (identity := identities.get(case.model)) is None:
                continue
            loaded, row = planner.documents(case), row_of.get(case.case_id)
            key = marker.salted(generations.key_of(case, identity, loaded, marker.salts, samples.__contains__))
            if loaded is None:
                self.of[case] = Stored(row["n_docs"] if row and row["generation_key"] == key else 0, None, _NONE)
                continue
            if id(loaded) not in prompts:
                prompts[id(loaded)] = _Prompts(loaded)
            own = prompts[id(loaded)]
            if (key, id(loaded)) not in found:
                found[key, id(loaded)] = stored = own.match(samples.get(key, _NONE))
                if case.settings["timing"] and stored.n_docs < len(loaded.documents):
                    # A timing starts over, and its key covers its documents. Only its row leads to a smaller one.
                    is_alike = row is not None and row["weights_key"] == identity.weights
                    earlier = own.match(samples.get(row["generation_key"], _NONE)) if row and is_alike else stored
                    found[key, id(loaded)] = Stored(stored.n_docs, own.all_missing, earlier.pilot)
            self.of[case] = found[key, id(loaded)]

    def _read(self, files: Files) -> dict[str, Samples]:
        """For each generation key, the samples that a run would not generate again."""
        keys: dict[str, int] = {}
        runs: dict[str, int] = {}
        pieces, given_up = [_NONE], pa.array(sorted(NO_ANSWER))
        columns = ["generation_key", "run_id", "error", "permanent", "finish_reason", *_NUMBERS]
        with contextlib.suppress(FileNotFoundError):  # a run is merging parts, and the count is a little low
            for part in parts.scan(files, "samples", columns):
                is_final = pc.or_(pc.is_null(part["error"]), part["permanent"])
                part = part.filter(pc.and_not(is_final, pc.is_in(part["finish_reason"], given_up)))
                piece = np.zeros(len(part), _SAMPLE)
                for name in _NUMBERS:
                    piece[name] = part[name].cast(pa.int64()).fill_null(0).to_numpy()
                piece["key"], piece["run"] = _numbered(part["generation_key"], keys), _numbered(part["run_id"], runs)
                piece["ok"] = pc.is_null(part["error"]).to_numpy()
                pieces.append(piece)
        self.run_ids = list(runs)
        whole = np.concatenate(pieces)
        whole = whole[np.argsort(whole["key"], kind="stable")]
        return dict(zip(keys, np.split(whole, np.flatnonzero(np.diff(whole["key"])) + 1), strict=False))


class _Prompts:
    def __init__(self, loaded: Loaded) -> None:
        documents = loaded.documents
        self._keys = np.array([prompt.key for document in documents for prompt in document.prompts], np.int64)
        self._index_of = np.repeat(np.arange(len(documents)), [len(document.prompts) for document in documents])
        self._documents = len(documents)
        self.all_missing = np.ones(len(self._keys), np.bool_)

    def match(self, samples: Samples) -> Stored:
        if not len(samples):
            return Stored(0, self.all_missing, _NONE)
        answers = samples[samples["ok"]]
        pilot = answers[np.intersect1d(answers["prompt_key"], self._keys, return_indices=True)[1]]
        unanswered = np.unique(self._index_of[~np.isin(self._keys, pilot["prompt_key"])])
        return Stored(self._documents - len(unanswered), ~np.isin(self._keys, samples["prompt_key"]), pilot)


def _numbered(texts: pa.ChunkedArray, numbers: dict[str, int]) -> NDArray[np.int32]:
    """The number of each text. A new one is added to `numbers`."""
    distinct = texts.unique()
    own = np.array([numbers.setdefault(text, len(numbers)) for text in distinct.to_pylist()], np.int32)
    return own.take(pc.index_in(texts, distinct).to_numpy())


def _identities(cases: list[Case], rows: list[dict[str, Any]]) -> dict[tuple[Any, ...], Identity]:
    """What would run here. Where this machine lacks the weights, what the store last saw."""
    remembered = {(row["backend"], row["model_path"]): row for row in reversed(rows)}
    identities = {}
    for case in one_per_model(cases):
        if row := remembered.get(case.model[:2]):
            identities[case.model] = Identity(row["backend_version"], row["weights_key"])
        with contextlib.suppress(Missing):
            identities[case.model] = case.backend.identify(case.settings, download=False)
    return identities
