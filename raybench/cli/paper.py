"""The commands that make a paper's table and figure."""

import sys
from enum import StrEnum
from typing import Annotated

import typer

from raybench.cli import options
from raybench.cli.answers import Average, Location, MeanOver, Minimize, Within, X, Y
from raybench.cli.console import harmless, say
from raybench.cli.tables import print_rows, printing, write_rows


class TableFormat(StrEnum):
    table = "table"
    markdown = "markdown"
    latex = "latex"
    csv = "csv"
    json = "json"


def table(
    location: Location,
    rows: Annotated[
        str | None, typer.Option("--rows", metavar="A,B", help="The settings that go down. Default: all that vary.")
    ] = None,
    columns: Annotated[
        str | None, typer.Option("--columns", metavar="A,B", help="What goes across. Default: task.")
    ] = None,
    values: Annotated[
        str | None, typer.Option("--values", metavar="A,B", help="What a cell shows. Default: score,tpf,speedup.")
    ] = None,
    average: Annotated[bool, typer.Option("--average", help="Add each setting's mean over the tasks.")] = False,
    intervals: Annotated[bool, typer.Option("--intervals", help="Give each score its 95% interval.")] = False,
    where: options.Where = None,
    mean_over: MeanOver = None,
    x: X = None,
    y: Y = None,
    sweep: options.SweepName = None,
    form: Annotated[TableFormat, typer.Option("--format", help="How to print it.")] = TableFormat.table,
    out: Annotated[str | None, typer.Option("--out", metavar="FILE", help="Write it to this file.")] = None,
) -> None:
    """A paper's table: models and settings down, tasks across, with score, TPF and speed-up."""
    from raybench.analysis import paper_table, points
    from raybench.analysis.ranking import Query
    from raybench.report.output import local_path, writing
    from raybench.report.table_formats import FORMATS

    source = points.open_source(location, sweep, (x, y))
    query = Query(x=x, y=y, average=average, where=where, mean_over=mean_over)
    made = paper_table.build(source, query, rows=rows, columns=columns, values=values, intervals=intervals)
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


def plot(
    location: Location,
    out: Annotated[str, typer.Option("--out", metavar="FILE", help="A .pdf, .svg or .png file.")],
    series: Annotated[
        str | None, typer.Option("--series", metavar="A,B", help="A curve for each value. Default: model and rule.")
    ] = None,
    facet: Annotated[
        str | None, typer.Option("--facet", metavar="A,B", help="A panel for each value, as for each task.")
    ] = None,
    within: Within = 1.0,
    published: options.Published = None,
    width: Annotated[
        float | None,
        typer.Option("--width", metavar="INCHES", min=2, max=30, help="Default: 3.3, or 6.9 from three panels on."),
    ] = None,
    no_intervals: Annotated[bool, typer.Option("--no-intervals", help="Leave the error bars out.")] = False,
    average: Average = False,
    where: options.Where = None,
    mean_over: MeanOver = None,
    x: X = None,
    y: Y = None,
    minimize: Minimize = None,
    sweep: options.SweepName = None,
) -> None:
    """Draw score against speed for a paper, and print the file's path."""
    from raybench.analysis import points
    from raybench.analysis.ranking import Query
    from raybench.report import curves
    from raybench.report.output import local_path
    from raybench.report.plot import format_of, save

    path = local_path(out)
    format_of(path)
    source = points.open_source(location, sweep, (x, y))
    query = Query(x=x, y=y, minimize=minimize, average=average, where=where, mean_over=mean_over)
    arranged = curves.arrange(source, query, series=series, facet=facet, within=within, published=published or ())
    save(arranged, path, width=width, intervals=not no_intervals)
    print(harmless(str(path)))


COMMANDS = (table, plot)
