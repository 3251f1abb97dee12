"""The commands that read a store."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raybench.cli import answers, options
from raybench.cli.console import harmless, say
from raybench.cli.options import Format
from raybench.cli.tables import MAX_ROWS, print_rows
from raybench.errors import ConfigError
from raybench.report.rows import rows_of

if TYPE_CHECKING:
    import pyarrow as pa

    from raybench.store.results import Results

_SAMPLE_COLUMNS = ("case_id", "doc_id", "score", "output_tokens", "nfe", "text")
_REST = "`raybench show` with --where or --limit, or --format csv or json"
log = logging.getLogger(__name__)


def print_cases(results: "Results", form: Format) -> None:
    _print_cases(results.cases(), results.swept, form)


def _print_cases(
    cases: "pa.Table", swept: Sequence[str], form: Format, asked: Sequence[str] = (), max_rows: int | None = MAX_ROWS
) -> None:
    def filled(*names: str) -> list[str]:
        return [name for name in names if name in cases.column_names and cases[name].null_count < len(cases)]

    columns = [
        "case_id",
        *(["task"] if len(cases["task"].unique()) > 1 else []),
        *(name for name in swept if name != "dataset_name"),
        *("status", "score", "tpf", *filled("output_tokens_per_s", "verdict"), *asked),
        *filled("error", "pruned_reason"),
    ]
    keep = {"case_id", "task", "score", "tpf", "output_tokens_per_s", "verdict", *asked}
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
    from raybench.analysis import selection
    from raybench.store import samples as sample_table
    from raybench.store.results import Results

    results = Results(store, sweep=sweep)
    cases, place = results.cases(), results.files.label
    own = list(sample_table.COLUMNS) if samples else cases.column_names
    conditions = [selection.Condition(text, [*own, *cases.column_names], place) for text in where or ()]
    picked = selection.find_columns(columns, own, place)
    order = selection.sort_keys(sort, own, place)
    max_rows = limit or MAX_ROWS
    of_samples = [c for c in conditions if samples and c.column in own and c.column not in ("case_id", "task")]
    for condition in conditions:
        if condition not in of_samples:
            cases = condition.apply(cases)
    if samples:
        names = picked or list(sample_table.DEFAULT_COLUMNS)
        if form == Format.table and not picked:
            names = [*_SAMPLE_COLUMNS, *(["error"] if any(cases["n_errors"].to_pylist()) else [])]
        batches = selection.samples(results, cases["case_id"].to_pylist(), names, of_samples, order, limit)
        rows = itertools.islice(rows_of(batches), limit)
        print_rows(_noting_none(rows, place), form, names, max_rows=max_rows, rest=_REST)
        return
    cases = selection.sort(cases, order)[:limit]
    if not len(cases):
        log.info(f"{place} has no {'such ' if conditions else ''}cases.")
    if picked:
        print_rows(rows_of([cases.select(picked)]), form, picked, keep=(), max_rows=max_rows, rest=_REST)
    else:
        _print_cases(cases, results.swept, form, [name for name, _ in order], max_rows)


def _noting_none(rows: Iterator[dict[str, Any]], place: str) -> Iterator[dict[str, Any]]:
    first = list(itertools.islice(rows, 1))
    if not first:
        log.info(f"{place} has no such samples.")
    return itertools.chain(first, rows)


def export(
    store: options.Store,
    out: Annotated[str, typer.Option("--out", metavar="DIR", help="The folder to write to.")],
    form: Annotated[str, typer.Option("--format", metavar="FORMAT", help="csv, lm-eval or nightly.")] = "csv",
    sweep: options.SweepName = None,
) -> None:
    """Write a store's cases and samples in a form that other tools read."""
    from raybench.report import exports
    from raybench.report.output import local_path
    from raybench.store.results import Results

    results = Results(store, sweep=sweep)
    written = exports.export(results, form, local_path(out))
    say(f"{len(written):,} file{'' if len(written) == 1 else 's'} written to {out}.")
    if results.losses:
        say("The export lacks what the store has lost.", "yellow")
        raise typer.Exit(1)


def report(
    store: options.Store,
    out: Annotated[str, typer.Option("--out", metavar="FILE", help="The HTML file to write.")] = "report.html",
    within: Annotated[
        float | None, typer.Option("--within", metavar="POINTS", help="As for `best`. Default: the search's, or 1.")
    ] = None,
    points: options.Published = None,
    sweep: options.SweepName = None,
) -> None:
    """Write one HTML file that works offline, also during a run, and print its path."""
    from raybench.report.output import local_path, writing
    from raybench.report.page import render
    from raybench.store.results import Results

    path = local_path(out)
    if path.is_dir():
        path /= "report.html"
    if path.suffix.lower() not in ("", ".html", ".htm"):
        raise ConfigError(
            f"--out {out}: a report is an HTML page, so end its name in .html. "
            "`raybench plot` draws a PDF, SVG or PNG, and `raybench table` writes LaTeX, Markdown or CSV."
        )
    results = Results(store, sweep=sweep)
    if within is None:
        within = results.record().get("search", {}).get("within")
    page = render(results, within=1.0 if within is None else within, published=points or ())
    with writing(path) as file:
        file.write(page)
    print(harmless(str(path)))


COMMANDS = (show, answers.best, answers.pareto, answers.aup, answers.compare, report, export)
