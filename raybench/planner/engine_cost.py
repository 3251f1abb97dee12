"""What one kind of engine cost in one run. The runner records it, and `plan` estimates from it."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from raybench.keys import text_key
from raybench.planner.case import Case


@dataclass(kw_only=True)
class EngineCost:
    """Times are in seconds, multiplied by the devices of an engine."""

    kind: str
    model: str
    starts: int = 0
    most_at_once: int = 0
    start_s: float = 0.0
    """Loading the model, and the audit that follows."""
    work_s: float = 0.0
    idle_s: float = 0.0
    samples: int = 0
    effort: int = 0
    """The sum of `effort_of` over the samples."""
    widths: dict[str, int] = field(default_factory=dict)
    """For an engine that shares work: how many documents it was given with each number of cases."""
    rows_asked: int = 0
    rows_run: int = 0

    @classmethod
    def read(cls, entry: dict[str, Any]) -> Self:
        """From a run's record, to which a later release may have added."""
        return cls(**{each.name: entry[each.name] for each in fields(cls) if each.name in entry})


def kind_of(case: Case) -> str:
    return text_key(case.engine_key)


def model_of(case: Case) -> str:
    return text_key(case.model[:2])


def effort_of(nfe: int | None, output_tokens: int | None) -> int:
    """What a sample's time is taken to be in proportion to: its forwards, or its tokens where those are not counted."""
    return nfe or output_tokens or 1


def efforts_of(nfe: NDArray[np.int64], output_tokens: NDArray[np.int64]) -> NDArray[np.int64]:
    """The same for many samples, with 0 for a count that is not known."""
    return np.where(nfe > 0, nfe, np.maximum(1, output_tokens))
