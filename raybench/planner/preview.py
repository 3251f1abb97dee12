"""What a sweep would do, worked out without Ray, a device or a download."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from raybench.config.sweep import Sweep
from raybench.engines import weights
from raybench.errors import Missing
from raybench.planner.case import Case
from raybench.planner.estimate import estimate
from raybench.planner.planner import Planner, one_per_model
from raybench.planner.stored import StoredCases
from raybench.store.files import Files, Location
from raybench.tasks.pool import TaskPool


@dataclass(frozen=True)
class Plan:
    cases: list[dict[str, Any]]
    """The rows of `raybench plan --format json`."""
    runs: int
    """The cases that are generated; the others are equivalent to one of these."""
    engine_starts: int
    """The fewest model loads that finish the sweep. More engines start where devices are free."""
    notices: list[str]
    device_hours: float | None = None
    """Still to spend, by the pilot that the store holds. None without one."""
    device_hours_range: tuple[float, float] | None = None
    forwards: int | None = None
    """The NFE of the samples still to generate. None without a pilot, or if the backend counts no forwards."""
    forwards_range: tuple[int, int] | None = None
    without_pilot: int = 0
    """The unfinished cases of which the store tells nothing. The estimates leave them out."""

    def __len__(self) -> int:
        return len(self.cases)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.cases)


def preview(sweep: Sweep, store: Location, *, shortcuts: bool) -> Plan:
    with TaskPool(1) as pool:
        planner = Planner(sweep, pool, shortcuts=shortcuts, lenient=True)
        cases = planner.add_grid()
        planner.check_checkpoints(cases)
        documents = {case: planner.documents(case) for case in cases}
    for case in one_per_model(cases):
        planner.notices.update(dict.fromkeys(_lacks(case)))
    files = Files(store)
    holdings = StoredCases(cases, planner, files, shortcuts=shortcuts)
    stored = {case: own.n_docs for case, own in holdings.of.items()}
    cost = estimate(sweep, cases, holdings, files, shortcuts=shortcuts)
    engines: dict[str, int] = {}
    needed = set()
    swept = sweep.swept
    rows = []
    for case in cases:
        loaded = documents[case]
        n_docs = len(loaded.documents) if loaded else None
        if n_docs is None or stored.get(case, 0) < n_docs:
            needed.add(case.engine_key if case.same_as is None else planner.cases[case.same_as].engine_key)
        route = case.backend.route(case.settings if shortcuts else case.backend.without_sharing(case.settings))
        rows.append(
            {
                "case_id": case.case_id,
                "task": case.task,
                "params": case.params(swept),
                "same_as": case.same_as,
                "reference": case.is_reference,
                "backend": case.backend.name,
                "engine": engines.setdefault(case.engine_key, len(engines) + 1),
                "through": route and route.way,
                "through_because": route and route.reason,
                "devices": case.backend.devices(case.settings),
                "n_docs": n_docs,
                "n_stored": stored.get(case, 0),
                "estimated_nfe": cost.nfe.get(case),
                "model_path": case.settings["model_path"],
                "engine_kwargs": case.settings.engine_kwargs(),
                "sampling": case.settings.sampling(),
            }
        )
    time, forwards = cost.device_s, cost.forwards
    return Plan(
        cases=rows,
        runs=sum(case.same_as is None for case in cases),
        engine_starts=len(needed),
        notices=list(planner.notices),
        device_hours=time.expected / 3600 if time else None,
        device_hours_range=(time.low / 3600, time.high / 3600) if time else None,
        forwards=round(forwards.expected) if forwards else None,
        forwards_range=(round(forwards.low), round(forwards.high)) if forwards else None,
        without_pilot=cost.without_pilot,
    )


def _lacks(case: Case) -> Iterator[str]:
    if lack := case.backend.lacks():
        yield lack
    if not case.backend.loads_weights:
        return
    _, model, _, adapter = case.model[:4]
    for name in filter(None, (model, adapter)):
        try:
            weights.locate(name, download=False)
        except Missing as error:
            yield str(error)
