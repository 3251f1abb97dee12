"""A script that runs one server, writes its log, and ends its process tree.

Its order is the first line of standard input. That pipe closes when the actor ends, however it ends, and so does the
server then. When nothing is left running, one line on standard output says how the server ended.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from typing import IO

_GRACE_S = 3.0
_SET_PDEATHSIG, _SET_CHILD_SUBREAPER = 1, 36


def scrub(text: str, hidden: Iterable[str]) -> str:
    for secret in hidden:
        text = text.replace(secret, "***")
    return text


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _copy(output: IO[bytes], path: str, hidden: list[str]) -> None:
    with open(path, "ab", buffering=0) as log:
        for line in output:
            # On a full disk the pipe must still be emptied, or the server would block.
            with contextlib.suppress(OSError):
                log.write(scrub(line.decode(errors="replace"), hidden).encode())


def _end_tree(server: "subprocess.Popen[bytes]") -> None:
    import psutil

    kill_at = time.monotonic() + _GRACE_S
    asked = set()
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                if time.monotonic() > kill_at:
                    process.kill()
                elif process not in asked:
                    asked.add(process)
                    process.terminate()
        psutil.wait_procs(descendants, timeout=0.1)
    # Where there is no subreaper, orphans are only found by their group.
    with contextlib.suppress(OSError):
        os.killpg(server.pid, signal.SIGKILL)


def _guard() -> str:
    order = json.loads(sys.stdin.readline())
    # Ray kills the children of an actor that ends, which would leave the server's own children running.
    if os.fork():
        os._exit(0)
    _prctl(_SET_CHILD_SUBREAPER, 1)
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: stop.set())
    try:
        server = subprocess.Popen(
            order["command"],
            env=order["environment"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=lambda: _prctl(_SET_PDEATHSIG, signal.SIGKILL),
        )
    except (OSError, ValueError) as error:
        return f"cannot be started ({error})"
    copier = threading.Thread(target=_copy, args=(server.stdout, order["log"], order["hidden"]), daemon=True)
    copier.start()
    while server.poll() is None and not stop.is_set() and not select.select([sys.stdin], [], [], 0.1)[0]:
        pass
    status = server.returncode
    _end_tree(server)
    copier.join(1.0)
    return "was stopped" if status is None else f"ended with {'signal' if status < 0 else 'status'} {abs(status)}"


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):
        os.write(1, _guard().encode() + b"\n")
