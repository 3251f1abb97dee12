"""What the stores of earlier releases need, so that their samples are found and their runs tell a pace."""

import math
from collections import Counter, defaultdict
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raybench.engines.protocol import Backend
from raybench.engines.registry import backend_type
from raybench.planner.case import Case, behaviour, changed
from raybench.planner.engine_cost import EngineCost, efforts_of, kind_of, model_of

_ONE_REPLY_MS = 50


class FormerKey(NamedTuple):
    """The parts of a generation key as an earlier release made them."""

    behaviour: str
    version: str


def former_key(case: Case, *, shortcuts: bool) -> FormerKey | None:
    """The first release told versions of Diffulex apart by every byte of their files, and trusted no fork of it."""
    if case.backend.name != "diffulex":
        return None
    of_files, _, changes = str(case.backend.version).partition(" ")
    if not changes:
        return None
    if case.settings["timing"] or not shortcuts:
        return FormerKey(case.behaviour, of_files)
    simple = _diffulex(of_files).simplify(case.settings)
    return FormerKey(behaviour(changed(case.settings), case.backend.neutral_fields(), simple), of_files)


@cache
def _diffulex(version: str) -> Backend:
    return backend_type("diffulex")(version)


def engine_costs(record: dict[str, Any], samples: dict[Case, NDArray[np.void]]) -> list[EngineCost]:
    """For a run of the first release, which recorded only its totals. `samples` are those that it made.

    The time from a first sample to a last is taken for work, and the rest for starts.
    """
    cases_of = defaultdict(list)
    for case in samples:
        cases_of[case.engine_key].append(case)
    engines = max(1, record.get("engine_starts", 0) // len(cases_of))
    asked = record.get("rows_asked") or record.get("forwards_asked") or 0
    run = record.get("rows_run") or record.get("forwards_run") or asked
    costs = []
    for cases in cases_of.values():
        first, made = cases[0], np.concatenate([samples[case] for case in cases])
        efforts, times = efforts_of(made["nfe"], made["output_tokens"]), made["created_at"]
        total_s = record.get("device_s", 0) * min(1, len(made) / (record.get("samples_generated") or 1))
        later = efforts[times > times.min() + _ONE_REPLY_MS].sum() / efforts.sum()
        span_s = np.ptp(times) / 1000 * engines * first.backend.devices(first.settings)
        # If most samples came in one reply, their times tell nothing.
        work_s = float(min(span_s / later, total_s or math.inf) if later >= 1 / 2 else total_s / 2)
        widths = Counter(np.unique(made["prompt_key"], return_counts=True)[1].tolist() if run < asked else ())
        cost = EngineCost(
            kind=kind_of(first),
            model=model_of(first),
            starts=engines,
            most_at_once=engines,
            start_s=max(0, total_s - work_s),
            work_s=work_s,
            samples=len(made),
            effort=int(efforts.sum()),
            widths={str(width): count for width, count in widths.items()},
            rows_asked=asked,
            rows_run=run,
        )
        if work_s:
            costs.append(cost)
    return costs
