"""Reading and checking the `search` section of a sweep."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from raybench.config import fields, schema
from raybench.config.axes import Axis, check_size
from raybench.config.points import Point, Reader, section_at
from raybench.config.sweep import Sweep
from raybench.config.yaml_reader import Section, located
from raybench.errors import ConfigError, suggest
from raybench.searcher.space import Domain, read_space

SAMPLERS = ("tpe", "random", "nsga2")
MOST_TRIALS = 1_000_000
_TRIALS = 64
_PROPOSALS = 8


@dataclass(frozen=True)
class Budget:
    trials: Annotated[int, Field(ge=1, le=MOST_TRIALS)] | None = None
    samples: schema.Count | None = None
    forwards: schema.Count | None = None
    device_s: schema.Positive | None = None


@dataclass(frozen=True)
class SearchOptions:
    within: schema.NonNegative | None = None
    front: bool = False
    each_task: bool = False
    safe: bool = False
    metric: str = "score"
    mode: Literal["max", "min"] | None = None
    confirm: Annotated[float, Field(ge=0, lt=1)] = 0.2
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0


@dataclass
class Search:
    sweep: Sweep
    """With `grid_search` fields among its axes, and a `search` section of plain values."""
    section: Section
    options: SearchOptions
    budget: Budget
    sampler: Any
    """A name, or a Ray Tune searcher."""
    space: list[Domain]

    @property
    def has_space(self) -> bool:
        return bool(self.space) or not isinstance(self.sampler, str)

    @property
    def grid_size(self) -> int:
        return math.prod(len(axis.rows) for axis in self.sweep.axes)

    @property
    def trials(self) -> int:
        return self.budget.trials or max(_TRIALS, _PROPOSALS * self.grid_size)

    @property
    def samples_grid(self) -> bool:
        """Whether the grid has more points than there are trials, so that its axes are drawn from too."""
        return self.grid_size > self.trials

    @property
    def domains(self) -> list[Domain]:
        drawn = [Domain.of_axis(axis) for axis in self.sweep.axes if axis.names] if self.samples_grid else []
        return [*self.space, *drawn]

    @property
    def reader(self) -> Reader:
        return Reader(self.sweep.folder, portable=self.sweep.portable)

    def join_tasks(self) -> None:
        """Tasks on an axis are no rivals. Every point gets them all, each with what is linked to it."""
        sweep = self.sweep
        for axis in [axis for axis in sweep.axes if "dataset_name" in axis.names]:
            rows = [dict(zip(axis.names, row, strict=True)) for row in axis.rows]
            tasks = [(task, row) for row in rows for task in fields.task_names(row.pop("dataset_name"))]
            if len(dict(tasks)) < len(tasks) or any("dataset_name" in point.values for point in sweep.include):
                continue
            sweep.axes.remove(axis)
            sweep.common, sweep.per_task = copy.deepcopy((sweep.common, sweep.per_task))
            sweep.common.put("dataset_name", list(dict(tasks)), axis.place)
            for task, linked in tasks:
                for name, value in linked.items():
                    entry = sweep.per_task.setdefault(task, Point(axis.place))
                    if name not in entry.values:
                        entry.put(name, value, axis.place)

    def with_reference(self) -> Sweep:
        """A sampler cannot be relied on to propose the reference, so it becomes an included case."""
        sweep, reference = self.sweep, self.sweep.reference
        if reference is None:
            return sweep
        resolved = (fields.DEFAULTS | sweep.common.values | point.values for point in sweep.include)
        if any(all(values.get(name) == value for name, value in reference.values.items()) for values in resolved):
            return sweep
        return dataclasses.replace(sweep, include=[reference, *sweep.include])


def read_search(sweep: Sweep, given: Mapping[str, tuple[Any, str]] | None = None) -> Search:
    """`given` has the value and place of each flag or argument, which beat the file."""
    section = _merged(sweep, given or {})
    known = [*_types(SearchOptions), "space", "sampler", "budget"]
    values = _checked(section, SearchOptions, known)
    values.setdefault("safe", "within" in values)
    options = SearchOptions(**values)
    budget = Budget(**_checked(section_at(section, "budget"), Budget, list(_types(Budget))))
    _check_question(options, section)
    sweep = dataclasses.replace(sweep, axes=list(sweep.axes), notices=list(sweep.notices))
    search = Search(sweep, section, options, budget, _sampler(section), [])
    for domain, place in read_space(section_at(section, "space"), search.reader):
        _add(search, domain, place)
    if search.has_space:
        search.join_tasks()
    check_size(search.grid_size, section.place)
    sampler = search.sampler if isinstance(search.sampler, str) else type(search.sampler).__name__
    space = {domain.name: {domain.kind: domain.arguments} for domain in search.space}
    written = {**dataclasses.asdict(options), "budget": dataclasses.asdict(budget), "sampler": sampler, "space": space}
    # The ids of stored searches were made without these.
    if not options.each_task:
        del written["each_task"]
    if options.within is None:
        del written["safe"]
    sweep.search = located(written, section.place)
    return search


def _merged(sweep: Sweep, given: Mapping[str, tuple[Any, str]]) -> Section:
    written = Section(sweep.common.place) if sweep.search is None else sweep.search
    section = Section(written.place)
    given = {key: item for key, item in given.items() if item[0] is not None}
    asks = given.keys() & {"within", "front"} - {key for key, (value, _) in given.items() if value is False}
    for key, value in written.items():
        if not (asks and key in ("within", "front")):
            section.put(key, value, written.at(key))
    for key, (value, place) in given.items():
        section.put(key, located(value, place), place)
    return section


def _types(group: type) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(group)}


def _checked(section: Section, group: type, known: list[str]) -> dict[str, Any]:
    types, values = _types(group), {}
    for key, value in section.items():
        if key not in known:
            is_setting = group is SearchOptions and key.rpartition(".")[2] in fields.TYPES
            hint = "Put it under `budget`." if key in _types(Budget) else suggest(key, known)
            hint = "Put the fields to search under `space`." if is_setting else hint
            raise ConfigError(
                f"{section.at(key)}: unknown {'search' if group is SearchOptions else 'budget'} key {key!r}. {hint}"
            )
        if key in types and value is not None:
            values[key] = fields.checked(types[key], value, key, section.at(key))
    return values


def _check_question(options: SearchOptions, section: Section) -> None:
    if options.each_task and options.within is None:
        raise ConfigError(f"{section.at('each_task')}: each_task holds every task to `within`. Give that too.")
    if options.safe and options.within is None:
        raise ConfigError(f"{section.at('safe')}: safe holds a case to `within` on new documents. Give that too.")
    if options.front and options.within is not None:
        raise ConfigError(f"{section.at('front')}: `front` and `within` are two questions. Ask one at a time.")
    if options.metric == "tpf" and (options.front or options.within is not None or options.mode == "min"):
        raise ConfigError(
            f"{section.at('metric')}: tpf can only be maximised alone. `within` and `front` already weigh it "
            "against the metric, so name a score there."
        )


def _sampler(section: Section) -> Any:
    sampler = section.get("sampler")
    if sampler is None or sampler in SAMPLERS:
        return sampler or SAMPLERS[0]
    if isinstance(sampler, type) or not all(hasattr(sampler, name) for name in ("suggest", "on_trial_complete")):
        raise ConfigError(
            f"{section.at('sampler')}: unknown sampler {sampler!r}. {suggest(sampler, SAMPLERS)} "
            "In Python it may also be an instance of ray.tune.search.Searcher."
        )
    return sampler


def _add(search: Search, domain: Domain, place: str) -> None:
    sweep, name = search.sweep, domain.name
    for axis in sweep.axes:
        if name in axis.names:
            raise ConfigError(f"{place}: {name} is already an axis of the grid, at {axis.place}. Keep one.")
    if _is_override(sweep.common, name):
        sweep.notices.append(f"{sweep.common.places[name]} fixes {name}, which {place} searches.")
    elif domain.kind == "grid_search":
        sweep.axes.append(Axis((name,), tuple((value,) for value in domain.arguments), place))
    else:
        search.space.append(domain)


def _is_override(common: Point, name: str) -> bool:
    place = common.places.get(name, "")
    return place.startswith("--") or place == "overrides"
