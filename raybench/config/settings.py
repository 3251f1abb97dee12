"""One resolved config as a flat mapping, and the forms in which it is handed on."""

from typing import Any

from raybench.config import fields, secrets
from raybench.config.fields import DEFAULTS

_ALWAYS_GIVEN = tuple(name for name in fields.THRESHOLDS if name != "edit_threshold")


class Settings(dict[str, Any]):
    """Values by bare name. It holds only what was written, and gives the default for any other field."""

    __slots__ = ()

    def __missing__(self, name: str) -> Any:
        return DEFAULTS[name]

    def get(self, name: str, *fallback: Any) -> Any:
        """`self[name]`, or None for a name with no value and no default. A `fallback` stands in for the default."""
        return super().get(name, *(fallback or [DEFAULTS.get(name)]))

    def changed(self) -> dict[str, Any]:
        """The values that differ from their defaults."""
        return {name: value for name, value in self.items() if value != DEFAULTS.get(name)}

    def with_secrets(self) -> list[str]:
        """The names of the values that have something sealed in them."""
        may_have = (name for name, value in self.items() if isinstance(value, secrets.Sealed | list | dict))
        return [name for name in may_have if secrets.found_in(self[name])]

    def for_engines(self) -> "Settings":
        """With the secrets as written. A server's stay sealed, so that its engine knows what to keep out of the log."""
        hidden = [name for name in self.with_secrets() if not fields.is_for_a_server(name)]
        return Settings(self | {name: secrets.reveal(self[name]) for name in hidden}) if hidden else self

    def family(self, name: str) -> dict[str, Any]:
        """The items of a mapping such as `task_args`."""
        prefix = name + "."
        return {key.removeprefix(prefix): value for key, value in self.items() if key.startswith(prefix)}

    def sampling(self) -> dict[str, Any]:
        """The arguments of Diffulex's `SamplingParams`."""
        return {name: self[name] for name in fields.SAMPLING}

    def template_arguments(self) -> dict[str, Any]:
        """The further variables of the chat template."""
        thinking = {} if self["enable_thinking"] is None else {"enable_thinking": self["enable_thinking"]}
        return {**(self["chat_template_args"] or {}), **thinking}

    def thresholds(self) -> dict[str, float]:
        return {name: self[name] for name in fields.THRESHOLDS if name in _ALWAYS_GIVEN or name in self}

    def engine_kwargs(self) -> dict[str, Any]:
        """The keyword arguments of `Diffulex(model_path, ...)`."""
        written = (name for name in self if not fields.is_eval(name) and name.partition(".")[0] not in fields.OWN)
        names = [n for n in (*fields.BENCH_ENGINE, *written) if n not in ("model_path", "tokenizer_path")]
        kwargs = {name: self[name] for name in names if name not in fields.THRESHOLDS and self[name] is not None}
        kwargs["decoding_thresholds"] = self.thresholds()
        if not self["use_lora"]:
            kwargs["lora_path"] = ""
        return kwargs

    def nested(self) -> dict[str, dict[str, Any]]:
        """The written values as the `engine` and `eval` sections of a config file."""
        sections: dict[str, dict[str, Any]] = {"engine": {}, "eval": {}}
        for name, value in self.items():
            section = sections["eval" if fields.is_eval(name) else "engine"]
            family, _, item = name.partition(".")
            if name in fields.THRESHOLDS:
                section["decoding_thresholds"] = self.thresholds()
            elif item:
                section.setdefault(family, {})[item] = value
            else:
                section[name] = value
        return sections
