"""Results as a program reads them. Each question takes its command's options, and returns the command's rows."""

import html
import os
from typing import Any

from raybench.analysis import answers, comparison, paper_table, ranking
from raybench.analysis.labels import spelt
from raybench.analysis.query import Names, Query
from raybench.analysis.rows import Row, without_task
from raybench.analysis.source import store_source
from raybench.store import results as stored
from raybench.store.files import Location

_ROWS_IN_A_NOTEBOOK = 60


def open_results(store: Location, *, sweep: str | None = None) -> "Results":
    """The results of the store's latest sweep, of the one with this name or id, or of `"all"`.

    >>> open_results("results/quickstart").cases().to_pandas()
    """
    return Results(store, sweep=sweep)


class Results(stored.Results):
    """One sweep of a store. Each call reads the store as it is then.

    The keywords of `query` are the flags that choose what is ranked, such as `where` and `average`.
    """

    def best(
        self,
        within: float = 1.0,
        *,
        each_task: bool = False,
        safe: bool = True,
        across_models: bool = False,
        **query: Any,
    ) -> list[Row]:
        """For each model and task, the fastest case that is safely within this many points of its reference.

        >>> open_results("results/quickstart").best(within=3, where="block_size=32")
        """
        found = answers.choose(store_source(self), Query(**query), answers.Goal(within, each_task, safe, across_models))
        return [advice.as_row() for advice in found if advice.pick]

    def pareto(self, **query: Any) -> list[Row]:
        """The cases that no other beats on both score and speed, slowest first."""
        return [dict(row) for group in ranking.rank(store_source(self), Query(**query)) for row in group.front()]

    def table(
        self, rows: Names = None, columns: Names = None, values: Names = None, *, intervals: bool = False, **query: Any
    ) -> list[Row]:
        """A paper's table, with a key such as `"gsm8k speedup"` for each of its columns."""
        source, asked = store_source(self), Query(**query)
        return paper_table.build(source, asked, rows=rows, columns=columns, values=values, intervals=intervals).rows()

    def _repr_html_(self) -> str:
        cases = self.cases()
        measured = ["score", "score_stderr", "tpf", "output_tokens_per_s"]
        names = ["case_id", "task", *without_task(self.swept), "status", *measured, "reference", "error_cause"]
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
    within: float = 5.0,
    sweep: str | None = None,
) -> list[Row]:
    """A row with a `verdict` for each pair of cases. A side is `Results`, `STORE`, `STORE@SWEEP` or `STORE@CASE`.

    >>> [row["verdict"] for row in compare("results/before", "results/after")]
    """
    sides = (comparison.open_side(side, sweep) for side in (old, new))
    return [match.row() for match in comparison.compare(*sides, alpha=alpha, slowdown=slowdown, within=within).matches]
