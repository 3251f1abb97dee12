"""The experiment files of Diffulex's paper branch (mbd-lms), read as sweeps of included cases."""

import os
from typing import Any

from raybench.config import fields
from raybench.config.points import Point, Reader, section_at
from raybench.config.secrets import reveal
from raybench.config.sweep import Sweep
from raybench.config.yaml_reader import Section, located, read_mapping
from raybench.errors import ConfigError, suggest

_FILE_KEYS = ("name", "models", "experiments", "defaults", "tasks")
_LAYERS = ("engine", "eval", "thresholds")
_MODEL_KEYS = ("path", "model_name", "mask_token_id")
_FIELDS = ("decoding_strategy", "sampling_mode", "block_size", "buffer_size")
_REQUIRED = ("name", "model", "task", *_FIELDS)


def read_into(sweep: Sweep, document: Section, reader: Reader) -> None:
    check_keys(document, required=("experiments",), optional=_FILE_KEYS)
    shared = sweep.folder / "_defaults.yml"
    files = [read_mapping(shared), document] if shared.is_file() else [document]
    entries = document["experiments"]
    if not isinstance(entries, list) or not entries or not all(isinstance(entry, Section) for entry in entries):
        raise ConfigError(f"{document.at('experiments')}: `experiments` must list at least one mapping.")
    sweep.name = str(document.get("name") or sweep.name)
    include_all(sweep, [_experiment(entry, files, reader) for entry in entries])


def include_all(sweep: Sweep, points: list[Point]) -> None:
    """Make whole configs the cases of a sweep. What they agree on is common, and the rest is swept."""
    for name, value in list(points[0].values.items()):
        if all(name in point.values and reveal(point.values[name]) == reveal(value) for point in points):
            sweep.common.put(name, value, points[0].places[name])
            for point in points:
                del point.values[name]
    sweep.include = points


def check_keys(section: Section, *, required: tuple[str, ...] = (), optional: tuple[str, ...] = ()) -> None:
    for key in section:
        if key not in required + optional:
            raise ConfigError(f"{section.at(key)}: unknown key {key!r}. {suggest(key, required + optional)}")
    for key in required:
        if section.get(key) is None:
            raise ConfigError(f"{section.place}: `{key}` is missing. Add it to this entry.")


def _experiment(entry: Section, files: list[Section], reader: Reader) -> Point:
    check_keys(entry, required=_REQUIRED, optional=("variant", "page_size", *_LAYERS))
    defaults = [section_at(file, "defaults") for file in files]
    for section in defaults:
        check_keys(section, optional=_LAYERS)
    point = Point(entry.place)
    for key in _LAYERS:
        for layer in (*defaults, entry):
            point.update(reader.point(section_at(layer, key), "eval" if key == "eval" else "engine"))
    model = _look_up(entry, "model", files)
    if not isinstance(model, Section):
        raise ConfigError(f"{entry.at('model')}: the model must be a mapping with {', '.join(_MODEL_KEYS)}.")
    check_keys(model, required=_MODEL_KEYS, optional=("env",))
    path = os.environ.get(str(model.get("env") or "")) or fields.checked(str, model["path"], "path", model.at("path"))
    of_model = {"model_path": os.path.expandvars(path), **{key: model[key] for key in _MODEL_KEYS[1:]}}
    settings = {
        **{key: entry[key] for key in _FIELDS},
        "page_size": entry.get("page_size") or entry["block_size"],
        "dataset_name": _look_up(entry, "task", files),
        "label": str(entry["name"]),
    }
    point.update(reader.point(located(of_model, model.place)))
    point.update(reader.point(located(settings, entry.place)))
    return point


def _look_up(entry: Section, key: str, files: list[Section]) -> Any:
    known = {name: value for file in files for name, value in section_at(file, key + "s").items()}
    name = str(entry[key])
    if name not in known:
        hint = suggest(name, known) if known else f"Define it under `{key}s`, here or in _defaults.yml."
        raise ConfigError(f"{entry.at(key)}: unknown {key} {name!r}. {hint}")
    return known[name]
