"""The device of a seat."""

import importlib
from typing import Any

import torch

from raybench.engines.protocol import Seat
from raybench.errors import Missing

_CACHE_BYTES_ON_A_CPU = 4 * 2**30


class Accelerator:
    """A seat's CPU, CUDA GPU or Ascend NPU."""

    def __init__(self, seat: Seat) -> None:
        self._api: Any = None
        self._share = seat.share
        self.device = torch.device("cpu")
        if seat.device == "cpu":
            return
        kind = "cuda" if seat.device == "gpu" else "npu"
        if kind == "npu":
            try:
                importlib.import_module("torch_npu")  # adds torch.npu
            except ImportError as error:
                raise Missing(f"an NPU needs torch_npu, which did not import ({error}). Install it.") from None
        self._api = getattr(torch, kind)
        if not self._api.is_available():
            raise Missing(
                f"this engine was allotted a {seat.device.upper()}, but torch {torch.__version__} sees none. "
                "Install a build of torch for it, or set resources.device to cpu."
            )
        self._api.set_device(0)
        if seat.share < 1:
            self._api.set_per_process_memory_fraction(seat.share, 0)
        self.device = torch.device(kind, 0)

    def cache_bytes(self, utilization: float) -> int:
        """Half of what the weights leave. The rest is for a batch's activations and logits."""
        if not self._api:
            return _CACHE_BYTES_ON_A_CPU
        total = self._api.get_device_properties(0).total_memory * self._share
        left = total - self._api.memory_allocated(0)
        # Weights that take more than `utilization` of the device still get a cache.
        return int(max(left - (1 - utilization) * total, utilization * left / 2) / 2)

    def peak_bytes(self) -> int | None:
        return int(self._api.max_memory_allocated(0)) if self._api else None

    def reset_peak(self) -> None:
        if self._api:
            self._api.reset_peak_memory_stats(0)

    def release(self) -> None:
        if self._api:
            self._api.empty_cache()
