"""What each of Diffulex's models does when it decodes. A new family is one entry of `FAMILIES`."""

from dataclasses import dataclass, replace
from typing import Literal

from raybench.config.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Family:
    strategies: tuple[str, ...] = ("d2f", "multi_bd")
    """Those under which the walks follow its sampler, token for token."""
    own_strategy: str | None = None
    """What Diffulex runs when it is asked for any strategy but those."""
    layers: str | None = None
    """The architecture of transformers on which the torch backend runs it, if there is one."""
    canvas_sampler: Literal["llada", "dream"] | None = None
    """Whose sampler it has, if it was published with attention over its whole canvas."""
    is_shifted: bool = False
    """It scores a position from the row before it."""
    accepts_in_prefill: bool = True
    fixed_threshold: float | None = None
    """It accepts tokens above this, whatever `accept_threshold` says."""
    waits_for_previous_block: bool = True
    """False if it forces a token into every open block, whatever `semi_complete_threshold` says."""
    compares_tensors: bool = True
    """It compares confidences as tensors of the model's dtype. False if it makes them Python floats first."""
    sampling_modes: tuple[str, ...] = ("naive",)


_DREAM = Family(layers="Qwen2", canvas_sampler="dream", is_shifted=True)
_SDAR = Family(layers="Qwen3", fixed_threshold=0.95)
_LLADA2 = Family(compares_tensors=False, sampling_modes=("naive", "edit"))
_UNKNOWN = Family(strategies=())

FAMILIES = {
    "dream": _DREAM,
    "diffucoder": _DREAM,
    "dream_reasoner": Family(layers="Qwen3"),
    "fast_dllm_v2": Family(
        strategies=("multi_bd",), own_strategy="fast_dllm_v2", layers="Qwen2", is_shifted=True, accepts_in_prefill=False
    ),
    "llada": Family(layers="Llama", canvas_sampler="llada"),
    "llada2": _LLADA2,
    "llada2_mini": _LLADA2,
    "llada2_moe": _LLADA2,
    "llada2dot1_mini": replace(_LLADA2, sampling_modes=("edit",)),
    "sdar": _SDAR,
    "sdar_moe": replace(_SDAR, layers=None),
    "stable_diffcoder": Family(layers="Llama", waits_for_previous_block=False),
    "diffusion_gemma": Family(strategies=(), own_strategy="diffusion_gemma"),
}


def family_of(settings: Settings) -> Family:
    """A model that a fork of Diffulex has added has no strategy that the walks follow."""
    return FAMILIES.get(settings["model_name"], _UNKNOWN)


def strategy_of(settings: Settings) -> str:
    """The strategy that Diffulex runs, which need not be the one that was asked for."""
    family, asked = family_of(settings), str(settings["decoding_strategy"])
    return asked if asked in family.strategies else family.own_strategy or asked


def fixed_threshold(settings: Settings) -> float | None:
    """What the case accepts at in place of `accept_threshold`, if anything. The torch backend can lift it."""
    return family_of(settings).fixed_threshold if settings.get("backend_args.sdar_fixed_threshold", True) else None


def threshold_of(settings: Settings) -> float:
    return fixed_threshold(settings) or float(settings["accept_threshold"])
