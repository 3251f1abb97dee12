"""Pointing an lm-eval task's config at the right data files and split."""

import glob
import os
from pathlib import Path
from typing import Any

from raybench.config.settings import Settings
from raybench.tasks import diffulex_bench
from raybench.tasks.catalog import FILE_FORMATS
from raybench.tasks.protocol import TaskError, TaskMissing

_FORMAT_OF = {".csv": "csv", ".parquet": "parquet", ".txt": "text", ".arrow": "arrow"}


def with_data(config: dict[str, Any], settings: Settings, task_file: Path | None) -> dict[str, Any]:
    config = {**config, "dataset_kwargs": dict(config.get("dataset_kwargs") or {})}
    if settings["dataset_split"] != "test":
        # "test" means the task's own choice: many keep their only rows in a split called train.
        config["test_split"] = settings["dataset_split"]
    kwargs = config["dataset_kwargs"]
    if settings["dataset_data_files"]:
        _replace_files(config, settings)
    if kwargs.get("data_files") and (config.get("dataset_path") in FILE_FORMATS or settings["dataset_data_files"]):
        bench = diffulex_bench.expose()
        folders = [*([task_file.parent] if task_file else []), *([bench.parent] if bench else []), Path.cwd()]
        kwargs["data_files"] = _found(kwargs["data_files"], folders)
    return config


def _replace_files(config: dict[str, Any], settings: Settings) -> None:
    files = settings["dataset_data_files"]
    if config.get("custom_dataset"):
        config["dataset_kwargs"]["data_files"] = files
        return
    own = config["dataset_kwargs"].get("data_files") if config.get("dataset_path") in FILE_FORMATS else None
    scored = config.get("test_split") or config.get("validation_split") or "test"
    given = files if isinstance(files, dict) else {scored: files}
    if scored not in given and "test" in given:
        given = {**given, scored: given["test"]}
    splits = {**(own if isinstance(own, dict) else {}), **given}
    if scored not in splits:
        raise TaskError(f"dataset_data_files has no {scored!r} split to score. Add it.", "dataset_data_files")
    shots = config.get("num_fewshot") if settings["num_fewshot"] is None else settings["num_fewshot"]
    examples = config.get("fewshot_split") or config.get("training_split")
    if shots and config.get("num_fewshot") != 0 and examples and examples not in splits:
        raise TaskError(
            f"the task draws its few-shot examples from the split {examples!r}, which dataset_data_files lacks. "
            f"Write it as {{{scored}: FILE, {examples}: FILE}}, or set num_fewshot: 0.",
            "dataset_data_files",
        )
    for key in ("training_split", "validation_split", "fewshot_split"):
        if config.get(key) and config[key] not in splits:
            config[key] = None
    first = splits[scored] if isinstance(splits[scored], str) else splits[scored][0]
    kind = _FORMAT_OF.get(Path(first).suffix.lower(), "json")
    kept = config["dataset_kwargs"] if config.get("dataset_path") == kind else {}
    kwargs = config["dataset_kwargs"]
    options = {**kept, "data_files": splits}
    kwargs.clear()
    kwargs.update(options)
    config.update(dataset_path=kind, dataset_name=None)


def _found(files: Any, folders: list[Path]) -> Any:
    if isinstance(files, dict):
        return {split: _found(item, folders) for split, item in files.items()}
    if isinstance(files, list):
        return [_found(item, folders) for item in files]
    if "://" in files:
        return files
    candidates = list(dict.fromkeys(str(folder / os.path.expanduser(files)) for folder in folders))
    for path in candidates:
        if os.path.exists(path) or glob.glob(path):
            return path
    raise TaskMissing(f"the data file {' or '.join(candidates)} does not exist. Check the path.", "dataset_data_files")
