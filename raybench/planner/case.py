"""A case, and the keys that say which work it shares with others."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from raybench.config import fields, strategies
from raybench.config.nested import map_leaves
from raybench.config.points import names_files
from raybench.config.settings import Settings
from raybench.engines.protocol import Backend
from raybench.keys import text_key
from raybench.tasks.protocol import TaskRef

_NOT_GENERATED = (fields.EVAL - fields.PER_REQUEST) | fields.WEIGHTS | fields.ALLOTTED


@dataclass(slots=True, eq=False)
class Case:
    case_id: str
    ref: TaskRef
    settings: Settings
    backend: Backend
    behaviour: str
    """A key of the settings that can change an answer. Equivalent cases have the same."""
    engine_key: str
    """Equal for cases that can run on one engine."""
    model: tuple[Any, ...]
    """The backend, weights, tokenizer and adapter by name. Cases with the same have the same `Identity`."""
    same_as: str | None = None
    is_reference: bool = False
    is_judged: bool = True
    """False if a target in its settings is meant for the score of a group that holds it."""
    files_key: str | None = None
    """A fingerprint of the files that its engine reads besides the weights."""
    program: dict[str, str] | None = None
    """The versions of the program that its engine starts."""
    rule_source: str | None = None
    """The text of the file that `accept_rule` names."""
    rule_key: str = ""
    id_of: Callable[[dict[str, Any]], str] | None = None
    """The id that it would have with other `changed` values. Only a case with secrets has this."""

    @property
    def task(self) -> str:
        return self.ref.task

    def params(self, swept: tuple[str, ...]) -> dict[str, Any]:
        unread = strategies.UNREAD_ON_A_CANVAS if strategies.is_on_a_canvas(self.settings) else ()
        return {name: None if name in unread else self.settings.get(name) for name in swept}


def changed(settings: Settings) -> dict[str, Any]:
    """The values that differ from their defaults, without those that only spell a default another way."""
    values = settings.changed()
    if not settings["use_lora"]:
        values.pop("lora_path", None)
    if not settings["add_bos_token"]:
        values.pop("add_bos_token", None)
    return values


def model_of(settings: Settings, backend: Backend) -> tuple[Any, ...]:
    adapter = settings["use_lora"] and settings["lora_path"]
    model = (settings["backend"], settings["model_path"], settings["tokenizer_path"], adapter)
    # The weights of a running server cannot be seen, even where those of the same name can.
    return (*model, "running") if backend.service_address(settings) else model


def case_id(task: str, values: dict[str, Any], portable: dict[str, str], variant: str = "") -> str:
    """`variant` stands for what the task's groups say about it."""
    identity = {name: value for name, value in values.items() if name not in fields.INCIDENTAL}
    if portable:
        for name in filter(names_files, list(identity)):
            identity[name] = map_leaves(lambda leaf: portable.get(leaf, leaf), identity[name])
    return text_key(task, identity, variant) if variant else text_key(task, identity)


@cache
def _generated(names: tuple[str, ...], neutral: frozenset[str]) -> tuple[str, ...]:
    ignored = neutral | _NOT_GENERATED | (set() if "temperature" in names else {"seed"})
    return tuple(name for name in names if name not in ignored and not name.startswith("task_args."))


def behaviour(values: dict[str, Any], neutral: frozenset[str], simple: dict[str, Any]) -> str:
    kept = {name: values[name] for name in _generated(tuple(values), neutral) if name not in simple}
    for name, value in simple.items():
        if value is not None:
            kept[name] = value
    return text_key(kept)


@cache
def _needing_a_start(names: tuple[str, ...], live: frozenset[str]) -> tuple[str, ...]:
    needed = (name for name in names if name == "timing" or not fields.is_eval(name))
    free = live | fields.ALLOTTED
    return tuple(sorted(name for name in needed if free.isdisjoint({name, name.partition(".")[0]})))


def start_settings(values: dict[str, Any], live: frozenset[str]) -> str:
    """Not stored anywhere, so any text that tells engines apart will do."""
    return repr([(name, values[name]) for name in _needing_a_start(tuple(values), live)])
