"""Reading a store, also while a run writes to it."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raybench.errors import ConfigError, suggest
from raybench.store import case_table, schema
from raybench.store.files import Files, Location
from raybench.store.marker import TIMES, is_timing, latest, lost_runs, read_marker, run_records
from raybench.store.samples import COLUMNS, DEFAULT_COLUMNS, Samples

ALL = "all"
_SHORTEST_ID = 4
"""A shorter beginning of an id would too often be a mistyped name."""
log = logging.getLogger(__name__)


class Results:
    """One sweep of a store. Each call reads the store as it is then. `raybench.Results` adds the analysis."""

    def __init__(self, store: Location, *, sweep: str | None = None) -> None:
        self.files = Files(store)
        marker = read_marker(self.files)
        if marker is None:
            raise ConfigError(f"{self.files.label} is not a raybench store. Give the --out of a `raybench run`.")
        marker.refuse_unfinished_merge()
        self.asked_for = sweep
        """Internal: what a command would need after `--sweep`."""
        self.losses: list[str] = []
        """Internal: what has been found missing from the store so far. Each was logged."""
        self._sweeps, self._run_ids = marker.sweeps, marker.runs
        if not self._sweeps:
            raise ConfigError(f"{self.files.label} is an empty store. Run a sweep into it first.")
        self._whole = sweep == ALL and all(entry["name"] != ALL for entry in self._sweeps)
        self._chosen = self._sweeps if self._whole else latest(self._named(sweep))

    def _named(self, sweep: str | None) -> list[dict[str, Any]]:
        """The sweeps with this id or name. Failing that, the one whose id begins so."""
        if sweep is None:
            return self._sweeps
        if named := [entry for entry in self._sweeps if sweep in (entry["id"], entry["name"])]:
            return named
        begun = [entry for entry in self._sweeps if entry["id"].startswith(sweep) and len(sweep) >= _SHORTEST_ID]
        if len(begun) != 1:
            known = [ALL, *(entry[key] for entry in self._sweeps for key in ("name", "id"))]
            raise ConfigError(f"{self.files.label} has no sweep {sweep!r}. {suggest(sweep, set(known))}")
        return begun

    def __repr__(self) -> str:
        return f"Results({self.files.label!r}, sweep={ALL if self._whole else self._chosen[0]['name']!r})"

    @property
    def swept(self) -> list[str]:
        """The columns of `cases()` that hold swept settings."""
        entries = [entry for entry in self._chosen if not is_timing(entry)] or self._chosen
        return list(dict.fromkeys(name for entry in reversed(entries) for name in entry["swept"]))

    def cases(self) -> pa.Table:
        """One row for each case."""
        if self._whole:
            return self._table(schema.CASES)
        return case_table.newest_rows([(entry, self.cases_of(entry["id"])) for entry in self._chosen])

    def cases_of(self, sweep_id: str) -> pa.Table:
        """Internal: the rows of any one sweep of the store."""
        return self._table(f"sweeps/{sweep_id}.parquet")

    @property
    def sweep_ids(self) -> list[str]:
        """Internal: the sweeps that are read."""
        return [entry["id"] for entry in self._chosen]

    def samples(self, *, case_ids: Sequence[str] | None = None, columns: Sequence[str] | None = None) -> pa.Table:
        """One row for each case, document and repeat that has an answer or an error."""
        return pa.concat_tables(self.sample_batches(case_ids=case_ids, columns=columns))

    def sample_batches(
        self, *, case_ids: Sequence[str] | None = None, columns: Sequence[str] | None = None
    ) -> Iterator[pa.Table]:
        """`samples()` in pieces of whole cases, for stores that do not fit in memory."""
        return self._samples(case_ids, columns).batches(whole_cases=True)

    def sample_pieces(
        self, *, case_ids: Sequence[str] | None = None, columns: Sequence[str] | None = None
    ) -> Iterator[pa.Table]:
        """Internal: `samples()` in pieces of a few megabytes, however large a case is."""
        return self._samples(case_ids, columns).batches(whole_cases=False)

    def _samples(self, case_ids: Sequence[str] | None, columns: Sequence[str] | None) -> Samples:
        cases = self.cases()
        known = [*COLUMNS, *cases.column_names]
        for name in columns or ():
            if name not in known:
                raise ConfigError(f"neither samples nor cases have a column {name!r}. {suggest(name, set(known))}")
        if case_ids is not None:
            cases = cases.filter(pc.is_in(cases["case_id"], pa.array(case_ids, pa.string())))

        def on_loss(what: str) -> None:
            self._note_loss(f"{what} {self._advice()}")

        return Samples(self.files, cases, columns or DEFAULT_COLUMNS, self.documents, on_loss)

    def documents(self, key: str) -> pa.Table:
        """Internal: one row for each prompt of the cases that have this `documents_key`."""
        return self._table(f"documents/{key}.parquet")

    def sweeps(self) -> list[dict[str, Any]]:
        """The `id`, `name`, `swept` fields and `updated_at` of each sweep in the store, oldest first."""
        return list(self._sweeps)

    def runs(self) -> list[dict[str, Any]]:
        """What each command that worked on this sweep ran on, and what it cost, oldest first."""
        for path in lost_runs(self.files, self._run_ids):
            self._note_loss(f"{self.files.label}/{path} is missing or damaged, so that run's cost is left out.")
        return [record for record in run_records(self.files)[0] if record["sweep"] in self.sweep_ids]

    def records(self) -> list[dict[str, Any]]:
        """Internal: `record()` of each sweep that is read."""
        return list(map(self._record, self.sweep_ids))

    def record(self) -> dict[str, Any]:
        """Internal: the sweep's definition, and what a search made of it."""
        return self._record(self.sweep_ids[-1])

    def _record(self, sweep_id: str) -> dict[str, Any]:
        name = f"sweeps/{sweep_id}.json"
        if (record := self.files.read_mapping(name)) is None:
            raise self._damaged(name)
        return record

    def readable_records(self) -> list[dict[str, Any]]:
        """Internal: `records()`, without those that are damaged."""
        return list(filter(None, (self.files.read_mapping(f"sweeps/{entry['id']}.json") for entry in self._chosen)))

    def timings(self) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        """Internal: each case that `raybench time` ran in this store, oldest first, as what it times and its row."""
        for entry in filter(is_timing, self._sweeps):
            links = (self.files.read_mapping(f"sweeps/{entry['id']}.json") or {}).get(TIMES, {})
            for row in case_table.of_sweep(self.files, entry, self._note_loss).to_pylist():
                yield from ((link, row) for link in links.get(row["case_id"], ()))

    def _table(self, name: str) -> pa.Table:
        try:
            return self.files.read_table(name)
        except (FileNotFoundError, pa.ArrowException):
            raise self._damaged(name) from None
        except OSError as error:
            raise ConfigError(f"{self.files.label}/{name} cannot be read ({error}). {self._advice()}") from None

    def _damaged(self, name: str) -> ConfigError:
        return ConfigError(f"{self.files.label}/{name} is missing or damaged. {self._advice()}")

    def _advice(self) -> str:
        which = "each sweep" if self._whole or len(self._chosen) > 1 else f"the sweep {self._chosen[0]['name']}"
        return f"To repair the store, give the command of {which} again: it makes only what is lost."

    def _note_loss(self, message: str) -> None:
        if message not in self.losses:
            self.losses.append(message)
            log.warning(message)
