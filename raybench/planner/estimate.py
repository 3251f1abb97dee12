"""What the rest of a sweep will cost, from the samples that its store has.

A case's missing samples cost the mean of its stored ones, give or take two standard deviations. A case without samples
borrows the mean of the nearest cases. `paces.py` turns that effort into device time.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raybench.config.fields import is_number
from raybench.config.sweep import Sweep
from raybench.planner.case import Case
from raybench.planner.engine_cost import efforts_of
from raybench.planner.paces import Paces, Range
from raybench.planner.stored import Stored, StoredCases
from raybench.store.files import Files

_SPREAD = 0.5
"""The standard deviation of a sample's effort over its mean, as assumed before any is seen. It counts as one sample."""
_BORROWED = 2.0
"""A case without samples is taken to cost between this much less, and more, than the nearest cases."""
_MOST_LENDERS = 256


class Rest(NamedTuple):
    """The effort of a case's missing samples."""

    effort: Range
    is_in_forwards: bool


@dataclass(frozen=True)
class Estimate:
    nfe: dict[Case, int]
    """Of each case when it is finished, where that can be told."""
    forwards: Range | None
    device_s: Range | None
    without_pilot: int
    """The unfinished cases that the two totals leave out."""


def estimate(sweep: Sweep, cases: list[Case], in_store: StoredCases, files: Files, *, shortcuts: bool) -> Estimate:
    # Equivalent cases are generated once, on the engine of the first.
    first_with = {in_store.of[case]: case for case in reversed(cases) if case in in_store.of}
    runs = {case: stored for stored, case in first_with.items() if stored.missing is not None}
    rests = {
        case: _rest_by_pilot(stored) for case, stored in runs.items() if len(stored.pilot) or not _n_missing(stored)
    }
    rests |= _borrowed(runs, rests, sweep.swept)
    nfe = {
        runs[case]: round(rest.effort.expected)
        + (int(runs[case].pilot["nfe"].sum()) if _keeps_pilot(runs[case]) else 0)
        for case, rest in rests.items()
        if rest.is_in_forwards
    }
    unfinished = defaultdict(list)
    for case in rests:
        if _n_missing(runs[case]):
            unfinished[case.engine_key].append(case)
    paces, times = Paces(runs, in_store.run_ids, files), []
    for of_engine in unfinished.values():
        effort = Range.total(rests[case].effort for case in of_engine)
        widths = _widths(of_engine, runs, shortcuts=shortcuts)
        time = paces.device_s(of_engine[0], effort, widths, sweep.resources.engines)
        if time is not None:
            times.append(time)
        else:
            for case in of_engine:
                del rests[case]
    covered = {runs[case] for case in rests}
    without_pilot = sum(in_store.of.get(case) not in covered for case in cases)
    forwards = [rests[case] for case in rests if _n_missing(runs[case])]
    is_known = bool(times) or not without_pilot
    is_counted = is_known and all(rest.is_in_forwards for rest in forwards)
    return Estimate(
        nfe={case: nfe[stored] for case, stored in in_store.of.items() if stored in nfe},
        forwards=Range.total(rest.effort for rest in forwards) if is_counted else None,
        device_s=Range.total(times) if is_known else None,
        without_pilot=without_pilot,
    )


def _n_missing(stored: Stored) -> int:
    return 0 if stored.missing is None else int(np.count_nonzero(stored.missing))


def _keeps_pilot(stored: Stored) -> bool:
    """False of a timed case that starts over."""
    return stored.missing is not None and not stored.missing.all()


def _rest_by_pilot(stored: Stored) -> Rest:
    if not len(stored.pilot):
        return Rest(Range(0, 0, 0), is_in_forwards=False)
    efforts, missing = efforts_of(stored.pilot["nfe"], stored.pilot["output_tokens"]), _n_missing(stored)
    seen, mean = len(efforts), float(efforts.mean())
    variance = (seen * float(efforts.var()) + (_SPREAD * mean) ** 2) / seen
    # Two standard deviations of the sum: the mean is not known, and the missing samples scatter around it.
    margin = 2 * math.sqrt(variance * (missing**2 / seen + missing))
    effort = Range(missing * mean, max(missing, missing * mean - margin), missing * mean + margin)
    return Rest(effort, is_in_forwards=bool(stored.pilot["nfe"].all()))


def _borrowed(runs: dict[Case, Stored], rests: dict[Case, Rest], swept: tuple[str, ...]) -> dict[Case, Rest]:
    """For each case without samples, the effort of the nearest cases of its model and task that have some."""
    of_model_and_task = defaultdict(list)
    for case in runs:
        of_model_and_task[case.model, case.task].append(case)
    borrowed = {}
    for cases in of_model_and_task.values():
        with_pilot = [index for index, case in enumerate(cases) if len(runs[case].pilot)]
        if not with_pilot or all(case in rests for case in cases):
            continue
        with_pilot = with_pilot[:: math.ceil(len(with_pilot) / _MOST_LENDERS)]
        pilots = [runs[cases[index]].pilot for index in with_pilot]
        means = np.array([efforts_of(pilot["nfe"], pilot["output_tokens"]).mean() for pilot in pilots])
        places = np.array([_places([case.settings.get(name) for case in cases]) for name in (*swept, "model_path")]).T
        theirs = places[with_pilot]
        for case, place in zip(cases, places, strict=True):
            if case not in rests:
                distances = np.minimum(1, np.abs(theirs - place)).sum(axis=1)
                effort = _n_missing(runs[case]) * float(means[np.isclose(distances, distances.min())].mean())
                span = Range(effort, effort / _BORROWED, effort * _BORROWED)
                borrowed[case] = Rest(span, rests[cases[with_pilot[0]]].is_in_forwards)
    return borrowed


def _places(values: list[object]) -> list[float]:
    """Numbers lie between 0 and 1 by their rank. Other values are at least 1 apart."""
    if all(map(is_number, values)):
        ranks = np.unique(np.array(values), return_inverse=True)[1]
        return list(ranks / max(1, ranks.max()))
    numbers: dict[str, int] = {}
    return [numbers.setdefault(repr(value), len(numbers)) for value in values]


def _widths(cases: list[Case], runs: dict[Case, Stored], *, shortcuts: bool) -> Counter[int]:
    """How many documents these cases of one engine will run with each number of cases together."""
    first = cases[0]
    if first.settings["timing"] or not (shortcuts and first.backend.shared_documents(first.settings)):
        return Counter({1: sum(_n_missing(runs[case]) for case in cases)})
    waiting: dict[object, NDArray[np.int64]] = {}
    for case in cases:
        missing = np.asarray(runs[case].missing, np.int64)
        waiting[case.ref, len(missing)] = waiting.get((case.ref, len(missing)), 0) + missing
    return Counter(width for counts in waiting.values() for width in counts.tolist() if width)
