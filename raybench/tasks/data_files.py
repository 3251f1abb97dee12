"""Pointing an lm-eval task's config at the right data files and split."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from raybench.config.settings import Settings
from raybench.tasks import diffulex_bench
from raybench.tasks.catalog import FILE_FORMATS, is_stock
from raybench.tasks.code import file_of
from raybench.tasks.protocol import TaskError, TaskMissing
from raybench.tasks.tables import DataFiles

# One character in brackets is how a browser names a second download, and would be a pointless pattern.
_PATTERN = re.compile(r"[*?]|\[[^\]]{2,}\]")


def with_data(config: dict[str, Any], settings: Settings, folders: Sequence[Path]) -> dict[str, Any]:
    """The config with the sweep's files and split. Local files become its `custom_dataset`, as `DataFiles`."""
    config = {**config, "dataset_kwargs": dict(config.get("dataset_kwargs") or {})}
    kwargs, given = config["dataset_kwargs"], settings["dataset_data_files"]
    bench = diffulex_bench.expose()
    folders = [*folders, *([bench.parent] if bench else []), Path.cwd()]
    if settings["dataset_split"] != "test":
        # "test" means the task's own choice: many keep their only rows in a split called train.
        config["test_split"] = settings["dataset_split"]
    loader = config.get("custom_dataset")
    if loader and not (given and _ignores_files(loader)):
        if given:
            kwargs["data_files"] = _each(given, lambda path: _found(path, folders))
        elif kwargs.get("data_files") and config.get("dataset_path") in FILE_FORMATS:
            kwargs["data_files"] = _each(kwargs["data_files"], lambda path: _found(path, folders))
        return config
    own_format = config.get("dataset_path") if config.get("dataset_path") in FILE_FORMATS else None
    of_task = by_split(kwargs.get("data_files") or {}, "train") if own_format else {}
    if not (of_task or given):
        return config
    options = {key: value for key, value in kwargs.items() if key != "data_files"} if own_format else {}
    if "data_dir" in options:
        data_dir = options.pop("data_dir")
        folders = [folder / data_dir for folder in folders] + folders
    replaced = _given_splits(config, settings, of_task) if given else {}
    splits = {split: files_of(paths, folders) for split, paths in (of_task | replaced).items()}
    files = DataFiles(splits, own_format, frozenset(replaced), options, config)
    return {**config, "custom_dataset": files, "dataset_kwargs": {}}


def by_split(files: Any, default: str) -> dict[str, list[str]]:
    splits = files if isinstance(files, dict) else {default: files}
    return {split: [paths] if isinstance(paths, str) else list(paths) for split, paths in splits.items()}


def files_of(paths: Sequence[str], folders: Sequence[Path]) -> list[str]:
    return [file for path in paths for file in _matches(_found(path, folders))]


def _ignores_files(loader: Any) -> bool:
    """lm-eval's own loaders take any argument, and go on to fetch their usual data."""
    file = file_of(loader)
    return file is not None and is_stock(file)


def _given_splits(config: dict[str, Any], settings: Settings, of_task: dict[str, list[str]]) -> dict[str, list[str]]:
    """The sweep's files by split. Splits that no file stands for, and that nothing reads, are taken out of `config`."""
    scored = config.get("test_split") or config.get("validation_split") or "test"
    given = by_split(settings["dataset_data_files"], scored)
    if scored not in given and "test" in given:
        given[scored] = given["test"]
    present = {*of_task, *given}
    if scored not in present:
        raise TaskError(f"dataset_data_files has no {scored!r} split to score. Add it.", "dataset_data_files")
    shots = config.get("num_fewshot") if settings["num_fewshot"] is None else settings["num_fewshot"]
    examples = _split_of_examples(config)
    if shots and config.get("num_fewshot") != 0 and examples and examples not in present:
        raise TaskError(
            f"the task draws its few-shot examples from the split {examples!r}, which dataset_data_files lacks. "
            f"Write it as {{{scored}: FILE, {examples}: FILE}}, or set num_fewshot: 0.",
            "dataset_data_files",
        )
    for key in ("training_split", "validation_split", "fewshot_split"):
        if config.get(key) not in present:
            config[key] = None
    fewshot = config.get("fewshot_config") or {}
    if fewshot.get("split") not in {None, *present}:
        config["fewshot_config"] = {**fewshot, "split": None}
    return given


def _split_of_examples(config: dict[str, Any]) -> str | None:
    """In lm-eval's order of preference. None if they are written in the task file, or come from the scored split."""
    fewshot = config.get("fewshot_config") or {}
    named = fewshot.get("split", config.get("fewshot_split"))
    if named or fewshot.get("samples") is not None:
        return named or None
    return config.get("training_split") or config.get("validation_split")


def _each(files: Any, change: Any) -> Any:
    if isinstance(files, dict):
        return {split: _each(item, change) for split, item in files.items()}
    return [_each(item, change) for item in files] if isinstance(files, list) else change(files)


def _found(written: str, folders: Sequence[Path]) -> str:
    candidates = list(dict.fromkeys(str(folder / os.path.expanduser(written)) for folder in folders))
    for path in [written] if "://" in written else candidates:
        if _matches(path):
            return path
    raise TaskMissing(f"the data file {' or '.join(candidates)} does not exist. Check the path.", "dataset_data_files")


def _matches(path: str) -> list[str]:
    """The file of this very name, else those that match it as a pattern. A folder that exists is never a pattern."""
    if "://" in path or os.path.exists(path):
        return [path]
    folder = next(parent for parent in Path(path).parents if parent.is_dir())
    rest = os.path.relpath(path, folder)
    found = glob.glob(rest, root_dir=folder, recursive=True) if _PATTERN.search(rest) else []
    return sorted(str(folder / name) for name in found if (folder / name).is_file())
