"""Starting a Diffulex engine's other ranks, keeping them in step, and leaving nothing of them behind.

A rank that raises between two collectives leaves the others waiting in the next one, for as long as
`distributed_timeout_seconds`. So results and errors travel beside the collectives, and never through one.
"""

import contextlib
import math
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from raybench.engines.diffulex.rank_process import Context, Failure, RankProcess, add_call_method, attempt

PATIENCE_S = 10.0
"""Once a rank has raised, how long the others have to leave the call before they count as stuck."""


class CallFailed(Exception):
    """A function raised on some rank, and every rank is ready for the next call."""


class RankLost(RuntimeError):
    """A rank has died or is stuck, so the engine is beyond use."""


class Ranks:
    def __init__(self, count: int, scratch: Path) -> None:
        self._scratch = scratch
        self._cause_file = scratch / "cause"
        self._pipes = [multiprocessing.Pipe() for _ in range(count - 1)]
        self._processes: list[BaseProcess] = []
        self._is_closed = threading.Event()
        self._runner: Any = None

    def start(self, construct: Callable[[], Any], while_loading: Context) -> Any:
        """The engine that `construct` makes. Each of its ranks loads the model within `while_loading`."""
        with while_loading():
            diffulex = self._start_watched(construct, while_loading) if self._pipes else construct()
        self._processes = list(getattr(diffulex, "ps", ()))
        self._runner = getattr(diffulex, "model_runner", None)
        if getattr(diffulex, "events", None) and hasattr(self._runner, "write_shm"):
            self._write_in_turn(diffulex.events)
        return diffulex

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function(runner, *arguments)` with the model runner of every rank, and return rank 0's result."""
        if not hasattr(self._runner, "raybench_setup"):
            # Ranks can only be told the name of an attribute to call. So they get one that adds a method.
            self._runner.call("__setattr__", "raybench_setup", add_call_method)
            self._runner.call("raybench_setup")
        return self._runner.call("raybench_call", function, *arguments)

    def gather(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """The same, with the result of each rank. Raises `CallFailed` or `RankLost`."""
        results = [self.call(attempt, function, *arguments)]
        deadline = time.monotonic() + (PATIENCE_S if isinstance(results[0], Failure) else math.inf)
        for pipe, _ in self._pipes:
            while not pipe.poll(0.1):
                self.check()
                if time.monotonic() > deadline:
                    self._kill()
                    raise RankLost(results[0])
            results.append(pipe.recv())
        if failures := [result for result in results if isinstance(result, Failure)]:
            self.check()
            for (pipe, _), result in zip(self._pipes, results[1:], strict=True):
                if isinstance(result, Failure):
                    pipe.send("go on")
            raise CallFailed(failures[0])
        return results

    def check(self) -> None:
        """Raise `RankLost` if a rank has died. Any thread may call this."""
        dead = [process for process in self._processes if not process.is_alive()]
        if self._cause_file.exists():
            raise RankLost(self._cause_file.read_text(encoding="utf-8"))
        if dead:
            raise RankLost(f"a rank of Diffulex (process {dead[0].pid}) died with status {dead[0].exitcode}")

    @contextlib.contextmanager
    def finding_the_cause(self) -> Iterator[None]:
        """When another rank dies, all that rank 0 sees is a broken connection, a moment before that process ends."""
        try:
            yield
        except RankLost:
            raise
        except Exception:
            time.sleep(1 if self._processes else 0)
            self.check()
            raise

    def close(self) -> None:
        self._is_closed.set()

    def _kill(self) -> None:
        for process in self._processes:
            process.kill()

    def _start_watched(self, construct: Callable[[], Any], while_loading: Context) -> Any:
        """Rank 0 starts on another thread, because it would go on waiting for a rank that has died."""
        started: futures.Future[Any] = futures.Future()

        def start_and_stay() -> None:
            try:
                started.set_result(construct())
            except BaseException as error:
                started.set_exception(error)
            else:
                self._is_closed.wait()  # Linux ends the ranks when the thread that spawned them ends

        _detach_resource_tracker()
        strangers, spawned = set(multiprocessing.active_children()), set[BaseProcess]()
        target = RankProcess([far_end for _, far_end in self._pipes], self._cause_file, while_loading, PATIENCE_S)
        with _spawning(target):
            threading.Thread(target=start_and_stay, name="raybench-rank-0", daemon=True).start()
            while True:
                is_done = futures.wait([started], 0.1).done
                spawned |= set(multiprocessing.active_children()) - strangers
                # When rank 0 fails, Diffulex terminates the others. They are then not the cause.
                self._processes = [process for process in spawned if process.exitcode != -signal.SIGTERM]
                self.check()
                if is_done:
                    return started.result()

    def _write_in_turn(self, events: list[Any]) -> None:
        """Commands share one unacknowledged buffer of 4 MiB. They wait their turn, and larger ones go in files."""
        write = self._runner.write_shm

        def write_in_turn(method: str, *arguments: Any) -> None:
            # A rank clears its event once it has copied the command.
            while any(event.is_set() for event in events):
                self.check()
                time.sleep(0.0001)
            try:
                write(method, *arguments)
            except ValueError:  # too large, and nothing was written
                files = [self._scratch / f"argument-{index}" for index in range(len(arguments))]
                for file, argument in zip(files, arguments, strict=True):
                    file.write_bytes(pickle.dumps(argument))
                write(method, *map(_InFile, files))

        self._runner.write_shm = write_in_turn


@contextlib.contextmanager
def _spawning(target: RankProcess) -> Iterator[None]:
    """A Diffulex of another layout spawns its ranks in its own way, and their errors reach only its log."""
    module: Any = sys.modules.get("diffulex.engine.engine")
    usual = getattr(module, "_run_model_runner_worker", None)
    if usual is None:
        yield
        return
    module._run_model_runner_worker = target
    try:
        yield
    finally:
        module._run_model_runner_worker = usual


@dataclass(frozen=True)
class _InFile:
    """Unpickles as the object that is pickled in the file."""

    file: Path

    def __reduce__(self) -> tuple[Any, ...]:
        return _read_pickle, (self.file,)


def _read_pickle(file: Path) -> Any:
    return pickle.loads(file.read_bytes())


def _detach_resource_tracker() -> None:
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
