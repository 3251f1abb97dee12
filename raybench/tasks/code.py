"""A key of the code that scores a task, so that an edit to it has stored answers scored again."""

import ast
import functools
import inspect
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.api.task import ConfigurableTask

from raybench.keys import text_key

_SCORING_KEYS = ("metric_list", "filter_list", "process_results", "doc_to_choice", "repeats")
_PACKAGE = Path(__file__).resolve().parents[1]
_LIBRARIES = (Path(sysconfig.get_path("stdlib")), Path(lm_eval.__file__).parent, Path(__file__).parents[1])
_MOST_MODULES = 200
"""A scorer can import a whole library from a checkout. The modules nearest to it are followed."""


def is_users(path: str | Path) -> bool:
    """Whether a file is one that users edit, and no part of Python, of an installed package or of raybench."""
    return _is_users_folder(Path(path).absolute().parent)


@functools.cache
def _is_users_folder(folder: Path) -> bool:
    if folder in _LIBRARIES or folder.name in ("site-packages", "dist-packages"):
        return False
    if str(folder) in sys.path and any(folder.glob("*.dist-info/RECORD")):
        return False  # pip has installed packages here
    return folder == folder.parent or _is_users_folder(folder.parent)


def file_of(value: Any) -> Path | None:
    """Where a function or a class was written."""
    code = getattr(inspect.unwrap(value), "__code__", None)
    file = code.co_filename if code else getattr(inspect.getmodule(value), "__file__", None)
    return Path(file) if file and Path(file).is_file() else None


def outside_code(task: Any, *keys: str) -> list[Path]:
    """The files of the task's own class, and of its functions under these keys, unless they are raybench's."""
    written = [type(task), *(task.config[key] for key in keys)]
    files = (file_of(item) for item in written if callable(item) and item is not ConfigurableTask)
    return [file for file in files if file and not file.resolve().is_relative_to(_PACKAGE)]


def scorer_key(task: Any) -> str:
    files: set[Path | None] = set()

    def spelt(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: spelt(item) for key, item in value.items()}
        if isinstance(value, list):
            return [spelt(item) for item in value]
        if callable(value):
            files.add(file_of(value))  # the whole module, since a scorer calls the helpers beside it
            return getattr(value, "__qualname__", type(value).__qualname__)
        return value

    definition = spelt([type(task), *(task.config[key] for key in _SCORING_KEYS)])
    # A task file can also name a metric or a filter that the user's code has registered, or has wrapped.
    filters = [step for ensemble in task._filters for step in ensemble.filters]
    named = [*getattr(task, "_metric_fn_list", {}).values(), *task.aggregation().values(), *filters]
    functions = [getattr(item, "func", item) for item in (*named, task.config.process_results) if callable(item)]
    waiting = deque(sorted(file for file in {*files, *map(file_of, functions)} if file and is_users(file)))
    users: set[Path] = set()
    while waiting and len(users) < _MOST_MODULES:
        if (file := waiting.popleft()) not in users:
            users.add(file)
            waiting += _imported_by(file)
    modules = {text_key(file.read_bytes().hex()) for file in files | users if file}
    key = text_key(lm_eval.__version__, definition, sorted(modules))
    # Up to f8ae3de each scorer ran this code for itself, and may have graded against another shuffle than was asked.
    return text_key(key, "as asked") if outside_code(task, "custom_dataset", "process_docs") else key


def _imported_by(file: Path) -> Iterator[Path]:
    """The user's modules that a file imports anywhere, also inside its functions."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        package = getattr(node, "module", None) or ""
        level = getattr(node, "level", 0)
        roots = file.parents[level - 1 : level] if level else [file.parent, *_users_folders(tuple(sys.path))]
        for name in filter(None, [package, *(f"{package}.{alias.name}".lstrip(".") for alias in node.names)]):
            stems = [root.joinpath(*name.split(".")) for root in roots]
            for found in (path for stem in stems for path in (Path(f"{stem}.py"), stem / "__init__.py")):
                if found.is_file() and is_users(found):
                    yield found


@functools.cache
def _users_folders(search_path: tuple[str, ...]) -> list[Path]:
    return [Path(folder).absolute() for folder in search_path if _is_users_folder(Path(folder).absolute())]
