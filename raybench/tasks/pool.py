"""The driver's pool of task workers. A call that hangs or kills its worker fails alone."""

import contextlib
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, Self

from raybench.config import secrets
from raybench.errors import ConfigError, RunError
from raybench.tasks.protocol import TaskRef, TaskSpec

Done = Callable[[Any, Exception | None], None]

_BATCH = 64
_ENVIRONMENT = {
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # `datasets` reports every load, even of a local file
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TQDM_DISABLE": "1",
    "DISABLE_MULTIPROC": "1",  # else each bootstrap starts a process for every core
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",  # else options that went through a set have another order in each process
    "TOKENIZERS_PARALLELISM": "false",
}


class _Call(NamedTuple):
    method: str
    arguments: tuple[Any, ...]
    timeout_s: float | None
    done: Done


def _hide_secrets(error: Exception, subject: TaskRef | TaskSpec) -> None:
    """A task's own code may repeat its arguments in an error."""
    spec = subject.spec if isinstance(subject, TaskRef) else subject
    error.args = (secrets.scrub(str(error), spec.hidden), *error.args[1:])


class _Worker:
    def __init__(self, environment: dict[str, str]) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "raybench.tasks.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                # Not a new session: Linux can share the CPU out by session, and niceness would then count for nothing.
                process_group=0,
            )
            self.connection = Connection(ours.detach())
        self.prepared: set[tuple[Any, ...]] = set()
        self.is_new = True

    def kill(self) -> int:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if self._process.returncode is None:
                os.killpg(self._process.pid, signal.SIGKILL)
        return self._process.wait()


class TaskPool:
    """Workers start when there is work for them. Callbacks run in the thread that calls `collect`."""

    def __init__(self, size: int | None = None, *, allow_unsafe_code: bool = False) -> None:
        self._size = size or min(8, max(1, (os.cpu_count() or 1) // 2))
        path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._environment = {**_ENVIRONMENT, **os.environ, "PYTHONPATH": os.pathsep.join(path)}
        if allow_unsafe_code:
            self._environment["HF_ALLOW_CODE_EVAL"] = "1"
        self._calls: deque[_Call] = deque()
        self._wake = threading.Condition()
        self._results: queue.SimpleQueue[tuple[Done, Any, Exception | None]] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._workers: set[_Worker] = set()
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._closed = False
        self.pending = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._wake:
            self._closed = True
            self._wake.notify_all()
            workers = list(self._workers)
        for worker in workers:
            worker.kill()
        if self._scratch is not None:
            self._scratch.cleanup()

    def submit(self, method: str, *arguments: Any, done: Done, timeout_s: float | None = None) -> None:
        self.pending += 1
        with self._wake:
            self._calls.append(_Call(method, arguments, timeout_s, done))
            self._wake.notify()
        if len(self._threads) < self._size and len(self._calls) > 8 * len(self._threads):
            thread = threading.Thread(target=self._serve, name="raybench-tasks", daemon=True)
            try:
                thread.start()
                self._threads.append(thread)
            except RuntimeError as error:
                if not self._threads:
                    raise RunError(f"no scorer could be started ({error}). Raise the limit on processes.") from None

    def collect(self, wait_s: float = 0.0) -> None:
        """Run the callbacks of finished calls, waiting up to `wait_s` for the first."""
        with contextlib.suppress(queue.Empty):
            while self.pending:
                done, value, error = self._results.get(timeout=wait_s) if wait_s else self._results.get_nowait()
                self.pending -= 1
                wait_s = 0.0
                done(value, error)

    def call(self, method: str, *arguments: Any) -> Any:
        outcome: list[Any] = []
        self.submit(method, *arguments, done=lambda *result: outcome.extend(result))
        while not outcome:
            self.collect(0.1)
        value, error = outcome
        if error is not None:
            raise error if isinstance(error, ConfigError) else ConfigError(f"the task could not be read: {error}")
        return value

    def _serve(self) -> None:
        worker: _Worker | None = None
        while True:
            with self._wake:
                self._wake.wait_for(lambda: self._calls or self._closed)
                if self._closed:
                    return
                # Leave some for the other workers: one slow scorer should not hold a long queue.
                share = min(_BATCH, -(-len(self._calls) // self._size))
                batch = deque(self._calls.popleft() for _ in range(share))
                try:
                    worker = worker or self._start_worker()
                except OSError as error:
                    failure = RuntimeError(f"no scorer process could be started ({error}). Lower resources.scorers.")
                    for call in batch:
                        self._results.put((call.done, None, failure))
                    continue
            try:
                self._run(worker, batch)
            except Exception as error:  # also a reply that cannot be unpickled here
                status = worker.kill()
                worker.connection.close()
                call = batch.popleft()
                hung = f"the scorer gave no result in {call.timeout_s} s (eval.score_timeout_s)"
                is_gone = isinstance(error, EOFError | OSError)
                crashed = f"the scorer's process ended with status {status}" if is_gone else repr(error)
                self._results.put((call.done, None, RuntimeError(hung if type(error) is TimeoutError else crashed)))
                with self._wake:
                    self._workers.discard(worker)
                    self._calls.extendleft(reversed(batch))
                worker = None

    def _start_worker(self) -> _Worker:
        # Workers end by SIGKILL, so their temporary files are ours to remove.
        self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="rb", ignore_cleanup_errors=True)
        worker = _Worker({**self._environment, "TMPDIR": self._scratch.name})
        self._workers.add(worker)
        return worker

    def _run(self, worker: _Worker, batch: deque[_Call]) -> None:
        """Calls leave `batch` as they finish, so after an exception the first one left is the culprit."""
        connection = worker.connection
        if worker.is_new:
            worker.is_new = False
            connection.send(sys.path)
        # Loading a task does not count against a call's time.
        for documents in {call.arguments[:2] for call in batch if call.method == "grade"} - worker.prepared:
            connection.send([("prepare", documents)])
            connection.recv()
            worker.prepared.add(documents)
        connection.send([(call.method, call.arguments) for call in batch])
        while batch:
            if not connection.poll(batch[0].timeout_s):
                raise TimeoutError
            value, error = connection.recv()
            if error is not None:
                _hide_secrets(error, batch[0].arguments[0])
            self._results.put((batch.popleft().done, value, error))
