"""Results as a program reads them. Each question takes its command's options, and returns the command's rows."""

import html
import os

from raybench.analysis import answers, comparison, paper_table, ranking
from raybench.analysis.documents import Row
from raybench.analysis.labels import spelt
from raybench.analysis.points import store_source
from raybench.analysis.ranking import Query
from raybench.analysis.selection import Names
from raybench.store import results as stored
from raybench.store.files import Location

_ROWS_IN_A_NOTEBOOK = 60


def open_results(store: Location, *, sweep: str | None = None) -> "Results":
    """The results of the store's latest sweep, of the one with this name or id, or of `"all"`.

    >>> open_results("results/quickstart").cases().to_pandas()
    """
    return Results(store, sweep=sweep)


class Results(stored.Results):
    """One sweep of a store. Each call reads the store as it is then."""

    def best(
        self,
        within: float = 1.0,
        *,
        each_task: bool = False,
        safe: bool = False,
        average: bool = False,
        task: str | None = None,
        where: Names = None,
        mean_over: Names = None,
        by: Names = None,
        x: str | None = None,
        y: str | None = None,
        minimize: Names = None,
    ) -> list[Row]:
        """For each model and task, the fastest case within this many points of its reference.

        >>> open_results("results/quickstart").best(within=3, where="block_size=32")
        """
        query = Query(x=x, y=y, by=by, minimize=minimize, average=average, where=where, mean_over=mean_over, task=task)
        found = answers.choose(store_source(self), query, within, each_task=each_task, safe=safe)
        return [answer.as_row() for answer in found]

    def pareto(
        self,
        *,
        average: bool = False,
        where: Names = None,
        mean_over: Names = None,
        by: Names = None,
        x: str | None = None,
        y: str | None = None,
        minimize: Names = None,
    ) -> list[Row]:
        """The cases that no other beats on both score and speed, slowest first."""
        query = Query(x=x, y=y, by=by, minimize=minimize, average=average, where=where, mean_over=mean_over)
        return [dict(row) for group in ranking.rank(store_source(self), query) for row in group.front()]

    def table(
        self,
        rows: Names = None,
        columns: Names = None,
        values: Names = None,
        *,
        average: bool = False,
        intervals: bool = False,
        where: Names = None,
        mean_over: Names = None,
        x: str | None = None,
        y: str | None = None,
    ) -> list[Row]:
        """A paper's table, with a key such as `"gsm8k speedup"` for each of its columns."""
        query = Query(x=x, y=y, average=average, where=where, mean_over=mean_over)
        source = store_source(self)
        return paper_table.build(source, query, rows=rows, columns=columns, values=values, intervals=intervals).rows()

    def _repr_html_(self) -> str:
        cases = self.cases()
        swept = [name for name in self.swept if name != "dataset_name"]
        measured = ["score", "score_stderr", "tpf", "output_tokens_per_s"]
        names = ["case_id", "task", *swept, "status", *measured, "reference", "error_cause"]
        names = [name for name in names if name in cases.column_names and cases[name].null_count < len(cases)]

        def cell(name: str, value: object) -> str:
            text = "" if value is None else f"{value:.3f}" if name in measured else spelt(value)
            return f"<td>{html.escape(text)}</td>"

        rows = cases.select(names).slice(0, _ROWS_IN_A_NOTEBOOK).to_pylist()
        caption = f"{self!r}: {len(cases):,} cases" + (f", the first {len(rows)} shown" if cases[len(rows) :] else "")
        caption += ". Simulated: the answers are made up" if any(cases["simulated"].to_pylist()) else ""
        head = "".join(f"<th>{html.escape(name)}</th>" for name in names)
        body = "".join(f"<tr>{''.join(cell(*item) for item in row.items())}</tr>" for row in rows)
        # The classes keep a notebook from reading text between dollars as mathematics.
        return (
            f'<table class="tex2jax_ignore mathjax_ignore"><caption>{html.escape(caption)}</caption>'
            f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
        )


def compare(
    old: Results | str | os.PathLike[str],
    new: Results | str | os.PathLike[str],
    *,
    alpha: float = 0.05,
    slowdown: float = 10.0,
    sweep: str | None = None,
) -> list[Row]:
    """A row with a `verdict` for each pair of cases. A side is `Results`, `STORE`, `STORE@SWEEP` or `STORE@CASE`.

    >>> [row["verdict"] for row in compare("results/before", "results/after")]
    """
    sides = (comparison.open_side(side, sweep) for side in (old, new))
    return [match.row() for match in comparison.compare(*sides, alpha=alpha, slowdown=slowdown).matches]
