"""What the planner may assume about Diffulex."""

import importlib.util
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from raybench.config import fields
from raybench.config.checkpoint import model_config, read_json
from raybench.config.diffulex_source import INSTALL_GUIDE, installed_fields
from raybench.config.settings import Settings
from raybench.config.strategies import is_on_a_canvas
from raybench.engines import lengths, temperature, weights
from raybench.engines.decoding import canvas_checks, equivalents
from raybench.engines.decoding.decoder import SHARED_DOCUMENTS
from raybench.engines.decoding.families import strategy_of
from raybench.engines.diffulex import claims, kernels, rules, source
from raybench.engines.protocol import Backend, Device, Engine, Identity, Route, Seat, SettingError
from raybench.errors import ConfigError, Missing

_PER_REQUEST = frozenset({*fields.THRESHOLDS, "accept_rule", "rule_args"})
_UNREAD = ("edit_threshold", "remask_threshold")
"""LLaDA2.1's sampler looks for the first in a place where `Config` does not keep it."""
_LEAST_MEMORY_SHARE = 0.5
WITH_ROPE = "+rope"
"""Marks weights whose `rope_theta` raybench hands to Diffulex. Samples that were made without that do not count."""


class DiffulexBackend(Backend):
    name = "diffulex"
    options_type = claims.DiffulexOptions
    decodes_checkpoints = True

    def __init__(self, version: str | None = None) -> None:
        # With no Diffulex in sight a plan assumes the checked one. A run plans again once it knows.
        super().__init__(version or source.installed_version() or source.CHECKED_VERSION)
        self._fields = installed_fields()

    def lacks(self) -> str | None:
        if source.installed_version() is None:
            return f"Diffulex is not installed, and it is not on PyPI. Follow its install guide: {INSTALL_GUIDE}"
        return None

    def identify(self, settings: Settings, *, download: bool) -> Identity:
        version = source.installed_version()
        if version is None:
            raise Missing(self.lacks())
        fingerprint = weights.fingerprint(settings, download=download)
        loses_rope = would_lose_its_rope(weights.locate(settings["model_path"], download=False))
        return Identity(version, fingerprint + WITH_ROPE if loses_rope else fingerprint)

    def start(self, settings: Settings, seat: Seat) -> Engine:
        from raybench.engines.diffulex.declared import DeclaredEngine
        from raybench.engines.diffulex.engine import DiffulexEngine

        if declared := self._declared(settings):
            plain = partial(DiffulexEngine, seat=seat, live=frozenset(), is_studied=False)
            return DeclaredEngine(plain, settings, declared)
        return DiffulexEngine(settings, seat, live=self.live_fields(settings), is_studied=self.is_studied(settings))

    def check(self, settings: Settings) -> None:
        if is_on_a_canvas(settings):
            raise SettingError(
                f"Diffulex attends block by block, and has no decoding_strategy {settings['decoding_strategy']!r}. "
                "Give this case backend: torch.",
                "decoding_strategy",
            )
        if settings.get("backend_args.checks", True):
            rules.check(settings)
        if self._fields is not None:
            rules.check_names(settings, self._fields)
        if declared := self.options(settings).live_fields:
            rules.check_live_fields(declared, self._fields)
        if claims.needs_the_tree(settings) and (reason := self._why_not_the_tree(settings)):
            name = "top_p" if settings["top_p"] < 1 else "accept_rule"
            raise SettingError(
                f"Diffulex's own loop has no {name}, and this case cannot go through the tree of blocks: "
                f"{reason}. Change the case, or use backend: torch.",
                name,
            )
        for name, value in settings.items():
            if value is not None and name.partition(".")[0] in fields.SERVING:
                raise SettingError(
                    f"the diffulex backend cannot honour {name}. Remove it, or set backend: server.", name
                )

    def route(self, settings: Settings) -> Route:
        if reason := self._why_not_the_tree(settings):
            return Route("loop", reason)
        if claims.shares_forwards(settings):
            return Route("tree", "greedy, untimed cases share their forwards")
        if claims.needs_the_tree(settings):
            return Route("tree", "only the tree applies an accept_rule or top_p")
        return Route("loop", "the sharing of forwards is turned off")

    def _why_not_the_tree(self, settings: Settings) -> str | None:
        if not self.is_checked(settings):
            return f"its code differs from that of commit {source.CHECKED_COMMIT}"
        return claims.why_unstudied(settings) or claims.why_unsuited(settings)

    def with_less_memory(self, settings: Settings, error: str, *, had_started: bool) -> dict[str, Any]:
        fewer = super().with_less_memory(settings, error, had_started=had_started)
        if "Insufficient free KV cache" in error:
            return fewer
        if "in load_model" in error:
            return {}  # the weights alone do not fit
        # The cache is allotted before any forward, so only a smaller one leaves more room for warm-up or a prompt.
        smaller = _smaller_cache(settings)
        return smaller | fewer if smaller or had_started else {}

    def version_for(self, settings: Settings, version: str) -> str:
        return source.version_for(version, settings["model_name"], strategy_of(settings))

    def check_device(self, device: Device) -> None:
        if device == "npu" and not importlib.util.find_spec("torch_npu"):
            raise ConfigError(
                "Diffulex is written for CUDA, and needs torch_npu and a Triton for Ascend to run on NPUs; torch_npu "
                "is not installed where the engines run. On NPUs use backend: torch (with torch_npu) or server."
            )

    def is_checked(self, settings: Settings) -> bool:
        """Whether the code that this case uses is that of the checked source."""
        return self.version_for(settings, str(self.version)) == source.CHECKED_VERSION

    def _declared(self, settings: Settings) -> list[str]:
        """On the checked source raybench knows better, and a timed case has its engine to itself."""
        is_heeded = not self.is_checked(settings) and not settings["timing"]
        return sorted(set(self.options(settings).live_fields)) if is_heeded else []

    def is_studied(self, settings: Settings) -> bool:
        return self.is_checked(settings) and claims.why_unstudied(settings) is None

    def live_fields(self, settings: Settings) -> frozenset[str]:
        if not self.is_checked(settings) or not claims.reads_own_thresholds(settings):
            return frozenset(self._declared(settings))
        # Diffulex's loop has CUDA graphs for one window, and is slower at any other. The tree uses none.
        has_any_window = self.is_studied(settings) and (settings["enforce_eager"] or self.shared_documents(settings))
        return _PER_REQUEST | {"buffer_size"} if has_any_window else _PER_REQUEST

    def shared_documents(self, settings: Settings) -> int:
        shares = self.is_studied(settings) and claims.shares_forwards(settings)
        return SHARED_DOCUMENTS * settings["data_parallel_size"] if shares else 0

    def without_sharing(self, settings: Settings) -> Settings:
        return Settings(settings | {"backend_args.share_forwards": False})

    def neutral_fields(self) -> frozenset[str]:
        return fields.ALLOTTED

    def simplify(self, settings: Settings) -> dict[str, Any]:
        simple: dict[str, Any] = dict.fromkeys(f"backend_args.{name}" for name in self.options_type.model_fields)
        if self.is_checked(settings):
            # Kernels and parallelism stay in the key: on a GPU they round differently.
            simple |= dict.fromkeys(fields.CAPACITY)
        if self.is_studied(settings):
            simple |= {"page_size": None} | equivalents.simplify(settings)
        return simple

    def explain(self, name: str, settings: Settings) -> str | None:
        return equivalents.explain(name, settings) if self.is_studied(settings) else None

    def hazard(self, settings: Settings) -> str | None:
        return None if strategy_of(settings) == "diffusion_gemma" else temperature.hazard(settings)

    def notices(self, settings: Settings) -> Iterator[str]:
        strategy = strategy_of(settings)
        yield from rules.doubts(settings)
        yield from rules.rounding_notices(settings)
        config = weights.config_at_hand(settings["model_path"])
        yield from canvas_checks.block_causal_notices(settings, config)
        if settings["attn_impl"] is None and (reason := kernels.against_grouped(settings, config)):
            yield f"{reason}, so engines use attn_impl: triton. Name that in a config for Diffulex itself."
        for name in _UNREAD:
            if settings[name] != fields.DEFAULTS[name] and self.is_checked(settings) and not self.is_studied(settings):
                yield f"no sampler of this Diffulex reads {name}, so cases that differ only in it give equal answers."
        if settings["use_lora"] and not settings["pre_merge_lora"]:
            yield "the adapter's dropout is turned off, which Diffulex itself leaves on with pre_merge_lora: false."
        if not self.is_checked(settings):
            live = self._declared(settings)
            restarts = (
                f"{', '.join(live)} change on a running engine, once its audit has borne that out."
                if live
                else "each set of thresholds gets an engine of its own, unless backend_args.live_fields names them."
            )
            yield (
                f"for {settings['model_name']} under {strategy}, this Diffulex is not the source that raybench was "
                f"checked on ({source.CHECKED_COMMIT}). So cases share no forwards, no settings count as equivalent, "
                f"and {restarts}"
            )
        if strategy != settings["decoding_strategy"]:
            yield f"Diffulex runs {settings['model_name']} with the strategy {strategy}, whatever is asked for."
        if not settings["timing"] and strategy != "d2f" and settings["enable_prefix_caching"]:
            yield "the prefix cache is turned off, because it changes tokens and NFE. Timed runs keep it."
        if strategy != "diffusion_gemma":
            if settings["max_repetition_run"] and settings["max_repetition_run"] <= settings["block_size"]:
                yield "max_repetition_run counts masks too, so at or below block_size it can end a request at once."
            yield from lengths.window_notices(settings)


def would_lose_its_rope(folder: Path) -> bool:
    """Diffulex's own config class for Dream, and a checkpoint's own, keep a `rope_theta` that is written at the top."""
    written = read_json(folder / "config.json")
    is_kept = "rope_theta" in written and ("auto_map" in written or written.get("model_type") == "Dream")
    return not is_kept and model_config(folder).get("rope_theta", 10_000) != 10_000


def _smaller_cache(settings: Settings) -> dict[str, Any]:
    """Empty once the cache is as small as is worth another load of the model."""
    share, pages = settings["gpu_memory_utilization"], settings["num_pages"]
    if pages > 0:
        return {"num_pages": pages // 2} if pages // 2 * settings["page_size"] >= settings["max_model_len"] else {}
    return {"gpu_memory_utilization": round(0.8 * share, 2)} if share >= _LEAST_MEMORY_SHARE else {}
