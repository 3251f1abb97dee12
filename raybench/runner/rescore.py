"""Scoring a store's answers again, with no engine, weights or Ray."""

import json
from pathlib import Path

from raybench.config.loading import read_sweep
from raybench.config.sweep import Sweep
from raybench.config.yaml_reader import Section, located
from raybench.errors import ConfigError
from raybench.planner.case import Case
from raybench.planner.planner import Planner
from raybench.runner.session import RunOptions, Session, sweep_id
from raybench.store.files import Location
from raybench.store.results import Results


def rescore(out: Location, *, name: str | None, sweep: Sweep | None, overrides: Section) -> Results:
    """Without `sweep`, the definition is the one that the store recorded. Task files are read as they are now."""
    results = Results(out, sweep=name)
    if sweep is not None and name is None and any(entry["name"] == sweep.name for entry in results.sweeps()):
        results = Results(out, sweep=sweep.name)
    record = results.record()
    if sweep is not None and sweep.search is None and "search" not in record:
        # The file may have other cases than were stored under its name, and must not replace their rows.
        record["id"] = sweep_id(sweep, "run")
    if sweep is None:
        sweep = read_sweep(located(record["definition"], f"the sweep stored in {results.files.label}"), overrides)
        sweep.name, sweep.folder = record["name"], Path.cwd()
        sweep.portable.update(record["portable"])
    before = results.cases().to_pylist()
    is_searched = "search" in record or bool(sweep.search and sweep.search.get("space"))
    searched = tuple(field for field in record["swept"] if field not in sweep.swept) if is_searched else ()

    def stored_cases(planner: Planner) -> list[Case]:
        if not is_searched:
            return planner.add_grid()
        for row in before:
            config = json.loads(row["config"])
            planner.add({field: config[field] for field in record["swept"] if field in config})
        planner.mark_reference()
        return list(planner.cases.values())

    options = RunOptions("rescore", shortcuts=record["shortcuts"], stored=record)
    with Session(sweep, out, options, swept=searched) as session:
        if "search" in record:
            session.extra["search"] = record["search"] | {"rescored": True}
        cases = session.plan(stored_cases)
        session.enter(cases)
        if not session.jobs.samples_reused:
            raise ConfigError(
                f"{results.files.label} has no answers to these prompts and settings, so nothing was rescored. "
                "A change to a prompt or to a sampling setting needs `raybench run`."
            )
        rows = {row["case_id"]: row for row in before}
        for case in cases:
            job, row = session.jobs.of[case], rows.get(case.case_id, {})
            session.jobs.prune(job, row.get("pruned_reason"))
            if row.get("status") == "failed" and not all(job.state):
                job.failure = row["error"]
        session.wait()
    return Results(out, sweep=session.sweep_id)
