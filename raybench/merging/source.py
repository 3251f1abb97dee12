"""One store that is merged. It is only read, and only its small columns are kept in memory."""

import json
import logging
import time
from functools import cache, partial
from typing import Any, NamedTuple

import pyarrow as pa

from raybench.errors import ConfigError
from raybench.keys import text_key
from raybench.merging import held
from raybench.store import case_table, parts, removal, schema
from raybench.store.columns import Row
from raybench.store.files import Location
from raybench.store.holdings import NEEDED, DocumentKeys, HeldScores, Holdings
from raybench.store.lease import LEASE_S
from raybench.store.marker import Marker, lost_runs, read_marker, run_records
from raybench.store.reader import Reader
from raybench.store.results import Results
from raybench.tasks import values

log = logging.getLogger(__name__)


class StoredSweep(NamedTuple):
    entry: dict[str, Any]
    """As in the marker."""
    record: dict[str, Any] | None
    rows: list[Row]
    is_latest: bool
    """Whether it is what commands read when they are given no sweep."""


class SourceStore:
    """A run writes samples, scores and rows in that order. So with rows read first, all that they count is found."""

    def __init__(self, location: Location) -> None:
        results = Results(location)
        self.files = files = results.files
        self.losses: list[str] = []
        if files.exists(removal.JOURNAL):
            raise ConfigError(f"{files.label} holds a removal that has not finished. Give that `raybench rm` again.")
        if any(time.time() - at < LEASE_S for at in files.modified("locks").values()):
            log.info(f"{files.label} may be in use by a run. The merge takes what it holds now.")
        self.sweeps = [self._sweep(entry, entry["id"] in results.sweep_ids) for entry in results.sweeps()]
        self.score_reader = Reader(files, "scores", schema.SCORES, self.note_loss)
        self.sample_reader = Reader(files, "samples", schema.SAMPLES, self.note_loss)
        self.timings = self._timings()
        self.holdings = Holdings(self.sample_reader.find_all([*NEEDED, *held.OF_SAMPLE]))
        self.scores = self._scores()
        self.documents = cache(partial(DocumentKeys.read, files))
        self.marker = read_marker(files, warn=False) or Marker(files, {})
        self.runs = run_records(files)[0]
        for path in lost_runs(files, self.marker.runs):
            self.note_loss(f"{files.label}/{path} is missing or damaged, so that run's cost is left out.")

    def note_loss(self, message: str) -> None:
        if message not in self.losses:
            self.losses.append(message)
            log.warning(message)

    def _sweep(self, entry: dict[str, Any], is_latest: bool) -> StoredSweep:
        path = f"sweeps/{entry['id']}.json"
        if (record := self.files.read_mapping(path)) is None:
            self.note_loss(f"{self.files.label}/{path} is missing or damaged. Run the sweep {entry['name']} again.")
        table = case_table.of_sweep(self.files, entry, self.note_loss)
        # Times become milliseconds, as they are in the rows that are made from samples.
        types = [(field.name, pa.int64() if field.type == schema.TIME else field.type) for field in table.schema]
        return StoredSweep(entry, record, table.cast(pa.schema(types)).to_pylist(), is_latest)

    def _timings(self) -> dict[str, str]:
        rows = Reader(self.files, "timings", schema.TIMINGS, self.note_loss).find_all(schema.TIMINGS.names)
        return dict(zip(rows["generation_key"].to_pylist(), rows["metrics"].to_pylist(), strict=True))

    def _scores(self) -> HeldScores:
        """The latest row of each key. Metrics such as BLEU hold the whole answer, so only the numbers are kept."""
        rows = self.score_reader.find_all(["score_key", "unextracted", "error"])
        numbers = []
        for batch in self.score_reader.whole_rows(rows["number"].to_numpy()):
            texts = batch["metrics"].dictionary_encode()
            numbers.append(pa.array(map(_numbers_of, texts.dictionary.to_pylist()), pa.string()).take(texts.indices))
        return HeldScores.latest(rows.append_column("numbers", pa.chunked_array(numbers, pa.string())))

    def keys(self) -> set[str]:
        """The generation keys that its samples or its rows have."""
        of_rows = {row["generation_key"] for sweep in self.sweeps for row in sweep.rows}
        return {*self.holdings.keys, *self.timings, *filter(None, of_rows)}

    def fingerprint(self) -> str:
        """Changes with whatever the store holds."""
        names = [parts.list_parts(self.files, table)[0] for table in ("samples", "scores", "timings")]
        sweeps = [(sweep.entry, sweep.record, list(map(text_key, sweep.rows))) for sweep in self.sweeps]
        return text_key(names, sweeps, self.runs, self.marker.salts | self.marker.notes.written())


def _numbers_of(metrics: str) -> str:
    return json.dumps({name: values.as_score(value) for name, value in values.load(metrics).items()})
