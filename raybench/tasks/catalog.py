"""Finding lm-eval task definitions by name, and reading what they say without loading their data."""

import json
import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import lm_eval.tasks
from lm_eval.tasks._index import Entry, Kind, TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml

from raybench.config import fields
from raybench.config.yaml_reader import MAX_DEPTH, check_limits
from raybench.errors import suggest
from raybench.keys import text_key
from raybench.tasks import diffulex_bench
from raybench.tasks.protocol import Leaf, TaskError

FILE_FORMATS = ("json", "csv", "parquet", "text", "arrow")
STOCK = Path(lm_eval.tasks.__file__).parent
MAX_MEMBERS = 50_000
MAX_REPEATS = 100_000
_BUILT_IN = Path(__file__).parent / "builtin"
_LENGTH_NAMES = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
_NAME_LINE = re.compile(rb"""^"?(?:task|group)"?: *["']?([\w.:+-]+)""", re.MULTILINE)
_TAG_LINES = re.compile(rb"""^"?tag"?:(.*(?:\n *-.*)*)""", re.MULTILINE)
_GENERATIVE_WORDS = ("generative", "gen", "generate", "cot", "chat")
_OF_A_GROUP = ("group", "task", "group_alias", "aggregate_metric_list", "metadata")
_COSMETIC = ("task", "task_alias", "tag")


class _Unresolved(Exception):
    """Its argument is a name that is not in the index."""


@dataclass(frozen=True)
class Definition:
    """One task, with all that its groups say about it. Functions are still names."""

    config: dict[str, Any]
    folders: tuple[Path, ...]
    """Those of its file and of its groups' files."""
    variant: str
    """A key of what its groups change, or "" if they change nothing."""


@dataclass(frozen=True)
class ScoredGroup:
    members: list[str]
    aggregates: list[dict[str, Any]]
    """Its `aggregate_metric_list`."""


