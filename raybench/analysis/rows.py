"""The rows that the analysis works on. Each maps a column to its value, and knows what those values mean."""

import json
import sys
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from raybench.analysis.labels import spelt
from raybench.config import strategies, targets
from raybench.config.fields import is_number
from raybench.config.references import Model
from raybench.config.settings import Settings
from raybench.errors import ConfigError

Row = dict[str, Any]
"""Any row as it is printed or returned."""
UNLIKE_FORWARDS = (
    "TPF compares unlike forwards here: those of one strategy cover more token positions than another's. "
    "rows_per_token counts the positions, and --x rows_per_token ranks by it. `raybench time` measures the clock."
)


class CaseRow(dict[str, Any]):
    """A case, as a store has it."""

    @cached_property
    def settings(self) -> Settings:
        # Rows share the names, which would otherwise take more memory than the values.
        return Settings({sys.intern(name): value for name, value in json.loads(self["config"]).items()})

    @cached_property
    def model(self) -> Model:
        return Model.of(self.settings)

    def as_it_ran(self) -> Settings:
        """A config that runs the case again. An untimed one had no prefix cache, which changes tokens and NFE."""
        given = Settings({name: value for name, value in self.settings.items() if value is not None})
        if self["backend"] == "diffulex" and not self["timed"]:
            given["enable_prefix_caching"] = False
        return given

    def setting(self, name: str) -> Any:
        """Its value of one setting. A swept one is None in a mean of cases that differ in it."""
        return self[name] if name in self else self.settings.get(name)

    @property
    def place(self) -> str:
        """How a message names it. Empty for a mean of several cases."""
        return (self.get("case_id") or "")[:8]

    @property
    def tasks(self) -> list["CaseRow"]:
        """The row of each task if this is a mean over tasks, and otherwise none."""
        return []

    @property
    def is_reference(self) -> bool:
        return self.get("reference") is True

    @property
    def is_truncated(self) -> bool:
        """Whether most answers were cut short. With `ignore_eos`, all run to their full length on purpose."""
        return is_number(self.get("truncated")) and self["truncated"] > 0.5 and not self.settings["ignore_eos"]

    @property
    def direction(self) -> int:
        """1 if a higher score is better, and -1 if a lower one is."""
        return -1 if self.get("higher_is_better") is False else 1

    @property
    def scale(self) -> float:
        """The score of a perfect answer, for counting in points."""
        if self["score_scale"] is None:
            raise ConfigError(targets.unknown_scale(self["task"], self["score"]))
        return float(self["score_scale"])


class PointRow(CaseRow):
    """A case, as a table of points has it. Its columns are all that is known of its settings."""

    def __init__(self, place: str) -> None:
        self._place = place

    @cached_property
    def settings(self) -> Settings:
        return Settings(self)

    @cached_property
    def model(self) -> Model:
        return Model(str(self.get("model_path") or self.get("model") or ""))

    @property
    def place(self) -> str:
        return self._place


class MeanRow(CaseRow):
    """The mean of other rows: of one setting's tasks, or of its repeats on one task."""

    def __init__(self, parts: list[CaseRow], *, over_tasks: bool) -> None:
        self.parts, self.over_tasks = parts, over_tasks

    @cached_property
    def settings(self) -> Settings:
        return self.parts[0].settings

    @cached_property
    def model(self) -> Model:
        paths_and_adapters = zip(*(part.model for part in self.parts), strict=True)
        return Model(*("+".join(dict.fromkeys(names)) for names in paths_and_adapters))

    @property
    def tasks(self) -> list[CaseRow]:
        return self.parts if self.over_tasks and len(self.parts) > 1 else []

    @property
    def varied(self) -> set[str]:
        """The columns in which its parts differ."""
        first = self.parts[0]
        return {name for name in first if any(part.get(name) != first[name] for part in self.parts)}


def without_task(swept: Sequence[str]) -> list[str]:
    """The swept settings that get a column of their own. The task has one already."""
    return [name for name in swept if name != "dataset_name"]


def in_effect(row: Row, name: str) -> bool:
    """False of a swept setting that the row's rule or strategy does not read, or that differs within a mean."""
    if name == "accept_threshold" and row.get("accept_rule") not in (None, "threshold"):
        return False
    if name in strategies.UNREAD_ON_A_CANVAS and row.get("decoding_strategy") in strategies.ON_A_CANVAS:
        return False
    return row.get(name) is not None or not (name.startswith("rule_args.") or isinstance(row, MeanRow))


def have_unlike_forwards(rows: Iterable[Row]) -> bool:
    """Whether TPF would weigh a forward over a whole canvas against one over a part of it, or over a window."""
    used = {row.get("decoding_strategy") for row in rows}
    return len(used) > 1 and not used.isdisjoint(strategies.ON_A_CANVAS)


def cost_columns(rows: Sequence[Row]) -> list[str]:
    """What belongs beside the TPF of these rows."""
    return ["rows_per_token"] if have_unlike_forwards(rows) and any(row.get("rows_per_token") for row in rows) else []


def describe(row: Row, swept: Sequence[str]) -> str:
    """A case's swept values, as they would be written after `--set`."""
    return ", ".join(f"{name}={spelt(row.get(name))}" for name in without_task(swept) if in_effect(row, name))
