"""The options that choose what is ranked. Each field is a flag of the commands, and a keyword in Python."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

Names = str | Sequence[str] | None
"""As a flag has them, or as a list."""
WHERE_HELP = "Such as 'score>=0.7', block_size=32 or model_path~llada."


def _flag(metavar: str | None, text: str, *, is_repeatable: bool = False) -> dict[str, Any]:
    return {"metavar": metavar, "help": text, "is_repeatable": is_repeatable}


@dataclass(frozen=True, kw_only=True)
class Query:
    task: str | None = field(default=None, metadata=_flag("NAME", "Take this task alone."))
    where: Names = field(default=None, metadata=_flag("CONDITION", WHERE_HELP, is_repeatable=True))
    by: Names = field(default=None, metadata=_flag("A,B", "Answer for each value of these columns."))
    average: bool = field(default=False, metadata=_flag(None, "Use each setting's mean over the tasks."))
    mean_over: Names = field(default=None, metadata=_flag("A,B", "Take cases that differ only in these for repeats."))
    x: str | None = field(default=None, metadata=_flag("COLUMN", "The speed. Default: tpf."))
    y: str | None = field(default=None, metadata=_flag("COLUMN", "The score. Default: score, or accuracy."))
    minimize: Names = field(default=None, metadata=_flag("A,B", "Where less is better, besides times and nfe."))
