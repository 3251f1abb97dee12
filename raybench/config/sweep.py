"""The sweep model."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raybench.config import fields, secrets
from raybench.config.axes import Axis
from raybench.config.points import Point
from raybench.config.schema import Resources
from raybench.config.yaml_reader import Section, plain


@dataclass
class Sweep:
    """A checked sweep, as `load_sweep` returns it. Its attributes other than `name` are internal."""

    name: str
    folder: Path
    common: Point
    axes: list[Axis] = field(default_factory=list)
    include: list[Point] = field(default_factory=list)
    exclude: list[Point] = field(default_factory=list)
    """Each value is the list of values that the rule matches."""
    reference: Point | None = None
    per_task: dict[str, Point] = field(default_factory=dict)
    resources: Resources = field(default_factory=Resources)
    search: Section | None = None
    """Unread: the searcher owns its format."""
    portable: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    @property
    def swept(self) -> tuple[str, ...]:
        """The fields that axes and included cases set."""
        names = [name for axis in self.axes for name in axis.names]
        return tuple(dict.fromkeys([*names, *(name for point in self.include for name in point.values)]))

    def written_values(self) -> Iterator[tuple[str, Any]]:
        """Each value that a case can get, after the name of its setting."""
        for point in (self.common, *self.include, *self.per_task.values()):
            yield from point.values.items()
        for axis in self.axes:
            for row in axis.rows:
                yield from zip(axis.names, row, strict=True)

    def written_tasks(self) -> set[str]:
        """Every name that the sweep gives to `dataset_name`."""
        values = [point.values.get("dataset_name") for point in (self.common, *self.include)]
        for axis in self.axes:
            values += [row[axis.names.index("dataset_name")] for row in axis.rows if "dataset_name" in axis.names]
        return {name for value in filter(None, values) for name in fields.task_names(value)}

    def to_dict(self, convert: Callable[[str, Any], Any] = lambda name, value: value) -> dict[str, Any]:
        """The sweep as one self-contained file, with absolute paths. Each value passes through `convert`."""

        def mapping(point: Point) -> dict[str, Any]:
            return {written_name(name): convert(name, value) for name, value in point.values.items()}

        grid = {}
        for axis in filter(lambda axis: axis.names, self.axes):
            rows = [list(map(convert, axis.names, row)) for row in axis.rows]
            grid[", ".join(map(written_name, axis.names))] = rows if len(axis.names) > 1 else [row[0] for row in rows]
        return {
            **mapping(self.common),
            "grid": grid,
            "include": [mapping(point) for point in self.include],
            "exclude": [mapping(point) for point in self.exclude],
            "reference": self.reference and mapping(self.reference),
            "resources": dataclasses.asdict(self.resources),
            "search": convert("search", secrets.seal(plain(self.search), spares_words=True)),
            # Left out when empty, since a stored sweep's id is a key of this mapping.
            **({"per_task": {task: mapping(point) for task, point in self.per_task.items()}} if self.per_task else {}),
        }


def written_name(name: str) -> str:
    """As a file must spell a setting, where the installed Diffulex may not know it."""
    return name if name.partition(".")[0] in fields.TYPES else f"extra_engine_kwargs.{name}"
