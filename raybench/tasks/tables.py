"""Reading a task's local data files, with every cell as the file has it.

`datasets` guesses at types, so that 02134 becomes 2134 and one empty cell turns 18 into 18.0. It also takes a path
for a pattern, and its errors name no file.
"""

import ast
import json
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from jinja2.meta import find_undeclared_variables
from lm_eval.utils import env as jinja

from raybench.config.table_file import Record, TableFile, plain_name
from raybench.config.text import read_text
from raybench.errors import ConfigError, Missing
from raybench.tasks.protocol import TaskError, TaskMissing

Row = dict[str, Any]

_FORMAT_OF = {".csv": "csv", ".tsv": "csv", ".parquet": "parquet", ".txt": "text", ".arrow": "arrow"}
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip")
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
_OPTIONS = {"csv": {"delimiter", "sep", "column_names"}, "json": {"field"}}
"""The formats that are read here, and with which `dataset_kwargs`. `datasets` reads the rest."""
_SPACE = re.compile(r"[\s\ufeff]*")


@dataclass
class DataFiles:
    """A task's `custom_dataset`."""

    splits: dict[str, list[str]]
    own_format: str | None
    """The task's `dataset_path`, if that is a file format."""
    replaced: frozenset[str]
    """The splits whose files the sweep gave."""
    options: dict[str, Any]
    config: dict[str, Any]
    columns: dict[str, list[str]] = field(default_factory=dict)
    """Of each split, once it is read."""
    notices: list[str] = field(default_factory=list)

    def __call__(self, **_: Any) -> datasets.DatasetDict:
        try:
            loaded = datasets.DatasetDict({split: self._read(split) for split in self.splits})
        except ConfigError as error:
            kind = TaskMissing if isinstance(error, Missing) else TaskError
            raise kind(str(error), "dataset_data_files") from None
        self.columns = {split: table.column_names for split, table in loaded.items()}
        return loaded

    def describe(self) -> str:
        """What was read, for a message about a task that does not fit its data."""
        found = {self.splits[split][0]: ", ".join(map(repr, names[:20])) for split, names in self.columns.items()}
        return " ".join(f"The data file {path} has the columns {names}." for path, names in found.items())

    def _read(self, split: str) -> datasets.Dataset:
        paths = self.splits[split]
        if not paths:
            raise ConfigError(f"the split {split!r} has no data file. Name one, or remove the split.")
        formats = [_format(Path(path)) if split in self.replaced else str(self.own_format) for path in paths]
        rows: list[Row] = []
        for path, kind in zip(paths, formats, strict=True):
            options = self.options if kind == self.own_format else {}
            is_plain = "://" not in path and Path(path).suffix.lower() not in _COMPRESSED
            if not (is_plain and kind in _OPTIONS and options.keys() <= _OPTIONS[kind]):
                return _through_datasets(kind, paths, options)
            found = (
                self._read_csv(Path(path), options) if kind == "csv" else read_json(Path(path), options.get("field"))
            )
            if not found:
                raise ConfigError(f"{path}: the file has no rows of data. Check the path.")
            rows += found
        columns = {name: [row.get(name) for row in rows] for name in dict.fromkeys(key for row in rows for key in row)}
        for name, cells in columns.items():
            if "csv" in formats and (self.own_format == "csv" or self._is_choice_number(name)):
                columns[name] = _numbers_if_exact(cells)
            elif _is_mixed(cells, is_printed=self._is_printed(name)):
                columns[name] = [cell if isinstance(cell, str | None) else json.dumps(cell) for cell in cells]
        try:
            return _as_dataset(columns)
        except (pa.ArrowException, ValueError, RecursionError) as error:
            raise ConfigError(f"{paths[0]}: its values do not fit in a table ({error}). Correct them.") from None

    def _read_csv(self, path: Path, options: dict[str, Any]) -> list[Row]:
        """Every cell is text."""
        expected = self._template_names()
        usual = "\t" if path.suffix.lower() == ".tsv" else options.get("delimiter") or options.get("sep") or ","
        file = TableFile(path, expected, usual_separator=usual, header=options.get("column_names"))
        if file.title:
            self.notices.append(f"{path}: {file.title[:80]!r} stands above the header, and is left out.")
        records = list(file.records())
        if _ends_in_totals(records):
            self.notices.append(f"{path}:{records.pop().line} is a row of totals, and is left out.")
        # `process_docs` may read a column by the file's spelling, and make the template's from it.
        lacking = set() if self.config.get("process_docs") else expected - set(file.header)
        spelling = {plain_name(name): name for name in lacking}
        header = [name if name in expected else spelling.pop(plain_name(name), name) for name in file.header]
        rows = []
        for record in records:
            if len(record.cells) < len(header):
                raise file.misfit(record)
            pairs = enumerate(zip(header, record.cells, strict=False))
            rows.append({name or f"Unnamed: {index}": cell for index, (name, cell) in pairs if name or cell})
        return rows

    def _template_names(self) -> set[str]:
        """The columns that the task's templates read. What a function reads cannot be known."""
        if not isinstance(self.config.get("doc_to_text"), str):
            return set()
        names = set()
        for template in map(self.config.get, ("doc_to_text", "doc_to_target", "doc_to_choice")):
            if isinstance(template, str):
                names |= find_undeclared_variables(jinja.parse(template)) or {template}
        return names

    def _is_choice_number(self, column: str) -> bool:
        return self.config.get("doc_to_choice") is not None and self.config.get("doc_to_target") == column

    def _is_printed(self, column: str) -> bool:
        """Whether the column goes into prompts as it is, or is a target that lm-eval compares as text."""
        keys = ["doc_to_text"] if self.config.get("process_results") else ["doc_to_text", "doc_to_target"]
        templates = [self.config.get(key) for key in keys]
        alone = re.compile(r"\{\{-?\s*" + re.escape(column) + r"\s*(\|\s*string\s*)?-?\}\}")
        return any(isinstance(text, str) and (text == column or alone.search(text)) for text in templates)


