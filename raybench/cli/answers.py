"""The commands that draw conclusions: best, time, pareto, aup and compare."""

import math
import shutil
import textwrap
from collections.abc import Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raybench.analysis.query import Query
from raybench.cli import options
from raybench.cli.console import harmless, say
from raybench.cli.live import display
from raybench.cli.options import Format
from raybench.cli.sweeps import conclude, resumable
from raybench.cli.tables import print_rows, printing

if TYPE_CHECKING:
    from raybench.analysis.answers import Goal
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

    y = groups[0].y
    speeds = [row["speedup_by"] for row in rows if "speedup_by" in row] or [group.x for group in groups]
    labels = [name for group in groups for name in group.labels] if len(groups) > 1 else []
    flags = ["truncated"] if is_truncated else []
    spread = [name for name in (f"{y}_std", "n_repeats") if name in rows[0]]
    columns = [*source.columns, *spread]
    if source.documents:
        swept = without_task(source.swept)
        given = [name for name in ("case_id", *labels, *swept) if any(row.get(name) is not None for row in rows)]
        costs = cost_columns([row for group in groups for row in (*group.rows, *group.references)])
        columns = list(dict.fromkeys([*given, y, *spread, *speeds, *costs, *flags]))
    print_rows(rows, form, columns, keep={"case_id", *speeds, y, "rows_per_token", *labels, *flags, *spread[:1]})


@options.with_query()
def best(
    location: options.Location,
    query: Query,
    within: options.Within = 1.0,
    safe: options.Safe = True,
    each_task: options.EachTask = False,
    across_models: options.AcrossModels = False,
    save: Annotated[
        str | None, typer.Option("--save", metavar="FILE", help="Write the case as a diffulex_bench config.")
    ] = None,
    sweep: options.SweepName = None,
    form: options.RowFormat = Format.table,
) -> None:
    """The setting to ship: the fastest case that stays within some points of the reference on new documents."""
    from raybench.analysis.answers import Goal

    _print_best(location, sweep, query, Goal(within, each_task, safe, across_models), save, form)


def _print_best(location: str, sweep: str | None, query: Query, goal: "Goal", save: str | None, form: Format) -> None:
    from raybench import reading
    from raybench.analysis.answers import timing_command
    from raybench.analysis.rows import describe

    source, found = reading.best(location, sweep, query, goal, save)
    picks = [advice.pick for advice in found if advice.pick]
    if picks:
        rows = [advice.as_row() for advice in found if advice.pick] if source.documents else [p.row for p in picks]
        is_truncated = any(pick.row.is_truncated for pick in picks)
        _print_points(source, [pick.group for pick in picks], rows, form, is_truncated=is_truncated)
    else:
        print_rows([], form, source.columns)
    for advice in found:
        title = advice.baseline.group.title if len(found) > 1 else ""
        _tell(f"{advice.question} of {advice.baseline.name}{title and f' on {title}'}:", form)
        for line in advice.lines(lambda row: describe(row, source.swept) or row.place):
            for text in line.fitted(shutil.get_terminal_size().columns if form == Format.table else math.inf):
                _tell(text, form, indent="    ")
        if remarks := advice.remarks():
            _tell(" ".join(remarks), form)
    command = timing_command(location, sweep, query, goal)
    for remark in dict.fromkeys(filter(None, (advice.timing_remark(command) for advice in found))):
        say(remark)
    if save is not None and not picks:
        raise typer.Exit(1)
    if save is not None:
        say(f"Its config is in {save}.")


@options.with_query(without=("x", "minimize"))
def time(
    store: options.Store,
    query: Query,
    within: options.Within = 1.0,
    each_task: options.EachTask = False,
    across_models: options.AcrossModels = False,
    documents: Annotated[
        int | None,
        typer.Option("--documents", metavar="N", help="Default: 4 for each request in flight, and at least 8."),
    ] = None,
    sets: options.Sets = None,
    fresh: options.Fresh = False,
    address: options.Address = None,
    sweep: options.SweepName = None,
    form: options.RowFormat = Format.table,
) -> None:
    """Measure tokens per second for the few cases that could be the answer, by default at concurrency 1 and 16."""
    from raybench.analysis.answers import Goal
    from raybench.timing import time_finalists

    goal = Goal(within, each_task, across_models=across_models)
    with resumable(), display() as update:
        timed = time_finalists(
            store,
            sweep,
            query,
            goal,
            documents,
            options.overrides(sets),
            fresh=fresh,
            address=address,
            on_progress=update,
        )
    conclude(timed)
    _print_best(store, sweep, query, goal, None, form)


@options.with_query(without=("concurrency",))
def pareto(
    location: options.Location, query: Query, sweep: options.SweepName = None, form: options.RowFormat = Format.table
) -> None:
    """The cases that no other beats on both score and speed, slowest first."""
    from raybench import reading

    source, groups = reading.pareto(location, sweep, query)
    rows = [row for group in groups for row in group.front()]
    _print_points(source, groups, rows, form, is_truncated=any(row.is_truncated for row in rows))


@options.with_query(without=("minimize", "concurrency"))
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
    within: Annotated[
        float, typer.Option("--within", metavar="POINTS", help="The loss that the documents must rule out.")
    ] = 5.0,
    sweep: options.SweepName = None,
    form: Annotated[ComparisonFormat, typer.Option("--format", help="How to print it.")] = ComparisonFormat.table,
) -> None:
    """Compare two stores or cases document by document. Exits with 1 unless they show that nothing got worse."""
    from raybench import reading
    from raybench.report.comparison import cells, details, markdown

    result = reading.compare(old, new, sweep, alpha=alpha, slowdown=slowdown, within=within)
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


COMMANDS = (best, time, pareto, aup, compare)
