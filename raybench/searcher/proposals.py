"""From a sampler's proposals to checked points, and from a space to the grid that `plan` and `run` work on."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from raybench.config import fields
from raybench.config.axes import Axis
from raybench.config.sweep import Sweep
from raybench.config.yaml_reader import located
from raybench.errors import ConfigError, Missing
from raybench.planner import grid
from raybench.planner.case import Case
from raybench.planner.planner import Planner
from raybench.searcher.samplers import BATCH, Result, Trial, sampler_for
from raybench.searcher.settings import Search
from raybench.store.files import Location
from raybench.store.results import Results
from raybench.tasks.pool import TaskPool

_PATIENCE = 200
"""After this many proposals in a row that bring no new run, the space counts as used up."""
Values = dict[str, Any]


class Proposals:
    """A plain grid is one empty proposal, since each proposal is tried at every point of the grid."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._sampler = sampler_for(search)
        self.is_drawn = bool(self._sampler.names)
        self.sweep = search.with_reference() if self.is_drawn else search.sweep
        self.names = [part for name in self._sampler.names for part in name.split(", ")]
        self._points: dict[str, Values] = {}
        self.trials = self.refused = 0
        self.is_over = not self.is_drawn
        self._untold: list[tuple[Trial, list[Values]]] = []
        self._fruitless = 0
        self._refusal: ConfigError | None = None

    @property
    def points(self) -> list[Values]:
        """Those that were accepted, in order."""
        return list(self._points.values())

    @property
    def learns(self) -> bool:
        return self._sampler.learns

    def given(self, planner: Planner) -> list[Case]:
        """The cases that no sampler proposes."""
        if not self.is_drawn:
            return planner.add_grid()
        cases = [case for point in self.sweep.include for case in planner.add(point.values, point)]
        planner.mark_reference()
        return cases

    def first(self, planner: Planner) -> list[Case]:
        """The cases that are known before any result. A second planner gets the same ones."""
        given = self.given(planner)
        if not self.is_drawn:
            return given
        if not self.points:
            self.ask(planner)
        if not self.points:
            raise ConfigError(f"{self._search.section.at('space')}: no point of the space can run. {self._refusal}")
        planner.check_per_task()
        if self._search.samples_grid:
            size, trials = self._search.grid_size, self._search.trials
            planner.notices[f"the grid has {size:,} points and the budget {trials:,} trials, so it is sampled."] = None
        return [case for cases in self.cases(planner) for case in cases]

    def cases(self, planner: Planner) -> list[list[Case]]:
        """Those of each point so far."""
        if not self.is_drawn:
            return [planner.add(values, included) for values, included in grid.expand(self.sweep, {})]
        return [planner.add(values) for values in (*(point.values for point in self.sweep.include), *self.points)]

    def ask(self, planner: Planner) -> None:
        """Add a batch. A proposal that is refused, or equivalent to an earlier one, uses no trial."""
        search = self._search
        each = 1 if search.samples_grid else search.grid_size
        goal = self.trials + (BATCH if self.learns else search.trials)
        asked = 0
        while self.trials < goal and not self.is_over:
            trial = self._sampler.ask()
            if trial is None:
                self.is_over = not (self.learns and asked)
                return
            asked, before = asked + 1, self.trials
            points = self._accepted(trial, planner)
            if points:
                self._untold.append((trial, points))
            else:
                self._sampler.tell(trial, None)
            self._fruitless = 0 if self.trials > before else self._fruitless + 1
            is_used_up = self._fruitless >= _PATIENCE and trial.ticket is not None
            self.is_over = self.trials + each > search.trials or is_used_up

    def _accepted(self, trial: Trial, planner: Planner) -> list[Values]:
        search, sweep = self._search, self.sweep
        place = search.section.at("space")
        config: Values = {}
        for key, value in trial.config.items():
            config |= dict(zip(key.split(", "), value, strict=True)) if ", " in key else {key: value}
        reader = search.reader
        drawn = {key: reader.value(key, config.pop(key), place) for key in self.names if key in config}
        drawn |= reader.point(located(config, place)).values  # a searcher's own space may be nested
        if stray := sorted(drawn.keys() - set(self.names)):
            raise ConfigError(f"{place}: the searcher set {', '.join(stray)}, which its first proposal did not.")
        axes = [*(() if search.samples_grid else sweep.axes), Axis(tuple(drawn), (tuple(drawn.values()),), place)]
        accepted = []
        try:
            candidates = [values for values, _ in grid.expand(dataclasses.replace(sweep, axes=axes, include=[]), {})]
        except ConfigError as error:
            self._refusal = self._refusal or error
            return []
        for values in candidates:
            known = len(planner.cases)
            try:
                cases = planner.add(values)
            except Missing:
                raise
            except ConfigError as error:
                if not self.refused:
                    planner.notices[f"proposals that cannot run are skipped. The first: {error}"] = None
                self._refusal, self.refused = self._refusal or error, self.refused + 1
                continue
            accepted.append(values)
            self._points.setdefault(repr(values), values)
            self.trials += len(planner.cases) > known and any(case.same_as is None for case in cases)
        return accepted

    def tell(self, result_of: Callable[[Values], Result | None]) -> None:
        """Each proposal is told the result of its best point of the grid."""
        untold, self._untold = self._untold, []
        for trial, points in untold:
            self._sampler.tell(trial, max(filter(None, map(result_of, points)), default=None))


def as_grid(search: Search, store: Location, *, must_be_stored: bool) -> Sweep:
    """For a space, the points that the store's latest search of it tried, or else its first proposals."""
    if not search.has_space:
        return dataclasses.replace(search.sweep, search=None)
    points = _stored_points(search, store)
    if points:
        notice = f"the cases are the {len(points):,} points that the stored search tried, and those that are included."
    elif must_be_stored:
        raise ConfigError(
            f"{search.section.at('space')}: a space has no end of cases to run, and {store} has no search of it to "
            "complete. Use `raybench search`, or list the values under `grid`."
        )
    else:
        proposals = Proposals(dataclasses.replace(search, sampler=copy.deepcopy(search.sampler)))
        with TaskPool(1) as pool:
            planner = Planner(proposals.sweep, pool, lenient=True)
            proposals.first(planner)
        points = proposals.points
        search.sweep.notices[:] = planner.notices
        notice = f"these are the first proposals of a search of up to {search.trials:,} trials."
    sweep = search.with_reference()
    names = tuple(dict.fromkeys(name for values in points for name in values))
    common = fields.DEFAULTS | sweep.common.values
    rows = tuple(tuple(values.get(name, common.get(name)) for name in names) for values in points)
    axis = Axis(names, rows, search.section.at("space"))
    return dataclasses.replace(sweep, axes=[axis], exclude=[], search=None, notices=[*sweep.notices, notice])


def _stored_points(search: Search, store: Location) -> list[Values]:
    try:
        entries = Results(store).sweeps()
    except ConfigError:
        return []
    names = {*search.sweep.swept, *(domain.name for domain in search.space)}
    for entry in reversed(entries):
        if entry["name"] == search.sweep.name and names <= set(entry["swept"]):
            record: dict[str, Any] = {}
            with contextlib.suppress(ConfigError):  # a damaged record is as good as none
                record = Results(store, sweep=entry["id"]).record()
            if "search" in record and record["search"]["space"] == [domain.name for domain in search.space]:
                points: list[Values] = record["search"]["points"]
                return points
    return []
