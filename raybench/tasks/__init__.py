"""The bridge to lm-eval, and the built-in tasks."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raybench.tasks.tools.dataset import MixedDataset

__all__ = ["MixedDataset"]


def __getattr__(name: str) -> Any:
    if name != "MixedDataset":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from raybench.tasks.tools.dataset import MixedDataset  # it brings in torch

    return MixedDataset
