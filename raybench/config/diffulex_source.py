"""What the installed Diffulex looks like, learnt from its files: importing it would load torch."""

import ast
import importlib.util
from functools import cache
from pathlib import Path

INSTALL_GUIDE = "https://sjtu-deng-lab.github.io/Diffulex/get_started/installation.html"


def package_folder(name: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin).parent if spec and spec.origin else None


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
