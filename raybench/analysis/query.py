"""The options that choose what is ranked. Each field is a flag of the commands, and a keyword in Python."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from raybench.errors import ConfigError

Names = str | Sequence[str] | None
"""As a flag has them, or as a list."""
MOST_IN_FLIGHT = 10_000
WHERE_HELP = "Such as 'score>=0.7', block_size=32 or model_path~llada."


def flag_of(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def _flag(metavar: str | None, text: str, *, is_repeatable: bool = False) -> dict[str, Any]:
    return {"metavar": metavar, "help": text, "is_repeatable": is_repeatable}


@dataclass(frozen=True, kw_only=True)
class Query:
    task: str | None = field(default=None, metadata=_flag("NAME", "Take this task alone."))
    where: Names = field(default=None, metadata=_flag("CONDITION", WHERE_HELP, is_repeatable=True))
    by: Names = field(default=None, metadata=_flag("A,B", "Answer for each value of these columns."))
    average: bool = field(default=False, metadata=_flag(None, "Use each setting's mean over the tasks."))
    mean_over: Names = field(default=None, metadata=_flag("A,B", "Take cases that differ only in these for repeats."))
    x: str | None = field(default=None, metadata=_flag("COLUMN", "The speed. Default: tokens/s if timed, else tpf."))
    concurrency: int | str | Sequence[int] | None = field(
        default=None, metadata=_flag("A,B", "Requests in flight, as timed by `raybench time`.")
    )
    y: str | None = field(default=None, metadata=_flag("COLUMN", "The score. Default: score, or accuracy."))
    minimize: Names = field(default=None, metadata=_flag("A,B", "Where less is better, besides times and nfe."))

    @property
    def concurrencies(self) -> list[int]:
        if self.concurrency is None:
            return []
        given = str(self.concurrency).split(",") if isinstance(self.concurrency, int | str) else self.concurrency
        texts = [str(each).strip() for each in given]
        if not texts or not all(text.isdecimal() and 1 <= int(text[:9]) <= MOST_IN_FLIGHT for text in texts):
            raise ConfigError(
                f"--concurrency is {self.concurrency!r}, but must list whole numbers from 1 to {MOST_IN_FLIGHT:,}, "
                "such as 1,16."
            )
        return sorted(set(map(int, texts)))
