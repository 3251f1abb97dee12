"""What the planner may know of the torch engine. The driver imports this module, so it imports no torch."""

import importlib.util
from collections.abc import Iterable
from functools import cache
from typing import Any

from raybench.config import fields
from raybench.config.settings import Settings
from raybench.engines import lengths, weights
from raybench.engines.decoding.decoder import SHARED_DOCUMENTS
from raybench.engines.decoding.policy import SDAR_THRESHOLD, filled_counts
from raybench.engines.protocol import Backend, Device, Engine, Identity, Seat, SettingError
from raybench.engines.torch.config import is_masked_lm, read_json
from raybench.engines.torch.options import TorchOptions
from raybench.errors import ConfigError, Missing, suggest

_VERSION = "torch-1"
"""Raise it with any change that can alter an answer."""

_MODELS = ("dream", "diffucoder", "llada", "sdar", "fast_dllm_v2")
_STRATEGIES = ("d2f", "multi_bd")
_ONLY_IN_DIFFULEX = ("dmax", "fast_dllm_v2", "diffusion_gemma")

_AUTO_CAP = frozenset({"auto_max_nfe_warmup_steps", "auto_max_nfe_tpf_floor"})
_LIVE = _AUTO_CAP | {*fields.THRESHOLDS, "block_size", "buffer_size", "decoding_strategy", "max_model_len"}
_LIVE |= {"accept_rule", "rule_args"}
_LOADED = frozenset({"model_name", "mask_token_id", "use_lora", "lora_path"})
_INERT = frozenset(
    {"remask_threshold", "edit_threshold", "max_post_edit_steps", "penalty_lambda", "multi_block_prefix_full"}
    | {"token_merge_mode", "token_merge_top_k", "token_merge_renormalize", "token_merge_weight"}
)
"""Under d2f and multi_bd, Diffulex does not read these either."""
_NOT_IN_INFILL = _AUTO_CAP | {"max_tokens", "exact_length", "ignore_eos", "max_repetition_run", "add_bos_token"}
_NOT_IN_INFILL |= {"decoding_strategy"}
_SHARING = ("backend_args.share_forwards", "backend_args.share_memory_mb")
_BLOCK_THRESHOLDS = ("add_block_threshold", "semi_complete_threshold", "token_stability_threshold")
_SDAR_QUIRK = (
    f"accept_threshold has no effect on sdar, which accepts at {SDAR_THRESHOLD} as in Diffulex "
    "(backend_args.sdar_fixed_threshold: false lifts that)"
)


