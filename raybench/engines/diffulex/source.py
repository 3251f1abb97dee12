"""Recognising the installed Diffulex by its source, since every commit calls itself 0.1.0."""

import hashlib
import json
from functools import cache
from pathlib import Path

from raybench.config.diffulex_source import package_folder
from raybench.engines.decoding.families import FAMILIES
from raybench.engines.diffulex import parts
from raybench.keys import text_key

CHECKED_COMMIT = "184ba97"
CHECKED_VERSION = "diffulex-f3486b746595af77"
"""The source on which tests/real_diffulex proves every shortcut."""

_STRATEGIES = frozenset({"d2f", "multi_bd", "dmax", "fast_dllm_v2", "diffusion_gemma"})
_CHECKED_PARTS = Path(__file__).with_name("checked_parts.json")
"""`parts.digests` of the checked source."""


@cache
def installed_version() -> str | None:
    """A hash of every file, then `PART=KEY` for each part whose code differs from the checked source's."""
    if package_folder("diffulex") is None:
        return None
    packages = [folder for name in ("diffulex", "diffulex_kernel") if (folder := package_folder(name))]
    digest = hashlib.sha256()
    for package in packages:
        for path in sorted(package.rglob("*.py"), key=Path.as_posix):
            digest.update(path.relative_to(package).as_posix().encode() + b"\0")
            digest.update(path.read_bytes().replace(b"\r\n", b"\n") + b"\0")
    of_files = f"diffulex-{digest.hexdigest()[:16]}"
    if of_files == CHECKED_VERSION:
        return of_files
    checked, found = json.loads(_CHECKED_PARTS.read_bytes()), parts.digests(packages)
    changes = [f"{part}={found.get(part)}" for part in checked | found if found.get(part) != checked.get(part)]
    return " ".join([of_files, *(changes or ["unchanged"])])


@cache
def version_for(version: str, model: str, strategy: str) -> str:
    """The version of only the code that this model and strategy use."""
    of_files, *changes = version.split(" ")
    if not changes:
        return of_files  # the checked source, or a version that a store of format 1 recorded
    own = (parts.CORE, f"model.{model}", f"strategy.{strategy}")
    relevant = [change for change in changes if change.partition("=")[0] in own]
    return f"diffulex-{text_key(relevant)}" if relevant else CHECKED_VERSION


def strategies() -> frozenset[str]:
    return _registered("strategy") or _STRATEGIES


def model_names() -> frozenset[str]:
    return _registered("model") or frozenset(FAMILIES)


@cache
def _registered(subpackage: str) -> frozenset[str]:
    folder = package_folder("diffulex")
    files = (folder / subpackage).rglob("*.py") if folder else ()
    return frozenset(name for path in files for name in parts.REGISTERED.findall(path.read_text(encoding="utf-8")))
