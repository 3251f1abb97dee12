"""The commands that draw conclusions: best, pareto, aup and compare."""

import logging
import shutil
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raybench.cli import options
from raybench.cli.console import harmless, say
from raybench.cli.options import Format
from raybench.cli.tables import print_rows, printing
from raybench.errors import ConfigError

if TYPE_CHECKING:
    from raybench.analysis.points import Group, Source

Location = Annotated[str, typer.Argument(metavar="SOURCE", help="A store, or a CSV or Parquet table of points.")]
X = Annotated[str | None, typer.Option("--x", metavar="COLUMN", help="The speed. Default: tpf.")]
Y = Annotated[str | None, typer.Option("--y", metavar="COLUMN", help="The score. Default: score, or accuracy.")]
By = Annotated[str | None, typer.Option("--by", metavar="A,B", help="Answer for each value of these columns.")]
Minimize = Annotated[
    str | None, typer.Option("--minimize", metavar="A,B", help="Columns of which less is better, beside times and nfe.")
]
Average = Annotated[bool, typer.Option("--average", help="Use each setting's mean over the tasks.")]
MeanOver = Annotated[
    str | None, typer.Option("--mean-over", metavar="A,B", help="Take cases that differ only in these for repeats.")
]
Within = Annotated[
    float, typer.Option("--within", metavar="POINTS", help="How far below the reference a score may be.")
]
Safe = Annotated[
    bool, typer.Option("--safe", help="Take only a case that is within the points on new documents, with 90% chance.")
]
log = logging.getLogger(__name__)


@printing()
def _tell(text: str, form: str, indent: str = "") -> None:
    """Prose goes under a table, and never among JSON or CSV."""
    if form == Format.table:
        width = shutil.get_terminal_size().columns
        print(textwrap.fill(harmless(text), width, subsequent_indent=indent, break_on_hyphens=False))
    else:
        say(text)


def _print_points(source: "Source", groups: Sequence["Group"], rows: list[dict[str, Any]], form: Format) -> None:
    from raybench.analysis.points import is_truncated

    x, y = groups[0].x, groups[0].y
    labels = [name for group in groups for name in group.labels] if len(groups) > 1 else []
    flags = ["truncated"] if any(map(is_truncated, rows)) else []
    spread = [name for name in (f"{y}_std", "n_repeats") if name in rows[0]]
    columns = [*source.columns, *spread]
    if source.documents:
        swept = (name for name in source.swept if name != "dataset_name")
        given = [name for name in ("case_id", *labels, *swept) if any(row.get(name) is not None for row in rows)]
        columns = [*given, y, *spread, x, *flags]
    print_rows(rows, form, columns, keep={"case_id", x, y, *labels, *flags, *spread[:1]})


def best(
    location: Location,
    within: Within = 1.0,
    save: Annotated[
        str | None, typer.Option("--save", metavar="FILE", help="Write the case as a diffulex_bench config.")
    ] = None,
    task: Annotated[str | None, typer.Option("--task", metavar="NAME", help="Answer for this task alone.")] = None,
    x: X = None,
    y: Y = None,
    by: By = None,
    minimize: Minimize = None,
    average: Average = False,
    each_task: Annotated[
        bool, typer.Option("--each-task", help="Choose one setting that is within the points on every task.")
    ] = False,
    safe: Safe = False,
    where: options.Where = None,
    mean_over: MeanOver = None,
    sweep: options.SweepName = None,
    form: options.RowFormat = Format.table,
) -> None:
    """The fastest case within some points of the reference, and what to expect of it on new documents."""
    from raybench.analysis import answers, points
    from raybench.analysis.documents import describe
    from raybench.analysis.ranking import Query
    from raybench.report.output import local_path, writing

    source = points.open_source(location, sweep, (x, y))
    query = Query(x=x, y=y, by=by, minimize=minimize, average=average, where=where, mean_over=mean_over, task=task)
    found = answers.choose(source, query, within, each_task=each_task, safe=safe)
    if not found:
        print_rows([], form, source.columns)
        raise typer.Exit(0 if save is None else 1)
    if save is not None:
        if len(found) > 1:
            raise ConfigError(
                f"--save writes one case, and there are {len(found)} answers: "
                f"{points.some([answer.group.title for answer in found])}. Choose one with --task or --where, "
                "or one for all tasks with --each-task or --average."
            )
        path = local_path(save)
        config = answers.as_config(source, found[0].row, as_json=path.suffix.lower() == ".json")
        with writing(path) as file:
            file.write(config)
    rows = [answer.as_row() if source.documents else answer.row for answer in found]
    _print_points(source, [answer.group for answer in found], rows, form)
    for answer in found:
        name = describe(answer.row, source.swept)
        labels = {key: value for key, value in answer.group.labels.items() if key not in source.swept}
        title = f" on {replace(answer.group, labels=labels).title}" if len(found) > 1 and labels else ""
        _tell(f"{answer.question}{title}{': ' if name else ''}{name}. {answer.finding()}", form)
    if any(answer.outlook and not answer.outlook.is_safe for answer in found):
        say("--safe gives the fastest case whose chance is 90% or more.")
    if save is not None:
        say(f"Its config is in {save}.")


def pareto(
    location: Location,
    x: X = None,
    y: Y = None,
    by: By = None,
    minimize: Minimize = None,
    average: Average = False,
    where: options.Where = None,
    mean_over: MeanOver = None,
    sweep: options.SweepName = None,
    form: options.RowFormat = Format.table,
) -> None:
    """The cases that no other beats on both score and speed, slowest first."""
    from raybench.analysis import points
    from raybench.analysis.ranking import Query, rank

    source = points.open_source(location, sweep, (x, y))
    groups = rank(source, Query(x=x, y=y, by=by, minimize=minimize, average=average, where=where, mean_over=mean_over))
    _print_points(source, groups, [row for group in groups for row in group.front()], form)


def aup(
    location: Location,
    y_max: Annotated[
        str | None,
        typer.Option("--y-max", metavar="PERCENT", help="A number or a column. Default: the task's best score."),
    ] = None,
    x: X = None,
    y: Y = None,
    by: By = None,
    average: Average = False,
    sweep: options.SweepName = None,
    form: options.RowFormat = Format.table,
) -> None:
    """Accuracy under parallelism, as d3LLM defines it: one figure for each curve of score against TPF."""
    from raybench.analysis import answers, points
    from raybench.analysis.ranking import Query, rank

    source = points.open_source(location, sweep, (x, y))
    x = points.number_column(source, x, ["tpf"], "--x")
    if x in points.THROUGHPUTS:
        log.warning(f"AUP is defined on TPF, so a figure from {x} compares with no published one.")
    by = ",".join(filter(None, [by, source.first_of(["family"])]))
    rows = answers.aup_rows(source, rank(source, Query(x=x, y=y, by=by, average=average)), y_max)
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
    from raybench.analysis import comparison
    from raybench.report.comparison import cells, details, markdown

    sides = comparison.open_side(old, sweep), comparison.open_side(new, sweep)
    result = comparison.compare(*sides, alpha=alpha, slowdown=slowdown)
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
