"""What the installed Diffulex looks like, learnt from its files: importing it would load torch."""

import ast
import contextlib
import importlib.util
import json
import sys
from functools import cache
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

INSTALL_GUIDE = "https://sjtu-deng-lab.github.io/Diffulex/get_started/installation.html"


def package_folder(name: str) -> Path | None:
    """The folder of `diffulex`, `diffulex_kernel` or `diffulex_bench`."""
    with contextlib.suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(name)
        if spec and spec.origin:
            return Path(spec.origin).parent
    checkout = _installed_checkout()
    return checkout / name if checkout and (checkout / name / "__init__.py").is_file() else None


def make_importable() -> None:
    """Call before importing Diffulex. The ranks that it spawns inherit the path."""
    folder = package_folder("diffulex")
    if folder and str(folder.parent) not in sys.path:
        sys.path.append(str(folder.parent))


@cache
def _installed_checkout() -> Path | None:
    """Diffulex's own install maps none of its packages, but pip notes which folder it was installed from."""
    try:
        origin = json.loads(metadata.distribution("diffulex").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        return None
    return Path(url2pathname(urlsplit(origin["url"]).path)) if "dir_info" in origin else None


def installed_fields() -> frozenset[str] | None:
    """The fields of the installed `Config` that a user can set, or None if there is none to read."""
    folder = package_folder("diffulex")
    return _config_fields(folder / "config.py") if folder else None


@cache
def _config_fields(path: Path) -> frozenset[str] | None:
    try:
        module = ast.parse(path.read_bytes())
    except (OSError, SyntaxError):
        return None
    for node in module.body:
        # A base class could add fields that this file does not show.
        if isinstance(node, ast.ClassDef) and node.name == "Config" and not node.bases:
            names = (ast.unparse(line.target) for line in node.body if isinstance(line, ast.AnnAssign))
            return frozenset(names) - {"model", "hf_config"}
    return None
