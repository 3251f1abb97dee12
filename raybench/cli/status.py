"""The status command."""

from typing import Annotated, Any

import typer

from raybench.cli import options
from raybench.cli.console import harmless
from raybench.cli.live import bar, duration, showing
from raybench.cli.options import Format
from raybench.cli.tables import print_rows, printing

_STATES = {
    "starting": "starting. A driver on {host} is alive, and has not begun its work",
    "running": "running. Its driver on {host} is alive",
    "dead": "dead. Its driver on {host} was killed, or has lost the store. The same command resumes",
    "finished": "finished",
    "interrupted": "interrupted. The same command resumes",
    "stopped": "stopped by an error. The same command resumes",
    "out of budget": "out of budget. The same command goes on",
    "empty": "no run is recorded",
}


def status(
    store: options.Store,
    watch: Annotated[bool, typer.Option("--watch", help="Follow the run until it ends.")] = False,
    form: options.RowFormat = Format.table,
) -> None:
    """Show how far the store's latest run has got, the time left, and whether its driver is alive."""
    from raybench import api

    try:
        with showing("waiting for a sign of life from the driver") as show:
            for row in api.status(store, watch=watch):
                if watch and row["state"] in api.UNDER_WAY:
                    done, total = _fraction(row)
                    show(bar(total, done), "\n".join(_lines(row)))
    except KeyboardInterrupt:
        raise typer.Exit(130) from None
    if form != Format.table:
        print_rows([row], form)
        return
    with printing():
        print(harmless("\n".join(_lines(row))))


def _fraction(row: dict[str, Any]) -> tuple[int, int]:
    """How much is done, and of how much. A search has no such total."""
    return row["n_docs"] or 0, 0 if row["command"] == "search" else row["n_docs_total"] or 0


def _lines(row: dict[str, Any]) -> list[str]:
    subject = f"{row['command']} of {row['sweep']}" if row["command"] and row["sweep"] else "the store"
    lines = [f"{subject}: {_STATES.get(row['state'], row['state']).format(host=row['host'])}."]
    if row["cases"] is not None:
        done, total = _fraction(row)
        ended = ", ".join(
            f"{row[f'cases_{end}']:,} {end}" for end in ("done", "failed", "pruned") if row[f"cases_{end}"]
        )
        documents = f"{100 * done // total}%  documents {done:,}/{total:,}" if total else f"documents {done:,}"
        lines.append(f"{documents}  cases {row['cases']:,}" + (f" ({ended})" if ended else ""))
    if row["samples_generated"] is not None:
        parts = [f"this run: samples {row['samples_generated']:,}", f"device time {duration(row['device_s'])}"]
        parts += [] if row["engines"] is None else [f"engines {row['engines']}"]
        parts += [] if row["left_s"] is None else [f"left {duration(row['left_s'])}"]
        lines.append("  ".join(parts))
    return [*lines, row["note"]] if row["note"] else lines


COMMANDS = (status,)
