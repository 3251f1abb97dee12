"""Reading the `grid` section: lists, ranges and linked axes."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from raybench.config import fields, secrets
from raybench.config.points import Reader, flatten
from raybench.config.secret_names import is_secret
from raybench.config.yaml_reader import Listing, Section, as_typed, plain, with_places
from raybench.errors import ConfigError, suggest

MAX_CASES = 10_000_000
_RANGE_KEYS = ("start", "stop", "step")


@dataclass(frozen=True)
class Axis:
    names: tuple[str, ...]
    rows: tuple[tuple[Any, ...], ...]
    """One value for each name, for each step along the axis."""
    place: str


@dataclass(frozen=True)
class _Unread:
    """An axis whose length is known, and whose values have not been made yet."""

    names: tuple[str, ...]
    length: int
    items: Callable[[], Iterable[tuple[Any, str]]]
    place: str


def read_axes(grid: Section, reader: Reader) -> list[Axis]:
    unread = [axis for key in grid for axis in _axes(grid, key)]
    seen: dict[str, str] = {}
    for axis in unread:
        for name in axis.names:
            if name in seen:
                raise ConfigError(f"{axis.place}: {name} is already an axis, at {seen[name]}. Keep one.")
            seen[name] = axis.place
    check_size(math.prod(axis.length for axis in unread), grid.place)
    return [_read(axis, reader) for axis in unread]


def check_size(cases: int, place: str) -> None:
    if cases >= MAX_CASES:
        count = f"{cases:,}" if cases < 10**18 else "over a quintillion"
        raise ConfigError(
            f"{place}: the grid has {count} cases, and must stay below the limit of {MAX_CASES:,}. "
            "Use larger steps or fewer axes, or search a `search:` space instead."
        )


def _axes(grid: Section, key: str) -> list[_Unread]:
    place = grid.at(key)
    if "," in key:
        return [_axis(tuple(fields.field_name(part, place) for part in key.split(",")), grid[key], place)]
    if key.endswith("decoding_thresholds") and isinstance(grid[key], Listing):
        return [_threshold_sets(grid[key], place)]
    alone = Section(place)
    alone.put(key, grid[key], place)
    return [_axis((name,), value, at) for name, value, at in flatten(alone)]


def _threshold_sets(sets: Listing, place: str) -> _Unread:
    if not sets or not all(isinstance(item, Section) and item.keys() == sets[0].keys() for item in sets):
        raise ConfigError(f"{place}: each set of decoding_thresholds must be a mapping, all with the same keys.")
    names = tuple(fields.field_name(f"decoding_thresholds.{key}", place) for key in sets[0])
    rows = [[item[key] for key in sets[0]] if len(names) > 1 else next(iter(item.values())) for item in sets]
    return _Unread(names, len(rows), lambda: zip(rows, sets.places, strict=True), place)


def _axis(names: tuple[str, ...], value: Any, place: str) -> _Unread:
    label = ", ".join(names)
    if value is None or value == []:
        raise ConfigError(f"{place}: the axis {label} is empty. Give it at least one value, or remove it.")
    if isinstance(value, Section) and ("start" in value or fields.DEFAULTS.get(names[0]) is not None):
        return _range(names, value, place)
    if not isinstance(value, Listing) or (len(names) > 1 and not any(isinstance(item, list) for item in value)):
        return _Unread(names, 1, lambda: [(value, place)], place)
    if len(names) == 1:
        check_decimal_commas(names[0], value)
    return _Unread(names, len(value), lambda: zip(value, value.places, strict=True), place)


def check_decimal_commas(name: str, values: Listing) -> None:
    """Refuse `[0,9]` where it may mean 0.9, and `[512, 1,024]`. `[1,2,4]` and `[0,0.5]` can only be lists."""
    is_mostly_fractions = fields.is_float(name)
    takes_fractions = fields.takes_fractions(name)
    is_untyped = name not in fields.TYPES
    for index in sorted(values.glued):
        if type(values[index - 1]) is not int or type(values[index]) is not int:
            continue
        before, after = (as_typed(values[i], values.places[i]) for i in (index - 1, index))
        is_pair = index - 1 not in values.glued and index + 1 not in values.glued
        stands_out = values.is_glued_among_spaced(index) or (len(after) > 1 and after.startswith("0"))
        if stands_out and len(after) == 3 and before != "0" and not is_mostly_fractions:
            what, one = "a thousands separator", before + after
        elif (
            (is_mostly_fractions and (is_pair or (before == "0" and values[index] > 1)))
            or (takes_fractions and (stands_out or (is_pair and before == "0")))
            or (is_untyped and stands_out)
        ):
            what, one = "a decimal comma", f"{before}.{after}"
        else:
            continue
        raise ConfigError(
            f"{values.places[index]}: `{before},{after}` in {name} looks like {what}. "
            f"Write {one} for one value, or `{before}, {values[index]}` with a space for two."
        )


def _range(names: tuple[str, ...], spec: Section, place: str) -> _Unread:
    label = ", ".join(names)
    for key in spec:
        if key not in _RANGE_KEYS:
            hint = "Write decimals with a point." if key.isdigit() else suggest(key, _RANGE_KEYS)
            raise ConfigError(f"{spec.at(key)}: unknown key {key!r} in the range of {label}. {hint}")
    given = {"step": 1, **spec} if not any(map(fields.is_float, names)) else spec
    if len(given) < len(_RANGE_KEYS):
        raise ConfigError(f"{place}: the range of {label} needs start, stop and step. Add the missing one.")
    # Decimal steps: in binary floats 0.7 + 0.05 * 5 misses 0.95.
    start, stop, step = (Decimal(str(fields.checked(float, given[key], key, spec.at(key)))) for key in _RANGE_KEYS)
    if step == 0 or (stop - start) / step < 0:
        raise ConfigError(f"{place}: the axis {label} is empty: a step of {step} never gets from {start} to {stop}.")
    length = int((stop - start) / step) + 1

    def items() -> Iterable[tuple[Any, str]]:
        for index in range(length):
            value = fields.whole(float(start + index * step))
            yield [value] * len(names) if len(names) > 1 else value, str(place)

    return _Unread(names, length, items, place)


def _read(axis: _Unread, reader: Reader) -> Axis:
    rows: dict[str, tuple[Any, ...]] = {}
    for item, place in axis.items():
        values = [item] if len(axis.names) == 1 else item
        if not isinstance(values, list) or len(values) != len(axis.names):
            shown = secrets.seal(plain(item), next(filter(is_secret, axis.names), ""))
            raise ConfigError(
                f"{place}: the linked axis {', '.join(axis.names)} needs {len(axis.names)} values in each row, "
                f"but has {shown!r}. Write rows like [[16, 16], [32, 32]], with decimal points."
            )
        for name, value in zip(axis.names, values, strict=True):
            if value is None and fields.DEFAULTS.get(name) is not None:
                raise ConfigError(f"{place}: the axis {name} has an empty value. Fill it in, or remove it.")
        placed = [(item, place)] if len(axis.names) == 1 else with_places(values, place)
        options = [reader.values(name, *value) for name, value in zip(axis.names, placed, strict=True)]
        for row in itertools.product(*options):
            rows.setdefault(repr(secrets.reveal(list(row))), row)
    return Axis(axis.names, tuple(rows.values()), axis.place)
