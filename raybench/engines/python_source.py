"""What Python source means, apart from its comments, docstrings and layout."""

import ast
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


def _is_idle(node: Any) -> bool:
    """A docstring, or another constant that stands as a statement."""
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
