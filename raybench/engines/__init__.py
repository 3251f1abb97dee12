"""The interface for writing a backend. See docs/backends.md."""

from raybench.engines.protocol import Backend, Engine, Identity, Options, Request, Seat, SettingError, Stats
from raybench.records import Answer

__all__ = ["Answer", "Backend", "Engine", "Identity", "Options", "Request", "Seat", "SettingError", "Stats"]
