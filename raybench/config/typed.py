"""What a server is given, as the user typed it. YAML alone would turn `on` into true, and `1.10` into 1.1."""

import re
from typing import Any

from raybench.config.yaml_reader import Listing, Section, Spelt, as_typed
from raybench.errors import ConfigError

_JSON_SCALAR = re.compile(r"true|false|null|~|-?(0|[1-9]\d*)(\.\d*)?([eE][-+]?\d+)?|-?\.\d+|", re.IGNORECASE)


def command(value: Any, name: str, place: str) -> list[str]:
    """A command line. An error does not show it, since it can hold secrets."""
    if not isinstance(value, list) or not value or any(isinstance(item, list | dict) for item in value):
        raise ConfigError(
            f"{place}: {name} must be a list of arguments, such as [vllm, serve, MODEL]: no shell splits it. "
            'Quote an argument that has braces, such as "{port}". In a grid, list such lists.'
        )
    arguments = []
    for index, (item, at) in enumerate(with_places(value, place)):
        if item is None and not (isinstance(at, Spelt) and at.typed):
            raise ConfigError(f"{at}: an argument of {name} is blank. Remove it, or write it in quotes.")
        if (
            isinstance(value, Listing)
            and value.is_glued_among_spaced(index)
            and not str(value[index - 1]).startswith("-")
        ):
            raise ConfigError(
                f"{at}: a comma with no space after it cuts an argument of {name} in two. "
                'Quote one argument, as in "0,1", or put a space between two.'
            )
        arguments.append(as_typed(item, at))
    return arguments


def variable(value: Any, place: str) -> Any:
    """The value of an environment variable. A number or a boolean stays one only if it prints as it was typed."""
    if isinstance(value, list | dict):
        return _in_json(value, place)
    if value is None or as_typed(value, place) == as_typed(value, ""):
        return value
    return as_typed(value, place)


def flag(value: Any, place: str) -> Any:
    """The value of a server's flag. Only `true` and `false` switch it: `on` and `no` are words that servers take."""
    if isinstance(value, list):
        return [variable(item, at) for item, at in with_places(value, place)]
    if isinstance(value, bool) and as_typed(value, place).lower() in ("true", "false"):
        return value
    return variable(value, place)


def _in_json(value: Any, place: str) -> Any:
    if isinstance(value, dict):
        at = value.at if isinstance(value, Section) else lambda _: place
        return {key: _in_json(item, at(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_in_json(item, at) for item, at in with_places(value, place)]
    return value if _JSON_SCALAR.fullmatch(as_typed(value, place)) else as_typed(value, place)


def with_places(items: list[Any], place: str) -> list[tuple[Any, str]]:
    return list(zip(items, items.places if isinstance(items, Listing) else [place] * len(items), strict=True))
