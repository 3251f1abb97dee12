"""Which cases share a reference. The planner marks references by this, and the analysis finds them by it."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from raybench.config.settings import Settings
from raybench.config.strategies import is_on_a_canvas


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


def owners(named: Collection[str], references: Iterable[Settings]) -> Callable[[Model], Model]:
    """As `Model.owner`, but an adapter with no reference takes its base model's, if that decodes on a canvas.

    The adapter is what lets such a model decode block by block, and papers quote its speed-up over the plain model.
    """
    marked = [(Model.of(settings).owner(named), is_on_a_canvas(settings)) for settings in references]
    served = {model for model, _ in marked}

    def owner(model: Model) -> Model:
        base = Model(model.model_path)
        return base if model.owner(named) not in served and (base, True) in marked else model.owner(named)

    return owner
