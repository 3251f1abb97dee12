"""Turning what a file says into checked settings that remember where they were written."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raybench.config import fields, secrets, serving
from raybench.config.order import natural
from raybench.config.yaml_reader import Section
from raybench.errors import ConfigError

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?")
_OF_FILES = fields.PATHS | fields.WEIGHTS | {"accept_rule", "backend_args.log_dir"}
_OF_PROMPTS = frozenset({"system_instruction", "until", "think_end_token"})
"""Text that the store keeps with the prompts, so masking it would hide nothing."""
_MAPPINGS = fields.FAMILIES | {"decoding_thresholds", "extra_engine_kwargs"}


@dataclass
class Point:
    """Some settings by bare name, each with its place."""

    place: str
    values: dict[str, Any] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)

    def put(self, name: str, value: Any, place: str) -> None:
        self.values[name] = value
        self.places[name] = place

    def update(self, other: "Point") -> None:
        self.values.update(other.values)
        self.places.update(other.places)


def section_at(parent: Section, key: str) -> Section:
    """The mapping under `key`, which is empty if the key is missing or null."""
    value = parent.get(key)
    if value is None:
        return Section(parent.at(key))
    if not isinstance(value, Section):
        raise ConfigError(f"{parent.at(key)}: `{key}` must be a mapping. Write `name: value` lines, indented under it.")
    return value


def flatten(mapping: Section, section: str | None = None) -> Iterator[tuple[str, Any, str]]:
    """The bare name, unchecked value and place of each setting, with nested mappings opened."""
    found: dict[str, tuple[int, Any, str]] = {}
    for name, rank, value, place in _walk(mapping, section, ""):
        if name in found and found[name][0] == rank:
            raise ConfigError(f"{place}: {name} is given twice, first at {found[name][2]}. Keep one.")
        if name not in found or found[name][0] < rank:
            found[name] = (rank, value, place)
    return ((name, value, place) for name, (_, value, place) in found.items())


def _walk(mapping: Section, section: str | None, prefix: str) -> Iterator[tuple[str, int, Any, str]]:
    for key, value in mapping.items():
        place = mapping.at(key)
        if key in ("engine", "eval") and section is None and not prefix:
            yield from _walk(section_at(mapping, key), key, "")
            continue
        if key.isdigit() and value is None:
            raise ConfigError(
                f"{place}: stray {key!r}. Write a decimal comma as a point, and quote a value that has a comma in it."
            )
        name = fields.field_name(prefix + key, place, section=section)
        if name in _MAPPINGS:
            yield from _walk(section_at(mapping, key), section, name + ".")
        else:
            # As in diffulex_bench, a flat threshold beats its nested twin, and a name beats its alias.
            yield name, 0 if prefix or key in fields.ALIASES else 1, value, place


def names_files(name: str) -> bool:
    """Whether a `Reader` may have made paths in this setting absolute."""
    return name in _OF_FILES or serving.names_files(name)


def sealed(name: str, value: Any, file: Callable[[str], str] = str) -> Any:
    """A setting's value with its secrets masked. `file` makes a path of a server's argument that names a file."""
    family, _, item = name.partition(".")
    if fields.is_for_a_server(name):
        return serving.sealed(name, value, file)
    if name in _OF_PROMPTS or name in fields.WEIGHTS or (name in fields.TYPES and fields.is_number(value)):
        return value
    is_keyed = family in ("rule_args", "chat_template_args")
    return secrets.seal(value, item or ("" if name in fields.TYPES else name), spares_words=True, is_keyed=is_keyed)


def _check_path(name: str, written: str, place: str) -> None:
    if "\0" in written or len(written) > 4096 or any(len(part.encode()) > 255 for part in written.split("/")):
        raise ConfigError(f"{place}: {name} is too long for a path, or holds a NUL. Check it.")


class Reader:
    """Checks values, and resolves paths against the folder of the file that names them."""

    def __init__(self, folder: Path, root: Path | None = None, portable: dict[str, str] | None = None) -> None:
        self.folder = folder
        self.root = root or folder
        self.portable = {} if portable is None else portable
        """Paths that were written relative, as seen from the sweep file. Case ids use these, so a sweep can move."""

    def beside(self, folder: Path) -> "Reader":
        return Reader(folder, self.root, self.portable)

    def point(self, mapping: Section, section: str | None = None) -> Point:
        point = Point(mapping.place)
        for name, value, place in flatten(mapping, section):
            point.put(name, self.value(name, value, place), place)
        return point

    def value(self, name: str, value: Any, place: str) -> Any:
        # The checks would make plain text of a value that was read before.
        value = fields.field_value(name, secrets.reveal(value) if secrets.found_in(value) else value, place)
        if name in fields.PATHS | fields.WEIGHTS and isinstance(value, str) and "://" not in value:
            _check_path(name, value, place)
        if name in fields.WEIGHTS and value and "://" in value and secrets.seal(value) != value:
            raise ConfigError(f"{place}: {name} has credentials in it. Give a folder or a hub id, and set HF_TOKEN.")
        return sealed(name, self._with_paths(name, value), self._file)

    def _with_paths(self, name: str, value: Any) -> Any:
        if name in fields.PATHS or (name == "backend_args.log_dir" and isinstance(value, str)):
            return self._paths(value)
        if name == "accept_rule" and ":" in value:
            return self._rule(value)
        if name in fields.WEIGHTS and value and (not _HUB_ID.fullmatch(value) or (self.folder / value).exists()):
            return self.path(value)
        return value

    def values(self, name: str, value: Any, place: str) -> list[Any]:
        """For an axis, where a pattern such as `checkpoints/step-*` stands for each folder that it matches."""
        if name in fields.WEIGHTS and isinstance(value, str) and not set("*?[").isdisjoint(value):
            pattern = os.path.expanduser(value)
            found = [pattern] if (self.folder / pattern).exists() else glob.glob(pattern, root_dir=self.folder)
            if folders := [path for path in found if (self.folder / path).is_dir()]:
                return [self.path(path) for path in sorted(folders, key=natural)]
            if "*" in value or "?" in value:
                raise ConfigError(f"{place}: {name} {value!r} matches no folder, as seen from {self.folder}. Check it.")
        return [self.value(name, value, place)]

    def path(self, written: str) -> str:
        expanded = os.path.expanduser(written)
        path = os.path.abspath(self.folder / expanded)
        if not os.path.isabs(expanded):
            self.portable[path] = os.path.relpath(path, self.root)
        return path

    def _rule(self, written: str) -> str:
        file, _, function = written.rpartition(":")
        path = self.path(file)
        if path in self.portable:
            self.portable[f"{path}:{function}"] = f"{self.portable[path]}:{function}"
        return f"{path}:{function}"

    def _file(self, argument: str) -> str:
        """An argument that names a file beside the sweep, as a path that holds wherever the server starts."""
        is_path = "/" in argument or "." in argument.strip(".")
        is_near = is_path and not os.path.isabs(argument) and os.path.exists(self.folder / argument)
        return self.path(argument) if is_near else argument

    def _paths(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._paths(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._paths(item) for item in value]
        return self.path(value) if value and "://" not in value else value or None
