"""Keeping a Diffulex engine's other ranks in step, and leaving nothing of them behind."""

import os
import subprocess
import sys
import time
from multiprocessing import resource_tracker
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

    def write_in_turn(*command: Any) -> None:
        # A rank clears its event once it has copied the command.
        while any(event.is_set() for event in diffulex.events):
            check_alive(diffulex)
            time.sleep(0.0001)
        write(*command)

    runner.write_shm = write_in_turn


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
