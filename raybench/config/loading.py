"""From a file or a mapping, and the overrides of the command line, to a `Sweep`."""

import dataclasses
import difflib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from raybench.config import experiments, fields, nightly, secrets, serving
from raybench.config.axes import Axis, check_decimal_commas, check_size, read_axes
from raybench.config.points import Point, Reader, flatten, section_at
from raybench.config.schema import Resources
from raybench.config.sweep import Sweep
from raybench.config.yaml_reader import (
    Listing,
    Section,
    located,
    parse_scalar,
    parse_value,
    read_mapping,
    spelt,
    with_places,
)
from raybench.errors import ConfigError, suggest

SWEEP_KEYS = ("base", "grid", "include", "exclude", "reference", "per_task", "resources", "search")
MAX_BASES = 64
_RESOURCES = {field.name: field.type for field in dataclasses.fields(Resources)}
_IGNORED = {
    **dict.fromkeys(fields.ALLOTTED, "raybench gives each engine its own devices, port and shared-memory name"),
    **dict.fromkeys(("use_run_subdirectory", "save_results"), "results always go to one store that resumes"),
}


def load_sweep(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Sweep:
    """Read and check a sweep file, or its content as a mapping. `overrides` are the `--set` pairs.

    >>> load_sweep("sweeps/quickstart.yaml", {"dataset_limit": 4, "resources.engines": 1})
    """
    return read_sweep(source, located(overrides or {}, "overrides"))


def parse_overrides(assignments: Iterable[str], engine_args: Iterable[str] = ()) -> Section:
    """The values of repeated `--set` and `--engine-arg` flags."""
    overrides = Section("the command line")
    for flag, texts in (("--set", assignments), ("--engine-arg", engine_args)):
        for text in texts:
            key, equals, value = text.partition("=")
            place = f"{flag} {key}"
            if not equals or not key.strip():
                raise ConfigError(f"{flag} {secrets.seal(text)}: expected KEY=VALUE, such as {flag} block_size=16.")
            key = key.strip() if flag == "--set" else f"engine.{key.strip().removeprefix('engine.')}"
            overrides.pop(key, None)
            overrides.put(key, *_flag_value(key, value, place))
    return overrides


def _flag_value(key: str, text: str, place: str) -> tuple[Any, str]:
    """YAML, but a setting that takes text gets it as typed: YAML would cut it at a `#`, or read `a: b` as a mapping."""
    name = re.sub(r"^(reference\.|per_task\.[^.]+\.)?(engine\.|eval\.)?", "", key)
    is_quoted = re.fullmatch(r"""\s*("([^"\\]|\\.)*"|'([^']|'')*')\s*""", text, re.DOTALL)
    is_collection = fields.takes_lists(name) and text.lstrip().startswith(("[", "{"))
    is_free = fields.takes_text(name) or (name.partition(".")[0] in fields.FAMILIES and "." in name)
    value = parse_scalar(text) if is_free and not is_quoted and not is_collection else parse_value(text, place)
    return value, place if isinstance(value, str | list | dict) else spelt(place, text.strip())


def read_sweep(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Section) -> Sweep:
    if isinstance(source, Mapping):
        name, folder, document = "sweep", Path.cwd(), located(source, "the sweep")
    else:
        path = Path(os.path.expanduser(source))
        name, folder, document = path.stem, Path(os.path.abspath(path)).parent, read_mapping(path)
    reader = Reader(folder)
    sweep = Sweep(name, folder, Point(document.place), portable=reader.portable)
    if "experiments" in document:
        experiments.read_into(sweep, document, reader)
    elif nightly.is_nightly(document):
        nightly.read_into(sweep, document, reader, overrides)
    else:
        _read_into(sweep, document, reader)
    # `raybench submit` moves files, and notes here how the user wrote their paths.
    sweep.portable.update({str(folder / path): written for path, written in section_at(document, "$paths").items()})
    tasks = sweep.written_tasks()
    for key, value in overrides.items():
        _override(sweep, key, value, overrides.at(key), reader.beside(Path.cwd()))
    for task in tasks - sweep.written_tasks():
        sweep.per_task.pop(task, None)
    _finish(sweep)
    return sweep


def read_config(document: Section, reader: Reader, seen: tuple[Path, ...] = ()) -> Point:
    """The settings of a nested or flat config, on top of those of its `base`."""
    point = Point(document.place)
    if document.get("base") is not None:
        place = document.at("base")
        path = Path(reader.path(fields.checked(str, document["base"], "base", place)))
        if path.resolve() in seen:
            raise ConfigError(f"{place}: {path} is its own base. Remove one `base` line of the loop.")
        if len(seen) >= MAX_BASES:
            raise ConfigError(f"{place}: the chain of bases is longer than the limit of {MAX_BASES}. Merge some.")
        if not path.is_file():
            raise ConfigError(f"{place}: the base {path} does not exist. Paths are relative to the file naming them.")
        base = read_mapping(path)
        for key in (*SWEEP_KEYS[1:], "experiments"):
            if base.get(key):
                raise ConfigError(f"{base.at(key)}: a base is one config, so it cannot have `{key}`. Move it out.")
        point.update(read_config(base, reader.beside(path.parent), (*seen, path.resolve())))
    settings = Section(document.place)
    for key, value in document.items():
        # A key that starts with `_` or `x-` is a place to keep YAML anchors; editors read `$schema`.
        if key not in SWEEP_KEYS and not key.startswith(("_", "x-", "$")):
            _check_top_key(key, value, document.at(key))
            settings.put(key, value, document.at(key))
    point.update(reader.point(settings))
    return point


def _check_top_key(key: str, value: Any, place: str) -> None:
    sections = ("engine", "eval", *SWEEP_KEYS)
    if key in sections:
        return
    try:
        fields.field_name(key, place)
    except ConfigError:
        names = sections if isinstance(value, dict | list) else (*sections, *fields.TYPES)
        raise ConfigError(f"{place}: unknown key {key!r}. {fields.advice_for(key, names)}") from None


def _read_into(sweep: Sweep, document: Section, reader: Reader) -> None:
    sweep.common = read_config(document, reader)
    for key in SWEEP_KEYS[1:]:
        if document.get(key) is not None:
            _read_part(sweep, document, key, reader)


def _read_part(sweep: Sweep, document: Section, key: str, reader: Reader) -> None:
    if key == "grid":
        sweep.axes = read_axes(section_at(document, key), reader)
    elif key == "include":
        sweep.include = [reader.point(entry) for entry in _entries(document, key)]
    elif key == "exclude":
        sweep.exclude = [_rule(entry, reader) for entry in _entries(document, key)]
    elif key == "reference":
        point = reader.point(section_at(document, key))
        sweep.reference = point if point.values else None
    elif key == "per_task":
        section = section_at(document, key)
        sweep.per_task = {task: _task_settings(section_at(section, task), reader) for task in section}
    elif key == "resources":
        section = section_at(document, key)
        values = {name: _resource(name, value, section.at(name)) for name, value in section.items()}
        sweep.resources = dataclasses.replace(sweep.resources, **values)
    else:
        sweep.search = section_at(document, key)


def _task_settings(entry: Section, reader: Reader) -> Point:
    point = reader.point(entry)
    if "dataset_name" in point.values:
        raise ConfigError(f"{point.places['dataset_name']}: per_task cannot choose tasks. Move it under `eval`.")
    return point


def _entries(document: Section, key: str) -> list[Section]:
    value = document[key]
    entries = [] if value is None else value if isinstance(value, Listing) else [value]
    if not all(isinstance(entry, Section) for entry in entries):
        raise ConfigError(f"{document.at(key)}: `{key}` must list mappings, such as `- {{buffer_size: 1}}`.")
    return list(entries)


def _rule(entry: Section, reader: Reader) -> Point:
    rule = Point(entry.place)
    for name, value, place in flatten(entry):
        if isinstance(value, Listing):
            check_decimal_commas(name, value)
        options = with_places(value if isinstance(value, list) else [value], place)
        rule.put(name, [reader.value(name, *option) for option in options], place)
    if not rule.values:
        raise ConfigError(f"{entry.place}: an empty exclude entry would match every case. Remove it.")
    return rule


def _resource(name: str, value: Any, place: str) -> Any:
    if name not in _RESOURCES:
        raise ConfigError(f"{place}: unknown resources key {name!r}. {suggest(name, _RESOURCES)}")
    return fields.checked(_RESOURCES[name], value, name, place)


def _override(sweep: Sweep, key: str, value: Any, place: str, reader: Reader) -> None:
    head, _, rest = key.partition(".")
    if head == "base":
        raise ConfigError(f"{place}: the base cannot be overridden. Change it in the file.")
    if head not in SWEEP_KEYS:
        point = reader.point(located({key: value}, place))
        sweep.common.update(point)
        _unsweep(sweep, point.values, place, included=True)
    elif head == "grid" and rest:
        axes = read_axes(located({rest: value}, place), reader)
        _unsweep(sweep, [name for axis in axes for name in axis.names], place, included=False)
        sweep.axes += axes
    elif head == "search" and rest:
        sweep.search = section = sweep.search or Section(place)
        *path, last = rest.split(".", 1)
        for step in path:
            section = section.setdefault(step, section_at(section, step))
        section.put(last, value, place)
    elif head == "per_task" and rest:
        task, _, name = rest.partition(".")
        point = _task_settings(section_at(located({task: {name: value} if name else value}, place), task), reader)
        sweep.per_task.setdefault(task, Point(place)).update(point)
    elif head == "reference" and rest and sweep.reference:
        sweep.reference.update(reader.point(located({rest: value}, place)))
    else:
        _read_part(sweep, located({head: {rest: value} if rest else value}, place), head, reader)


def _unsweep(sweep: Sweep, names: Iterable[str], place: str, *, included: bool) -> None:
    """An override has the last word, also over the cases that the file spells out."""
    for name in names:
        for index, axis in enumerate(sweep.axes):
            if name in axis.names:
                kept = [i for i, other in enumerate(axis.names) if other != name]
                cuts = (tuple(row[i] for i in kept) for row in axis.rows)
                rows = {repr(secrets.reveal(list(cut))): cut for cut in cuts}
                sweep.axes[index] = Axis(tuple(axis.names[i] for i in kept), tuple(rows.values()), axis.place)
                if included:
                    sweep.notices.append(f"{place} fixes {name}, which {axis.place} sweeps.")
        if included:
            for point in (*sweep.include, *sweep.per_task.values(), *filter(None, [sweep.reference])):
                point.values.pop(name, None)


def _change(sweep: Sweep, names: set[str], change: Callable[[Any], Any], *more: Point) -> None:
    """Change the values of these settings wherever the sweep varies or matches them, and in `more`."""

    def changed(name: str, value: Any) -> Any:
        return change(value) if name in names else value

    sweep.axes = [
        Axis(axis.names, tuple(tuple(map(changed, axis.names, row)) for row in axis.rows), axis.place)
        for axis in sweep.axes
    ]
    for point in (*sweep.include, *sweep.exclude, *filter(None, [sweep.reference]), *more):
        point.values = {name: changed(name, value) for name, value in point.values.items()}


def _seal_key_variables(sweep: Sweep) -> None:
    def as_a_key(value: Any) -> Any:
        return secrets.seal(secrets.reveal(value), "api_key")

    if names := serving.key_variables(sweep.written_values()):
        _change(sweep, names, as_a_key, sweep.common, *sweep.per_task.values())


def _tell_secrets_apart(sweep: Sweep) -> None:
    """Cases that differ only in a masked value would have one id. Such values get a mask that tells them apart."""
    alternatives = [[point.values for point in sweep.include]]
    for axis in sweep.axes:
        if secrets.found_in(axis.rows):
            alternatives.append([dict(zip(axis.names, row, strict=True)) for row in axis.rows])
    names = {name for rivals in alternatives for name in secrets.hidden_differences(rivals)}
    if not names:
        return
    _change(sweep, names, secrets.distinct)
    sweep.notices += [f"{name} looks like a secret, so its values are shown as digests." for name in sorted(names)]


def _check_masks(sweep: Sweep) -> None:
    """`rescore` and an exported sweep have masks in place of secrets, and even scoring reads a task's settings."""
    for name, value in sweep.written_values():
        if name.partition(".")[0] in fields.SHAPES_TASK:
            secrets.refuse_lost(name, value)
            if secrets.is_mask(value):
                sweep.notices.append(f"{name} is masked, as in any stored sweep. If the task needs it, use --set.")


def _finish(sweep: Sweep) -> None:
    _seal_key_variables(sweep)
    _tell_secrets_apart(sweep)
    _check_masks(sweep)
    size = 1
    for axis in sweep.axes:
        size *= len(axis.rows)
        check_size(size, axis.place)
    given = {*sweep.common.values, *(name for axis in sweep.axes for name in axis.names)}
    for task, point in sweep.per_task.items():
        for name in filter(sweep.swept.__contains__, point.values):
            sweep.notices.append(f"{point.places[name]} fixes {name} for {task}, though the sweep varies it.")
    if "model_path" not in given:
        needy = [sweep.common] if sweep.axes or not sweep.include else []
        for point in needy + [point for point in sweep.include if "model_path" not in point.values]:
            backend = point.values.get("backend", sweep.common.values.get("backend", ""))
            if backend != "simulated":
                place = point.places.get("backend") or sweep.common.places.get("backend")
                if difflib.get_close_matches(backend.lower(), ["simulated"]):
                    raise ConfigError(f"{place}: unknown backend {backend!r}. Did you mean 'simulated'?")
                raise ConfigError(f"{point.place}: model_path is missing. Add it under `engine`: a folder or a hub id.")
            sweep.common.put("model_path", "simulated", sweep.common.place)
    for name, reason in _IGNORED.items():
        if name in sweep.common.values:
            sweep.notices.append(f"{sweep.common.places[name]}: {name} is ignored: {reason}.")
