"""Replacing the samples of an earlier release whose counts are known to be wrong."""

import logging

from raybench.planner.case import Case
from raybench.planner.generations import Overruns
from raybench.store.marker import with_salt
from raybench.store.schema import Sample
from raybench.store.writer import StoreWriter

_SAMPLE_BYTES = 120
"""For each of its tokens, while a sample waits in memory."""
log = logging.getLogger(__name__)


def correct(store: StoreWriter, cases: dict[str, Case]) -> None:
    """`cases` has one for each unsalted key. Parts never change, so the right samples move to a salted key."""
    overruns = Overruns(store.marker)
    bases = {store.marker.salted(base): base for base, case in cases.items() if overruns.may_concern(case)}
    if not bases:
        return
    case_of = {key: cases[base] for key, base in bases.items()}
    wrong = overruns.keys_in(store.samples.scan(list(overruns.COLUMNS), keys=list(bases)), case_of)
    # A timing has those forwards in its clock, so none of its samples is kept.
    untimed = [key for key in wrong if not case_of[key].settings["timing"]]
    n_corrected = n_dropped = 0
    for batch in store.samples.scan(keys=untimed):
        for row in batch.to_pylist():
            key, right = row["generation_key"], overruns.corrected(row, case_of[row["generation_key"]])
            if right is None:
                n_dropped += 1
                continue
            n_corrected += right != row
            moved = Sample(**right)._replace(generation_key=with_salt(bases[key], store.run_id))
            store.samples.append(moved, _SAMPLE_BYTES * (row["output_tokens"] or 1))
        if store.is_full:
            store.samples.flush()  # with no merging of the parts that are being read
    store.flush()
    for key in wrong:
        store.set_aside(bases[key])
    if wrong:
        log.warning(
            f"{overruns.FAULT}. Corrected: {n_corrected:,} samples. Generated again: {n_dropped:,} samples and "
            f"{len(wrong) - len(untimed):,} timed cases."
        )
