"""The commands for clusters: submit and doctor."""

import sys
from typing import Annotated, Any

import typer

from raybench.cli import options
from raybench.cli.console import harmless, say
from raybench.cli.options import Format
from raybench.cli.tables import print_rows
from raybench.errors import ConfigError


def submit(
    sweep: options.SweepFile,
    out: Annotated[str, typer.Option("--out", metavar="STORE", help="A bucket, or an absolute path on the head node.")],
    address: Annotated[
        str, typer.Option("--address", metavar="URL", envvar="RAY_API_SERVER_ADDRESS", help="The Ray dashboard.")
    ] = "http://127.0.0.1:8265",
    sets: options.Sets = None,
    engine_args: options.EngineArgs = None,
    search: Annotated[bool, typer.Option("--search", help="Search the sweep instead of running all of it.")] = False,
    fresh: options.Fresh = False,
    no_shortcuts: options.NoShortcuts = False,
    consent: options.Consent = False,
    budget: options.Budget = None,
    trackers: options.Trackers = None,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Print the job's id and return.")] = False,
) -> None:
    """Run a sweep as a Ray job, which goes on when this machine leaves, and follow its log."""
    from raybench import api

    if options.budget(budget) and search:
        raise ConfigError("--budget is for a run. Limit a search with, say, --set search.budget.device_s=3600.")
    loaded = options.read(sweep, sets, engine_args, consent=consent)
    flags = {"--fresh": fresh, "--no-shortcuts": no_shortcuts}
    command = ["search" if search else "run", *(flag for flag, is_set in flags.items() if is_set)]
    for flag, values in (("--budget", budget), ("--log", trackers)):
        command += [word for value in values or () for word in (flag, value)]
    job = api.submit(loaded, command, out, address)
    say(f"Submitted as job {job.id}. `ray job logs -f` follows it, and `ray job stop` ends it.")
    if no_wait:
        print(job.id)
        return
    try:
        raise typer.Exit(job.follow(lambda text: sys.stderr.write(harmless(text))))
    except (KeyboardInterrupt, OSError) as error:
        say(f"No longer following. Job {job.id} goes on.", "yellow")
        raise typer.Exit(130 if isinstance(error, KeyboardInterrupt) else 1) from None


def doctor(
    sweep: Annotated[str | None, typer.Argument(metavar="[SWEEP]", help="Also check what this sweep needs.")] = None,
    address: options.Address = None,
    sets: options.Sets = None,
    form: options.RowFormat = Format.table,
) -> None:
    """Report each node's devices and versions, and whether it has a sweep's models and backend."""
    from raybench import api

    rows = api.doctor(options.read(sweep, sets, None) if sweep else None, address)
    if form != Format.table:
        print_rows(rows, form)
    else:
        for row in rows:
            print(harmless(_node_in_words(row)))
    if any(row["problems"] for row in rows):
        raise typer.Exit(1)


def _node_in_words(row: dict[str, Any]) -> str:
    names = [name for name in row if name not in ("node", "devices", "runs_engines", "models", "problems")]
    lines = [
        f"{row['node']}: {row['devices']}{'' if row['runs_engines'] else ' (runs no engines)'}",
        ", ".join(f"{name} {row[name]}" for name in names if row[name]),
        "not installed: " + (", ".join(name for name in names if not row[name]) or "nothing"),
        *(f"{name}: {state}" for name, state in (row["models"] or {}).items()),
        *(f"PROBLEM: {problem}" for problem in row["problems"]),
    ]
    return "\n  ".join(lines)


COMMANDS = (submit, doctor)
