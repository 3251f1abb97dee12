"""The values of `decoding_strategy` that decode on a whole canvas, and the settings that they do not read."""

from raybench.config import fields
from raybench.config.settings import Settings

FULL, PREFIX_CACHE, DUAL_CACHE = ON_A_CANVAS = ("full", "prefix_cache", "dual_cache")

UNREAD_ON_A_CANVAS = frozenset(
    {*fields.THRESHOLDS, "buffer_size", "multi_block_prefix_full", "exact_length", "max_repetition_run"}
    | {"auto_max_nfe_warmup_steps", "auto_max_nfe_tpf_floor"}
) - {"accept_threshold"}


def is_on_a_canvas(settings: Settings) -> bool:
    return settings["decoding_strategy"] in ON_A_CANVAS
