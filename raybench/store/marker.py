"""`store.json`: the format, the sweeps in order, and which samples were set aside. It is kept twice."""

import contextlib
import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from copy import deepcopy
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raybench.errors import ConfigError
from raybench.keys import joined_key
from raybench.records import EOS
from raybench.store import parts, schema
from raybench.store.files import Files
from raybench.store.key_notes import KeyNotes

COPY = "store.copy.json"
TIMES = "times"
"""In the record of a timing sweep: for each of its cases, the concurrency and the cases that it stands for."""
UNFINISHED = "unfinished"
_SWEEP_RECORD = re.compile(r"[0-9a-f]{16}\.json")
log = logging.getLogger(__name__)


def entry_of(sweep_record: dict[str, Any]) -> dict[str, Any]:
    entry = {key: sweep_record[key] for key in ("id", "name", "swept", "updated_at")}
    return entry | {"is_timing": True} if TIMES in sweep_record else entry


def is_timing(entry: dict[str, Any]) -> bool:
    """Whether `raybench time` made the sweep. It serves another, and never takes its place as the latest."""
    return "is_timing" in entry


def latest(sweeps: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The last of these entries, with those that a merge joined to it."""
    merge = sweeps[-1].get("merge") if sweeps else None
    return [entry for entry in sweeps if entry.get("merge") == merge] if merge else sweeps[-1:]


def with_salt(key: str, salt: str | None) -> str:
    return joined_key(key, salt) if salt else key


def run_records(files: Files) -> tuple[list[dict[str, Any]], list[str]]:
    """Those that can be read, oldest first, and the paths of the others."""
    records, damaged = [], []
    for path in sorted(f"runs/{name}" for name in files.modified("runs") if name.endswith(".json")):
        record = files.read_mapping(path)
        if record is not None and record.keys() >= {"run_id", "started_at", "sweep"}:
            records.append(record)
        else:
            damaged.append(path)
    return sorted(records, key=lambda record: record["started_at"]), damaged


def lost_runs(files: Files, run_ids: Collection[str]) -> list[str]:
    """The paths of the records that are damaged, and of those of these runs that are missing."""
    records, damaged = run_records(files)
    absent = set(run_ids) - {record["run_id"] for record in records}
    return sorted({*damaged, *(f"runs/{run}.json" for run in absent)})


class Marker:
    def __init__(self, files: Files, content: dict[str, Any]) -> None:
        self._files = files
        self._spellings: dict[str, list[Any]] = {}
        self.sweeps: list[dict[str, Any]] = list(content.get("sweeps", ()))
        self.runs: list[str] = list(content.get("runs", ()))
        """The ids of the runs that wrote a record, so that a missing one is noticed."""
        self.notes, self.salts = KeyNotes.split(content.get("salts", {}))
        """A salt is, for a generation key whose samples were set aside, the run that did so last."""
        self.undone: dict[str, list[str]] = deepcopy(content.get("undone", {}))
        """For a generation key, the salts that gave way to an earlier one."""
        self.salts_lost: bool = content.get("salts_lost", False)
        self.merge: str | None = content.get("merge")
        """In a store that `merge` made: `UNFINISHED`, and then a key of what its sources held."""

    def content(self) -> dict[str, Any]:
        return {
            "format": schema.FORMAT,
            "sweeps": list(self.sweeps),
            "salts": self.salts | self.notes.written(),
            "undone": deepcopy(self.undone),
            "runs": list(self.runs),
            "salts_lost": self.salts_lost,
            "merge": self.merge,
        }

    def write(self) -> None:
        for name in (COPY, schema.MARKER):
            self._files.write_json(name, self.content())

    def refuse_unfinished_merge(self) -> None:
        if self.merge == UNFINISHED:
            raise ConfigError(
                f"{self._files.label} holds a merge that has not finished. If it was stopped, give the same "
                "`raybench merge` again."
            )

    def salted(self, key: str) -> str:
        """The key of the samples that count. Those that were set aside stay for the earlier sweeps that show them."""
        if self.salts_lost and key not in self.salts:
            # A salt is a run's id, so it can be found again by trying each against the keys that the store has.
            runs = (run for run in reversed(self._run_ids) if run not in self.undone.get(key, ()))
            used = (run for run in runs if joined_key(key, run) in self._stored_keys)
            if salt := next(used, None):
                self.salts[key] = salt
        return with_salt(key, self.salts.get(key))

    def unsalted(self, keys: Collection[str]) -> dict[str, tuple[str, str | None]]:
        """For each of these keys, the generation key and the salt that it is made of."""
        for key in keys:
            self.salted(key)  # finds the salts that were lost
        runs = {*self.runs, *self._run_ids}
        found: dict[str, tuple[str, str | None]] = {key: (key, None) for key in keys}
        for base in self.salts.keys() | self.undone.keys():
            salts = {*runs, self.salts.get(base), *self.undone.get(base, ())}
            found |= {key: (base, salt) for salt in salts if (key := with_salt(base, salt)) in found}
        return found

    def has_samples(self, key: str) -> bool:
        return self.salted(key) in self._stored_keys

    def configs_with(self, key: str) -> list[dict[str, Any]]:
        """The settings of the stored cases that show this generation key's samples."""
        tables = self._case_tables(["generation_key", "config"])
        matching = (table.filter(pc.field("generation_key") == self.salted(key)) for table in tables)
        return [json.loads(config) for table in matching for config in table["config"].to_pylist()]

    def spellings(self, name: str) -> list[Any]:
        """The values that stored cases have for a setting."""
        if name not in self._spellings:
            texts = {text for table in self._case_tables(["config"]) for text in table["config"].to_pylist()}
            values = {json.dumps(json.loads(text).get(name)) for text in texts}
            self._spellings[name] = [json.loads(value) for value in sorted(values)]
        return self._spellings[name]

    def makers(self, key: str) -> set[tuple[str, str | None]]:
        """The runs that made the samples which count for this generation key, each with the model of its device."""
        return self._makers.get(self.salted(key), set())

    def share_of_empty_answers(self, key: str) -> float:
        """Of the answers that ended by themselves."""
        counts = self._empty_answers[self.salted(key)]
        return counts[True] / (counts.total() or 1)

    @cached_property
    def _makers(self) -> dict[str, set[tuple[str, str | None]]]:
        columns, makers = ["generation_key", "run_id", "device_model"], defaultdict(set)
        for table in parts.scan(self._files, "samples", columns):
            for row in table.group_by(columns).aggregate([]).to_pylist():
                makers[row["generation_key"]].add((row["run_id"], row["device_model"]))
        return makers

    @cached_property
    def _empty_answers(self) -> dict[str, Counter[bool]]:
        counts: dict[str, Counter[bool]] = defaultdict(Counter)
        for table in parts.scan(self._files, "samples", ["generation_key", "raw_text", "finish_reason"]):
            ended = table.filter(pc.field("finish_reason") == EOS)
            for key, text in zip(ended["generation_key"].to_pylist(), ended["raw_text"].to_pylist(), strict=True):
                counts[key][not text] += 1
        return counts

    @cached_property
    def run_records(self) -> list[dict[str, Any]]:
        return run_records(self._files)[0]

    @cached_property
    def _run_ids(self) -> list[str]:
        return [record["run_id"] for record in self.run_records]

    @cached_property
    def _stored_keys(self) -> set[str]:
        tables = [*parts.scan(self._files, "samples", ["generation_key"]), *self._case_tables(["generation_key"])]
        return {key for table in tables for key in table["generation_key"].unique().to_pylist()}

    def _case_tables(self, columns: list[str]) -> list[pa.Table]:
        tables = []
        for entry in self.sweeps:
            with contextlib.suppress(OSError, pa.ArrowException):
                tables.append(self._files.read_table(f"sweeps/{entry['id']}.parquet", columns))
        return tables


def read_marker(files: Files, *, warn: bool = True) -> Marker | None:
    """None where there is no store. A newer format is refused, before any write."""
    try:
        if content := _read(files, schema.MARKER):
            return Marker(files, content)
        content = _read(files, COPY) or _rebuilt(files)
        if content is None and files.exists(schema.MARKER) and files.read(schema.MARKER):
            raise ConfigError(f"{files.label} has a {schema.MARKER} but is no raybench store. Choose another folder.")
    except OSError as error:
        raise ConfigError(f"{files.label} cannot be read ({error}). Check the address and your access.") from None
    if content is None:
        return None
    if warn:
        log.warning(
            f"{files.label}/{schema.MARKER} is missing or damaged. What it held is found in the store's other files, "
            "and `raybench run` writes it again."
        )
    return Marker(files, content)


def _read(files: Files, name: str) -> dict[str, Any] | None:
    content = files.read_mapping(name) or {}
    version = content.get("format")
    if isinstance(version, int) and version > schema.FORMAT:
        raise ConfigError(
            f"{files.label} has store format {version}, and this raybench reads up to {schema.FORMAT}. "
            "Upgrade raybench."
        )
    return content if content.keys() >= {"format", "sweeps", "salts"} else None


def _rebuilt(files: Files) -> dict[str, Any] | None:
    """For a store that has no copy either, as those of the first release."""
    names = list(filter(_SWEEP_RECORD.fullmatch, files.modified("sweeps")))
    if not names:
        return None
    records = filter(None, (files.read_mapping(f"sweeps/{name}") for name in names))
    entries = sorted(map(entry_of, records), key=lambda entry: (not is_timing(entry), entry["updated_at"]))
    return {"sweeps": entries, "salts_lost": True}
