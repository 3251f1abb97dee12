"""Which of Diffulex's attention kernels can run a model."""

from typing import Any

from raybench.config.settings import Settings
from raybench.engines.protocol import SettingError


def against_grouped(settings: Settings, config: dict[str, Any]) -> str | None:
    """Why Diffulex's default kernel cannot run this case on a checkpoint with this config, if it cannot."""
    if settings["kv_cache_layout"] == "distinct":
        return "attn_impl 'triton_grouped' fails with kv_cache_layout 'distinct'"
    heads = config.get("num_attention_heads", 1)
    key_heads = config.get("num_key_value_heads", heads)
    # The kernel's tile has a row for each query head of a group, and Triton's tiles are powers of two.
    if (heads // key_heads).bit_count() > 1:
        return f"attn_impl 'triton_grouped' does not compile for {heads} query heads on {key_heads} key heads"
    return None


def attn_impl(settings: Settings, config: dict[str, Any]) -> str | None:
    """The kernel to ask for. None leaves it to Diffulex. Raises `SettingError` if the case names one that fails."""
    named: str | None = settings["attn_impl"]
    if named == "naive":
        raise SettingError("attn_impl 'naive' ignores the KV cache, so its answers are wrong. Remove it.", "attn_impl")
    reason = against_grouped(settings, config)
    if reason and named == "triton_grouped":
        raise SettingError(f"{reason}. Remove attn_impl, or set it to triton.", "attn_impl")
    return "triton" if reason else named
