"""What the planner checks of cases on a canvas, and what it says of models that were made for one."""

import re
from collections.abc import Iterator
from typing import Any

from raybench.config import strategies
from raybench.config.checkpoint import is_masked_lm
from raybench.config.settings import Settings
from raybench.engines.decoding.families import FAMILIES, family_of
from raybench.engines.decoding.schedule import SCHEDULE, block_sizes, total_steps
from raybench.engines.protocol import SettingError

NO_CANVAS_FOR_A_MASKED_LM = "a masked LM sees its whole text under any strategy. Remove decoding_strategy."
_PUBLISHED = re.compile(r"llada-(8b|1\.5)|dream-(coder-)?v0|diffucoder-7b|sums-full", re.IGNORECASE)
_THEIR_CLASSES = {"LLaDAModelLM", "DreamModel"}


def check(settings: Settings, config: dict[str, Any]) -> None:
    """Of a case on a canvas. `config` is the checkpoint's, if it is at hand."""
    model, strategy = settings["model_name"], settings["decoding_strategy"]
    if is_masked_lm(config):
        raise SettingError(NO_CANVAS_FOR_A_MASKED_LM, "decoding_strategy")
    if not family_of(settings).canvas_sampler:
        able = ", ".join(name for name, family in FAMILIES.items() if family.canvas_sampler)
        raise SettingError(
            f"{strategy} is for models that attend over their whole canvas ({able}), and {model} attends block by "
            "block. Set decoding_strategy: multi_bd.",
            "decoding_strategy",
            "model_name",
        )
    steps, blocks = total_steps(settings), len(block_sizes(settings))
    if settings["accept_rule"] == SCHEDULE and steps != settings["max_tokens"] and steps % blocks:
        raise SettingError(
            f"rule_args.steps={steps} cannot be shared evenly among the {blocks} blocks of max_tokens="
            f"{settings['max_tokens']} and block_size={settings['block_size']}. Make it a multiple of {blocks}.",
            "rule_args.steps",
        )


def block_causal_notices(settings: Settings, config: dict[str, Any]) -> Iterator[str]:
    """Of a case that is not on a canvas."""
    path = settings["model_path"]
    is_published = _PUBLISHED.search(path) or not _THEIR_CLASSES.isdisjoint(config.get("architectures", ()))
    if is_published and family_of(settings).canvas_sampler and not settings["use_lora"]:
        yield (
            f"{path} attends over its whole canvas, unless you trained it otherwise, and "
            f"{settings['decoding_strategy']} decodes it block-causally with no adapter, which can ruin its answers. "
            f"Add an adapter with use_lora and lora_path, or set backend: torch and decoding_strategy: "
            f"{strategies.FULL} or {strategies.DUAL_CACHE}."
        )
