"""Keeping a Diffulex engine's other ranks in step, and leaving nothing of them behind."""

import _multiprocessing
import contextlib
import time
from typing import Any


def check_alive(diffulex: Any) -> None:
    for rank, process in enumerate(getattr(diffulex, "ps", ()), 1):
        if not process.is_alive():
            raise RuntimeError(f"Diffulex rank {rank} (process {process.pid}) died with status {process.exitcode}")


def guard(diffulex: Any) -> None:
    """Commands share one unacknowledged buffer, so a quick second one can overwrite the first as a rank reads it."""
    runner = getattr(diffulex, "model_runner", None)
    if not getattr(diffulex, "events", None) or runner is None or not hasattr(runner, "write_shm"):
        return
    write = runner.write_shm

    def wait_until_read() -> None:
        # A rank clears its event once it has copied the command.
        while any(event.is_set() for event in diffulex.events):
            check_alive(diffulex)
            time.sleep(0.0001)

    def write_in_turn(*command: Any) -> None:
        wait_until_read()
        write(*command)

    runner.write_shm = write_in_turn
    # Once every rank has answered, all hold the buffer and the events open. Without names, these vanish with the
    # last process, however it ends.
    runner.call("evict_sampler_state", [])
    wait_until_read()
    runner.shm.unlink()
    for event in diffulex.events:
        condition = event._cond
        for semaphore in (event._flag, condition._lock, *(getattr(condition, name) for name in _CONDITION_PARTS)):
            with contextlib.suppress(FileNotFoundError):
                _multiprocessing.sem_unlink(semaphore._semlock.name)


_CONDITION_PARTS = ("_sleeping_count", "_woken_count", "_wait_semaphore")
