"""What the commands that read results do, one function for each. A `location` is a store or a table of points."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from raybench.analysis import answers, comparison, paper_table, ranking
from raybench.analysis.advice import Advice
from raybench.analysis.answers import Goal
from raybench.analysis.aup import aup_rows
from raybench.analysis.groups import Group
from raybench.analysis.labels import some
from raybench.analysis.listing import Selection, list_cases, list_samples
from raybench.analysis.query import Names, Query
from raybench.analysis.rows import Row
from raybench.analysis.source import Source, open_source
from raybench.errors import ConfigError
from raybench.report.output import local_path, writing
from raybench.report.saved_config import as_config
from raybench.store.results import ALL, Results

if TYPE_CHECKING:
    from raybench.analysis.traces import Trace


def show(
    store: str, sweep: str | None, *, samples: bool, where: Names, sort: str | None, columns: Names, limit: int | None
) -> Selection:
    results = Results(store, sweep=sweep)
    select = list_samples if samples else list_cases
    return select(results, where=where, order=sort, columns=columns, limit=limit)


def best(location: str, sweep: str | None, query: Query, goal: Goal, save: str | None) -> tuple[Source, list[Advice]]:
    """With `save`, the answer is also written to that file as a config."""
    source = open_source(location, sweep, query)
    found = answers.choose(source, query, goal)
    picks = [advice.pick for advice in found if advice.pick]
    if save is None or not picks:
        return source, found
    if len(found) > len(picks) or any(pick.row is not picks[0].row for pick in picks):
        raise ConfigError(
            f"--save writes one case, and there are {len(found)} answers: "
            f"{some([advice.baseline.group.title for advice in found])}. Choose one with --task, --where or "
            "--concurrency, one for all tasks with --each-task or --average, or one of all models with --across-models."
        )
    path = local_path(save)
    config = as_config(source, picks[0].row, path)
    with writing(path) as file:
        file.write(config)
    return source, found


def pareto(location: str, sweep: str | None, query: Query) -> tuple[Source, list[Group]]:
    source = open_source(location, sweep, query)
    return source, ranking.rank(source, query)


def aup(location: str, sweep: str | None, query: Query, y_max: str | None) -> list[Row]:
    return aup_rows(open_source(location, sweep, query), query, y_max)


def table(
    location: str, sweep: str | None, query: Query, *, rows: Names, columns: Names, values: Names, intervals: bool
) -> paper_table.PaperTable:
    source = open_source(location, sweep, query)
    return paper_table.build(source, query, rows=rows, columns=columns, values=values, intervals=intervals)


def plot(
    location: str,
    sweep: str | None,
    query: Query,
    out: str,
    *,
    series: Names,
    facet: Names,
    goal: Goal,
    published: Sequence[str],
    width: float | None,
    intervals: bool,
) -> Path:
    from raybench.report.curves import arrange
    from raybench.report.plot import format_of, save

    path = local_path(out)
    format_of(path)
    source = open_source(location, sweep, query)
    arranged = arrange(source, query, series=series, facet=facet, goal=goal, published=published)
    save(arranged, path, width=width, intervals=intervals)
    return path


def compare(
    old: str, new: str, sweep: str | None, *, alpha: float, slowdown: float, within: float
) -> comparison.Comparison:
    sides = comparison.open_side(old, sweep), comparison.open_side(new, sweep)
    return comparison.compare(*sides, alpha=alpha, slowdown=slowdown, within=within)


def trace(cases: Sequence[str], doc_id: int, repeat: int) -> list["Trace"]:
    """One document's trace in each of these cases, which are written as `STORE@CASE`."""
    from raybench.analysis.traces import read_trace

    traces = []
    for location in cases:
        store, _, prefix = location.rpartition("@")
        if not store or not prefix or "/" in prefix:
            raise ConfigError(f"{location} names no case. Write STORE@CASE, with an id from `raybench show`.")
        traces.append(read_trace(Results(store, sweep=ALL), prefix, doc_id, repeat))
    return traces


def report(
    store: str, sweep: str | None, out: str, *, within: float | None, safe: bool, published: Sequence[str]
) -> Path:
    from raybench.report.page import render

    path = local_path(out)
    if path.is_dir():
        path /= "report.html"
    if path.suffix.lower() not in ("", ".html", ".htm"):
        raise ConfigError(
            f"--out {out}: a report is an HTML page, so end its name in .html. "
            "`raybench plot` draws a PDF, SVG or PNG, and `raybench table` writes LaTeX, Markdown or CSV."
        )
    page = render(Results(store, sweep=sweep), within=within, safe=safe, published=published)
    with writing(path) as file:
        file.write(page)
    return path


def export(store: str, sweep: str | None, form: str, out: str) -> tuple[list[Path], list[str]]:
    """The files that were written, and what they lack because the store has lost it."""
    from raybench.report import exports

    results = Results(store, sweep=sweep)
    return exports.export(results, form, local_path(out)), results.losses