def _ends_in_totals(records: list[Record]) -> bool:
    """A row that begins with "Total" or "sum" is a document if it goes on in words, or if other rows begin so too."""
    if len(records) < 2 or [record for record in records if record.is_labelled_total] != records[-1:]:
        return False
    _, *figures = filter(str.strip, records[-1].cells)
    return bool(figures) and not any(map(str.isalpha, "".join(figures)))


def read_json(path: Path, key: str | None) -> list[Row]:
    """JSON Lines, or one JSON list, which may lie under `key`."""
    rows: list[Row] = []
    text = read_text(path)
    for position, value in _json_values(text, path):
        if key is not None and isinstance(value, dict) and isinstance(value.get(key), list):
            value = value[key]
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, str) and isinstance(value, list):
                item = {"text": item}
            if not isinstance(item, dict):
                line = text.count("\n", 0, position) + 1
                raise ConfigError(f'{path}:{line}: {str(item)[:40]} is no document. Write each as {{"name": value}}.')
            rows.append(item)
    return rows


def _json_values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    decoder, end = json.JSONDecoder(), 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ConfigError(
                f"{path}:{error.lineno}: not JSON ({error.msg}). Write one object on each line, or one list of "
                "objects, with no comments and no comma after the last item."
            ) from None
        except (RecursionError, ValueError):
            raise ConfigError(f"{path}: a value is nested too deeply, or a number is too long. Correct it.") from None
        yield start, value


def _format(path: Path) -> str:
    suffix = (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()
    if suffix in _SPREADSHEETS:
        raise ConfigError(f"{path}: a spreadsheet cannot be read. Save it as .csv, in UTF-8.")
    return _FORMAT_OF.get(suffix, "json")


def _numbers_if_exact(cells: list[Any]) -> list[Any]:
    """For a task that counts on lm-eval's numbers: a column of them, if each prints as the file has it."""
    if not all(
        isinstance(cell, str) and re.fullmatch(r"-?(0|[1-9]\d{0,17})(\.\d+)?|True|False", cell) for cell in cells
    ):
        return cells
    values = [ast.literal_eval(cell) for cell in cells]
    return values if len(set(map(type, values))) == 1 and list(map(str, values)) == cells else cells


def _is_mixed(cells: list[Any], *, is_printed: bool) -> bool:
    """Whether only text keeps these cells as they are. Among decimals, a table would print 18 as 18.0."""
    kinds = set(map(type, cells)) - {type(None)}
    if kinds == {int, float}:
        return is_printed
    is_huge = kinds == {int} and any(cell and not -(2**63) <= cell < 2**63 for cell in cells)
    return is_huge or (len(kinds) > 1 and kinds <= {str, int, float, bool})


def _as_dataset(columns: dict[str, list[Any]]) -> datasets.Dataset:
    arrays, irregular = {}, []
    for name, cells in columns.items():
        try:
            arrays[name] = pa.array(cells)
            # A table gives every mapping of a column the keys of all the others.
            is_kept = not pa.types.is_nested(arrays[name].type) or arrays[name].to_pylist() == cells
        except (pa.ArrowException, OverflowError):
            is_kept = False
        if not is_kept:
            arrays[name] = pa.array([json.dumps(cell) for cell in cells])
            irregular.append(name)
    table = datasets.Dataset(pa.table(arrays))
    for name in irregular:
        table = table.cast_column(name, datasets.Json())
    return table


def _through_datasets(kind: str, paths: list[str], options: dict[str, Any]) -> datasets.Dataset:
    """It gets links with plain names, since it takes any path for a pattern."""
    folder, links = tempfile.mkdtemp(), []
    for number, path in enumerate(paths):
        if "://" not in path:
            link = os.path.join(folder, str(number) + re.sub(r"[^\w.]", "", "".join(Path(path).suffixes[-2:])))
            os.symlink(path, link)
        links.append(path if "://" in path else link)
    try:
        return datasets.load_dataset(kind, data_files=links, **options)["train"]
    except Exception as error:
        cause = error.__cause__ or error
        raise (Missing if isinstance(error, ConnectionError | FileNotFoundError) else ConfigError)(
            f"{paths[0]} cannot be read as {kind} ({type(cause).__name__}: {' '.join(str(cause).split())}). "
            "Check the file and its ending."
        ) from None
