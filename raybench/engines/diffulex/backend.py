"""What the planner may assume about Diffulex. tests/real_diffulex proves each claim on the real engine."""

import importlib.util
from collections.abc import Iterator
from typing import Any

from raybench.config import fields
from raybench.config.diffulex_source import INSTALL_GUIDE, installed_fields
from raybench.config.settings import Settings
from raybench.engines import lengths, weights
from raybench.engines.diffulex import rules, source
from raybench.engines.protocol import CAPACITY, Backend, Device, Engine, Identity, Options, Seat, SettingError
from raybench.errors import ConfigError, Missing

_STUDIED = {
    *((model, strategy) for model in ("dream", "sdar", "llada") for strategy in ("d2f", "multi_bd")),
    ("fast_dllm_v2", "multi_bd"),
}
"""The models and strategies whose equivalent settings are known."""
_LIVE_MODELS = ("llada2", "llada2_moe", "llada2_mini", "llada2dot1_mini")
"""These share one sampler, of which only this much is known: it reads each request's own thresholds."""
_THRESHOLDS = frozenset(fields.THRESHOLDS)
_BLOCK_THRESHOLDS = ("add_block_threshold", "semi_complete_threshold")


class DiffulexOptions(Options):
    checks: bool = True
    """False skips raybench's copy of the validation rules, and its check that every weight was loaded."""


class DiffulexBackend(Backend):
    name = "diffulex"
    options_type = DiffulexOptions

    def __init__(self, version: str | None = None) -> None:
        # With no Diffulex in sight a plan assumes the checked one. A run plans again once it knows.
        super().__init__(version or source.installed_version() or source.CHECKED_VERSION)
        self.is_checked = self.version == source.CHECKED_VERSION
        self._fields = installed_fields()

    def lacks(self) -> str | None:
        if source.installed_version() is None:
            return f"Diffulex is not installed, and it is not on PyPI. Follow its install guide: {INSTALL_GUIDE}"
        return None

    def identify(self, settings: Settings, *, download: bool) -> Identity:
        version = source.installed_version()
        if version is None:
            raise Missing(self.lacks())
        return Identity(version, weights.fingerprint(settings, download=download))

    def start(self, settings: Settings, seat: Seat) -> Engine:
        from raybench.engines.diffulex.engine import DiffulexEngine

        return DiffulexEngine(settings, seat, self)

    def check(self, settings: Settings) -> None:
        if settings.get("backend_args.checks", True):
            rules.check(settings)
        if self._fields is not None:
            self.check_names(settings, self._fields)

    @staticmethod
    def check_names(settings: Settings, known: frozenset[str]) -> None:
        """Diffulex drops an argument that it does not know without a word."""
        for name in settings.keys() - known - _THRESHOLDS - fields.EVAL - fields.WEIGHTS - fields.ALLOTTED:
            is_ours = name == "backend" or "." in name
            if not is_ours and settings[name] != fields.DEFAULTS.get(name):
                raise SettingError(f"the installed Diffulex has no field {name!r}. Remove it, or upgrade.", name)

    def check_device(self, device: Device) -> None:
        if device == "npu" and not importlib.util.find_spec("torch_npu"):
            raise ConfigError(
                "Diffulex is written for CUDA, and needs torch_npu and a Triton for Ascend to run on NPUs; torch_npu "
                "is not installed where the engines run. On NPUs use backend: torch (with torch_npu) or server."
            )

    def is_studied(self, settings: Settings) -> bool:
        return self.is_checked and (settings["model_name"], rules.strategy_of(settings)) in _STUDIED

    def live_fields(self, settings: Settings) -> frozenset[str]:
        if self.is_studied(settings):
            # CUDA graphs are captured for one window size.
            return _THRESHOLDS | {"buffer_size"} if settings["enforce_eager"] else _THRESHOLDS
        is_live = settings["model_name"] in _LIVE_MODELS and settings["decoding_strategy"] == "multi_bd"
        return _THRESHOLDS if self.is_checked and is_live else frozenset()

    def neutral_fields(self) -> frozenset[str]:
        # Kernels and parallelism stay in the key: on a GPU they round differently.
        return CAPACITY if self.is_checked else fields.ALLOTTED

    def simplify(self, settings: Settings) -> dict[str, Any]:
        simple: dict[str, Any] = {"backend_args.checks": None}
        if not self.is_studied(settings):
            return simple
        simple.update(remask_threshold=None, edit_threshold=None, page_size=None, multi_block_prefix_full=None)
        if settings["model_name"] == "sdar":
            simple["accept_threshold"] = None
        block = settings["block_size"]
        for name in _BLOCK_THRESHOLDS:
            needed = next(count for count in range(block + 1) if count / block >= settings[name])
            simple[name] = None if settings["buffer_size"] == 1 else needed
        return simple

    def explain(self, name: str, settings: Settings) -> str | None:
        if name not in self.simplify(settings):
            return None
        if name in _BLOCK_THRESHOLDS:
            if settings["buffer_size"] == 1:
                return f"{name} has no effect at buffer_size 1"
            return f"{name} counts whole tokens, so it moves in steps of 1/{settings['block_size']} at that block_size"
        return f"{name} has no effect on {settings['model_name']} in this Diffulex"

    def notices(self, settings: Settings) -> Iterator[str]:
        strategy = rules.strategy_of(settings)
        yield from rules.doubts(settings)
        if not self.is_checked:
            yield (
                f"this Diffulex is not the source that raybench was checked on ({source.CHECKED_COMMIT}), so no "
                "settings count as equivalent, and each set of thresholds gets an engine of its own."
            )
        if strategy != settings["decoding_strategy"]:
            yield f"Diffulex runs {settings['model_name']} with the strategy {strategy}, whatever is asked for."
        if not settings["timing"] and strategy != "d2f" and settings["enable_prefix_caching"]:
            yield "the prefix cache is turned off, because it changes tokens and NFE. Timed runs keep it."
        if strategy != "diffusion_gemma":
            if settings["max_repetition_run"] and settings["max_repetition_run"] <= settings["block_size"]:
                yield "max_repetition_run counts masks too, so at or below block_size it can end a request at once."
            yield from lengths.window_notices(settings)
