"""Writing the merged store. Its marker says that it is unfinished until the last write."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from raybench.errors import ConfigError
from raybench.keys import text_key
from raybench.merging.choice import Precedence
from raybench.merging.keys import Keys
from raybench.merging.rows import NOT_AGGREGATED, MergedRows
from raybench.merging.source import SourceStore
from raybench.merging.sweeps import Sweeps
from raybench.store import case_table, parts, schema
from raybench.store.files import Files, Location, to_bytes
from raybench.store.marker import UNFINISHED, Marker, read_marker
from raybench.store.writer import locked

log = logging.getLogger(__name__)


class Merged(NamedTuple):
    label: str
    cases: int
    sweeps: int
    samples: int
    repeated: int
    """The samples that were left out because another source has them too."""
    is_whole: bool
    """False if a source had lost something."""


def merge(locations: Sequence[Location], out: Location) -> Merged | None:
    """None if `out` already holds this very merge."""
    files = Files(out)
    for given in map(Files, locations):
        if given.contains(files) or files.contains(given):
            raise ConfigError(
                f"--out {files.label} overlaps the source {given.label}, and a merge never changes its sources. "
                "Choose a new folder beside them."
            )
    sources = list(map(_read, locations))
    merge_id = text_key([source.fingerprint() for source in sources])
    if _is_merged(files, merge_id):
        return None
    keys = Keys(sources)
    choice = Precedence(sources, keys)
    sweeps = Sweeps(sources, keys, MergedRows(sources, keys, choice), merge_id)
    with locked(files) as lock:
        if _is_merged(files, merge_id):  # another command may have come first
            return None
        marker = Marker(files, {"merge": UNFINISHED})
        marker.write()
        for folder in schema.FOLDERS:
            for name in files.modified(folder):
                files.delete(f"{folder}/{name}")
        parts.write_table(files, "samples", choice.sample_batches(), lock.run_id)
        parts.write_table(files, "scores", choice.score_batches(), lock.run_id)
        parts.write_table(files, "timings", choice.timing_batches(), lock.run_id)
        _copy_documents(sources, files)
        cases = _write_sweeps(sweeps, files)
        marker.sweeps, marker.runs = [sweep.entry for sweep in sweeps.all], [run["run_id"] for run in sweeps.runs]
        marker.notes, marker.salts, marker.undone = keys.notes, keys.salts, keys.undone
        marker.salts_lost = any(source.marker.salts_lost for source in sources)
        marker.merge = merge_id
        lock.confirm()
        marker.write()
    _tell_of_differences(keys, choice, sweeps, files.label)
    is_whole = not any(source.losses for source in sources)
    return Merged(files.label, cases, len(sweeps.all), choice.samples, choice.repeated, is_whole)


def _read(location: Location) -> SourceStore:
    try:
        return SourceStore(location)
    except OSError as error:
        label = Files(location).label
        raise ConfigError(f"{label} cannot be read ({error}). Check the address and your access.") from None


def _is_merged(files: Files, merge_id: str) -> bool:
    """Raises unless the place is free, or holds this merge or an unfinished one."""
    marker = read_marker(files, warn=False)
    if marker is not None and marker.merge == merge_id:
        log.info(f"{files.label} already holds this merge.")
    if marker is not None and marker.merge in (merge_id, UNFINISHED):
        return marker.merge == merge_id
    if marker is not None:
        raise ConfigError(
            f"--out {files.label} already holds a store, and not this merge. Choose a new folder, and name "
            f"{files.label} as a source if it should be part of it."
        )
    try:
        is_free = set(files.names()) <= {"locks"}
    except OSError:
        is_free = False
    if not is_free:
        raise ConfigError(f"--out {files.label} is neither new nor an empty folder. Choose a new folder.")
    return False


def _copy_documents(sources: Sequence[SourceStore], files: Files) -> None:
    users = {row["documents_key"]: source for source in sources for sweep in source.sweeps for row in sweep.rows}
    for key in filter(None, users):
        path = f"documents/{key}.parquet"
        if holder := next((source for source in sources if source.documents(key)), None):
            files.write(path, holder.files.read(path))
        else:
            users[key].note_loss(f"{users[key].files.label}/{path} is missing or damaged.")


def _write_sweeps(sweeps: Sweeps, files: Files) -> int:
    """Returns the number of cases."""
    for run in sweeps.runs:
        files.write_json(f"runs/{run['run_id']}.json", run)
    tables = []
    for sweep in sweeps.all:
        path = f"sweeps/{sweep.entry['id']}"
        table = case_table.from_rows(list(sweep.rows.values()), sweep.entry["swept"])
        files.write(f"{path}.parquet", to_bytes(table))
        if sweep.record is not None:
            files.write_json(f"{path}.json", sweep.record)
        tables.append((sweep.entry, table))
    cases = case_table.newest_rows(tables)
    files.write(schema.CASES, to_bytes(cases))
    return len(cases)


def _tell_of_differences(keys: Keys, choice: Precedence, sweeps: Sweeps, label: str) -> None:
    first = "that of the store named first"
    if overruled := keys.overruled():
        log.warning(
            f"{overruled:,} of the samples count in one store, and stay set aside as --fresh left them in a store that "
            f"is named before it. To count them, change the order, or run their sweep with --undo-fresh on {label}."
        )
    if choice.other_answers:
        log.warning(f"the stores' answers differ in {choice.other_answers:,} of the samples. Each keeps {first}.")
    if choice.other_scores:
        log.warning(f"the stores' scores differ for {choice.other_scores:,} of the answers. Each keeps {first}.")
    if choice.timed_twice:
        log.warning(
            f"several stores timed {choice.timed_twice:,} of the cases. Each keeps its fullest pass, or else {first}."
        )
    if cases := sweeps.run_differently():
        log.warning(
            f"the stores ran {cases:,} of the cases with different weights, versions or data. Each is shown once. "
            f"To read one store's, give --sweep one of: {', '.join(sweep.entry['id'] for sweep in sweeps.latest)}."
        )
    rows = (row for sweep in sweeps.all for row in sweep.rows.values())
    if cases := len({row["case_id"] for row in rows if row["error"] == NOT_AGGREGATED}):
        log.warning(
            f"for {cases:,} of the cases, only the task can work out the score over the merged samples. They are "
            f"`partial` until their sweep is run or rescored on {label}."
        )
