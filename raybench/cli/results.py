"""The commands that read a store."""

from typing import TYPE_CHECKING

from raybench.cli import options
from raybench.cli.options import Format
from raybench.cli.tables import print_rows

if TYPE_CHECKING:
    from raybench.store.results import Results


def print_cases(results: "Results", form: Format) -> None:
    print_rows(results.cases().to_pylist(), form, ["case_id", *results.swept, "status", "score", "tpf"])


def show(
    store: options.Store,
    samples: bool = False,
    sweep: options.SweepName = None,
    form: options.RowFormat = Format.table,
) -> None:
    """Print a store's cases, also during a run."""
    from raybench.store.results import Results

    results = Results(store, sweep=sweep)
    if samples:
        print_rows(results.samples().to_pylist(), form)
    else:
        print_cases(results, form)


COMMANDS = (show,)
