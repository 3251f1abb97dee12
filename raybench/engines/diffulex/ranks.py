"""Keeping a Diffulex engine's other ranks in step, and leaving nothing of them behind."""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any


def call(diffulex: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function(runner, *arguments)` with the model runner of every rank, and return rank 0's result."""
    runner = diffulex.model_runner
    if not hasattr(runner, "raybench_setup"):
        # Ranks can only be told the name of an attribute to call. So they get one, which adds a method to their class.
        runner.call("__setattr__", "raybench_setup", _add_call_method)
        runner.call("raybench_setup")
    return runner.call("raybench_call", function, *arguments)


def _add_call_method() -> None:
    from diffulex.engine.model_runner import ModelRunnerBase

    ModelRunnerBase.raybench_call = lambda runner, function, *arguments: function(runner, *arguments)


def check_alive(diffulex: Any, *, patience_s: float = 0.0) -> None:
    """A rank's connections break a moment before its process ends, so after an error it pays to wait a little."""
    for rank, process in enumerate(getattr(diffulex, "ps", ()), 1):
        if patience_s:
            process.join(patience_s)
        if not process.is_alive():
            raise RuntimeError(f"Diffulex rank {rank} (process {process.pid}) died with status {process.exitcode}")


def guard(diffulex: Any, scratch: Path) -> None:
    """Commands share one unacknowledged buffer of 4 MiB. Make them wait their turn, and pass larger ones in files."""
    runner = getattr(diffulex, "model_runner", None)
    if not getattr(diffulex, "events", None) or runner is None or not hasattr(runner, "write_shm"):
        return
    write = runner.write_shm

    def write_in_turn(method: str, *arguments: Any) -> None:
        # A rank clears its event once it has copied the command.
        while any(event.is_set() for event in diffulex.events):
            check_alive(diffulex)
            time.sleep(0.0001)
        try:
            write(method, *arguments)
        except ValueError:  # too large, and nothing was written
            files = [scratch / f"argument-{index}" for index in range(len(arguments))]
            for file, argument in zip(files, arguments, strict=True):
                file.write_bytes(pickle.dumps(argument))
            write(method, *map(_InFile, files))

    runner.write_shm = write_in_turn


@dataclass(frozen=True)
class _InFile:
    """Unpickles as the object that is pickled in the file."""

    file: Path

    def __reduce__(self) -> tuple[Any, ...]:
        return _read_pickle, (self.file,)


def _read_pickle(file: Path) -> Any:
    return pickle.loads(file.read_bytes())


def detach_resource_tracker() -> None:
    """Call before ranks are spawned. Python's tracker unlinks their shared memory and semaphores once they are gone.

    Ray kills an actor's children and its process group, and with them a tracker that was started in the usual way.
    """
    tracker: Any = resource_tracker._resource_tracker
    if tracker._fd is not None:
        return
    read, write = os.pipe()
    code = f"import os, multiprocessing.resource_tracker as tracker; os.fork() or tracker.main({read})"
    quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    subprocess.run([sys.executable, "-I", "-c", code], pass_fds=[read], start_new_session=True, check=True, **quiet)
    os.close(read)
    tracker._fd = write
