"""The search command."""

from typing import Annotated

import typer

from raybench.analysis.query import flag_of
from raybench.cli import options
from raybench.cli.console import say
from raybench.cli.live import display
from raybench.cli.options import Format
from raybench.cli.sweeps import conclude, resumable
from raybench.cli.tables import print_rows


def search(
    sweep: options.SweepFile,
    out: options.Out = None,
    within: Annotated[
        float | None,
        typer.Option("--within", metavar="POINTS", help="Find the fastest case within this many of the reference."),
    ] = None,
    front: Annotated[bool, typer.Option("--front", help="Find the front of score against TPF.")] = False,
    each_task: options.EachTask = False,
    safe: Annotated[bool | None, options.SAFE_FLAG] = None,
    sets: options.Sets = None,
    engine_args: options.EngineArgs = None,
    fresh: options.Fresh = False,
    address: options.Address = None,
    no_shortcuts: options.NoShortcuts = False,
    consent: options.Consent = False,
    trackers: options.Trackers = None,
    form: options.RowFormat = Format.table,
) -> None:
    """Spend samples only where the answer is still open. By default, find the best score."""
    from raybench import api

    loaded = options.read(sweep, sets, engine_args, consent=consent)
    with resumable(), display() as update:
        # A switch that is not given leaves the file's value alone.
        results = api.search(
            loaded,
            out,
            within=within,
            front=front or None,
            each_task=each_task or None,
            safe=safe,
            fresh=fresh,
            address=address,
            shortcuts=not no_shortcuts,
            _on_progress=update,
            _trackers=trackers or (),
            _place_of=flag_of,
        )
    rows = results.answer()
    figures = ["search_score", "confirm_score", "tpf"]
    tasks = ["task"] if len({row["task"] for row in rows}) > 1 else []
    print_rows(
        rows, form, ["case_id", *tasks, *results.swept, *figures] if form == Format.table else None, keep=figures
    )
    is_decided = bool(rows) and rows[0]["decided"]
    say(results.summary(), "" if is_decided else "yellow")
    conclude(results)
    if not is_decided:
        raise typer.Exit(1)


COMMANDS = (search,)
