"""Scoring a store's answers again, with no engine, weights or Ray."""

import json
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from raybench.config.loading import read_sweep
from raybench.config.sweep import Sweep
from raybench.config.yaml_reader import Section, located
from raybench.errors import ConfigError
from raybench.planner.case import Case
from raybench.planner.planner import Planner
from raybench.runner.jobs import Jobs
from raybench.runner.session import RunOptions, Session, sweep_id
from raybench.store.columns import Row
from raybench.store.files import Location
from raybench.store.results import Results


def rescore(out: Location, *, name: str | None, sweep: Sweep | None, overrides: Section) -> Results:
    """Without `sweep`, each sweep that `show` would read is scored as the store recorded it, and keeps its place.

    Task files are read as they are now.
    """
    results = Results(out, sweep=name)
    if sweep is not None:
        return Results(out, sweep=_rescore_file(out, sweep, name))
    each = [Results(out, sweep=stored_id) for stored_id in results.sweep_ids]
    # A sweep without answers is an error only if all are so.
    for stored in [one for one in each if any(one.cases()["last_sample_at"].is_valid().to_pylist())] or each:
        record = stored.record()
        sweep = read_sweep(located(record["definition"], f"the sweep stored in {stored.files.label}"), overrides)
        sweep.name, sweep.folder = record["name"], Path.cwd()
        sweep.portable.update(record["portable"])
        _rescore(out, sweep, record, stored.cases().to_pylist())
    return Results(out, sweep=name)


def _rescore_file(out: Location, sweep: Sweep, name: str | None) -> str:
    """Returns the id under which the sweep is stored."""
    new_id = sweep_id(sweep, "run")
    known = {entry[key] for entry in Results(out).sweeps() for key in ("id", "name")}
    stored = Results(out, sweep=name or next((key for key in (new_id, sweep.name) if key in known), None))
    record = stored.record()
    if sweep.search is None and "search" not in record:
        # The file may have other cases than were stored under its name, and must not replace their rows.
        record["id"] = new_id
    before = Results(out, sweep=record["id"]).cases() if record["id"] in known else stored.cases()
    _rescore(out, sweep, record, before.to_pylist(), replaces_rows=record["id"] in known)
    return str(record["id"])


def _rescore(
    out: Location, sweep: Sweep, record: dict[str, Any], before: list[Row], *, replaces_rows: bool = True
) -> None:
    is_searched = "search" in record or bool(sweep.search and sweep.search.get("space"))
    searched = tuple(field for field in record["swept"] if field not in sweep.swept) if is_searched else ()
    shown = [row for row in before if row["generation_key"] and replaces_rows]
    shown_keys = frozenset(row["generation_key"] for row in shown)
    options = RunOptions("rescore", shortcuts=record["shortcuts"], stored=record, shown_keys=shown_keys)
    with Session(sweep, out, options, swept=searched) as session:
        if "search" in record:
            session.extra["search"] = record["search"] | {"rescored": True}
        cases = session.plan(partial(_searched_cases, before, record["swept"]) if is_searched else Planner.add_grid)
        for case in cases:
            # The answers are those of the server as the store last saw it, whatever has changed since.
            case.files_key, case.program = None, None
        session.enter(cases)
        _check_nothing_is_lost(session.jobs, shown, f"the sweep {sweep.name} in {session.store.files.label}")
        rows = {row["case_id"]: row for row in before}
        for case in cases:
            job, row = session.jobs.of[case], rows.get(case.case_id, {})
            session.jobs.prune(job, row.get("pruned_reason"))
            if row.get("status") == "failed" and not all(job.state):
                job.failure = row["error"]
        session.wait()


def _searched_cases(rows: list[Row], swept: list[str], planner: Planner) -> list[Case]:
    for row in rows:
        config = json.loads(row["config"])
        planner.add({field: config[field] for field in swept if field in config})
    planner.mark_reference()
    return list(planner.cases.values())


def _check_nothing_is_lost(jobs: Jobs, shown: list[Row], place: str) -> None:
    """The new rows must count all the answers that those they replace do. A setting of the scorer changes ids."""
    if not jobs.samples_reused:
        raise ConfigError(
            f"{place} has no answers to these prompts and settings, so nothing was rescored. "
            "A change to a prompt or to a sampling setting needs `raybench run`."
        )
    counted: Counter[tuple[str, str]] = Counter()
    for row in shown:
        counted[row["task"], row["generation_key"]] += row["n_docs"]
    for case, job in jobs.of.items():
        counted[case.task, job.key] -= job.n_answered
    if lost := (+counted).total():
        raise ConfigError(
            f"{place} would lose {lost:,} scored documents from its rows, so it was not rescored. `rescore` changes "
            "only how answers are scored. Other cases, documents or prompts, and lost samples, need `raybench run`."
        )
