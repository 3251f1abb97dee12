"""Recognising the installed Diffulex by its source, since every commit calls itself 0.1.0."""

import hashlib
import re
from functools import cache
from pathlib import Path

from raybench.config.diffulex_source import package_folder

CHECKED_COMMIT = "184ba97"
CHECKED_VERSION = "diffulex-f3486b746595af77"
"""The source on which tests/real_diffulex proves every shortcut."""

_STRATEGIES = frozenset({"d2f", "multi_bd", "dmax", "fast_dllm_v2", "diffusion_gemma"})
_MODELS = frozenset(
    {"dream", "dream_reasoner", "diffucoder", "stable_diffcoder", "sdar", "sdar_moe", "fast_dllm_v2", "llada"}
    | {"llada2", "llada2_moe", "llada2_mini", "llada2dot1_mini", "diffusion_gemma"}
)
_REGISTERED = re.compile(r"""\.register\(\s*["'](\w+)["']""")


@cache
def installed_version() -> str | None:
    folder = package_folder("diffulex")
    if folder is None:
        return None
    digest = hashlib.sha256()
    for package in filter(None, (folder, package_folder("diffulex_kernel"))):
        for path in sorted(package.rglob("*.py"), key=Path.as_posix):
            digest.update(path.relative_to(package).as_posix().encode() + b"\0")
            digest.update(path.read_bytes().replace(b"\r\n", b"\n") + b"\0")
    return f"diffulex-{digest.hexdigest()[:16]}"


def strategies() -> frozenset[str]:
    return _registered("strategy") or _STRATEGIES


def model_names() -> frozenset[str]:
    return _registered("model") or _MODELS


@cache
def _registered(subpackage: str) -> frozenset[str]:
    folder = package_folder("diffulex")
    files = (folder / subpackage).rglob("*.py") if folder else ()
    return frozenset(name for path in files for name in _REGISTERED.findall(path.read_text(encoding="utf-8")))
