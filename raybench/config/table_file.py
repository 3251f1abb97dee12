"""Reading a table that a person saved as CSV or TSV. It serves tasks' data files and tables of points alike."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from raybench.config.text import MAX_DATA_BYTES, read_text
from raybench.errors import ConfigError

_SEPARATORS = "\t;,|"
"""If a header has several, the first counts. The comma is late, since a metric's name has one."""
_HEADER_WITHIN_LINES = 100
_TOTAL = re.compile(r"((grand |sub)?totals?|sum):?", re.IGNORECASE)


class Record(NamedTuple):
    line: int
    cells: list[str]
    """As the file has them. There may be fewer than the header has."""

    @property
    def is_labelled_total(self) -> bool:
        return bool(_TOTAL.fullmatch(next(filter(None, map(str.strip, self.cells)))))


class TableFile:
    """A header, and the records below it.

    The header is the line with most of the `expected` column names, so a title may stand above it. If no line has
    any, it is the first. A file that has no header is given one as `header`. `usual_separator` counts wherever the
    header has it, or has no other.
    """

    def __init__(
        self,
        path: Path,
        expected: Collection[str],
        *,
        usual_separator: str = "",
        header: Sequence[str] | None = None,
        max_bytes: int = MAX_DATA_BYTES,
    ) -> None:
        self.path = path
        text = read_text(path, max_bytes=max_bytes)
        top = [""] if header else text.split("\n", _HEADER_WITHIN_LINES)[:_HEADER_WITHIN_LINES]
        index = _header_index(top, set(map(plain_name, expected)))
        self.title = " ".join(filter(None, (line.strip(_SEPARATORS + " ") for line in top[:index])))
        """What stands above the header."""
        self._separator, is_spaced = _dialect(top[index], usual_separator)
        self._records = self._parse(text, index, is_spaced)
        self.header = [name.strip() for name in header or next(self._records, Record(0, [])).cells]
        refuse_equal_names(self.header, path)

    def records(self) -> Iterator[Record]:
        """Empty rows are left out, and so are copies of the header, which joining two files leaves."""
        for record in self._records:
            if any(cell.strip() for cell in record.cells[len(self.header) :]):
                raise self.misfit(record)
            if len(self.header) == 1 or [cell.strip("\ufeff ") for cell in record.cells] != self.header:
                yield record

    def misfit(self, record: Record) -> ConfigError:
        """The error for a record with too many cells or too few."""
        header = self._separator.join(self.header)
        return ConfigError(
            f"{self.path}:{record.line}: this row has {len(record.cells)} cells, and the header {header[:80]!r} has "
            f"{len(self.header)}. Remove any title or note, and quote a cell that holds {self._separator!r}."
        )

    def _parse(self, text: str, lines_above: int, is_spaced: bool) -> Iterator[Record]:
        lines = io.StringIO(text.split("\n", lines_above)[-1])
        csv.field_size_limit(MAX_DATA_BYTES)
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=is_spaced, strict=True)
        line = lines_above + 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield Record(line, cells)
                line = lines_above + reader.line_num + 1
        except csv.Error as error:
            raise ConfigError(
                f"{self.path}:{line}: not valid CSV ({error}). Look for a quote that is never closed, and write a "
                'quote inside quotes as "".'
            ) from None


def plain_name(name: str) -> str:
    """A column's name without what people vary: case, spaces and a percent sign."""
    return re.sub(r"[\s_]+", "_", re.sub(r"\(%\)|\[%\]|%", "", name).strip()).lower()


def refuse_equal_names(header: Sequence[str], path: Path) -> None:
    for name, count in Counter(filter(None, header)).items():
        if count > 1:
            raise ConfigError(f"{path}: two columns are called {name!r}. Rename one.")


def _header_index(lines: list[str], expected: set[str]) -> int:
    def likeness(index: int) -> tuple[int, int]:
        names = {plain_name(name) for name in re.split(f'[{_SEPARATORS}"]', lines[index])} - {""}
        known = len(names & expected)
        # A title such as "Accuracy" has an expected name too, but fewer names in all than the header.
        return known, len(names) if known else bool(names)

    return max(range(len(lines)), key=likeness)


def _dialect(header: str, usual: str) -> tuple[str, bool]:
    """The separator, and whether a space follows it. Only the header is asked, since cells may hold any text."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list(usual + _SEPARATORS)
    try:
        dialect = sniffer.sniff(header, "".join(sniffer.preferred))
    except csv.Error:  # one column, so no separator to see
        return usual or ",", False
    return dialect.delimiter, dialect.skipinitialspace
