"""What the planner may know of the torch engine. The driver imports this module, so it imports no torch."""

import importlib.util
from collections.abc import Iterable
from typing import Any

from raybench.config import fields
from raybench.config.checkpoint import is_masked_lm
from raybench.config.settings import Settings
from raybench.config.strategies import is_on_a_canvas
from raybench.engines import lengths, temperature, weights
from raybench.engines.decoding import canvas_checks, equivalents
from raybench.engines.decoding.decoder import SHARED_DOCUMENTS
from raybench.engines.decoding.equivalents import UNREAD
from raybench.engines.decoding.families import FAMILIES, fixed_threshold
from raybench.engines.decoding.walks import WALKS
from raybench.engines.protocol import Backend, Device, Engine, Identity, Seat, SettingError
from raybench.engines.torch.options import TorchOptions
from raybench.errors import Missing, suggest

_VERSION = "torch-1"
"""Raise it with any change that can alter an answer."""

_MODELS = [name for name, family in FAMILIES.items() if family.layers]
_ONLY_IN_DIFFULEX = ("dmax", "fast_dllm_v2", "diffusion_gemma")

_AUTO_CAP = frozenset({"auto_max_nfe_warmup_steps", "auto_max_nfe_tpf_floor"})
_LIVE = _AUTO_CAP | {*fields.THRESHOLDS, "block_size", "buffer_size", "decoding_strategy", "max_model_len"}
_LIVE |= {"accept_rule", "rule_args"}
_LOADED = frozenset({"model_name", "mask_token_id", "use_lora", "lora_path"})
_NOT_IN_INFILL = _AUTO_CAP | {"max_tokens", "exact_length", "ignore_eos", "max_repetition_run", "add_bos_token"}
_NOT_IN_INFILL |= {"decoding_strategy"}
_SHARING = ("backend_args.share_forwards", "backend_args.share_memory_mb")


class TorchBackend(Backend):
    name = "torch"
    options_type = TorchOptions
    honours = fields.PER_REQUEST | _LIVE | _LOADED | UNREAD
    infills = True
    decodes_checkpoints = True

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
        if strategy not in WALKS:
            hint = "Use d2f, multi_bd or the diffulex backend." if strategy in _ONLY_IN_DIFFULEX else None
            raise SettingError(
                f"the torch backend has no decoding_strategy {strategy!r}. {hint or suggest(strategy, WALKS)}",
                "decoding_strategy",
            )
        if is_on_a_canvas(settings):
            canvas_checks.check(settings, weights.config_at_hand(settings["model_path"]))
        elif strategy not in FAMILIES[model].strategies:
            raise SettingError(
                f"with decoding_strategy={strategy!r} Diffulex gives {model} its own strategy, which the torch "
                f"backend lacks. Set decoding_strategy to {' or '.join(FAMILIES[model].strategies)}.",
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
        level = fixed_threshold(settings)
        if level and settings.get("accept_threshold", level) != level:
            yield f"{self.explain('accept_threshold', settings)}."
        config = weights.config_at_hand(settings["model_path"])
        if not (_is_infill(settings) or is_masked_lm(config) or is_on_a_canvas(settings)):
            yield from canvas_checks.block_causal_notices(settings, config)
            yield from lengths.window_notices(settings)

    def hazard(self, settings: Settings) -> str | None:
        return temperature.hazard(settings) if settings["decoding_strategy"] in ("d2f", "multi_bd") else None

    def live_fields(self, settings: Settings) -> frozenset[str]:
        return _LIVE | UNREAD | {"backend_args.share_forwards", "backend_args.sdar_fixed_threshold"}

    def simplify(self, settings: Settings) -> dict[str, Any]:
        if is_on_a_canvas(settings):
            return dict.fromkeys(_SHARING) | equivalents.simplify_on_a_canvas(settings)
        same = dict.fromkeys(_SHARING) | equivalents.simplify(settings)
        # The keys of this backend's stored samples have shares of a block, and not counts of its tokens.
        same |= {name: count / settings["block_size"] for name, count in same.items() if count is not None}
        if _is_infill(settings):
            same |= dict.fromkeys(_NOT_IN_INFILL)
        return same

    def explain(self, name: str, settings: Settings) -> str | None:
        if name in _SHARING:
            return f"{name} changes no answer"
        if name in _NOT_IN_INFILL and _is_infill(settings):
            return f"{name} has no effect on infill"
        reason = equivalents.explain(name, settings)
        if reason and name == "accept_threshold":
            return f"{reason} (backend_args.sdar_fixed_threshold: false lifts that)"
        return reason

    def with_less_memory(self, settings: Settings, error: str, *, had_started: bool) -> dict[str, Any]:
        # A start loads the weights and nothing else.
        return super().with_less_memory(settings, error, had_started=True) if had_started else {}

    def shared_documents(self, settings: Settings) -> int:
        return SHARED_DOCUMENTS if self.options(settings).shares(settings) else 0

    def without_sharing(self, settings: Settings) -> Settings:
        return Settings(settings | {"backend_args.share_forwards": False})


def _is_infill(settings: Settings) -> bool:
    return bool(settings["dataset_name"] == "infill")
