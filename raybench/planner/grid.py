"""Expanding a sweep into points."""

import itertools
from collections.abc import Iterator
from typing import Any

from raybench.config import fields
from raybench.config.points import Point
from raybench.config.sweep import Sweep
from raybench.errors import ConfigError


def expand(sweep: Sweep, notices: dict[str, None]) -> Iterator[tuple[dict[str, Any], Point | None]]:
    """The values that each point sets on top of the common ones, with its `include` entry if it has one."""
    count = 0
    if sweep.axes or not sweep.include:
        names = [name for axis in sweep.axes for name in axis.names]
        unused = {id(rule): rule for rule in sweep.exclude}
        for rows in itertools.product(*(axis.rows for axis in sweep.axes)):
            values = dict(zip(names, itertools.chain.from_iterable(rows), strict=True))
            matched = [rule for rule in sweep.exclude if _matches(rule, values, sweep.common.values)]
            for rule in matched:
                unused.pop(id(rule), None)
            if not matched:
                count += 1
                yield values, None
        notices.update(
            {f"{rule.place}: this exclude entry matches no case of the grid.": None for rule in unused.values()}
        )
    elif sweep.exclude:
        notices[f"{sweep.exclude[0].place}: exclude applies to the grid, and there is none."] = None
    if not count and not sweep.include:
        raise ConfigError(f"{sweep.exclude[0].place}: exclude removes every case. Narrow it.")
    for point in sweep.include:
        yield point.values, point


def _matches(rule: Point, values: dict[str, Any], common: dict[str, Any]) -> bool:
    return all(
        values.get(name, common.get(name, fields.DEFAULTS.get(name))) in options
        for name, options in rule.values.items()
    )


def place_of(sweep: Sweep, names: tuple[str, ...], included: Point | None) -> str:
    """Where the most specific of these settings was written."""
    axes = {} if included else {name: axis.place for axis in sweep.axes for name in axis.names}
    for places in (included.places if included else axes, sweep.common.places):
        for name in names:
            if name in places:
                return places[name]
    return (included or sweep.common).place
