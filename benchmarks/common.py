"""Running one side of a benchmark in a process of its own."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
RAYBENCH = [sys.executable, "-m", "raybench"]
WORKERS = 2


class Skipped(Exception):
    pass


@dataclass(frozen=True)
class Finished:
    seconds: float
    peak_mib: float
    """Of the process, or of the largest one that it waited for."""
    output: str


class Clock:
    """The CPU seconds spent within some functions."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()

    def watch(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            start = time.process_time()
            try:
                return function(*arguments)
            finally:
                self.seconds[name] += time.process_time() - start

        return timed


def outcome_of(benchmark: str) -> Any:
    try:
        return importlib.import_module(f"benchmarks.{benchmark}").run()
    except Skipped as reason:
        return {"skipped": str(reason)}


def folder_from(variable: str) -> Path:
    if not os.environ.get(variable):
        raise Skipped(f"{variable} is not set")
    return Path(os.environ[variable]).resolve()


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="raybench-") as folder:
        yield Path(folder)


def timed(command: list[Any], *, keep_output: bool = True, **options: Any) -> Finished:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        stdout = output if keep_output else subprocess.DEVNULL
        process = subprocess.Popen(list(map(str, command)), stdout=stdout, stderr=errors, **{"cwd": ROOT, **options})
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0), errors.seek(0)
        if process.returncode:
            raise RuntimeError(f"{command} ended with status {process.returncode}:\n{errors.read()[-3000:]}")
        return Finished(seconds, usage.ru_maxrss / 1024, output.read())


def call_command(side: Callable[..., Any], *arguments: Any) -> list[str]:
    """Calls a module's function and prints its result. Both it and the arguments travel as JSON."""
    code = (
        f"import json, sys; from {side.__module__} import {side.__name__} as side; "
        "print('\\n' + json.dumps(side(*json.loads(sys.argv[1]))))"
    )
    return [sys.executable, "-c", code, json.dumps(arguments, default=str)]


def apart(side: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, Finished]:
    """Call a module's function in a new process."""
    finished = timed(call_command(side, *arguments), **options)
    return json.loads(finished.output.splitlines()[-1]), finished


def write_sweep(folder: Path, sweep: dict[str, Any]) -> Path:
    (folder / "sweep.json").write_text(json.dumps(sweep, default=str))
    return folder / "sweep.json"
