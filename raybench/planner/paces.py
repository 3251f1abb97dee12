"""How fast a sweep's engines were in the runs that made its stored samples, and so how long more work will take.

Work takes the pilot's device time for each unit of effort on that kind of engine, or else on the model's other engines.
To that comes the pilot's time to start an engine, once for each that it ran at a time. Sharing enters by an exponent,
which cancels out when the pilot has all the cases.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from raybench.planner import migrations
from raybench.planner.case import Case
from raybench.planner.engine_cost import EngineCost, kind_of, model_of
from raybench.planner.stored import Samples, Stored
from raybench.store.files import Files
from raybench.store.marker import run_records

_DRIFT = 1.15
"""How much an engine's pace may differ between two runs."""
_DOUBT = 2.0
"""The same where the pace is another kind of engine's, or was not recorded."""
_GAIN_ALONE = 1.5
"""Rows asked for over rows run for a case on its own. It has been measured between 1 and 2.2."""
_EXPONENT, _EXPONENT_DOUBT = 0.5, 0.3
"""A document with k cases costs as much as k ** exponent cases alone. This one holds where the pilot cannot tell."""
_LEAST_EXPONENT = 0.2
"""About that of the `sums` grid, whose cases share more than any others that have been measured."""


class Range(NamedTuple):
    expected: float
    low: float
    high: float

    @staticmethod
    def total(parts: Iterable["Range"]) -> "Range":
        """The errors add up in full, since cases have the same documents and engines the same machines."""
        return Range(*map(math.fsum, zip(Range(0, 0, 0), *parts, strict=True)))


class Paces:
    def __init__(self, runs: dict[Case, Stored], run_ids: list[str], files: Files) -> None:
        made: dict[str, dict[Case, Samples]] = defaultdict(dict)
        for case, stored in runs.items():
            for number in set(stored.pilot["run"].tolist()):
                made[run_ids[number]][case] = stored.pilot[stored.pilot["run"] == number]
        records = {record["run_id"]: record for record in run_records(files)[0] if record["run_id"] in made}
        # A pilot on a laptop's CPU says nothing once there is one on a GPU.
        device = next((record["device"] for record in reversed(records.values()) if record.get("device")), None)
        self._recorded: dict[str, list[EngineCost]] = defaultdict(list)
        self._inferred: dict[str, list[EngineCost]] = defaultdict(list)
        """Both are by kind of engine, and also by model."""
        for run_id, samples in made.items():
            record = records.get(run_id, {})
            if record.get("device") not in (None, device):
                continue
            recorded = [EngineCost.read(entry) for entry in record.get("engine_costs", ())]
            for cost in recorded or migrations.engine_costs(record, samples):
                for name in (cost.kind, cost.model):
                    (self._recorded if recorded else self._inferred)[name].append(cost)

    def device_s(self, case: Case, effort: Range, widths: Counter[int], most_engines: int | None) -> Range | None:
        """For this much effort on the case's kind of engine, with so many documents of each number of cases."""
        kind, model = kind_of(case), model_of(case)
        doubt = _DRIFT if kind in self._recorded else _DOUBT
        costs = self._recorded.get(kind) or self._inferred.get(kind)
        costs = costs or self._recorded.get(model) or self._inferred.get(model)
        if not costs:
            return None
        work_s, starts = sum(cost.work_s for cost in costs), sum(cost.starts for cost in costs)

        def pace(exponent: float) -> float:
            exponent = min(1, max(0, exponent))
            alone = sum(cost.effort * _unshared(_widths_of(cost), exponent) for cost in costs)
            return work_s / alone * _unshared(widths, exponent)

        exponent = _exponent(max(costs, key=lambda cost: cost.effort))
        expected, *others = (pace(exponent + change) for change in (0, -_EXPONENT_DOUBT, _EXPONENT_DOUBT))
        # Work as large as the pilot's gets as many engines as that had, and less work fewer.
        engines = max(math.ceil(cost.most_at_once * min(1, effort.expected / cost.effort)) for cost in costs)
        start_s = min(engines, most_engines or engines) * sum(cost.start_s for cost in costs) / starts
        # A pilot that left an engine's batches half empty may have been up to twice as slow.
        batch = max(case.backend.capacity(case.settings), case.backend.shared_documents(case.settings) * max(widths))
        fill = 1 if case.settings["timing"] else min(1, max(1 / _DOUBT, sum(c.samples for c in costs) / starts / batch))
        return Range(
            start_s + effort.expected * expected,
            (start_s + effort.low * min(others) * fill) / doubt,
            (start_s + effort.high * max(others)) * doubt,
        )


def _widths_of(cost: EngineCost) -> dict[int, int]:
    return {int(width): count for width, count in cost.widths.items()} or {1: cost.samples}


def _unshared(widths: Mapping[int, int], exponent: float) -> float:
    """The part of the work that is left when the cases of each document share."""
    shared = math.fsum(count * width**exponent for width, count in widths.items())
    return shared / sum(count * width for width, count in widths.items())


def _exponent(cost: EngineCost) -> float:
    """The one that explains the rows which the pilot saved."""
    widths = _widths_of(cost)
    if not (cost.rows_asked and cost.rows_run) or _unshared(widths, 0) > 1 / 2:
        return _EXPONENT
    left = _GAIN_ALONE * cost.rows_run / cost.rows_asked
    return min(np.linspace(_LEAST_EXPONENT, 1, 81).tolist(), key=lambda each: abs(_unshared(widths, each) - left))
