"""The one writer of a store."""

import contextlib
import logging
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import pyarrow as pa

from raybench.errors import ConfigError, RunError
from raybench.records import Document
from raybench.store import case_table, removal, schema
from raybench.store.files import Files, Location, to_bytes
from raybench.store.lease import Lease
from raybench.store.marker import Marker, entry_of, is_timing, latest, lost_runs, read_marker, run_records
from raybench.store.parts import Appender

PATIENCE_S = 120.0
"""How long to keep trying a store that cannot be written."""
_BUFFER_BYTES = 24 * 2**20
log = logging.getLogger(__name__)


def _new_run_id() -> str:
    return f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:8]}"


class Lock(NamedTuple):
    run_id: str
    """Under which its holder writes parts."""
    confirm: Callable[[], None]
    """Raises if the store was moved or taken over meanwhile."""


@contextlib.contextmanager
def locked(files: Files) -> Iterator[Lock]:
    """Hold the lock for a command that is no run."""
    run_id = _new_run_id()
    lease = Lease(files, run_id)
    try:
        files.create()
        lease.acquire()
        files.delete_temporaries()
        yield Lock(run_id, lease.confirm)
    except OSError as error:
        raise RunError(
            f"the work on {files.label} had to stop ({error}). Free some space or restore the access, and give the "
            "same command again."
        ) from None
    finally:
        lease.release()


