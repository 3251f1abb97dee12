"""The server backend's settings, and how a sweep's values for them are read.

They reach a server as the user typed them. YAML alone would turn `on` into true, and `1.10` into 1.1.
"""

import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from raybench.config import secrets
from raybench.config.secret_names import is_credential
from raybench.config.yaml_reader import Listing, Section, Spelt, as_typed, with_places
from raybench.errors import ConfigError

_JSON_SCALAR = re.compile(r"true|false|null|~|-?(0|[1-9]\d*)(\.\d*)?([eE][-+]?\d+)?|-?\.\d+|", re.IGNORECASE)
_GIVEN_A_VARIABLE = re.compile(r"(?<![\w-])([\w-]+)[ =:]+(?:Bearer |Basic )?\$\{?(\w+)")


@dataclass
class ServerSettings:
    serve_cmd: list[str | int | float] | None = None
    serve_args: dict[str, Any] = field(default_factory=dict)
    envs: dict[str, Any] = field(default_factory=dict)
    base_url: str | None = None
    deployment: dict[str, Any] | None = None
    """The commands of a server that is started by others, for the nightly export."""


def is_typed(name: str) -> bool:
    return name in ("serve_cmd", "base_url") or name.startswith(("envs.", "serve_args."))


def typed(name: str, value: Any, place: str) -> Any:
    """The value of a setting that `is_typed`. An error does not show it, since it can hold secrets."""
    if name == "serve_cmd":
        return command(value, name, place)
    if name != "base_url":
        return _variable(value, place) if name.startswith("envs.") else _flag(value, place)
    if not isinstance(value, str):
        raise ConfigError(f"{place}: base_url must be one address. To try several, list them under `grid`.")
    return str(value)


def names_files(name: str) -> bool:
    return name == "serve_cmd" or name.startswith("serve_args.")


def sealed(name: str, value: Any, file: Callable[[str], str]) -> Any:
    """The value with its secrets masked. `file` makes a path of an argument that names a file beside the sweep."""
    if name == "serve_cmd" and value:
        program, *arguments = value
        return secrets.seal_arguments([file(program) if "/" in program else program, *map(file, arguments)])
    if names_files(name) and isinstance(value, str) and not os.path.exists(value):
        value = file(value)
    return secrets.seal(value, name.partition(".")[2])


def key_variables(values: Iterable[tuple[str, Any]]) -> set[str]:
    """The `envs` that these settings use as a credential, whatever their names."""
    variables = set()
    for name, value in values:
        if name == "backend_args.api_key_env":
            variables.add(str(value))
        elif names_files(name) and value:
            text = " ".join([name.partition(".")[2], *map(as_text, value if isinstance(value, list) else [value])])
            variables |= {variable for flag, variable in _GIVEN_A_VARIABLE.findall(text) if is_credential(flag)}
    return {f"envs.{variable}" for variable in variables}


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def command(value: Any, name: str, place: str) -> list[str]:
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


def _variable(value: Any, place: str) -> Any:
    """The value of an environment variable. A number or a boolean stays one only if it prints as it was typed."""
    if isinstance(value, list | dict):
        return _in_json(value, place)
    if value is None or as_typed(value, place) == as_typed(value, ""):
        return value
    return as_typed(value, place)


def _flag(value: Any, place: str) -> Any:
    """The value of a server's flag. Only `true` and `false` switch it: `on` and `no` are words that servers take."""
    if isinstance(value, list):
        return [_variable(item, at) for item, at in with_places(value, place)]
    if isinstance(value, bool) and as_typed(value, place).lower() in ("true", "false"):
        return value
    return _variable(value, place)


def _in_json(value: Any, place: str) -> Any:
    if isinstance(value, dict):
        at = value.at if isinstance(value, Section) else lambda _: place
        return {key: _in_json(item, at(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_in_json(item, at) for item, at in with_places(value, place)]
    return value if _JSON_SCALAR.fullmatch(as_typed(value, place)) else as_typed(value, place)
