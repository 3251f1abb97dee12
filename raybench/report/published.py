"""Published points, to lay over the report's figures."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from raybench.analysis.labels import some
from raybench.analysis.source import SCORES, TASKS, THROUGHPUTS, number_column, table_source

_NAMES = ("family", "model", "method", "label", "name")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Published:
    series: str
    task: str | None
    """The sweep's task that it belongs with. None for all."""
    score: float
    """In percent."""
    speeds: dict[str, float]
    """By the store's name for the column. Without any, the score is drawn as a line."""


def read_published(path: str, tasks: Sequence[str]) -> list[Published]:
    source = table_source(path)
    y = source.first_of(SCORES) or "score"
    columns = {"tpf": source.first_of(["tpf"]), "output_tokens_per_s": source.first_of(THROUGHPUTS)}
    speeds = {ours: theirs for ours, theirs in columns.items() if theirs}
    for name in (y, *speeds.values()):
        number_column(source, name, (), "its header")
    rows = [row for row in source.rows if row[y] is not None]
    if len(rows) < len(source.rows):
        log.info(f"left out, with no {y}: {some([source.name(r) for r in source.rows if r[y] is None])}.")
    factor = 100 if all(0 <= row[y] <= 1 for row in rows) else 1
    if factor > 1:
        log.info(f"{path}: no score is over 1, so they are read as shares and drawn in percent.")
    column = source.first_of(TASKS)
    ours: dict[str, list[str | None]] = defaultdict(list)
    if column:
        for theirs in {str(row[column]) for row in rows}:
            ours[theirs] = [task for task in tasks if _is_alike(task, theirs)]
    is_matched = any(ours.values())
    if column and not is_matched:
        log.warning(f"{path}: none of its tasks is named like one of the sweep's, so all its points are drawn.")
    names = [name for name in (*_NAMES, column) if name in source.columns and (name != column or len(ours) > 1)]
    return [
        Published(
            " / ".join(str(row[name]) for name in names if name and row[name] is not None) or Path(path).stem,
            task,
            row[y] * factor,
            {name: row[theirs] for name, theirs in speeds.items() if row[theirs] is not None},
        )
        for row in rows
        for task in (ours[str(row[column])] if column and is_matched else [None])
    ]


def _is_alike(ours: str, theirs: str) -> bool:
    """`GSM8K-CoT` goes with `gsm8k` and `gsm8k_diffulex`, and `Long-GSM8K` does not."""
    return re.findall(r"[a-z0-9+]+", ours.lower())[:1] == re.findall(r"[a-z0-9+]+", theirs.lower())[:1]
