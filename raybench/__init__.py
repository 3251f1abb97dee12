"""Accuracy and speed sweeps for diffusion language models, on Ray."""

import importlib
from typing import TYPE_CHECKING, Any

from raybench.errors import ConfigError, RaybenchError, RunError

if TYPE_CHECKING:
    from raybench.api import plan, run, search
    from raybench.config.loading import load_sweep
    from raybench.config.sweep import Sweep
    from raybench.engines.decoding.block import Block, Choice
    from raybench.planner.preview import Plan
    from raybench.results import Results, compare, open_results
    from raybench.timing import time

__all__ = [
    "Block",
    "Choice",
    "ConfigError",
    "Plan",
    "RaybenchError",
    "Results",
    "RunError",
    "Sweep",
    "compare",
    "load_sweep",
    "open_results",
    "plan",
    "run",
    "search",
    "time",
]

# Imported on first use: actors and scorers import this package too, and need none of them.
_HOMES = {
    "Block": "engines.decoding.block",
    "Choice": "engines.decoding.block",
    "Plan": "planner.preview",
    "Results": "results",
    "Sweep": "config.sweep",
    "compare": "results",
    "load_sweep": "config.loading",
    "open_results": "results",
    "plan": "api",
    "run": "api",
    "search": "api",
    "time": "timing",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
