"""A process that loads tasks and scores answers: python -m raybench.tasks.worker FD

All of lm-eval runs here, so its global seeds, its output and a scorer's crash stay out of the driver, and there
is no event loop for a scorer to trip over.
"""

import ctypes
import os
import signal
import sys
import traceback
from collections.abc import Callable
from functools import cache
from multiprocessing.connection import Connection
from typing import Any

from raybench.errors import ConfigError
from raybench.tasks import diffulex_bench, infill
from raybench.tasks.protocol import Asked, Graded, Outline, Reply, Task, TaskRef, TaskSpec

_PR_SET_PDEATHSIG = 1
_NICENESS = 16
"""Just below Ray's workers, at 15. Any lower, and scorers with a time limit of their own would starve."""


@cache
def _give_way_to_engines() -> None:
    """Not from the start: while tasks are first read, there is no engine yet and the user waits."""
    os.nice(_NICENESS)


def _grade(ref: TaskRef, count: int, asked: Asked, replies: list[Reply]) -> Graded:
    _task(ref).prepare(count)
    return _task(ref).grade(asked, replies)


@cache
def _task(ref: TaskRef) -> Task:
    if ref.spec.name == infill.NAME:
        return infill.Infill(ref.spec.settings)
    from raybench.tasks import harness

    return harness.task_of(*ref)


def _outline(spec: TaskSpec) -> Outline:
    if spec.name == infill.NAME:
        return infill.OUTLINE
    if spec.name in diffulex_bench.KNOWN_TASKS and not (spec.settings["include_path"] or diffulex_bench.expose()):
        raise diffulex_bench.not_installed(spec.name)  # without the seconds that lm-eval takes to import
    from raybench.tasks import harness

    return harness.outline(spec)


def _aggregate_group(ref: TaskRef, results: dict[str, Any]) -> dict[str, Any]:
    from raybench.tasks import harness

    return harness.aggregate_group(*ref, results)


_CALLS: dict[str, Callable[..., Any]] = {
    "outline": _outline,
    "prepare": lambda ref, count: _task(ref).prepare(count),
    "load": lambda ref, limit: _task(ref).load(limit),
    "grade": _grade,
    "aggregate": lambda ref, graded, final: _task(ref).aggregate(graded, final=final),
    "aggregate_group": _aggregate_group,
}


def serve(connection: Connection) -> None:
    sys.path[:] = connection.recv()
    while True:
        for method, arguments in connection.recv():
            if method not in ("outline", "load"):
                _give_way_to_engines()
            try:
                connection.send((_CALLS[method](*arguments), None))
            except ConfigError as error:
                connection.send((None, error))
            except Exception:
                connection.send((None, RuntimeError(traceback.format_exc())))


if __name__ == "__main__":
    if sys.platform == "linux":
        # A scorer that hangs would never see the connection close.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        sys.exit(0)
