"""Having lm-eval load the tasks of one name, with the sweep's data and without stale caches."""

import random
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.tasks import TaskManager
from lm_eval.tasks._factory import TaskFactory
from lm_eval.tasks._index import Entry, Kind

from raybench.config.settings import Settings
from raybench.errors import ConfigError
from raybench.tasks import caches, chance, data_files, failures
from raybench.tasks.catalog import Catalog, catalog_of
from raybench.tasks.protocol import TaskError, TaskMissing, TaskSpec
from raybench.tasks.tables import DataFiles


@dataclass(frozen=True)
class Suite:
    """lm-eval's objects for one name."""

    tasks: dict[str, Any]
    groups: dict[str, Any]
    files: dict[str, DataFiles]
    """Of the tasks whose data is in files that we read."""
    random_states: tuple[Any, Any]

    def rewind(self) -> None:
        """Put the global generators where `simple_evaluate` has them when it starts on the prompts."""
        random.setstate(self.random_states[0])
        np.random.set_state(self.random_states[1])


class _Factory(TaskFactory):
    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        super().__init__(meta=settings.family("task_args"))
        self.files: dict[str, DataFiles] = {}
        self.current: str | None = None
        self._catalog = catalog
        self._settings = settings

    def _build_group_members(self, members: list[Any], group: str, overrides: Any, registry: dict[str, Entry]) -> Any:
        """A task that is written inside its group gets an entry, so that it is built like any other."""

        def registered(member: Any) -> Any:
            item = {"task": member} if isinstance(member, str) else member
            if "group" in item or item["task"] in registry:
                return member
            name = f"{group}::{item['task']}"
            registry[name] = Entry(name, Kind.TASK, None, {"task": name})
            return {**item, "task": name}

        return super()._build_group_members(list(map(registered, members)), group, overrides, registry)

    def _load_full_config(self, entry: Entry, overrides: dict[str, Any] | None = None) -> dict[str, Any]:
        config: dict[str, Any] = super()._load_full_config(entry, overrides)
        if entry.kind == Kind.GROUP:
            return config
        chance.seed_torch()  # the task's modules are imported by now
        # Under `- task: GROUP` with further keys, lm-eval would give every member that group's name.
        config["task"] = self.current = entry.name
        if "class" in config:
            return self._with_data_in_class(config)
        config = data_files.with_data(config, self._settings, self._catalog.tasks[entry.name].folders)
        if isinstance(config.get("custom_dataset"), DataFiles):
            self.files[entry.name] = config["custom_dataset"]
        if callable(process := config.get("process_docs")):
            config["process_docs"] = caches.once_for_each_split(process)
            if (fewshot := config.get("fewshot_config") or {}).get("process_docs") is process:
                config["fewshot_config"] = {**fewshot, "process_docs": config["process_docs"]}
        return config

    def _with_data_in_class(self, config: dict[str, Any]) -> dict[str, Any]:
        name, given = config["task"], self._settings["dataset_data_files"]
        if self._settings["dataset_split"] != "test":
            raise TaskError(f"the task {name} is a class, which picks its own split. Remove this.", "dataset_split")
        if not given:
            return config
        splits = {
            split: data_files.files_of(paths, [Path.cwd()])
            for split, paths in data_files.by_split(given, "test").items()
        }
        if "test" in splits:
            splits.setdefault("validation", splits["test"])  # where many classes keep what they score
        files = self.files[name] = DataFiles(splits, None, frozenset(splits), {}, config)

        def download(task: Any, *_: Any, **__: Any) -> None:
            task.dataset = files()

        original = config["class"]
        members = {"download": download, "__module__": original.__module__}
        return {**config, "class": type(original)(original.__name__, (original,), members)}


@cache
def load(spec: TaskSpec) -> Suite:
    settings = spec.settings
    caches.distrust()
    catalog = catalog_of(spec.name, settings["include_path"])
    manager = TaskManager(include_defaults=False)
    manager._index = dict(catalog.index)
    manager._factory = factory = _Factory(catalog, settings)
    random.seed(0)
    np.random.seed(1234)
    try:
        with chance.seeded("data", catalog.folders):
            loaded = manager.load([spec.name])
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:  # some task modules exit if a program is missing
        cause = error.__cause__ or error
        files = factory.files.get(factory.current or "")
        has_data = files is not None and bool(files.columns)
        kind = TaskMissing if isinstance(error, OSError | ImportError | AttributeError) and not has_data else TaskError
        of_data = files.describe() if files and has_data else "Check its data, or give files in dataset_data_files."
        advice = failures.advice(error, catalog.folders) or f"Check its task file. {of_data}"
        raise kind(
            f"lm-eval cannot load the task {factory.current or spec.name} ({type(cause).__name__}: "
            f"{' '.join(str(cause).split())}). {advice}"
        ) from None
    return Suite(loaded["tasks"], loaded["groups"], factory.files, (random.getstate(), np.random.get_state()))