class TorchBackend(Backend):
    name = "torch"
    options_type = TorchOptions
    honours = fields.PER_REQUEST | _LIVE | _LOADED | _INERT
    infills = True

    def identify(self, settings: Settings, *, download: bool) -> Identity:
        return Identity(_VERSION, weights.fingerprint(settings, download=download))

    def start(self, settings: Settings, seat: Seat) -> Engine:
        from raybench.engines.torch.loading import load

        return load(settings, self.options(settings), seat)

    def check(self, settings: Settings) -> None:
        model, strategy = settings["model_name"], settings["decoding_strategy"]
        if model not in _MODELS:
            raise SettingError(
                f"the torch backend has no model_name {model!r}. {suggest(model, _MODELS)}", "model_name"
            )
        if strategy not in _STRATEGIES:
            hint = "Use d2f, multi_bd or the diffulex backend." if strategy in _ONLY_IN_DIFFULEX else None
            raise SettingError(
                f"the torch backend has no decoding_strategy {strategy!r}. {hint or suggest(strategy, _STRATEGIES)}",
                "decoding_strategy",
            )
        if model == "fast_dllm_v2" and strategy != "multi_bd":
            raise SettingError(
                f"with decoding_strategy={strategy!r} Diffulex gives fast_dllm_v2 its own strategy, which the torch "
                "backend lacks. Set decoding_strategy to multi_bd.",
                "decoding_strategy",
                "model_name",
            )
        for name in ("tensor_parallel_size", "data_parallel_size"):
            if settings[name] > 1:
                raise SettingError(
                    f"the torch backend cannot honour {name}={settings[name]}: an engine holds one device. "
                    "Set it to 1; the documents are spread over as many engines as there are devices.",
                    name,
                )
        if settings["use_lora"] and not settings["lora_path"]:
            raise SettingError("use_lora is set without an adapter. Set lora_path.", "use_lora", "lora_path")
        self.options(settings)
        super().check(settings)

    def check_device(self, device: Device) -> None:
        if device == "npu" and importlib.util.find_spec("torch_npu") is None:
            raise Missing("the torch backend needs torch_npu on an NPU. Install it, or set resources.device to cpu.")

    def notices(self, settings: Settings) -> Iterable[str]:
        asks_for_another = "accept_threshold" in settings and settings["accept_threshold"] != SDAR_THRESHOLD
        if asks_for_another and self.options(settings).is_accept_fixed(settings):
            yield f"{_SDAR_QUIRK}."
        if not _is_infill(settings) and not _is_known_masked_lm(settings["model_path"]):
            yield from lengths.window_notices(settings)

    def live_fields(self, settings: Settings) -> frozenset[str]:
        return _LIVE | _INERT | {"backend_args.share_forwards", "backend_args.sdar_fixed_threshold"}

    def simplify(self, settings: Settings) -> dict[str, Any]:
        block, (add, semi) = settings["block_size"], filled_counts(settings)
        same: dict[str, Any] = dict.fromkeys((*_INERT, *_SHARING, *_BLOCK_THRESHOLDS))
        if settings["buffer_size"] > 1:
            same["add_block_threshold"] = add / block
            # A block opens with at least `add` tokens in the one before it, so a lower bar is always met.
            same["semi_complete_threshold"] = semi / block if semi > add else 0.0
        elif _may_stop_at_prefill(settings):
            # At 0 a block opens during the prefill, and its masks are then part of the output.
            same["add_block_threshold"] = float(add > 0)
        if self.options(settings).is_accept_fixed(settings):
            same["accept_threshold"] = None
        if _is_infill(settings):
            same |= dict.fromkeys(_NOT_IN_INFILL)
        return same

    def explain(self, name: str, settings: Settings) -> str | None:
        if name in _INERT:
            return f"{name} has no effect under d2f and multi_bd"
        if name in _SHARING:
            return f"{name} changes no answer"
        if name in _NOT_IN_INFILL and _is_infill(settings):
            return f"{name} has no effect on infill"
        if name == "accept_threshold" and self.options(settings).is_accept_fixed(settings):
            return _SDAR_QUIRK
        if name not in _BLOCK_THRESHOLDS:
            return None
        if settings["buffer_size"] == 1:
            return f"{name} has no effect at buffer_size 1"
        if name == "token_stability_threshold" or settings["token_stability_threshold"] > 0:
            return "any token_stability_threshold above 0 acts as add_block_threshold 1"
        floor = " and matters only above add_block_threshold" if name == "semi_complete_threshold" else ""
        return f"{name} moves in whole tokens (steps of 1/{settings['block_size']} at that block_size){floor}"

    def shared_documents(self, settings: Settings) -> int:
        return SHARED_DOCUMENTS if self.options(settings).shares(settings) else 0

    def without_sharing(self, settings: Settings) -> Settings:
        return Settings(settings | {"backend_args.share_forwards": False})


def _is_infill(settings: Settings) -> bool:
    return bool(settings["dataset_name"] == "infill")


def _may_stop_at_prefill(settings: Settings) -> bool:
    """Other than by length, where the output does not depend on which blocks are open."""
    return bool(
        settings["max_nfe"] == 1 or settings["max_repetition_run"] or settings["auto_max_nfe_warmup_steps"] == 1
    )


@cache
def _is_known_masked_lm(model_path: str) -> bool:
    try:
        return is_masked_lm(read_json(weights.locate(model_path, download=False) / "config.json"))
    except ConfigError:
        return False
