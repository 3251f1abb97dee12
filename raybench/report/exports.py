"""The formats of `raybench export`. Each is a function that fills a folder, and returns the files that it wrote."""

from collections.abc import Callable
from pathlib import Path

from raybench.errors import ConfigError, suggest
from raybench.report.lm_eval_layout import export_lm_eval
from raybench.report.nightly import export_nightly
from raybench.report.output import writing
from raybench.report.rows import rows_of, write_csv
from raybench.report.sweep_file import export_sweeps
from raybench.store.results import Results
from raybench.store.samples import DEFAULT_COLUMNS


def export_csv(results: Results, folder: Path) -> list[Path]:
    cases = results.cases()
    with writing(folder / "cases.csv") as file:
        write_csv(rows_of([cases]), file, cases.column_names)
    with writing(folder / "samples.csv") as file:
        write_csv(rows_of(results.sample_pieces()), file, DEFAULT_COLUMNS)
    return [folder / "cases.csv", folder / "samples.csv"]


FORMATS: dict[str, Callable[[Results, Path], list[Path]]] = {
    "csv": export_csv,
    "lm-eval": export_lm_eval,
    "nightly": export_nightly,
    "sweep": export_sweeps,
}


def export(results: Results, form: str, folder: Path) -> list[Path]:
    if form not in FORMATS:
        raise ConfigError(f"--format: no export format {form!r}. {suggest(form, FORMATS)}")
    return FORMATS[form](results, folder)
