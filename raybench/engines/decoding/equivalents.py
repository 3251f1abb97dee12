"""Which values of a setting lead a walk to the same answers, on any backend."""

from typing import Any

from raybench.config.settings import Settings
from raybench.config.strategies import is_on_a_canvas
from raybench.engines.decoding.families import family_of, fixed_threshold
from raybench.engines.decoding.policy import filled_counts
from raybench.engines.decoding.schedule import SCHEDULE, total_steps

UNREAD = frozenset(
    {"remask_threshold", "edit_threshold", "max_post_edit_steps", "penalty_lambda", "multi_block_prefix_full"}
    | {"token_merge_mode", "token_merge_top_k", "token_merge_renormalize", "token_merge_weight"}
)
"""Under d2f and multi_bd, Diffulex does not read these either."""
_WINDOW_THRESHOLDS = ("add_block_threshold", "semi_complete_threshold", "token_stability_threshold")


def simplify(settings: Settings) -> dict[str, Any]:
    """As `Backend.simplify`. The stand-ins for the window's thresholds are counts of tokens."""
    same: dict[str, int | None] = dict.fromkeys((*UNREAD, *_WINDOW_THRESHOLDS))
    add, semi = filled_counts(settings)
    if settings["buffer_size"] > 1:
        same["add_block_threshold"] = add
        # A block opens with at least `add` tokens in the one before it, so a lower bar is always met.
        same["semi_complete_threshold"] = semi if semi > add else 0
    elif _may_stop_at_prefill(settings):
        # At 0 a block opens during the prefill, and its masks are then part of the output.
        same["add_block_threshold"] = settings["block_size"] if add else 0
    if fixed_threshold(settings):
        same["accept_threshold"] = None
    return same


def simplify_on_a_canvas(settings: Settings) -> dict[str, Any]:
    same: dict[str, Any] = dict.fromkeys(UNREAD) | {"block_size": min(settings["block_size"], settings["max_tokens"])}
    if settings["accept_rule"] == SCHEDULE:
        same |= {"rule_args.steps": total_steps(settings), "rule_args.by": settings.get("rule_args.by", "confidence")}
    return same


def explain(name: str, settings: Settings) -> str | None:
    """As `Backend.explain`."""
    model = settings["model_name"]
    if is_on_a_canvas(settings):
        return "a block_size of max_tokens or more makes the canvas one block" if name == "block_size" else None
    if name in UNREAD:
        return f"{name} has no effect under d2f and multi_bd"
    if name == "accept_threshold" and (level := fixed_threshold(settings)):
        return f"{name} has no effect on {model}, for which Diffulex accepts at {level}"
    if name not in _WINDOW_THRESHOLDS:
        return None
    if settings["buffer_size"] == 1:
        return f"{name} has no effect at buffer_size 1"
    if name == "semi_complete_threshold" and not family_of(settings).waits_for_previous_block:
        return f"{name} has no effect on {model}"
    if name == "token_stability_threshold" or settings["token_stability_threshold"] > 0:
        return "any token_stability_threshold above 0 acts as add_block_threshold 1"
    floor = " and matters only above add_block_threshold" if name == "semi_complete_threshold" else ""
    return f"{name} moves in whole tokens (steps of 1/{settings['block_size']} at that block_size){floor}"


def _may_stop_at_prefill(settings: Settings) -> bool:
    """Other than by length, where the output does not depend on which blocks are open."""
    return bool(
        settings["max_nfe"] == 1 or settings["max_repetition_run"] or settings["auto_max_nfe_warmup_steps"] == 1
    )