class Catalog:
    """The definitions that one name needs, with groups opened as lm-eval opens them."""

    def __init__(self, name: str, include_path: str | None) -> None:
        if include_path and not os.path.isdir(include_path):
            raise TaskError(f"the include_path {include_path} is not a folder. Check the path.", "include_path")
        self.name = name
        self._included = sorted(Path(include_path).rglob("*.y*ml")) if include_path else []
        for path in self._included:
            if path.suffix == ".yaml" and path.is_file():
                check_limits(path)
        bench = diffulex_bench.expose()
        near = [_BUILT_IN, *([bench / "tasks"] if bench else []), *([Path(include_path)] if include_path else [])]
        # Indexing all of lm-eval's own tasks takes ten seconds, so its folders are added as names call for them.
        stock: list[Path] = []
        while True:
            self.index: dict[str, Entry] = {k: v for folder in stock + near for k, v in _index(folder).items()}
            self.tasks: dict[str, Definition] = {}
            self.groups: dict[str, ScoredGroup] = {}
            self._visits = 0
            self._is_complete = stock == [STOCK]
            try:
                self._open(name, {}, ())
                return
            except _Unresolved as error:
                stock = self._with_more(stock, error.args[0])

    @property
    def folders(self) -> set[Path]:
        """Those that hold the files of its tasks and groups."""
        return {folder.resolve() for task in self.tasks.values() for folder in task.folders}

    def _with_more(self, stock: list[Path], missing: str) -> list[Path]:
        if self._is_complete or missing in diffulex_bench.KNOWN_TASKS:
            raise self._unknown(missing)
        folder = _stock_names().get(missing)
        if folder and folder not in stock:
            return [*stock, folder]
        if any(missing.encode() in text for _, text in _stock_files()):
            return [STOCK]  # perhaps a tag
        raise self._unknown(missing)

    def _open(self, name: str, overrides: dict[str, Any], groups: tuple[Entry, ...]) -> list[str]:
        """The tasks that a name stands for. `groups` are those that it was reached through."""
        entry = self.index.get(name)
        if entry is None:
            raise _Unresolved(name)
        if entry.kind == Kind.TAG:
            return [leaf for task in sorted(entry.tags) for leaf in self._open(task, overrides, groups)]
        if entry.kind == Kind.GROUP:
            return self._open_group(name, entry.cfg, overrides, (*groups, entry))
        return self._define(name, entry.cfg, overrides, (entry, *groups))

    def _open_group(
        self, name: str, config: dict[str, Any], overrides: dict[str, Any], groups: tuple[Entry, ...]
    ) -> list[str]:
        members = config.get("task")
        if len(groups) > MAX_DEPTH:
            raise TaskError(
                f"the group {name} holds itself, or lies deeper than the limit of {MAX_DEPTH} groups. "
                "Check its `task` list."
            )
        if not members or not isinstance(members, list) or not all(map(_is_member, members)):
            raise TaskError(f"the group {name} needs a list of names, or of `- task: NAME` entries, under `task`.")
        shared = {**{key: value for key, value in config.items() if key not in _OF_A_GROUP}, **overrides}
        leaves: list[str] = []
        for member in members:
            item = {"task": member} if isinstance(member, str) else member
            kind = "group" if "group" in item else "task"
            child = item[kind]
            written = {key: value for key, value in item.items() if key != kind}
            if not self._is_written_here(child, written, shared):
                leaves += self._open(child, {**shared, **written}, groups)
            elif kind == "group":
                leaves += self._open_group(f"{name}::{child}", item, shared, groups)
            else:
                inherited = {key: value for key, value in shared.items() if key not in written}
                leaves += self._define(f"{name}::{child}", written, inherited, groups)
        if aggregates := config.get("aggregate_metric_list"):
            self.groups[name] = ScoredGroup(leaves, aggregates if isinstance(aggregates, list) else [aggregates])
        return leaves

    def _is_written_here(self, name: str, written: dict[str, Any], shared: dict[str, Any]) -> bool:
        """Whether a group's entry is a definition. To lm-eval any unknown name is, but a misspelt one has no data."""
        has_data = not (written.keys() | shared.keys()).isdisjoint({"dataset_path", "custom_dataset"})
        is_whole = has_data or "task" in written or "doc_to_text" in written
        if name in self.index or not is_whole:
            return False
        return self._is_complete or not (name in _stock_names() or name in _stock_tags())

    def _define(
        self, name: str, config: dict[str, Any], overrides: dict[str, Any], entries: tuple[Entry, ...]
    ) -> list[str]:
        self._visits += 1
        if self._visits > MAX_MEMBERS:
            raise TaskError(f"{self.name} holds more than the limit of {MAX_MEMBERS:,} tasks. Check its `task` lists.")
        folders = tuple(dict.fromkeys(_folder_of(entry.yaml_path) for entry in entries))
        changes = {k: v for k, v in overrides.items() if k not in _COSMETIC and v != config.get(k)}
        definition = Definition({**config, **overrides}, folders, _key_of(changes, folders) if changes else "")
        if self.tasks.setdefault(name, definition).variant != definition.variant:
            raise TaskError(
                f"{self.name} holds the task {name} twice, with different settings, and lm-eval would score only "
                "the last. Name its groups one by one in dataset_name, or give each use a task file of its own."
            )
        return [name]

    def _unknown(self, name: str) -> TaskError:
        if name in diffulex_bench.KNOWN_TASKS:
            return diffulex_bench.not_installed(name)
        if name.endswith((".yaml", ".yml")) or os.sep in name:
            folder = os.path.dirname(name) or "." if name.endswith((".yaml", ".yml")) else name
            return TaskError(
                f"dataset_name takes a task's name, not the path {name}. Set include_path: {folder}, and set "
                "dataset_name to the name that the file gives after `task:` or `group:`."
            )
        # lm-eval passes over a task file that it cannot read without a word.
        for path in self._included:
            if name.encode() in path.read_bytes():
                if path.suffix != ".yaml":
                    return TaskError(f"lm-eval reads only task files named *.yaml. Rename {path}.")
                try:
                    load_yaml(path, resolve_func=False)
                except Exception as error:
                    return TaskError(f"the task file {path} cannot be read: {' '.join(str(error).split())}")
        hint = suggest(name, {*self.index, *_stock_names(), *diffulex_bench.KNOWN_TASKS, "infill"})
        where = "" if name == self.name else f" in the group {self.name}"
        return TaskError(f"unknown task {name!r}{where}. {hint}")

    def _generative_twin(self, name: str) -> str | None:
        """A known name that has all the words of this one, and says that its task generates."""
        words = set(name.split("_"))
        twins = []
        for other in {*self.index, *_stock_names()}:
            if words < (theirs := set(other.split("_"))) and not (theirs - words).isdisjoint(_GENERATIVE_WORDS):
                twins.append((len(theirs), len(other), other))
        return min(twins)[-1] if twins else None

    def check_generates(self, name: str, config: dict[str, Any]) -> None:
        output_type = config.get("output_type") or "generate_until"
        if output_type != "generate_until":
            twin = self._generative_twin(self.name)
            raise TaskError(
                f"the task {name} is of type {output_type}, which needs log-likelihoods, and diffusion engines only "
                f"generate. Choose a generate_until task{f', such as {twin}' if twin else ''}."
            )


