"""The commands that draw conclusions: best, pareto, aup and compare."""

import shutil
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raybench.analysis.query import Query
from raybench.cli import options
from raybench.cli.console import harmless, say
from raybench.cli.options import Format
from raybench.cli.tables import print_rows, printing

if TYPE_CHECKING:
    from raybench.analysis.groups import Group
    from raybench.analysis.source import Source


@printing()
def _tell(text: str, form: str, indent: str = "") -> None:
    """Prose goes under a table, and never among JSON or CSV."""
    if form == Format.table:
        width = shutil.get_terminal_size().columns
        print(textwrap.fill(harmless(text), width, subsequent_indent=indent, break_on_hyphens=False))
    else:
        say(text)


def _print_points(
    source: "Source", groups: Sequence["Group"], rows: Sequence[dict[str, Any]], form: Format, *, is_truncated: bool
) -> None:
    from raybench.analysis.rows import cost_columns, without_task

    x, y = groups[0].x, groups[0].y
    labels = [name for group in groups for name in group.labels] if len(groups) > 1 else []
    flags = ["truncated"] if is_truncated else []
    spread = [name for name in (f"{y}_std", "n_repeats") if name in rows[0]]
    columns = [*source.columns, *spread]
    if source.documents:
        swept = without_task(source.swept)
        given = [name for name in ("case_id", *labels, *swept) if any(row.get(name) is not None for row in rows)]
        costs = cost_columns([row for group in groups for row in (*group.rows, *group.references)])
        columns = list(dict.fromkeys([*given, y, *spread, x, *costs, *flags]))
    print_rows(rows, form, columns, keep={"case_id", x, y, "rows_per_token", *labels, *flags, *spread[:1]})


@options.with_query()
def best(
    location: options.Location,
    query: Query,
    within: options.Within = 1.0,
    each_task: Annotated[
        bool, typer.Option("--each-task", help="Choose one setting that is within the points on every task.")
    ] = False,
    safe: options.Safe = False,
    save: Annotated[
        str | None, typer.Option("--save", metavar="FILE", help="Write the case as a diffulex_bench config.")
    ] = None,
    sweep: options.SweepName = None,
    form: options.RowFormat = Format.table,
) -> None:
    """The fastest case within some points of the reference, and what to expect of it on new documents."""
    from raybench import reading
    from raybench.analysis.rows import describe

    source, found = reading.best(location, sweep, query, within, each_task=each_task, safe=safe, save=save)
    if not found:
        print_rows([], form, source.columns)
        raise typer.Exit(0 if save is None else 1)
    rows = [answer.as_row() if source.documents else answer.row for answer in found]
    is_truncated = any(answer.row.is_truncated for answer in found)
    _print_points(source, [answer.group for answer in found], rows, form, is_truncated=is_truncated)
    for answer in found:
        name = describe(answer.row, source.swept)
        labels = {key: value for key, value in answer.group.labels.items() if key not in source.swept}
        title = f" on {replace(answer.group, labels=labels).title}" if len(found) > 1 and labels else ""
        _tell(f"{answer.question}{title}{': ' if name else ''}{name}. {answer.finding()}", form)
    if any(answer.outlook and not answer.outlook.is_safe for answer in found):
        say("--safe gives the fastest case whose chance is 90% or more.")
    if save is not None:
        say(f"Its config is in {save}.")


@options.with_query()
def pareto(
    location: options.Location, query: Query, sweep: options.SweepName = None, form: options.RowFormat = Format.table
) -> None:
    """The cases that no other beats on both score and speed, slowest first."""
    from raybench import reading

    source, groups = reading.pareto(location, sweep, query)
    rows = [row for group in groups for row in group.front()]
    _print_points(source, groups, rows, form, is_truncated=any(row.is_truncated for row in rows))


@options.with_query(without=("minimize",))
def aup(
    location: options.Location,
    query: Query,
    y_max: Annotated[
        str | None,
        typer.Option("--y-max", metavar="PERCENT", help="A number or a column. Default: the task's best score."),
    ] = None,
    sweep: options.SweepName = None,
    form: options.RowFormat = Format.table,
) -> None:
    """Accuracy under parallelism, as d3LLM defines it: one figure for each curve of score against TPF."""
    from raybench import reading

    rows = reading.aup(location, sweep, query, y_max)
    columns = [name for name in rows[0] if name != "simulated"]
    print_rows(rows, form, columns, keep=columns[:-2])


class ComparisonFormat(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"
    markdown = "markdown"


def compare(
    old: Annotated[str, typer.Argument(metavar="OLD", help="STORE, STORE@SWEEP or STORE@CASE.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="What to compare with it, in the same forms.")],
    alpha: Annotated[
        float, typer.Option("--alpha", metavar="LEVEL", help="The chance of any false alarm over the scores.")
    ] = 0.05,
    slowdown: Annotated[
        float, typer.Option("--slowdown", metavar="PERCENT", min=0, max=100, help="The loss of throughput to allow.")
    ] = 10.0,
    sweep: options.SweepName = None,
    form: Annotated[ComparisonFormat, typer.Option("--format", help="How to print it.")] = ComparisonFormat.table,
) -> None:
    """Compare two stores or cases document by document. Exits with 1 if worse, incomplete or not comparable."""
    from raybench import reading
    from raybench.report.comparison import cells, details, markdown

    result = reading.compare(old, new, sweep, alpha=alpha, slowdown=slowdown)
    lines = [*result.remarks(), result.summary()]
    if form == ComparisonFormat.table:
        short = cells(result)
        *names, interval, scores = short[0]
        rows = [row | {"simulated": match.case["simulated"]} for row, match in zip(short, result.matches, strict=True)]
        keep = ("case_id", "task", "verdict", "points", "p_holm", "flips", "tok/s")
        print_rows(rows, Format.table, names, keep=keep, spare=[interval, scores])
        lines = [*details(result), *lines]
    elif form == ComparisonFormat.markdown:
        with printing():
            print(markdown(result), end="")
    else:
        print_rows([match.row() for match in result.matches], Format(form))
    for line in lines:
        _tell(line, form, indent="  ")
    if result.failed:
        raise typer.Exit(1)


COMMANDS = (best, pareto, aup, compare)
