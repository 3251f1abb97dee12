"""Columns of text, laid out by rich."""

import io
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

GAP = 2
_ANY_WIDTH = 10**6


def lay_out(rows: Iterable[Sequence[str]], is_number: Sequence[bool], width: int | None = None) -> list[str]:
    """The lines of a table. Numbers stand to the right. To fit `width`, the widest columns of text are cut."""
    # rich narrows only the columns that may wrap. Their cells may not, so they end in an ellipsis.
    columns = [Column(justify="right" if number else "left", no_wrap=number) for number in is_number]
    table = Table.grid(*columns, padding=(0, GAP, 0, 0))
    for row in rows:
        table.add_row(*(Text(cell, no_wrap=True, overflow="ellipsis") for cell in row))
    console = Console(file=io.StringIO(), width=width or _ANY_WIDTH, height=1, force_jupyter=False)
    return ["".join(piece.text for piece in line).rstrip() for line in console.render_lines(table, pad=False)]
