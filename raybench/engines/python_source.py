"""What Python source means, apart from its comments, docstrings and layout."""

import ast
from collections.abc import Iterator
from typing import Any

_COSMETIC = ("kind", "type_comment", "type_ignores")


def meaning(node: Any) -> Any:
    """A syntax tree as plain lists. It enters stored keys, so it is the same in every version of Python."""
    if isinstance(node, list):
        return [meaning(item) for item in node if not _is_idle(item)]
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.JoinedStr):
        # Python 3.12 leaves empty strings between the parts of some f-strings.
        return ["f", *(meaning(part) for part in node.values if getattr(part, "value", None) != "")]
    if not isinstance(node, ast.AST):
        return node
    # Newer versions add fields, which are empty in code that older ones can read.
    parts = {name: meaning(value) for name, value in ast.iter_fields(node) if name not in _COSMETIC}
    return [type(node).__name__, {name: part for name, part in parts.items() if part not in (None, [])}]


def used_by(function_name: str, source: str) -> list[ast.stmt]:
    """The file without the plain functions that nothing leads to, so that editing one rule leaves the others be."""
    body = ast.parse(source).body
    optional = [node for node in body if isinstance(node, ast.FunctionDef) and not node.decorator_list]
    used = [node for node in body if node not in optional]
    while True:
        names = {function_name, *(node.id for node in _nodes(used) if isinstance(node, ast.Name))}
        if names & {"globals", "eval"}:
            return body
        more = [node for node in optional if node.name in names and node not in used]
        if not more:
            return [node for node in body if node in used]
        used += more


def texts(statements: list[ast.stmt]) -> set[str]:
    return {node.value for node in _nodes(statements) if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def draws(statements: list[ast.stmt]) -> bool:
    """Whether they may read `block.random`, under whatever name the block goes."""
    owners = (node.value for node in _nodes(statements) if isinstance(node, ast.Attribute) and node.attr == "random")
    return any(ast.unparse(owner) not in ("np", "numpy") for owner in owners) or "random" in texts(statements)


def may_draw_globally(statements: list[ast.stmt]) -> bool:
    """Whether they call or import from something such as `random` or `randn`, other than `block.random`."""
    called = [ast.unparse(node.func) for node in _nodes(statements) if isinstance(node, ast.Call)]
    imported = [str(node.module) for node in _nodes(statements) if isinstance(node, ast.ImportFrom)]
    return any("rand" in name and "block.random" not in name for name in (*called, *imported))


def _nodes(statements: list[ast.stmt]) -> Iterator[ast.AST]:
    return (node for statement in statements for node in ast.walk(statement))


def _is_idle(node: Any) -> bool:
    """A docstring, or another constant that stands as a statement."""
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
