"""What a sweep would do, worked out without Ray, a device or a download."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raybench.config.sweep import Sweep
from raybench.engines import weights
from raybench.engines.protocol import Identity
from raybench.errors import Missing
from raybench.planner import generations
from raybench.planner.case import Case
from raybench.planner.planner import Planner, one_per_model
from raybench.records import NO_ANSWER
from raybench.store import case_table, parts
from raybench.store.files import Files, Location
from raybench.store.marker import read_marker
from raybench.tasks.pool import TaskPool


@dataclass(frozen=True)
class Plan:
    cases: list[dict[str, Any]]
    """The rows of `raybench plan --format json`."""
    runs: int
    """The cases that are generated; the others are equivalent to one of these."""
    engine_starts: int
    """The fewest model loads that finish the sweep. More engines start where devices are free."""
    notices: list[str]

    def __len__(self) -> int:
        return len(self.cases)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.cases)


def preview(sweep: Sweep, store: Location | None, *, shortcuts: bool) -> Plan:
    with TaskPool(1) as pool:
        planner = Planner(sweep, pool, shortcuts=shortcuts, lenient=True)
        cases = planner.add_grid()
        documents = {case: planner.documents(case) for case in cases}
    for case in one_per_model(cases):
        planner.notices.update(dict.fromkeys(_lacks(case)))
    stored = _stored(cases, planner, Files(store)) if store is not None else {}
    engines: dict[str, int] = {}
    needed = set()
    swept = sweep.swept
    rows = []
    for case in cases:
        loaded = documents[case]
        n_docs = len(loaded.documents) if loaded else None
        if n_docs is None or stored.get(case, 0) < n_docs:
            needed.add(case.engine_key if case.same_as is None else planner.cases[case.same_as].engine_key)
        rows.append(
            {
                "case_id": case.case_id,
                "task": case.task,
                "params": case.params(swept),
                "same_as": case.same_as,
                "reference": case.is_reference,
                "backend": case.backend.name,
                "engine": engines.setdefault(case.engine_key, len(engines) + 1),
                "devices": case.backend.devices(case.settings),
                "n_docs": n_docs,
                "n_stored": stored.get(case, 0),
                "model_path": case.settings["model_path"],
                "engine_kwargs": case.settings.engine_kwargs(),
                "sampling": case.settings.sampling(),
            }
        )
    return Plan(rows, sum(case.same_as is None for case in cases), len(needed), list(planner.notices))


def _lacks(case: Case) -> Iterator[str]:
    if lack := case.backend.lacks():
        yield lack
    _, model, _, adapter = case.model[:4]
    for name in filter(None, (model, adapter)) if case.backend.loads_weights else ():
        try:
            weights.locate(name, download=False)
        except Missing as error:
            yield str(error)


def _stored(cases: list[Case], planner: Planner, files: Files) -> dict[Case, int]:
    """How many of each case's documents have all their samples."""
    marker = read_marker(files)
    if marker is None:
        return {}
    columns = ["case_id", "n_docs", "generation_key", "backend", "backend_version", "model_path", "weights_key"]
    table = case_table.last_published(files, columns)
    if table is None and marker.sweeps:
        planner.notices[f"{files.label}/cases.parquet is missing or damaged. `raybench run` writes it again."] = None
    rows = [] if table is None else table.to_pylist()
    row_of = {row["case_id"]: row for row in rows}
    remembered = {(row["backend"], row["model_path"]): row for row in reversed(rows)}
    identities = {}
    for case in one_per_model(cases):
        if row := remembered.get(case.model[:2]):
            identities[case.model] = Identity(row["backend_version"], row["weights_key"])
        with contextlib.suppress(Missing):
            identities[case.model] = case.backend.identify(case.settings, download=False)
    given_up = pa.array(sorted(NO_ANSWER))
    answered: dict[str, set[int]] = defaultdict(set)
    with contextlib.suppress(FileNotFoundError):  # a run is merging parts, and the count is a little low
        for part in parts.scan(files, "samples", ["generation_key", "prompt_key", "error", "finish_reason"]):
            good = part.filter(pc.and_not(pc.is_null(part["error"]), pc.is_in(part["finish_reason"], given_up)))
            for key, prompt in zip(good["generation_key"].to_pylist(), good["prompt_key"].to_pylist(), strict=True):
                answered[key].add(prompt)
    stored = {}
    for case in cases:
        if case.model in identities:
            loaded = planner.documents(case)
            key = generations.key_of(case, identities[case.model], loaded, marker.salts, answered.__contains__)
            key = marker.salted(key)
            if loaded is not None:
                stored[case] = sum(all(p.key in answered[key] for p in doc.prompts) for doc in loaded.documents)
            elif (row := row_of.get(case.case_id)) and row["generation_key"] == key:
                stored[case] = row["n_docs"]
    return stored
