"""What a run tells its display, and what it records about itself."""

import contextlib
import platform
import socket
from dataclasses import dataclass
from importlib import metadata
from typing import Any


@dataclass(frozen=True)
class Progress:
    cases: int
    cases_done: int
    cases_failed: int
    samples: int
    """Those that this run has to generate."""
    samples_done: int
    engines: int
    engines_starting: int
    left_s: float | None
    note: str = ""


def machine() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in ("raybench", "ray", "lm-eval", "pyarrow"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {"host": socket.gethostname(), "platform": platform.platform(), "versions": versions}
