"""The commands that join stores and take cases out of one."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from raybench.cli import options
from raybench.cli.console import say
from raybench.cli.options import Format
from raybench.cli.sweeps import count
from raybench.cli.tables import print_rows
from raybench.errors import ConfigError
from raybench.report.rows import rows_of

if TYPE_CHECKING:
    from raybench.store.removal import Removal
    from raybench.store.results import Results

_CASES_LISTED = 50


def merge(
    stores: Annotated[
        list[str], typer.Argument(metavar="STORE...", help="The stores to join. Where they differ, the first counts.")
    ],
    out: Annotated[str, typer.Option("--out", metavar="STORE", help="The new store.")],
) -> None:
    """Make one store from several, which stay as they are."""
    from raybench.merging import merge as merging
    from raybench.store.files import Files

    merged, label = merging.merge(stores, out), Files(out).label
    if merged is None:
        say(f"{label} already holds this merge.")
        return
    repeated = f" Left out as repeats: {count(merged.repeated, 'sample')}." if merged.repeated else ""
    contents = f"{count(merged.cases, 'case')} of {count(merged.sweeps, 'sweep')}"
    say(f"{label} has {contents}, and {count(merged.samples, 'sample')}.{repeated}")
    if not merged.is_whole:
        say(f"It may lack what its sources had lost. Running their sweeps on {label} makes only that.", "yellow")
        raise typer.Exit(1)


def rm(
    store: options.Store,
    where: options.Where = None,
    sweep: options.SweepName = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
) -> None:
    """Remove cases from a store, with the samples that no other case uses."""
    from raybench.store import removal
    from raybench.store.results import Results
    from raybench.store.writer import locked

    if not where:
        raise ConfigError("say which cases to remove, as in --where status=failed. `raybench show` takes the same.")
    files = Results(store, sweep=sweep).files  # a folder that is no store must not get a lock
    with locked(files) as lock:
        if earlier := removal.finish(files, lock.run_id):
            say(f"Finished an earlier removal of {count(earlier, 'case')}.")
        results = Results(store, sweep=sweep)
        case_ids = _matching(results, where)
        if not case_ids and earlier:
            return
        if not case_ids:
            hint = ", and --sweep all takes in its other sweeps" if results.sweeps()[len(results.sweep_ids) :] else ""
            raise ConfigError(
                f"{files.label}: no case meets {' and '.join(map(repr, where))}, so nothing is removed. "
                f"`raybench show` lists the cases{hint}."
            )
        planned = removal.Removal(results, case_ids)
        _describe(planned, results)
        if not yes:
            _ask()
        lock.confirm()  # the question may have stood for days
        planned.carry_out(lock.run_id)
    say(f"Removed {count(len(planned.case_ids), 'case')} and {count(planned.samples, 'sample')} from {files.label}.")


def _matching(results: "Results", where: list[str]) -> list[str]:
    from raybench.analysis.selection import Condition

    cases = results.cases()
    for text in where:
        cases = Condition(text, cases.column_names, results.files.label).apply(cases)
    case_ids: list[str] = cases["case_id"].to_pylist()
    return case_ids


def _describe(planned: "Removal", results: "Results") -> None:
    cases = results.cases()
    cases = cases.filter([case_id in planned.case_ids for case_id in cases["case_id"].to_pylist()])
    names = ["case_id", "task", *(name for name in results.swept if name != "dataset_name"), "status", "n_docs"]
    rest = "`raybench show` with the same --where"
    print_rows(rows_of([cases]), Format.table, names, keep={"case_id", "task"}, max_rows=_CASES_LISTED, rest=rest)
    say(f"To remove: {count(len(planned.case_ids), 'case')} and {count(planned.samples, 'sample')}.")
    if planned.samples_kept:
        say(f"Kept, since other cases use them: {count(planned.samples_kept, 'sample')}.")
    if planned.in_other_sweeps:
        say(f"Other sweeps keep {planned.in_other_sweeps:,} of these cases. --sweep all removes them there too.")


def _ask() -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise ConfigError("there is no terminal on which to ask, so nothing is removed. Add --yes to go ahead.")
    if not typer.confirm("Remove them?", err=True):
        say("Nothing is removed.")
        raise typer.Exit(1)


COMMANDS = (merge, rm)
