"""The sweeps and the runs of the merged store."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from raybench.config import fields
from raybench.keys import text_key
from raybench.merging.keys import Keys
from raybench.merging.rows import MergedRows
from raybench.merging.source import SourceStore, StoredSweep
from raybench.store.columns import Row


@dataclass
class MergedSweep:
    entry: dict[str, Any]
    record: dict[str, Any] | None = None
    rows: dict[str, Row] = field(default_factory=dict)
    is_latest: bool = False
    work: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For each case that has samples: its unsalted generation key, and the key of its documents."""


class Sweeps:
    """A sweep that several sources have becomes one, unless they ran one of its cases on other weights or data."""

    def __init__(self, sources: Sequence[SourceStore], keys: Keys, rows: MergedRows, merge_id: str) -> None:
        self._keys, self._rows = keys, rows
        self._sweeps: dict[str, MergedSweep] = {}
        runs: dict[str, dict[str, Any]] = {}
        for source in sources:
            new_ids = {sweep.entry["id"]: self._add(source, sweep) for sweep in source.sweeps}
            for run in source.runs:
                # A store that was copied during a run has that run's first record only.
                if run["run_id"] not in runs or (run.get("finished_at") and not runs[run["run_id"]].get("finished_at")):
                    runs[run["run_id"]] = run | {"sweep": new_ids.get(run["sweep"], run["sweep"])}
        self.runs = sorted(runs.values(), key=lambda run: run["started_at"])
        self.latest = [sweep for sweep in self._sweeps.values() if sweep.is_latest]
        earlier = [sweep for sweep in self._sweeps.values() if not sweep.is_latest]
        self.all = [*sorted(earlier, key=lambda sweep: sweep.entry["updated_at"]), *self.latest]
        differing = _differing([sweep.record for sweep in self.latest if sweep.record])
        for sweep in self.latest:
            sweep.entry |= {"merge": merge_id, "swept": list(dict.fromkeys([*sweep.entry["swept"], *differing]))}
        for sweep in self.all:
            self._complete(sweep)

    def _add(self, source: SourceStore, sweep: StoredSweep) -> str:
        """Returns the sweep's id in the merged store."""
        work = {
            row["case_id"]: (self._keys.base(source, row["generation_key"]), row["documents_key"])
            for row in sweep.rows
            if row["generation_key"]
        }
        sweep_id: str = sweep.entry["id"]
        while sweep_id in self._sweeps and _clashes(self._sweeps[sweep_id].work, work):
            sweep_id = text_key(sweep_id, "merged")
        merged = self._sweeps.setdefault(sweep_id, MergedSweep(sweep.entry | {"id": sweep_id}))
        merged.work |= work
        merged.is_latest |= sweep.is_latest
        if sweep.record and merged.record is None:
            merged.entry, merged.record = sweep.entry | {"id": sweep_id}, sweep.record | {"id": sweep_id}
        for row in sweep.rows:
            if row["case_id"] not in merged.rows:
                merged.rows[row["case_id"]] = self._rows.case(source, row)
        return sweep_id

    def _complete(self, sweep: MergedSweep) -> None:
        rows = self._rows.with_groups_and_verdicts(list(sweep.rows.values()))
        swept = sweep.entry["swept"]
        sweep.rows = {row["case_id"]: _settings(row, swept) | row | {"sweep": sweep.entry["id"]} for row in rows}
        if sweep.record and "removed" in sweep.record:
            sweep.record["removed"] = [case_id for case_id in sweep.record["removed"] if case_id not in sweep.rows]

    def run_differently(self) -> int:
        """How many cases the latest sweeps have with other weights, versions or data of the same size."""
        ways = defaultdict(set)
        for sweep in self.latest:
            for case_id, work in sweep.work.items():
                ways[case_id, sweep.rows[case_id]["n_docs_total"]].add(work)
        return len({case_id for (case_id, _), works in ways.items() if len(works) > 1})


def _settings(row: Row, swept: list[str]) -> Row:
    """The swept columns that the row's own sweep did not have."""
    absent = [name for name in swept if name not in row]
    config = json.loads(row["config"]) if absent else {}
    return {name: config.get(name, fields.DEFAULTS.get(name)) for name in absent}


def _clashes(one: dict[str, tuple[str, str]], other: dict[str, tuple[str, str]]) -> bool:
    return any(one[case_id] != other[case_id] for case_id in one.keys() & other.keys())


def _differing(records: list[dict[str, Any]]) -> list[str]:
    """The settings that the sweeps fix at different values. Read as one, they are swept."""

    def value(record: dict[str, Any], name: str) -> str:
        written = record["definition"].get(name, fields.DEFAULTS.get(name))
        return repr(record["portable"].get(written, written) if isinstance(written, str) else written)

    names = dict.fromkeys(name for record in records for name in record["definition"])
    settings = (name for name in names if name.partition(".")[0] in fields.TYPES.keys() - fields.INCIDENTAL)
    return [name for name in settings if len({value(record, name) for record in records}) > 1]
