"""The commands that make a paper's table and figure."""

import sys
from enum import StrEnum
from typing import Annotated

import typer

from raybench.analysis.query import Query
from raybench.cli import options
from raybench.cli.console import harmless, say
from raybench.cli.tables import print_rows, printing, write_rows


class TableFormat(StrEnum):
    table = "table"
    markdown = "markdown"
    latex = "latex"
    csv = "csv"
    json = "json"


@options.with_query(without=("by", "minimize"))
def table(
    location: options.Location,
    query: Query,
    rows: Annotated[
        str | None, typer.Option("--rows", metavar="A,B", help="The settings that go down. Default: all that vary.")
    ] = None,
    columns: Annotated[
        str | None, typer.Option("--columns", metavar="A,B", help="What goes across. Default: task.")
    ] = None,
    values: Annotated[
        str | None, typer.Option("--values", metavar="A,B", help="What a cell shows. Default: score, speeds, speedup.")
    ] = None,
    intervals: Annotated[bool, typer.Option("--intervals", help="Give each score its 95% interval.")] = False,
    sweep: options.SweepName = None,
    form: Annotated[TableFormat, typer.Option("--format", help="How to print it.")] = TableFormat.table,
    out: Annotated[str | None, typer.Option("--out", metavar="FILE", help="Write it to this file.")] = None,
) -> None:
    """A paper's table: models and settings down, tasks across, with score, TPF and speed-up."""
    from raybench import reading
    from raybench.report.output import local_path, writing
    from raybench.report.table_formats import FORMATS

    made = reading.table(location, sweep, query, rows=rows, columns=columns, values=values, intervals=intervals)
    flat = made.rows(as_text=form == TableFormat.csv)
    if out is not None:
        with writing(local_path(out)) as file:
            if form in FORMATS:
                file.write(FORMATS[form](made))
            else:
                write_rows(flat, options.Format(form), file)
    elif form in FORMATS:
        with printing():
            sys.stdout.write(harmless(FORMATS[form](made)))
    else:
        print_rows(flat, options.Format(form))
    if out is not None or form not in (TableFormat.table, TableFormat.markdown):
        for note in made.notes:
            say(f"note: {note}")


@options.with_query(without=("by",))
def plot(
    location: options.Location,
    query: Query,
    out: Annotated[str, typer.Option("--out", metavar="FILE", help="A .pdf, .svg or .png file.")],
    series: Annotated[
        str | None, typer.Option("--series", metavar="A,B", help="A curve for each value. Default: each method.")
    ] = None,
    facet: Annotated[
        str | None, typer.Option("--facet", metavar="A,B", help="A panel for each value, as for each task.")
    ] = None,
    within: options.Within = 1.0,
    safe: options.Safe = True,
    published: options.Published = None,
    width: Annotated[
        float | None,
        typer.Option("--width", metavar="INCHES", min=2, max=30, help="Default: 3.3, or 6.9 from three panels on."),
    ] = None,
    no_intervals: Annotated[bool, typer.Option("--no-intervals", help="Leave the error bars out.")] = False,
    sweep: options.SweepName = None,
) -> None:
    """Draw score against speed for a paper, and print the file's path."""
    from raybench import reading
    from raybench.analysis.answers import Goal

    path = reading.plot(
        location,
        sweep,
        query,
        out,
        series=series,
        facet=facet,
        goal=Goal(within, safe=safe),
        published=published or (),
        width=width,
        intervals=not no_intervals,
    )
    print(harmless(str(path)))


COMMANDS = (table, plot)
