"""Finding lm-eval task definitions by name, and reading what they say without loading their data."""

import contextlib
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import lm_eval.tasks
from lm_eval.tasks._index import Entry, Kind, TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml

from raybench.config import fields
from raybench.errors import suggest
from raybench.tasks import diffulex_bench
from raybench.tasks.protocol import Leaf, TaskError

FILE_FORMATS = ("json", "csv", "parquet", "text", "arrow")
_BUILT_IN = Path(__file__).parent / "builtin"
_STOCK = Path(lm_eval.tasks.__file__).parent
_LENGTH_NAMES = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
_NAME_LINE = re.compile(rb"""^"?(?:task|group)"?: *["']?([\w.:+-]+)""", re.MULTILINE)


class _Unresolved(Exception):
    pass


class Catalog:
    """The definitions that one name needs."""

    def __init__(self, name: str, include_path: str | None) -> None:
        if include_path and not os.path.isdir(include_path):
            raise TaskError(f"the include_path {include_path} is not a folder. Check the path.", "include_path")
        self.name = name
        self.groups: dict[str, list[str]] = {}
        self.configs: dict[str, dict[str, Any]] = {}
        bench = diffulex_bench.expose()
        near = [_BUILT_IN, *([bench / "tasks"] if bench else []), *([Path(include_path)] if include_path else [])]
        for stock in self._stock_folders():
            self.index: dict[str, Entry] = {k: v for folder in stock + near for k, v in _index(folder).items()}
            with contextlib.suppress(_Unresolved):
                self._expand(name, {}, complete=stock == [_STOCK])
                return
        raise self._unknown(include_path)

    def _stock_folders(self) -> Iterator[list[Path]]:
        """Ever more of lm-eval's own tasks: indexing them all takes ten seconds."""
        yield []
        if self.name in diffulex_bench.KNOWN_TASKS:
            return
        if self.name in _stock_names():
            yield [_stock_names()[self.name]]
            yield [_STOCK]
        elif any(self.name.encode() in text for _, text in _stock_files()):
            yield [_STOCK]  # perhaps a tag

    def _expand(self, name: str, overrides: dict[str, Any], *, complete: bool) -> list[str]:
        entry = self.index.get(name)
        if entry is None:
            raise _Unresolved
        if entry.kind == Kind.TAG:
            return [leaf for task in sorted(entry.tags) for leaf in self._expand(task, overrides, complete=complete)]
        if entry.kind == Kind.GROUP:
            return self._expand_group(name, entry.cfg, overrides, complete=complete)
        self.configs[name] = {**entry.cfg, **overrides}
        return [name]

    def _expand_group(self, name: str, config: dict[str, Any], overrides: dict[str, Any], complete: bool) -> list[str]:
        own = ("group", "task", "group_alias", "aggregate_metric_list", "metadata", "include")
        shared = {**{key: value for key, value in config.items() if key not in own}, **overrides}
        leaves: list[str] = []
        for member in config.get("task") or []:
            item = {"task": member} if isinstance(member, str) else member
            child = item.get("group") or item["task"]
            extra = {**shared, **{key: value for key, value in item.items() if key not in own}}
            if child in self.index or isinstance(member, str) or (not complete and child in _stock_names()):
                leaves += self._expand(child, extra, complete=complete)
            elif "group" in item:
                leaves += self._expand_group(f"{name}::{child}", item, shared, complete)
            else:
                self.configs[f"{name}::{child}"] = extra
                leaves.append(f"{name}::{child}")
        if config.get("aggregate_metric_list"):
            self.groups[name] = leaves
        return leaves

    def _unknown(self, include_path: str | None) -> TaskError:
        if self.name in diffulex_bench.KNOWN_TASKS:
            return diffulex_bench.not_installed(self.name)
        if self.name in self.index:
            return TaskError(f"the group {self.name} lists a task that does not exist. Check its `task` list.")
        # lm-eval passes over a task file that it cannot read without a word.
        for path in sorted(Path(include_path).rglob("*.y*ml")) if include_path else ():
            if self.name.encode() in path.read_bytes():
                if path.suffix != ".yaml":
                    return TaskError(f"lm-eval reads only task files named *.yaml. Rename {path}.")
                try:
                    load_yaml(path, resolve_func=False)
                except Exception as error:
                    return TaskError(f"the task file {path} cannot be read: {' '.join(str(error).split())}")
        known = {*self.index, *_stock_names(), *diffulex_bench.KNOWN_TASKS, "infill"}
        return TaskError(f"unknown task {self.name!r}. {suggest(self.name, known)}")


def describe(name: str, config: dict[str, Any], *, local: bool) -> Leaf:
    output_type = config.get("output_type") or "generate_until"
    if output_type != "generate_until":
        raise TaskError(
            f"the task {name} is of type {output_type}, which needs log-likelihoods, and diffusion engines only "
            "generate. Choose a generate_until task, such as its generative or chain-of-thought variant."
        )
    if config.get("doc_to_image") or config.get("doc_to_audio"):
        raise TaskError(f"the task {name} needs images or audio, and engines take text only. Choose another.")
    generation = config.get("generation_kwargs") or {}
    sampling = {key: generation[key] for key in fields.SAMPLING if generation.get(key) is not None}
    lengths = [generation[key] for key in _LENGTH_NAMES if generation.get(key) is not None]
    if lengths:
        sampling["max_tokens"] = lengths[0]
    if generation.get("do_sample") is False and "temperature" in sampling:
        sampling["temperature"] = 0.0
    return Leaf(
        name,
        {key: fields.field_value(key, value, f"the task {name}") for key, value in sampling.items()},
        tuple(sorted(generation.keys() - {*fields.SAMPLING, *_LENGTH_NAMES, "until", "do_sample"})),
        unsafe=bool(config.get("unsafe_code")),
        local=local,
        zero_shot=config.get("num_fewshot") == 0,
    )


def is_local(config: dict[str, Any]) -> bool:
    files = str((config.get("dataset_kwargs") or {}).get("data_files"))
    ours = str(config.get("custom_dataset")).startswith(str(_BUILT_IN))
    return ours or (config.get("dataset_path") in FILE_FORMATS and "://" not in files)


@cache
def _index(folder: Path) -> dict[str, Entry]:
    index: dict[str, Entry] = TaskIndex.build([folder])
    return index


@cache
def _stock_files() -> list[tuple[Path, bytes]]:
    return [(path, path.read_bytes()) for path in _STOCK.rglob("*.yaml")]


@cache
def _stock_names() -> dict[str, Path]:
    """The folder of each of lm-eval's tasks and groups, found by a search of the text."""
    return {
        name.decode(): _STOCK / path.relative_to(_STOCK).parts[0]
        for path, text in _stock_files()
        for name in _NAME_LINE.findall(text)
    }
