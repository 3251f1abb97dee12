"""Watching a user's rule while it runs: for files that it reads, and for a call that does not return."""

import ctypes
import os
import site
import sys
import threading
import time
import traceback
from functools import cache
from types import FrameType
from typing import Any

from raybench.errors import RunError

CALL_LIMIT_S, LOAD_LIMIT_S = 3, 60
_LEAST_LOOKS = 5
"""A process that was suspended has not been looked at meanwhile, so its rule is not taken for hung."""


class Overdue(BaseException):
    """Raised inside a rule that has run too long. Like `ReadsFile` it is no `Exception`, so no rule swallows it."""


class ReadsFile(BaseException):
    """The argument is the file's path."""


class RuleStuck(RunError):
    """A rule waits where it cannot be interrupted, so its engine is beyond use."""

    def __init__(self, message: str, accept_rule: str) -> None:
        super().__init__(message)
        self.accept_rule = accept_rule


class Watched:
    """Within it, this thread runs the user's code."""

    __slots__ = ("accept_rule", "is_interrupted", "limit_s", "looks", "since")

    def __init__(self, accept_rule: str, limit_s: float) -> None:
        self.accept_rule, self.limit_s = accept_rule, limit_s
        self.since, self.looks, self.is_interrupted = 0.0, 0, False

    def __enter__(self) -> None:
        _running[threading.get_ident()] = self

    def __exit__(self, *_: object) -> None:
        del _running[threading.get_ident()]


_running: dict[int, Watched] = {}
"""By thread."""


def hang_message(accept_rule: str, frames: traceback.StackSummary) -> str:
    return f"{place_in(accept_rule, frames)}: the rule {accept_rule.rpartition(':')[2]} hangs here. {_HANG_ADVICE}"


_HANG_ADVICE = f"A call must return within {CALL_LIMIT_S} s, and the file must load within {LOAD_LIMIT_S} s."


def place_in(accept_rule: str, frames: traceback.StackSummary) -> str:
    """The rule's file, with its innermost line among these frames."""
    file = accept_rule.rpartition(":")[0]
    lines = [frame.lineno for frame in frames if frame.filename == file]
    return f"{file}:{lines[-1]}" if lines else file


def look_at(thread: int) -> None:
    """Call about twice a second, from another thread. Interrupts a rule that hangs, or raises `RuleStuck`."""
    call, frame = _running.get(thread), sys._current_frames().get(thread)
    if call is None:
        return
    if not call.looks or _is_importing(frame):
        call.since = time.monotonic()
    call.looks += 1
    if call.is_interrupted:
        raise RuleStuck(hang_message(call.accept_rule, traceback.extract_stack(frame)), call.accept_rule)
    if call.looks >= _LEAST_LOOKS and time.monotonic() - call.since > call.limit_s - 0.5:
        call.is_interrupted = True
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Overdue))


@cache
def refuse_files() -> None:
    """From now on, a watched thread raises `ReadsFile` where it opens one to read that is not installed software."""
    folders = (
        sys.prefix,
        sys.base_prefix,
        *site.getsitepackages(),
        site.getusersitepackages(),
        "/proc",
        "/sys",
        "/dev",
    )
    installed = tuple(os.path.join(folder, "") for folder in folders)

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or threading.get_ident() not in _running or isinstance(arguments[0], int):
            return
        path, is_read = os.path.abspath(os.fsdecode(arguments[0])), not arguments[2] & os.O_WRONLY
        # Warnings and tracebacks read source files.
        if is_read and not (path.startswith(installed) or path.endswith(".py") or _is_importing(sys._getframe())):
            raise ReadsFile(path)

    sys.addaudithook(hook)


def _is_importing(frame: FrameType | None) -> bool:
    return any(each.f_code.co_filename.startswith("<frozen importlib") for each, _ in traceback.walk_stack(frame))
