"""The commands that take a sweep: plan, run and rescore."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raybench.analysis import costs
from raybench.cli import options
from raybench.cli.console import say
from raybench.cli.estimates import cost_in_words, pilot_command
from raybench.cli.live import display, duration
from raybench.cli.options import Format
from raybench.cli.results import print_cases
from raybench.cli.tables import print_rows

if TYPE_CHECKING:
    from raybench.api import StoredResults

_VERDICTS_SHOWN = 20
_PLAN_COLUMNS_IF_SET = ("through", "same_as", "n_stored", "estimated_nfe")
log = logging.getLogger(__name__)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def plan(
    sweep: options.SweepFile,
    out: options.Out = None,
    sets: options.Sets = None,
    engine_args: options.EngineArgs = None,
    no_shortcuts: options.NoShortcuts = False,
    consent: options.Consent = False,
    form: options.RowFormat = Format.table,
) -> None:
    """Check a sweep, and list its cases, engine starts and devices, what is stored, and what the rest will cost."""
    from raybench import api

    loaded = options.read(sweep, sets, engine_args, consent=consent)
    planned = api.plan(loaded, out, shortcuts=not no_shortcuts)
    rows = planned.cases
    if form == Format.table:
        flat = [{**row["params"], **row} for row in rows]
        optional = [name for name in _PLAN_COLUMNS_IF_SET if any(row[name] for row in rows)]
        print_rows(flat, form, ["case_id", "task", *rows[0]["params"], "engine", "devices", "n_docs", *optional])
    else:
        print_rows(rows, form)
    for notice in planned.notices:
        log.info(notice)
    for (way, reason), cases in Counter((row["through"], row["through_because"]) for row in rows).items():
        if way:
            say(f"{count(cases, 'case')} through the {way}: {reason}.")
    sizes = sorted({row["devices"] for row in rows})
    devices = count(sizes[0], "device") if len(sizes) == 1 else f"{sizes[0]} to {sizes[-1]} devices"
    stored = sum(row["n_stored"] == row["n_docs"] for row in rows)
    say(
        f"{count(len(rows), 'case')}, {count(planned.runs, 'distinct run')}, {stored:,} already stored. "
        f"{count(planned.engine_starts, 'engine start')} needed, on {devices} each."
    )
    if cost := cost_in_words(planned):
        say(cost)
    if planned.without_pilot:
        valued = {"--out": [out] if out else [], "--set": sets or [], "--engine-arg": engine_args or []}
        given: list[tuple[str, str | None]] = [(flag, value) for flag, values in valued.items() for value in values]
        switches = {"--no-shortcuts": no_shortcuts, "--confirm-run-unsafe-code": consent}
        given += [(flag, None) for flag, is_set in switches.items() if is_set]
        lack = f"That leaves out {count(planned.without_pilot, 'case')} with" if cost else "The store has"
        say(f"{lack} no pilot. For an estimate of the cost, run this and plan again. The sweep reuses its samples.")
        say(f"  {pilot_command(planned, loaded, sweep, given)}")


@contextlib.contextmanager
def resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        say("Interrupted. Finished samples are stored, and the same command resumes (without --fresh).", "yellow")
        raise typer.Exit(130) from None


def run(
    sweep: options.SweepFile,
    out: options.Out = None,
    sets: options.Sets = None,
    engine_args: options.EngineArgs = None,
    fresh: options.Fresh = False,
    undo_fresh: Annotated[
        bool, typer.Option("--undo-fresh", help="Bring back what the last --fresh set aside.")
    ] = False,
    address: options.Address = None,
    no_shortcuts: options.NoShortcuts = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Afterwards, run a few samples on fresh engines. Only rounding may differ.")
    ] = False,
    consent: options.Consent = False,
    budget: options.Budget = None,
    trackers: options.Trackers = None,
    form: options.RowFormat = Format.table,
) -> None:
    """Run what the store lacks. The same command resumes and extends."""
    from raybench import api

    limits = options.budget(budget)
    loaded = options.read(sweep, sets, engine_args, consent=consent)
    with resumable(), display() as update:
        results = api.run(
            loaded,
            out,
            fresh=fresh,
            undo_fresh=undo_fresh,
            address=address,
            shortcuts=not no_shortcuts,
            verify=verify,
            budget=limits,
            _on_progress=update,
            _trackers=trackers or (),
        )
    print_cases(results, form)
    conclude(results)


def rescore(
    source: Annotated[str, typer.Argument(metavar="STORE", help="A store, or a sweep file with its store in --out.")],
    out: options.Out = None,
    sweep: options.SweepName = None,
    sets: options.Sets = None,
    consent: options.Consent = False,
    form: options.RowFormat = Format.table,
) -> None:
    """Score the stored answers again, with the task files as they are now. Starts no engine."""
    from raybench import api

    with resumable():
        results = api.rescore(source, out, sweep, options.overrides(sets, consent=consent))
    print_cases(results, form)
    conclude(results)


def conclude(results: "StoredResults") -> None:
    """Say what the run cost, and exit with 1 unless every case came to its end and met its target."""
    statuses = Counter(results.cases()["status"].to_pylist())
    last = results.runs()[-1]
    cost = [f"{count(last['samples_generated'], 'sample')} generated", f"{last['samples_reused']:,} reused"]
    if last["engine_starts"]:
        cost += [count(last["engine_starts"], "engine start"), f"{duration(last['device_s'])} of device time"]
    if last["forwards_run"] is not None:
        cost.append(f"{last['forwards_asked']:,} forwards asked for, {last['forwards_run']:,} run")
    cost += filter(None, [costs.rows_in_words([last]), costs.audits_in_words([last])])
    outcome = ", ".join(f"{number:,} {status}" for status, number in statuses.most_common())
    say(f"{count(statuses.total(), 'case')} in {results.files.label}: {outcome}. {'; '.join(cost)}.")
    has_missed = _tell_verdicts(results, datetime.fromisoformat(last["started_at"]))
    if last.get("shortfall"):
        say(_shortfall_in_words(last), "yellow")
        raise typer.Exit(1)
    if statuses["failed"] or statuses["partial"]:
        say("The `error` column has the details. The same command tries again what is missing.", "yellow")
        raise typer.Exit(1)
    if has_missed:
        raise typer.Exit(1)


def _shortfall_in_words(run: dict[str, Any]) -> str:
    shortfall = run["shortfall"]
    forwards = [count(run["forwards_asked"], "forward")] if run["forwards_asked"] else []
    spent = ", ".join([count(run["samples_generated"], "sample"), *forwards])
    return (
        f"Stopped by the budget {shortfall['budget']}, after {spent} and {duration(run['device_s'])} of device time. "
        f"{count(shortfall['samples'], 'sample')} of {count(shortfall['cases'], 'case')} still to generate. "
        "The same command goes on, with the whole budget again (without --fresh)."
    )


def _tell_verdicts(results: "StoredResults", began_at: datetime) -> bool:
    """Whether any is a fail."""
    cases = results.cases().select(["verdict", "case_id", "task", "verdict_note", "first_sample_at"])
    rows = cases.filter(cases["verdict"].is_valid()).sort_by("verdict").to_pylist()
    for row in rows[:_VERDICTS_SHOWN]:
        line = f"{row['verdict']}: case {row['case_id']} ({row['task']}): {row['verdict_note']}."
        say(line, "red" if row["verdict"] == "fail" else "green")
    failed = sum(row["verdict"] == "fail" for row in rows)
    if len(rows) > _VERDICTS_SHOWN:
        older = sum((row["first_sample_at"] or began_at) < began_at for row in rows)
        say(f"Of {len(rows):,} verdicts, {failed:,} fail and {older:,} rest on older samples. See `verdict_note`.")
    return failed > 0


COMMANDS = (plan, run, rescore)
