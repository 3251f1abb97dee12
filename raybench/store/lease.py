"""One driver at a time.

A driver writes a claim of its own and then lists the claims. Of two that start together at least one sees the
other, so this needs no conditional write, which PyArrow lacks.
"""

import contextlib
import itertools
import logging
import os
import random
import socket
import threading
import time
from typing import Any, NamedTuple

import psutil

from raybench.errors import ConfigError, RunError
from raybench.store.files import Files

LEASE_S = 30.0
SILENT_S = 12.0
"""A live driver of any release renews its lock at least twice in this time."""
_RENEWALS = 15
"""In one lease. An onlooker has to wait for one to know that the driver lives."""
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


def _run_of(name: str) -> str:
    return name.partition(".")[0]


class Lease:
    def __init__(self, files: Files, run_id: str) -> None:
        self._files = files
        self._run_id = run_id
        self._name = f"{run_id}.json"
        self._claim: dict[str, Any] = {
            "host": socket.gethostname(),
            "machine": _machine(),
            "pid": os.getpid(),
            "store": files.root,
            "started": psutil.Process().create_time(),
        }
        self._lock = threading.Lock()
        self._released = threading.Event()
        self._renewed_at = 0.0

    def acquire(self) -> None:
        first_seen: dict[str, float] = {}
        refusals = 0
        for attempt in itertools.count(1):
            self._write()
            rival = self._rival()
            if rival is None:
                threading.Thread(target=self._keep, name="raybench-lease", daemon=True).start()
                return
            self._files.delete(f"{_FOLDER}/{self._name}")
            # Each try has a name of its own, since a bucket may limit how often one is written.
            self._name = f"{self._run_id}.{attempt}.json"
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
            claim = self._files.read_mapping(f"{_FOLDER}/{name}") or {}
            with contextlib.suppress(KeyError, TypeError):
                if self._holds(claim, now - modified):
                    return _run_of(name), claim, modified
            self._files.delete(f"{_FOLDER}/{name}")
        return None

    def _holds(self, claim: dict[str, Any], age_s: float) -> bool:
        if claim["machine"] != self._claim["machine"]:
            return age_s < LEASE_S
        # A store that was copied or moved during a run has the claim of a driver that lives, but works elsewhere.
        return self._files.is_at(claim.get("store", self._files.root)) and _is_running(claim)

    def _write(self) -> None:
        started = time.time()
        self._files.write_json(f"{_FOLDER}/{self._name}", self._claim)
        self._renewed_at = started

    def confirm(self, *, always: bool = False) -> None:
        """Call before a write. A driver that was frozen past its lease, or whose store was moved, finds out here."""
        with self._lock:
            is_due = always or time.time() - self._renewed_at >= LEASE_S / 2
            if self._released.is_set() or not (is_due or self._files.is_local):
                return
            if not self._files.exists(f"{_FOLDER}/{self._name}"):
                raise RunError(
                    f"{self._files.label} was moved, removed or taken over by another driver, so this one stops. "
                    "What it had stored is intact. If it was moved, resume with --out set to the new place."
                )
            if is_due:
                self._write()

    def _keep(self) -> None:
        while not self._released.wait(LEASE_S / _RENEWALS):
            with contextlib.suppress(OSError, RunError):
                self.confirm(always=True)

    def release(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._released.set()
            self._files.delete(f"{_FOLDER}/{self._name}")


class Driver(NamedTuple):
    run_id: str
    host: str | None
    is_alive: bool | None
    """None until its lock has been renewed, or watched for long enough."""


class Pulse:
    """Tells whether drivers live by watching their locks change, so that no two clocks need to agree."""

    def __init__(self, files: Files, patience_s: float) -> None:
        self._files = files
        self._patience_s = patience_s
        self._changes: dict[str, tuple[float, float]] = {}
        """For each lock, its time by the storage's clock, and since when it has had that by ours."""
        self._renewed: set[str] = set()

    def drivers(self) -> list[Driver]:
        """Those that hold a lock, or have left one."""
        drivers = []
        for name in sorted(name for name in self._files.modified(_FOLDER) if name.endswith(".json")):
            # Reading it first makes a network file system look at it afresh.
            claim = self._files.read_mapping(f"{_FOLDER}/{name}")
            modified = self._files.modified(_FOLDER).get(name)
            if claim is not None and modified is not None:
                drivers.append(Driver(_run_of(name), claim.get("host"), self._lives(name, claim, modified)))
        return drivers

    def _lives(self, name: str, claim: dict[str, Any], modified: float) -> bool | None:
        now = time.monotonic()
        if self._changes.setdefault(name, (modified, now))[0] != modified:
            self._changes[name] = modified, now
            self._renewed.add(name)
        # On the driver's own machine there is no need to wait for a process that has gone.
        with contextlib.suppress(KeyError, TypeError, psutil.AccessDenied):
            if claim["machine"] == _machine() and not _is_running(claim):
                return False
        if now - self._changes[name][1] > self._patience_s:
            return False
        return True if name in self._renewed else None
