"""A case, and the keys that say which work it shares with others."""

from dataclasses import dataclass
from typing import Any

from raybench.config import fields
from raybench.config.settings import Settings
from raybench.engines.protocol import Backend, Identity
from raybench.keys import text_key
from raybench.tasks.protocol import TaskRef

_NOT_GENERATED = (fields.EVAL - fields.PER_REQUEST) | fields.WEIGHTS | fields.ALLOTTED
_PATHS = fields.PATHS | fields.WEIGHTS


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
    same_as: str | None = None
    is_reference: bool = False

    @property
    def task(self) -> str:
        return self.ref.task

    @property
    def model(self) -> tuple[Any, ...]:
        """Cases with the same model have the same `Identity`."""
        s = self.settings
        return (self.backend.name, s["model_path"], s["tokenizer_path"], s["use_lora"] and s["lora_path"])

    def params(self, swept: tuple[str, ...]) -> dict[str, Any]:
        return {name: self.settings.get(name, fields.DEFAULTS.get(name)) for name in swept}

    def generation_key(self, identity: Identity, *more: Any) -> str:
        return text_key(self.behaviour, identity.version, identity.weights, *more)


def changed(settings: Settings) -> dict[str, Any]:
    """The values that differ from their defaults, without those that only spell a default another way."""
    values = settings.changed()
    if not settings["use_lora"]:
        values.pop("lora_path", None)
    if not settings["add_bos_token"]:
        values.pop("add_bos_token", None)
    return values


def case_id(task: str, values: dict[str, Any], portable: dict[str, str]) -> str:
    identity = {name: value for name, value in values.items() if name not in fields.INCIDENTAL}
    if portable:
        for name in _PATHS & identity.keys():
            identity[name] = _portable(identity[name], portable)
    return text_key(task, identity)


def _portable(value: Any, portable: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _portable(item, portable) for key, item in value.items()}
    return [_portable(item, portable) for item in value] if isinstance(value, list) else portable.get(value, value)


def behaviour(values: dict[str, Any], neutral: frozenset[str], simple: dict[str, Any]) -> str:
    kept = {
        name: value
        for name, value in values.items()
        if name not in neutral and name not in _NOT_GENERATED and not name.startswith("task_args.")
    }
    if "temperature" not in kept:
        kept.pop("seed", None)
    for name, value in simple.items():
        if value is None:
            kept.pop(name, None)
        else:
            kept[name] = value
    return text_key(kept)


def start_settings(values: dict[str, Any], live: frozenset[str]) -> str:
    """Not stored anywhere, so any text that tells engines apart will do."""
    needed = (item for item in values.items() if item[0] == "timing" or not fields.is_eval(item[0]))
    return repr(sorted(item for item in needed if item[0] not in live and item[0] not in fields.ALLOTTED))
