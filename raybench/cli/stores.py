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
    from raybench.removing import Removal, Results

_CASES_LISTED = 50


def merge(
    stores: Annotated[
        list[str], typer.Argument(metavar="STORE...", help="The stores to join. Where they differ, the first counts.")
    ],
    out: Annotated[str, typer.Option("--out", metavar="STORE", help="The new store.")],
) -> None:
    """Make one store from several, which stay as they are."""
    from raybench.merging import merge as merging

    merged = merging.merge(stores, out)
    if merged is None:
        return
    label = merged.label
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
    from raybench import removing

    def agree(planned: "Removal", results: "Results") -> None:
        _describe(planned, results)
        if not yes:
            _ask()

    if removed := removing.remove(store, where or (), sweep=sweep, agree=agree):
        what = f"{count(len(removed.case_ids), 'case')} and {count(removed.samples, 'sample')}"
        say(f"Removed {what} from {removed.label}.")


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
