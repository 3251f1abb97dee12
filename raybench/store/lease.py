"""One driver at a time.

A driver writes a claim of its own and then lists the claims. Of two that start together at least one sees the
other, so this needs no conditional write, which PyArrow lacks.
"""

import contextlib
import logging
import os
import random
import socket
import threading
import time
from typing import Any

import psutil

from raybench.errors import ConfigError, RunError
from raybench.store.files import Files

LEASE_S = 30.0
_FOLDER = "locks"
log = logging.getLogger(__name__)


def _machine() -> str:
    """Equal for two processes only if a process id means the same to both."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return f"{file.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


def _is_running(claim: dict[str, Any]) -> bool:
    try:
        process = psutil.Process(claim["pid"])
        return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - claim["started"]) < 2
    except psutil.NoSuchProcess:
        return False


class Lease:
    def __init__(self, files: Files, run_id: str) -> None:
        self._files = files
        self._name = f"{run_id}.json"
        self._claim = {
            "host": socket.gethostname(),
            "machine": _machine(),
            "pid": os.getpid(),
            "started": psutil.Process().create_time(),
        }
        self._lock = threading.Lock()
        self._released = threading.Event()
        self._renewed_at = 0.0

    def acquire(self) -> None:
        first_seen: dict[str, float] = {}
        refusals = 0
        while True:
            self._write()
            rival = self._rival()
            if rival is None:
                threading.Thread(target=self._keep, name="raybench-lease", daemon=True).start()
                return
            self._files.delete(f"{_FOLDER}/{self._name}")
            name, claim, modified = rival
            is_here = claim["machine"] == self._claim["machine"]
            if name not in first_seen and not is_here:
                log.warning(f"{self._files.label} is locked by {claim['host']}. Waiting to see if that driver lives.")
            # Two that start together both step back, so only a rival that stays is a holder.
            refusals += is_here or modified != first_seen.setdefault(name, modified)
            if refusals > 3:
                raise ConfigError(
                    f"{self._files.label} is in use by another driver (process {claim['pid']} on {claim['host']}). "
                    "Wait for it, stop it, or choose another --out."
                )
            time.sleep(random.SystemRandom().uniform(0.05, 0.3))

    def _rival(self) -> tuple[str, dict[str, Any], float] | None:
        claims = self._files.modified(_FOLDER)
        now = claims.pop(self._name, time.time())
        for name, modified in claims.items():
            if not name.endswith(".json"):
                continue
            with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
                claim = self._files.read_json(f"{_FOLDER}/{name}")
                if _is_running(claim) if claim["machine"] == self._claim["machine"] else now - modified < LEASE_S:
                    return name, claim, modified
            self._files.delete(f"{_FOLDER}/{name}")
        return None

    def _write(self) -> None:
        started = time.time()
        self._files.write_json(f"{_FOLDER}/{self._name}", self._claim)
        self._renewed_at = started

    def confirm(self, *, always: bool = False) -> None:
        """Call before a write. A driver that was frozen past its lease finds out here."""
        with self._lock:
            if self._released.is_set() or (not always and time.time() - self._renewed_at < LEASE_S / 2):
                return
            if not self._files.exists(f"{_FOLDER}/{self._name}"):
                raise RunError(f"{self._files.label} was taken over by another driver, or removed. This one stops.")
            self._write()

    def _keep(self) -> None:
        while not self._released.wait(LEASE_S / 6):
            with contextlib.suppress(OSError, RunError):
                self.confirm(always=True)

    def release(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._released.set()
            self._files.delete(f"{_FOLDER}/{self._name}")
