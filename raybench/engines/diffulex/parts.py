"""Diffulex's source in parts: one for each model, one for each strategy, and the core that every case runs."""

import ast
import re
from collections.abc import Iterable
from pathlib import Path

from raybench.engines.python_source import meaning
from raybench.keys import text_key

CORE = "core"
REGISTERED = re.compile(r"""\.register\(\s*["'](\w+)["']""")
_KIND_OF = {"model": "model", "sampler": "model", "strategy": "strategy"}
"""In these subpackages a file runs only for the names that it registers, or where a file that runs imports it."""
_ON_DEMAND = (*_KIND_OF, "server")


def digests(packages: Iterable[Path]) -> dict[str, str]:
    """For each part, such as `model.dream`, a key of its code that no comment, docstring or layout changes."""
    files = {_module_name(package, path): path for package in packages for path in package.rglob("*.py")}
    texts = {name: path.read_bytes() for name, path in files.items()}
    trees = {name: _parsed(text) for name, text in texts.items()}
    imports = {name: _imports(name, files[name], tree) & files.keys() for name, tree in trees.items()}

    roots: dict[str, set[str]] = {CORE: set()}
    for name, text in texts.items():
        package, _, rest = name.partition(".")
        subpackage, _, inner = rest.partition(".")
        if package != "diffulex" or subpackage not in _ON_DEMAND:
            roots[CORE].add(name)
        elif subpackage in _KIND_OF:
            registered = REGISTERED.findall(text.decode(errors="replace"))
            for each in registered:
                roots.setdefault(f"{_KIND_OF[subpackage]}.{each}", set()).add(name)
            if not inner:
                roots[CORE].add(name)
    for part, names in roots.items():
        # Some files are imported by a computed name. They are called after their model or strategy.
        kind, _, own = part.partition(".")
        names.update(name for name in files if name.startswith(f"diffulex.{kind}.") and own in name.split("."))
    core = _closure(roots[CORE], imports)
    members = {part: core if part == CORE else _closure(names, imports) - core for part, names in roots.items()}
    keys = {name: text_key(meaning(tree)) for name, tree in trees.items()}
    return {part: text_key({name: keys[name] for name in names})[:12] for part, names in sorted(members.items())}


def _module_name(package: Path, path: Path) -> str:
    return ".".join((package.name, *path.relative_to(package).with_suffix("").parts)).removesuffix(".__init__")


def _parsed(text: bytes) -> ast.AST:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Constant(text)


def _imports(name: str, path: Path, tree: ast.AST) -> set[str]:
    """What a module may import, the packages on the way included."""
    package = name.split(".") if path.stem == "__init__" else name.split(".")[:-1]
    found = [name]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            found += [".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names]
    return {".".join(each.split(".")[:end]) for each in found for end in range(1, each.count(".") + 2)}


def _closure(roots: set[str], imports: dict[str, set[str]]) -> set[str]:
    reached, waiting = set(roots), list(roots)
    while waiting:
        new = imports[waiting.pop()] - reached
        reached |= new
        waiting += new
    return reached
