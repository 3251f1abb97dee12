"""The commands that read a store."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raybench.cli import options
from raybench.cli.console import harmless, say
from raybench.cli.options import Format
from raybench.cli.tables import MAX_ROWS, print_rows
from raybench.report.rows import rows_of

if TYPE_CHECKING:
    import pyarrow as pa

    from raybench.api import StoredResults

_SAMPLE_COLUMNS = ("case_id", "doc_id", "score", "output_tokens", "nfe", "text")
_REST = "`raybench show` with --where or --limit, or --format csv or json"
log = logging.getLogger(__name__)


def print_cases(results: "StoredResults", form: Format) -> None:
    _print_cases(results.cases(), results.swept, form)


def _print_cases(
    cases: "pa.Table", swept: Sequence[str], form: Format, asked: Sequence[str] = (), max_rows: int | None = MAX_ROWS
) -> None:
    from raybench.analysis.rows import cost_columns, without_task

    def filled(*names: str) -> list[str]:
        return [name for name in names if name in cases.column_names and cases[name].null_count < len(cases)]

    costs = cost_columns(cases.select(filled("decoding_strategy", "rows_per_token")).to_pylist())
    columns = [
        "case_id",
        *(["task"] if len(cases["task"].unique()) > 1 else []),
        *without_task(swept),
        *("status", "score", "tpf", *costs, *filled("output_tokens_per_s", "verdict"), *asked),
        *filled("error", "pruned_reason"),
    ]
    keep = {"case_id", "task", "score", "tpf", *costs, "output_tokens_per_s", "verdict", *asked}
    if cases["status"].unique().to_pylist() != ["done"]:
        keep.add("status")
    spare = filled("n_docs", "truncated", "ttft_p50_s", "latency_p50_s", "same_as", "nfe", "output_tokens")
    names = columns if form == Format.table else cases.column_names
    print_rows(rows_of([cases]), form, names, keep=keep, spare=spare, max_rows=max_rows, rest=_REST)


def show(
    store: options.Store,
    samples: Annotated[bool, typer.Option("--samples", help="Print the samples, and not the cases.")] = False,
    where: options.Where = None,
    sort: Annotated[
        str | None, typer.Option("--sort", metavar="A,-B", help="Sort by these columns; a minus for largest first.")
    ] = None,
    columns: Annotated[str | None, typer.Option("--columns", metavar="A,B", help="Print only these columns.")] = None,
    limit: Annotated[
        int | None, typer.Option("--limit", metavar="N", min=1, help=f"Print N rows. A table stops at {MAX_ROWS}.")
    ] = None,
    sweep: options.SweepName = None,
    form: options.RowFormat = Format.table,
) -> None:
    """Print a store's cases or samples, also during a run."""
    from raybench import reading

    chosen = reading.show(store, sweep, samples=samples, where=where, sort=sort, columns=columns, limit=limit)
    max_rows, names, place = limit or MAX_ROWS, chosen.columns, chosen.results.files.label
    if samples:
        if not columns and form == Format.table:
            names = [*_SAMPLE_COLUMNS, *(["error"] if any(chosen.cases["n_errors"].to_pylist()) else [])]
        rows = itertools.islice(rows_of(chosen.pieces), limit)
        print_rows(_noting_none(rows, place), form, names, max_rows=max_rows, rest=_REST)
        return
    if not len(chosen.cases):
        log.info(f"{place} has no {'such ' if where else ''}cases.")
    if columns:
        print_rows(rows_of(chosen.pieces), form, names, keep=(), max_rows=max_rows, rest=_REST)
    else:
        _print_cases(chosen.cases, chosen.results.swept, form, chosen.sorted_by, max_rows)


def _noting_none(rows: Iterator[dict[str, Any]], place: str) -> Iterator[dict[str, Any]]:
    first = list(itertools.islice(rows, 1))
    if not first:
        log.info(f"{place} has no such samples.")
    return itertools.chain(first, rows)


def export(
    store: options.Store,
    out: Annotated[str, typer.Option("--out", metavar="DIR", help="The folder to write to.")],
    form: Annotated[str, typer.Option("--format", metavar="FORMAT", help="csv, lm-eval, nightly or sweep.")] = "csv",
    sweep: options.SweepName = None,
) -> None:
    """Write a store's cases and samples in a form that other tools read."""
    from raybench import reading

    written, losses = reading.export(store, sweep, form, out)
    say(f"{len(written):,} file{'' if len(written) == 1 else 's'} written to {out}.")
    if losses:
        say("The export lacks what the store has lost.", "yellow")
        raise typer.Exit(1)


def report(
    store: options.Store,
    out: Annotated[str, typer.Option("--out", metavar="FILE", help="The HTML file to write.")] = "report.html",
    within: Annotated[
        float | None, typer.Option("--within", metavar="POINTS", help="As for `best`. Default: the search's, or 1.")
    ] = None,
    safe: options.Safe = True,
    points: options.Published = None,
    sweep: options.SweepName = None,
) -> None:
    """Write one HTML file that works offline, also during a run, and print its path."""
    from raybench import reading

    path = reading.report(store, sweep, out, within=within, safe=safe, published=points or ())
    print(harmless(str(path)))


COMMANDS = (show, report, export)
