"""Which cases share a reference. The planner marks references by this, and the analysis finds them by it."""

from collections.abc import Collection
from typing import NamedTuple

from raybench.config.settings import Settings


class Model(NamedTuple):
    model_path: str = ""
    lora_path: str = ""

    @classmethod
    def of(cls, settings: Settings) -> "Model":
        return cls(settings["model_path"], settings["lora_path"] if settings["use_lora"] else "")

    def __str__(self) -> str:
        return " with ".join(filter(None, self))

    def owner(self, named: Collection[str]) -> "Model":
        """What gets a reference of its own. One that names a model or an adapter is meant for the others too."""
        if "model_path" in named:
            return Model()
        return Model(self.model_path) if "use_lora" in named or "lora_path" in named else self
