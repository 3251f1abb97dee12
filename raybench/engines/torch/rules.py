"""The settings of one request, in the form in which decoding reads them."""

import math
from dataclasses import dataclass

from pydantic import Field

from raybench.config.settings import Settings
from raybench.engines.protocol import Options

SDAR_THRESHOLD = 0.95


class TorchOptions(Options):
    share_forwards: bool = True
    share_memory_mb: int = Field(default=1024, ge=0)
    sdar_fixed_threshold: bool = True
    trust_remote_code: bool = False


@dataclass(frozen=True, slots=True)
class Rules:
    block: int
    buffer: int
    add: int
    """How many tokens of a block must be filled before the next one opens."""
    semi: int
    """How many must be filled before the next one has to accept a token."""
    accept: float

    @classmethod
    def of(cls, settings: Settings, options: TorchOptions) -> "Rules":
        block = settings["block_size"]
        return cls(
            block=block,
            buffer=settings["buffer_size"],
            add=block if settings["token_stability_threshold"] > 0 else _count(settings["add_block_threshold"], block),
            semi=_count(settings["semi_complete_threshold"], block),
            accept=SDAR_THRESHOLD if is_accept_fixed(settings, options) else settings["accept_threshold"],
        )


def is_accept_fixed(settings: Settings, options: TorchOptions) -> bool:
    return settings["model_name"] == "sdar" and options.sdar_fixed_threshold


def _count(threshold: float, block: int) -> int:
    """The least k with k / block >= threshold, which is Diffulex's test. In floats, ceil(0.28 x 25) is one more."""
    count = max(math.ceil(threshold * block) - 1, 0)
    while count / block < threshold:
        count += 1
    return count
