"""What is known of Diffulex's checked source. tests/real_diffulex proves each claim on the real engine."""

from raybench.config.settings import Settings
from raybench.engines.decoding.acceptance import THRESHOLD
from raybench.engines.diffulex.rules import strategy_of
from raybench.engines.protocol import Options

_STUDIED = {
    *((model, strategy) for model in ("dream", "sdar", "llada") for strategy in ("d2f", "multi_bd")),
    ("fast_dllm_v2", "multi_bd"),
}
_LLADA2 = ("llada2", "llada2_moe", "llada2_mini", "llada2dot1_mini")


class DiffulexOptions(Options):
    checks: bool = True
    """False skips raybench's copy of the validation rules, and its check that every weight was loaded."""
    share_forwards: bool = True
    live_fields: tuple[str, ...] = ()
    """For a changed Diffulex: the fields that, by the user's word, can change on a running engine."""


def is_studied(settings: Settings) -> bool:
    """Whether raybench's own decoder follows this model and strategy, so that its equivalent settings are known."""
    return (settings["model_name"], strategy_of(settings)) in _STUDIED


def reads_own_thresholds(settings: Settings) -> bool:
    """Whether each request has thresholds of its own. Of LLaDA2's sampler only this much is known."""
    return is_studied(settings) or (settings["model_name"] in _LLADA2 and settings["decoding_strategy"] == "multi_bd")


def suits_the_tree(settings: Settings) -> bool:
    """Whether a case of a studied model can go through the tree of blocks."""
    return not settings["timing"] and not settings["temperature"] and settings["kv_cache_layout"] == "unified"


def shares_forwards(settings: Settings) -> bool:
    return suits_the_tree(settings) and DiffulexOptions(**settings.family("backend_args")).share_forwards


def needs_the_tree(settings: Settings) -> bool:
    """Diffulex's own loop has only the one rule."""
    return bool(settings["accept_rule"] != THRESHOLD)
