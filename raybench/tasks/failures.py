"""What to advise when a task's own code fails, rather than its data."""

import traceback
from collections.abc import Collection
from pathlib import Path

from raybench.tasks.code import is_users


def advice(error: BaseException, folders: Collection[Path]) -> str | None:
    """`folders` hold the task's files. None if nothing shows that code is at fault."""
    cause = error.__cause__ or error
    frames = [frame for each in (error, cause) for frame in traceback.extract_tb(each.__traceback__)]
    files = ((Path(frame.filename), frame.lineno) for frame in frames)
    places = [f"{file}:{line}" for file, line in files if file.suffix == ".py" and is_users(file)]
    is_importing = any(frame.name == "_import_func_in_yml" for frame in frames)
    missing = next((each.name for each in (cause, error) if isinstance(each, ModuleNotFoundError)), None)
    if isinstance(cause, SyntaxError):
        return f"Correct {cause.filename}:{cause.lineno}."
    if is_importing and not any(frame.name == "<module>" for frame in frames):
        return "Check the names after `!function`: a Python file beside the task file or a module, then a function."
    if missing:
        top = missing.partition(".")[0]
        for folder in sorted(folders):
            if (folder / f"{top}.py").is_file() or (folder / top / "__init__.py").is_file():
                return f"lm-eval does not import from a task's folder. Add {folder} to PYTHONPATH."
        return f"Install the package that has {top!r}, in the Python that runs raybench."
    if isinstance(cause, ImportError):
        return "Install or upgrade what it imports, in the Python that runs raybench."
    if is_importing:
        return f"That happened while its code was imported{f', at {places[-1]}' if places else ''}."
    if places and not isinstance(cause, OSError):
        return f"That happened at {places[-1]}. Check that code against the task's data."
    return None
