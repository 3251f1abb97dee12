"""Diffulex's validation rules, applied at planning time instead of after a model load."""

import math
from collections.abc import Collection, Iterator
from typing import Any

from raybench.config import fields
from raybench.config.settings import Settings
from raybench.engines import weights
from raybench.engines.decoding.families import family_of, strategy_of
from raybench.engines.diffulex import kernels, source
from raybench.engines.protocol import SettingError
from raybench.errors import suggest

_SIZES = (4, 8, 16, 32)
_CHOICES: dict[str, tuple[Any, ...]] = {
    "sampling_mode": ("naive", "edit"),
    "kv_cache_layout": ("unified", "distinct"),
    "attn_impl": ("triton", "triton_grouped", "naive"),
    "token_merge_mode": ("dmax_topk", "iter_smooth_topk"),
    "moe_dispatcher_backend": ("standard",),
    "moe_gemm_impl": ("triton", "vllm", "vllm_modular", "naive"),
    "deepep_mode": ("auto", "normal", "low_latency"),
    "expert_parallel_size": (1,),
}


def check(settings: Settings) -> None:
    _choose(settings, "model_name", source.model_names())
    _choose(settings, "decoding_strategy", source.strategies())
    for name, choices in _CHOICES.items():
        if settings.get(name) is not None:
            _choose(settings, name, choices)
    _check_sizes(settings)
    _check_sampler(settings)
    kernels.attn_impl(settings, _config(settings))
    if settings["use_lora"] and not settings["lora_path"]:
        raise SettingError("use_lora needs a lora_path. Add one, or set use_lora: false.", "use_lora")


def check_names(settings: Settings, known: frozenset[str]) -> None:
    """Diffulex drops an argument that it does not know without a word."""
    for name in settings.keys() - known - set(fields.THRESHOLDS) - fields.EVAL - fields.WEIGHTS - fields.ALLOTTED:
        is_ours = name in fields.OWN or "." in name
        if not is_ours and settings[name] != fields.DEFAULTS.get(name):
            raise SettingError(f"the installed Diffulex has no field {name!r}. Remove it, or upgrade.", name)


def check_live_fields(declared: Collection[str], installed: frozenset[str] | None) -> None:
    """Only what Diffulex reads while it decodes can change. Without a Diffulex here, the workers' may have more."""
    own = set() if installed is None else installed - fields.TYPES.keys() - {"decoding_thresholds"}
    possible = {*fields.THRESHOLDS, "buffer_size", *own}
    for name in declared:
        if name not in possible and (installed is not None or name in fields.TYPES):
            raise SettingError(
                f"backend_args.live_fields can name thresholds, buffer_size and the fields that a fork adds, but not "
                f"{name!r}. {suggest(name, possible)}",
                "backend_args.live_fields",
            )


def _choose(settings: Settings, name: str, choices: Collection[Any]) -> None:
    if settings[name] not in choices:
        value = settings[name]
        hint = suggest(value, choices) if isinstance(value, str) else f"Choose from: {', '.join(map(str, choices))}."
        raise SettingError(f"Diffulex has no {name} {value!r}. {hint}", name)


def _check_sizes(settings: Settings) -> None:
    checkpoint = _config(settings)
    if settings["model_name"] != "diffusion_gemma":  # which sets its own sizes
        _choose(settings, "block_size", _SIZES)
        _choose(settings, "page_size", _SIZES)
        if settings["block_size"] > settings["page_size"]:
            raise SettingError(
                f"block_size {settings['block_size']} is above page_size {settings['page_size']}. "
                "Raise page_size, or link the two as one axis: `block_size, page_size: [[16, 16], [32, 32]]`.",
                "block_size",
                "page_size",
            )
        length = min(settings["max_model_len"], _longest(settings) or 0)
        if settings["max_num_batched_tokens"] < length:
            raise SettingError(
                f"max_num_batched_tokens {settings['max_num_batched_tokens']} is below max_model_len {length}. "
                "Raise the first, or lower the second.",
                "max_num_batched_tokens",
                "max_model_len",
            )
    for name, most in (("tensor_parallel_size", 8), ("data_parallel_size", 1024)):
        if settings[name] > most:
            raise SettingError(f"{name} is {settings[name]}, and Diffulex allows 1 to {most}. Lower it.", name)
    ranks = settings["tensor_parallel_size"]
    for key in ("num_attention_heads", "num_key_value_heads", "vocab_size", "num_experts"):
        if isinstance(checkpoint.get(key), int) and checkpoint[key] % ranks:
            raise SettingError(
                f"tensor_parallel_size {ranks} does not divide the model's {key} of {checkpoint[key]}. "
                "Choose one that does, or use data_parallel_size.",
                "tensor_parallel_size",
            )


def _check_sampler(settings: Settings) -> None:
    model, strategy, mode = settings["model_name"], strategy_of(settings), settings["sampling_mode"]
    modes = family_of(settings).sampling_modes
    if mode == "edit" and mode not in modes:
        raise SettingError(f"sampling_mode 'edit' is for llada2 models, not {model}. Use naive.", "sampling_mode")
    if mode != "edit" and (strategy == "dmax" or mode not in modes):
        name = "decoding_strategy" if strategy == "dmax" else "model_name"
        raise SettingError(f"{name} {settings[name]!r} needs sampling_mode: edit. Add it.", name)
    if strategy == "fast_dllm_v2" and settings["buffer_size"] == 1:
        raise SettingError(
            "the strategy fast_dllm_v2 needs a buffer_size above 1. Raise it, or use multi_bd.",
            "buffer_size",
            "decoding_strategy",
        )


def doubts(settings: Settings) -> Iterator[str]:
    """The rules that depend on a checkpoint which is not here."""
    is_over = settings["max_num_batched_tokens"] < settings["max_model_len"]
    if is_over and settings["model_name"] != "diffusion_gemma" and _longest(settings) is None:
        yield (
            f"max_num_batched_tokens {settings['max_num_batched_tokens']} is below max_model_len "
            f"{settings['max_model_len']}, which Diffulex refuses unless the checkpoint's own length is that short."
        )


def rounding_notices(settings: Settings) -> Iterator[str]:
    """Most samplers compare confidences in the model's dtype. Two decimals stay apart even in bfloat16."""
    threshold, dtype = settings["accept_threshold"], _config(settings).get("dtype", "bfloat16")
    bits = {"bfloat16": 8, "float16": 11}.get(dtype)
    if bits and threshold != round(threshold, 2) and family_of(settings).compares_tensors:
        fraction, exponent = math.frexp(threshold)
        acting = math.ldexp(round(fraction * 2**bits), exponent - bits)
        yield f"Diffulex compares confidences in {dtype}, where accept_threshold {threshold:g} acts as {acting:g}."


def _longest(settings: Settings) -> int | None:
    return _config(settings).get("max_position_embeddings")


def _config(settings: Settings) -> dict[str, Any]:
    return weights.config_at_hand(settings["model_path"])
