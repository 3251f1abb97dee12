"""Printing rows to standard output."""

import csv
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from raybench.cli.console import harmless
from raybench.cli.options import Format


def print_rows(rows: Iterable[dict[str, Any]], form: Format, columns: Sequence[str] | None = None) -> None:
    """`columns` are those of the table form. JSON and CSV have every column of the rows."""
    rows = list(rows)
    if form == Format.json:
        print(json.dumps(rows, default=str))
    elif form == Format.csv:
        writer = csv.DictWriter(sys.stdout, list(rows[0]) if rows else [])
        writer.writeheader()
        writer.writerows(rows)
    else:
        for row in [{c: c for c in columns or ()}, *rows]:
            print("  ".join(harmless(str(row.get(name))) for name in columns or row))