class StoreWriter:
    """`while_paused` is called while the store cannot be written, and may end the wait by raising."""

    def __init__(self, location: Location, *, while_paused: Callable[[], None] = lambda: None) -> None:
        self.files = files = Files(location)
        self.run_id = _new_run_id()
        self._while_paused = while_paused
        self._gave_up = False
        self._tables: list[tuple[dict[str, Any], pa.Table]] = []
        """What `cases.parquet` is made of, oldest first."""
        self._swept: list[str] = []
        self._removed: list[str] = []
        try:
            if read_marker(files, warn=False) is None and files.exists(schema.CASES):
                raise ConfigError(f"{files.label} has a {schema.CASES} but is no raybench store. Choose another --out.")
            files.create()
            self._lease = Lease(files, self.run_id)
            self._lease.acquire()
            try:
                self._open()
            except BaseException:
                self._lease.release()
                raise
        except OSError as error:
            raise ConfigError(f"{files.label} cannot be written ({error}). Choose another --out.") from None

    def _open(self) -> None:
        files = self.files
        self.marker = read_marker(files) or Marker(files, {})
        self.marker.refuse_unfinished_merge()
        removal.finish(files, self.run_id)
        self._forget_lost_runs()
        self._saved_marker = self.marker.content()
        self.marker.write()
        self.samples = Appender(files, "samples", schema.SAMPLES, self.run_id)
        self.scores = Appender(files, "scores", schema.SCORES, self.run_id)
        self.timings = Appender(files, "timings", schema.TIMINGS, self.run_id)
        files.delete_temporaries()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if not self._gave_up:
                self.flush(closing=True)
        finally:
            self._lease.release()

    def _forget_lost_runs(self) -> None:
        records, damaged = run_records(self.files)
        for path in lost_runs(self.files, self.marker.runs):
            log.warning(f"{self.files.label}/{path} is missing or damaged. That run's cost is no longer counted.")
        for path in damaged:
            self.files.set_aside(path)
        self.marker.runs = [record["run_id"] for record in records]

    def set_aside(self, key: str) -> str:
        """Returns the key under which the samples of this generation key are stored from now on."""
        self.marker.salts[key] = self.run_id
        return self.marker.salted(key)

    @property
    def is_full(self) -> bool:
        """Whether so much waits in memory that it is time to flush."""
        return self.samples.waiting_bytes + self.scores.waiting_bytes > _BUFFER_BYTES

    def _persist(self, write: Callable[[], None]) -> None:
        """Write, and pause the whole driver while the store cannot be written."""
        deadline = None
        while True:
            try:
                self._lease.confirm()
                write()
            except OSError as error:
                if deadline is None and not self._gave_up:
                    deadline = time.monotonic() + PATIENCE_S
                    log.warning(f"Paused: {self.files.label} cannot be written ({error}). Trying for {PATIENCE_S:g} s.")
                self._gave_up = True
                if deadline is None or time.monotonic() > deadline:
                    raise RunError(
                        f"{self.files.label} cannot be written ({error}). What is stored is intact. "
                        "Free some space or restore the connection, and run the same command to resume."
                    ) from None
                self._while_paused()
                time.sleep(1)
            else:
                self._gave_up = False
                if deadline is not None:
                    log.warning(f"{self.files.label} can be written again.")
                return

    def flush(self, *, closing: bool = False) -> None:
        # Samples go first: a timing or a score without its samples would count for nothing.
        for table in (self.samples, self.timings, self.scores):
            self._persist(table.flush)
            with contextlib.suppress(OSError):
                table.compact(closing=closing)

    def put_documents(self, key: str, documents: Sequence[Document], scorer_key: str) -> None:
        rows = [
            {
                "doc_id": document.doc_id,
                "repeat": repeat,
                "doc_key": document.key,
                "prompt_key": prompt.key,
                "document_salt": schema.document_salt(scorer_key, document.key),
                "until": prompt.until,
                "prompt": prompt.text,
                "doc": document.content,
                "target": document.target,
                "trim": prompt.trim and prompt.trim.to_json(),
            }
            for document in documents
            for repeat, prompt in enumerate(document.prompts)
        ]
        self._put_file(f"documents/{key}.parquet", to_bytes(pa.Table.from_pylist(rows, schema.DOCUMENTS)))

    def put_run(self, record: dict[str, Any]) -> None:
        self._persist(lambda: self.files.write_json(f"runs/{self.run_id}.json", {"run_id": self.run_id, **record}))
        if self.run_id not in self.marker.runs:
            self.marker.runs.append(self.run_id)
        self.save_marker()

    def _put_file(self, name: str, data: bytes) -> None:
        self._persist(lambda: self.files.write(name, data))

    def begin_sweep(self, record: dict[str, Any], cases: pa.Table, *, keep_place: bool = False) -> None:
        """Make this sweep the latest, from the next `save_marker` on. Sweeps that a merge joined stay joined."""
        self._sweep_id, sweeps = record["id"], self.marker.sweeps
        stored = next((entry for entry in sweeps if entry["id"] == record["id"]), None)
        if stored is not None and (keep_place or stored in latest(sweeps)):
            # A merge may have added swept settings to the entry.
            swept = stored["swept"] if "merge" in stored else ()
            renewed = stored | entry_of(record) | {"swept": list(dict.fromkeys([*record["swept"], *swept]))}
            sweeps = [renewed if entry is stored else entry for entry in sweeps]
        else:
            sweeps = [entry for entry in sweeps if entry is not stored]
            place = len(sweeps) - len(latest(sweeps)) if is_timing(entry_of(record)) else len(sweeps)
            sweeps.insert(place, entry_of(record))
        self._read_others(sweeps, record["swept"])
        # `rescore` keeps the record, and plans the cases that `rm` took out of it. `run` writes a new one.
        self._removed = record.get("removed", [])
        self.put_sweep(record)
        self.publish(cases)
        self.marker.sweeps = sweeps

    def _read_others(self, sweeps: list[dict[str, Any]], swept: Sequence[str]) -> None:
        """The older sweeps become one table now, so that each `publish` has little to join."""
        self._swept = list(dict.fromkeys([*swept, *(name for entry in sweeps for name in entry["swept"])]))
        place = [entry["id"] for entry in sweeps].index(self._sweep_id)
        n_older = place + 1 - len(latest(sweeps[: place + 1]))
        self._tables = []
        for entry in sweeps:
            is_ours = entry["id"] == self._sweep_id
            table = case_table.from_rows([], ()) if is_ours else case_table.of_sweep(self.files, entry, log.warning)
            self._tables.append((entry, case_table.with_settings(table, self._swept)))
        if n_older:
            self._tables[:n_older] = [(sweeps[n_older - 1], case_table.newest_rows(self._tables[:n_older]))]

    def put_sweep(self, record: dict[str, Any]) -> None:
        self._persist(lambda: self.files.write_json(f"sweeps/{record['id']}.json", record))

    def save_marker(self) -> None:
        """Call before storing samples under a new salt."""
        if (content := self.marker.content()) != self._saved_marker:
            self._persist(self.marker.write)
            self._saved_marker = content

    def publish(self, cases: pa.Table) -> None:
        """Replace this sweep's cases, and `cases.parquet`, which also keeps those of the other sweeps."""
        self.flush()  # readers take a row that counts more samples than are stored for a sign of loss
        cases = case_table.without_ids(cases, self._removed) if self._removed else cases
        tables = [(entry, cases if entry["id"] == self._sweep_id else table) for entry, table in self._tables]
        whole, data = case_table.newest_rows(tables, self._swept), to_bytes(cases)
        self._put_file(f"sweeps/{self._sweep_id}.parquet", data)
        self._put_file(schema.CASES, data if whole is cases else to_bytes(whole))
