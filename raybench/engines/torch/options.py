"""The `backend_args` of the torch backend."""

from pydantic import Field

from raybench.config.settings import Settings
from raybench.engines.protocol import Options


class TorchOptions(Options):
    share_forwards: bool = True
    share_memory_mb: int | None = Field(default=None, ge=0)
    sdar_fixed_threshold: bool = True
    trust_remote_code: bool = False

    def shares(self, settings: Settings) -> bool:
        return self.share_forwards and not settings["timing"]
