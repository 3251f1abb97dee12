"""What is known of Diffulex's checked source. tests/real_diffulex proves each claim on the real engine."""

from raybench.config.settings import Settings
from raybench.engines.decoding.acceptance import THRESHOLD
from raybench.engines.decoding.families import family_of, strategy_of
from raybench.engines.protocol import Options


class DiffulexOptions(Options):
    checks: bool = True
    """False skips raybench's copy of the validation rules, and its check that every weight was loaded."""
    share_forwards: bool = True
    live_fields: tuple[str, ...] = ()
    """For a changed Diffulex: the fields that, by the user's word, can change on a running engine."""


def why_unstudied(settings: Settings) -> str | None:
    """None if raybench's own decoder follows this sampler, so that its equivalent settings are known."""
    if (strategy := strategy_of(settings)) not in family_of(settings).strategies:
        return f"the tree does not follow {settings['model_name']} under the strategy {strategy}"
    if settings["sampling_mode"] != "naive":
        return "the tree does not edit tokens that it has accepted"
    return None


def why_unsuited(settings: Settings) -> str | None:
    """None if a case of a studied sampler can go through the tree of blocks."""
    if settings["timing"]:
        return "a timed case measures the loop"
    if settings["temperature"]:
        return "the tree is greedy, and the temperature is above 0"
    if settings["kv_cache_layout"] != "unified":
        return "the tree needs kv_cache_layout: unified"
    return None


def reads_own_thresholds(settings: Settings) -> bool:
    """Whether each request has thresholds of its own. Of the editing sampler only this much is known."""
    is_editing = settings["sampling_mode"] == "edit" and strategy_of(settings) == "multi_bd"
    return is_editing or why_unstudied(settings) is None


def keeps_its_tokens(settings: Settings) -> bool:
    """Whether a token is final once the sampler has accepted it."""
    return settings["sampling_mode"] == "naive" and strategy_of(settings) != "diffusion_gemma"


def shares_forwards(settings: Settings) -> bool:
    return why_unsuited(settings) is None and DiffulexOptions(**settings.family("backend_args")).share_forwards


def needs_the_tree(settings: Settings) -> bool:
    """Diffulex's own loop has only the one rule, and no top_p."""
    return bool(settings["accept_rule"] != THRESHOLD or settings["top_p"] < 1)
