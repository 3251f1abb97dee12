"""What runs in the process of each rank, so that rank 0 hears of its results and of its errors."""

import contextlib
import os
import textwrap
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch

Context = Callable[[], contextlib.AbstractContextManager[Any]]


class Failure(str):
    """What a rank raised: one line, and then the traceback."""

    @classmethod
    def of(cls, rank: int, error: Exception) -> "Failure":
        trace = textwrap.indent("".join(traceback.format_exception(error)), "    ")
        return cls(f"rank {rank} raised {type(error).__name__}: {' '.join(str(error).split())}\n{trace}")


@dataclass(frozen=True)
class RankProcess:
    """The target of every spawned rank, in place of Diffulex's own."""

    pipes: list[Connection]
    """To rank 0, from rank 1 on."""
    cause_file: Path
    """The first rank that dies of an error leaves it here."""
    while_loading: Context
    patience_s: float

    def __call__(self, config: Any, rank: int, event: Any) -> None:
        from diffulex.engine.engine import _run_model_runner_worker
        from diffulex.engine.model_runner import ModelRunnerBase

        call = ModelRunnerBase.call

        def call_or_die(runner: Any, method: str, *arguments: Any) -> Any:
            # After an error Diffulex tidies up, which waits for the ranks that are waiting for this one.
            try:
                return call(runner, method, *arguments)
            except Exception as error:
                self._die(Failure.of(rank, error))

        ModelRunnerBase.call, ModelRunnerBase.raybench_process = call_or_die, self
        try:
            with self.while_loading():
                _run_model_runner_worker(config, rank, event)
        except Exception as error:
            self._die(Failure.of(rank, error))

    def reply(self, rank: int, result: Any) -> None:
        """After a failure, rank 0 answers once every rank has replied. If it does not, some rank is stuck."""
        pipe = self.pipes[rank - 1]
        pipe.send(result)
        if isinstance(result, Failure):
            if not pipe.poll(self.patience_s):
                self._die(result)
            pipe.recv()

    def _die(self, failure: Failure) -> NoReturn:
        draft = self.cause_file.with_name(f"cause-{os.getpid()}")
        with contextlib.suppress(OSError):
            draft.write_text(failure, encoding="utf-8")
            self.cause_file.hardlink_to(draft)  # whole, and only if it is the first
        os._exit(1)


def attempt(runner: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """The result of `function(runner, *arguments)`, or its `Failure`. Other ranks send theirs to rank 0."""
    try:
        result = function(runner, *arguments)
    except Exception as error:
        result = Failure.of(runner.rank, error)
    if runner.world_size > 1:
        # Collectives are only queued on a GPU. A rank is ready for the next call once the others have met all of its.
        torch.cuda.synchronize()
    if runner.rank:
        runner.raybench_process.reply(runner.rank, result)
    return result


def add_call_method() -> None:
    from diffulex.engine.model_runner import ModelRunnerBase

    ModelRunnerBase.raybench_call = lambda runner, function, *arguments: function(runner, *arguments)