@cache
def catalog_of(name: str, include_path: str | None) -> Catalog:
    return Catalog(name, include_path)


@cache
def _folder_of(file: Path) -> Path:
    return file.parent


def _key_of(changes: dict[str, Any], folders: tuple[Path, ...]) -> str:
    spelt = json.dumps(changes, sort_keys=True, default=str, ensure_ascii=False)
    if os.sep in spelt:
        # A function's name holds its folder, which may move.
        for folder in sorted((str(folder.resolve()) for folder in folders), key=len, reverse=True):
            spelt = spelt.replace(folder + os.sep, "")
    return text_key(spelt)


def _is_member(member: Any) -> bool:
    return isinstance(member.get("group", member.get("task")) if isinstance(member, dict) else member, str)


def describe(name: str, config: dict[str, Any], variant: str, *, local: bool) -> Leaf:
    if config.get("doc_to_image") or config.get("doc_to_audio"):
        raise TaskError(f"the task {name} needs images or audio, and engines take text only. Choose another.")
    repeats = config.get("repeats", 1)
    if type(repeats) is not int or not 1 <= repeats <= MAX_REPEATS:
        raise TaskError(f"the task {name} has repeats: {repeats}. Give a count from 1 to the limit of {MAX_REPEATS:,}.")
    fields.field_value("num_fewshot", config.get("num_fewshot"), f"the task {name}")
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
        unsafe=config.get("unsafe_code", False) is not False,
        local=local,
        zero_shot=config.get("num_fewshot") == 0,
        variant=variant,
    )


def is_stock(file: Path) -> bool:
    """Whether a file belongs to one of lm-eval's own tasks."""
    return file.resolve().is_relative_to(STOCK.resolve())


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
    return [(path, path.read_bytes()) for path in sorted(STOCK.rglob("*.yaml"), key=Path.as_posix)]


@cache
def _stock_names() -> dict[str, Path]:
    """The folder of each of lm-eval's tasks and groups, found by a search of the text."""
    return {
        name.decode(): STOCK / path.relative_to(STOCK).parts[0]
        for path, text in reversed(_stock_files())  # as in lm-eval, the first of two with one name counts
        for name in _NAME_LINE.findall(text)
    }


@cache
def _stock_tags() -> set[str]:
    lists = (found.decode() for _, text in _stock_files() for found in _TAG_LINES.findall(text))
    return {tag for written in lists for tag in re.findall(r"\w[\w.:+-]*", written)}
