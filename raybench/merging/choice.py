"""Which samples, scores and timings of the sources the merged store keeps."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybench.merging.keys import Keys
from raybench.merging.source import SourceStore
from raybench.store import schema
from raybench.store.holdings import KEYS, HeldScores, Holdings, is_answer


class _Pass(NamedTuple):
    """The samples that one run made of a timed case, in one source."""

    answers: int
    timing: str | None
    run_id: str
    source: int


class Precedence:
    """An answer or a score is kept before an error, and otherwise that of the earlier source."""

    def __init__(self, sources: Sequence[SourceStore], keys: Keys) -> None:
        self._sources = sources
        offered = pa.concat_tables(_with_source(_rekeyed(each, keys), number) for number, each in enumerate(sources))
        passes = _passes(sources, keys)
        # A timing is of one unbroken pass, so all samples of a timed case come from the first of the fullest.
        best = {key: max(each, key=lambda one: (one.answers, bool(one.timing))) for key, each in passes.items()}
        self.timings = {key: winner.timing for key, winner in best.items() if winner.timing}
        self.timed_twice = sum(len({one.run_id for one in each if one.answers}) > 1 for each in passes.values())
        """The number of timed runs of which sources hold different passes."""
        samples = _of_passes(offered, best)
        self.holdings = Holdings(samples)
        scores = pa.concat_tables(_with_source(each.scores.table, number) for number, each in enumerate(sources))
        scored = scores.filter(pc.is_valid(scores["numbers"]))
        self.scores = HeldScores(pa.concat_tables([scored, scores]))
        self.samples = len(self.holdings.table)
        self.repeated = len(offered) - self.samples
        self.other_answers = _disagreements(samples.filter(is_answer(samples)), KEYS, "answer_key")
        self.other_scores = _disagreements(scored, ["score_key"], "numbers")

    def sample_batches(self) -> Iterator[pa.RecordBatch]:
        for number, source in enumerate(self._sources):
            chosen, done = _from_source(self.holdings.table, number, "generation_key"), 0
            for batch in source.sample_reader.whole_rows(chosen["number"].to_numpy()):
                keys = chosen["generation_key"].slice(done, len(batch)).combine_chunks()
                yield batch.set_column(0, "generation_key", keys)
                done += len(batch)

    def score_batches(self) -> Iterator[pa.RecordBatch]:
        for number, source in enumerate(self._sources):
            yield from source.score_reader.whole_rows(_from_source(self.scores.table, number)["number"].to_numpy())

    def timing_batches(self) -> Iterator[pa.RecordBatch]:
        yield pa.record_batch([list(self.timings), list(self.timings.values())], schema.TIMINGS)


def _passes(sources: Sequence[SourceStore], keys: Keys) -> dict[str, list[_Pass]]:
    """By their key in the merged store, and in the order of the sources."""
    passes = defaultdict(list)
    for number, source in enumerate(sources):
        timed = {row["generation_key"] for sweep in source.sweeps for row in sweep.rows if row["timed"]}
        for key in sorted(timed.union(source.timings) & source.holdings.keys.keys()):
            samples = source.holdings.table.take(source.holdings.rows_of(key))
            run_id = samples["run_id"][0].as_py()
            found = _Pass(int(is_answer(samples).sum()), source.timings.get(key), run_id, number)
            passes[keys.of_sample(source, key, run_id)].append(found)
    return passes


def _of_passes(samples: pa.Table, best: dict[str, _Pass]) -> pa.Table:
    """Without the samples of timed cases that are of another pass."""
    place = pc.index_in(samples["generation_key"], pa.array(best, pa.string()))
    run_ids = pa.array([winner.run_id for winner in best.values()], pa.string()).take(place)
    sources = pa.array([winner.source for winner in best.values()], pa.int32()).take(place)
    is_best = pc.and_(pc.equal(samples["run_id"], run_ids), pc.equal(samples["source"], sources))
    return samples.filter(is_best.fill_null(True)) if best else samples


def _rekeyed(source: SourceStore, keys: Keys) -> pa.Table:
    table = source.holdings.table
    pairs = pc.binary_join_element_wise(table["generation_key"], table["run_id"], " ").combine_chunks()
    pairs = pairs.dictionary_encode()
    targets = [keys.of_sample(source, *pair.split(" ")) for pair in pairs.dictionary.to_pylist()]
    return table.set_column(0, "generation_key", pa.array(targets, pa.string()).take(pairs.indices))


def _with_source(table: pa.Table, number: int) -> pa.Table:
    return table.append_column("source", pa.array(np.full(len(table), number, np.int32)))


def _from_source(table: pa.Table, number: int, *names: str) -> pa.Table:
    return table.select(["number", *names]).filter(pc.equal(table["source"], number)).sort_by("number")


def _disagreements(table: pa.Table, keys: list[str], name: str) -> int:
    """For how many keys the rows differ in this column."""
    counts = table.group_by(keys).aggregate([(name, "count_distinct")])[f"{name}_count_distinct"]
    return int(np.count_nonzero(counts.to_numpy() > 1))
