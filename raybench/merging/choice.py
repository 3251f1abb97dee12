"""Which samples, scores and timings of the sources the merged store keeps."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybench.merging.holdings import Holdings, first_scores
from raybench.merging.keys import Keys
from raybench.merging.source import Source
from raybench.records import NO_ANSWER
from raybench.store import index, schema


class Choice:
    """An answer or a score is kept before an error, and otherwise that of the earlier source."""

    def __init__(self, sources: Sequence[Source], keys: Keys) -> None:
        self._sources = sources
        offered = [_with_source(_rekeyed(source, keys), number) for number, source in enumerate(sources)]
        self.timings: dict[str, str] = {}
        self.timed_twice = 0
        """The number of timed runs of which sources hold different passes."""
        samples = pa.concat_tables(self._whole_passes(offered, keys))
        scores = pa.concat_tables(_with_source(source.holdings.scores, number) for number, source in enumerate(sources))
        scored = scores.filter(pc.is_valid(scores["numbers"]))
        self.holdings = Holdings(index.SampleIndex(samples), first_scores(pa.concat_tables([scored, scores])))
        self.samples = len(self.holdings.samples.table)
        self.repeated = sum(map(len, offered)) - self.samples
        self.other_answers = _disagreements(_answers(samples), index.KEYS, "answer_key")
        self.other_scores = _disagreements(scored, ["score_key"], "numbers")

    def _whole_passes(self, offered: list[pa.Table], keys: Keys) -> list[pa.Table]:
        """A timing is of one unbroken pass, so all samples of a timed case come from one source."""
        timed = {
            keys.of_row(source, row["generation_key"])
            for source in self._sources
            for sweep in source.sweeps
            for row in sweep.rows
            if row["timed"] and row["generation_key"]
        }
        wanted = pa.array(timed, pa.string())
        of_timed = [_answers(table.filter(pc.is_in(table["generation_key"], wanted))) for table in offered]
        self.timed_twice = _disagreements(pa.concat_tables(of_timed), ["generation_key"], "run_id")
        answers = [Counter(table["generation_key"].to_pylist()) for table in of_timed]
        timings = [{keys.of_row(source, key): own for key, own in source.timings.items()} for source in self._sources]
        lost: list[list[str]] = [[] for _ in offered]
        for key in sorted(timed.union(*timings)):
            merits = [(own[key], key in timing) for own, timing in zip(answers, timings, strict=True)]
            winner = merits.index(max(merits))
            if key in timings[winner]:
                self.timings[key] = timings[winner][key]
            for number, own in enumerate(lost):
                if number != winner and answers[winner][key]:
                    own.append(key)
        return [
            table.filter(pc.invert(pc.is_in(table["generation_key"], pa.array(own, pa.string()))))
            for table, own in zip(offered, lost, strict=True)
        ]

    def sample_batches(self) -> Iterator[pa.RecordBatch]:
        for number, source in enumerate(self._sources):
            chosen, done = _from_source(self.holdings.samples.table, number, "generation_key"), 0
            for batch in source.samples.whole_rows(chosen["number"].to_numpy()):
                keys = chosen["generation_key"].slice(done, len(batch)).combine_chunks()
                yield batch.set_column(0, "generation_key", keys)
                done += len(batch)

    def score_batches(self) -> Iterator[pa.RecordBatch]:
        for number, source in enumerate(self._sources):
            yield from source.scores.whole_rows(_from_source(self.holdings.scores, number)["number"].to_numpy())

    def timing_batches(self) -> Iterator[pa.RecordBatch]:
        yield pa.record_batch([list(self.timings), list(self.timings.values())], schema.TIMINGS)


def _rekeyed(source: Source, keys: Keys) -> pa.Table:
    table = source.holdings.samples.table
    pairs = pc.binary_join_element_wise(table["generation_key"], table["run_id"], " ").combine_chunks()
    pairs = pairs.dictionary_encode()
    targets = [keys.of_sample(source, *pair.split(" ")) for pair in pairs.dictionary.to_pylist()]
    return table.set_column(0, "generation_key", pa.array(targets, pa.string()).take(pairs.indices))


def _with_source(table: pa.Table, number: int) -> pa.Table:
    return table.append_column("source", pa.array(np.full(len(table), number, np.int32)))


def _from_source(table: pa.Table, number: int, *names: str) -> pa.Table:
    return table.select(["number", *names]).filter(pc.equal(table["source"], number)).sort_by("number")


def _answers(samples: pa.Table) -> pa.Table:
    is_aborted = pc.is_in(samples["finish_reason"], pa.array(sorted(NO_ANSWER)))
    columns = samples.select([*index.KEYS, "answer_key", "run_id"])
    return columns.filter(pc.and_not(pc.is_null(samples["error"]), is_aborted))


def _disagreements(table: pa.Table, keys: list[str], name: str) -> int:
    """For how many keys the rows differ in this column."""
    counts = table.group_by(keys).aggregate([(name, "count_distinct")])[f"{name}_count_distinct"]
    return int(np.count_nonzero(counts.to_numpy() > 1))
