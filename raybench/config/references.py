"""Which cases share a reference. The planner marks references by this, and the analysis finds them by it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from raybench.config import fields
from raybench.config.settings import Settings
from raybench.config.strategies import is_on_a_canvas

OF_THE_DOCUMENTS = ("task_args", "dataset_split", "dataset_data_files")
"""The settings that choose a task's documents. Cases on other documents are never ranked together."""
OF_THE_QUESTION = (
    *("max_tokens", "ignore_eos", "timing", *fields.LOAD),
    *sorted(fields.SHAPES_TASK - fields.PATHS - {*OF_THE_DOCUMENTS, "score_scale", "score_metric"}),
)
"""The settings that change what is asked on the same documents, or under which load, and not how it is decoded."""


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


def owners(named: Collection[str], references: Iterable[tuple[Model, Settings]]) -> Callable[[Model], Model]:
    """As `Model.owner`, but an adapter with no reference takes its base model's, if that decodes on a canvas.

    The adapter is what lets such a model decode block by block, and papers quote its speed-up over the plain model.
    """
    marked = [(model.owner(named), is_on_a_canvas(settings)) for model, settings in references]
    served = {model for model, _ in marked}

    def owner(model: Model) -> Model:
        base = Model(model.model_path)
        return base if model.owner(named) not in served and (base, True) in marked else model.owner(named)

    return owner


def questions(names: Collection[str], cases: Iterable[tuple[Model, Callable[[str], Any]]]) -> list[str]:
    """Those of the settings of which each value gets a reference of its own. A case is its model, and a getter.

    One that only goes with the model, as a template may, is not among them.
    """
    candidates = [name for name in OF_THE_QUESTION if name in names]
    if not candidates:
        return []
    of_model = defaultdict(list)
    for model, setting in cases:
        of_model[model].append(setting)

    def varies(name: str) -> bool:
        return any(len({repr(setting(name)) for setting in alike}) > 1 for alike in of_model.values())

    return list(filter(varies, candidates))
