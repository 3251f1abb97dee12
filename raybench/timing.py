"""`raybench time`: tokens per second for the few cases of a finished sweep that could be its answer."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from raybench import api
from raybench.analysis.answers import Goal, worth_timing
from raybench.analysis.query import Query
from raybench.analysis.rows import CaseRow
from raybench.analysis.source import store_source
from raybench.config import fields, targets
from raybench.config.loading import load_sweep, read_sweep
from raybench.config.sweep import Sweep, written_name
from raybench.config.yaml_reader import Section, located
from raybench.errors import ConfigError
from raybench.planner.case import Case
from raybench.planner.planner import Planner
from raybench.results import Results
from raybench.runner.progress import Progress
from raybench.runner.session import RunOptions, Session
from raybench.store.files import Location
from raybench.store.marker import TIMES

_CONCURRENCIES = (1, 16)
_FEWEST_DOCUMENTS = 8
_WAVES = 4
"""Documents for each request in flight. With fewer, the engine would be half empty for much of a round."""
_LEFT_OUT = targets.FIELDS | fields.ALLOTTED | {"output_dir", "use_run_subdirectory", "save_results"}


def time(
    store: Location,
    within: float = 1.0,
    *,
    each_task: bool = False,
    across_models: bool = False,
    documents: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    fresh: bool = False,
    address: str | None = None,
    sweep: str | None = None,
    **query: Any,
) -> Results:
    """Time the cases that `best` could pick with these options, and their references. `best` then goes by the clock.

    >>> time("results/quickstart", within=3, concurrency=[1, 16]).best(within=3)
    """
    goal, changes = Goal(within, each_task, across_models=across_models), located(overrides or {}, "overrides")
    time_finalists(store, sweep, Query(**query), goal, documents, changes, fresh=fresh, address=address)
    return Results(store, sweep=sweep)


def time_finalists(
    store: Location,
    sweep_name: str | None,
    query: Query,
    goal: Goal,
    documents: int | None,
    overrides: Section,
    *,
    fresh: bool,
    address: str | None,
    on_progress: Callable[[Progress], None] | None = None,
) -> Results:
    """Returns the sweep of the timed cases, which stays behind the one that it serves."""
    if documents is not None:
        fields.checked(fields.TYPES["num_prompts"], documents, "documents", "--documents")
    concurrencies = query.concurrencies or _CONCURRENCIES
    results = Results(store, sweep=sweep_name)
    source = store_source(results)
    assert source.documents is not None
    finalists = worth_timing(source, replace(query, concurrency=None, x=None), goal)
    rows = {member["case_id"]: member for row in finalists for member in source.documents.members(row)}
    loads = [(row, concurrency) for row in rows.values() for concurrency in concurrencies]
    records = results.records()
    asked_as = _names_asked_for(records, {row["task"] for row in source.rows if not row["members"]})
    points = [
        _timed(row, concurrency, documents) | {"dataset_name": asked_as[row["task"]]} for row, concurrency in loads
    ]
    sweep = _timing_sweep(points, records, overrides)
    options = RunOptions("time", pool=api.pool_for(sweep, address), fresh=fresh, on_progress=on_progress)
    with Session(sweep, store, options) as session:
        cases = session.plan(partial(_one_for_each_point, [row["task"] for row, _ in loads]))
        links = session.extra[TIMES] = defaultdict(list)
        for case, (row, concurrency) in zip(cases, loads, strict=True):
            _check_is_unchanged(session, case, row, records)
            link = {"case_id": row["case_id"], "generation_key": row["generation_key"], "concurrency": concurrency}
            links[case.case_id].append(link)
        session.enter(list(session.planner.cases.values()))
        session.request((case, None) for case in session.planner.cases.values())
        session.wait()
    return Results(store, sweep=session.sweep_id)


def _timed(row: CaseRow, concurrency: int, documents: int | None) -> dict[str, Any]:
    """The settings that time a case. It has all its rounds, since the first also warms up the larger batches."""
    kept = {name: value for name, value in row.as_it_ran().items() if name not in _LEFT_OUT}
    limit = min(row["n_docs_total"], documents or max(_FEWEST_DOCUMENTS, _WAVES * concurrency))
    return kept | {"batch_size": concurrency, "dataset_limit": limit}


def _names_asked_for(records: list[dict[str, Any]], tasks: set[str]) -> dict[str, list[str]]:
    """For each task, itself or the sweep's groups. A group can define a task, or change its prompts."""
    sweeps = (load_sweep(record["definition"]) for record in records)
    written = {name for sweep in sweeps for name in sweep.written_tasks()}
    groups = sorted(written - tasks)
    return {task: groups if groups and task not in written else [task] for task in tasks}


def _timing_sweep(points: Sequence[dict[str, Any]], records: list[dict[str, Any]], overrides: Section) -> Sweep:
    common = {name: value for name, value in points[0].items() if all(point.get(name) == value for point in points)}

    def written(values: dict[str, Any], without: Mapping[str, Any]) -> dict[str, Any]:
        return {written_name(name): value for name, value in values.items() if name not in without}

    definition = written(common, {}) | {
        "include": [written(point, common) for point in points],
        "resources": records[-1]["definition"]["resources"],
    }
    sweep = read_sweep(located(definition, f"the stored sweep {records[-1]['name']}"), overrides)
    sweep.name = f"{records[-1]['name']}-timed"
    for record in records:
        sweep.portable.update(record["portable"])
    return sweep


def _one_for_each_point(tasks: Sequence[str], planner: Planner) -> list[Case]:
    """A point that names a group stands for only one of its tasks."""
    planned = (planner.add(point.values, point) for point in planner.sweep.include)
    cases = [next(case for case in each if case.task == task) for each, task in zip(planned, tasks, strict=True)]
    planner.cases, planner.groups = {case.case_id: case for case in cases}, {}
    return cases


def _check_is_unchanged(session: Session, case: Case, row: CaseRow, records: list[dict[str, Any]]) -> None:
    """Otherwise one thing's speed would stand beside another's score."""
    rules = next(record for record in records if record["id"] == row["sweep"]).get("rule_sources", {})
    has_other_rule = case.rule_source is not None and case.rule_source not in rules.values()
    if has_other_rule or session.identity_of(case).weights != row["weights_key"]:
        what = case.settings["accept_rule" if has_other_rule else "model_path"]
        raise ConfigError(
            f"{what} has changed since case {row.place} was scored, so nothing is timed. Run the sweep again first."
        )
