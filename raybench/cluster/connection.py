"""Joining a Ray cluster, or starting an embedded one that stays on this machine."""

import contextlib
import logging
import os
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import psutil

from raybench.cluster import ray_private
from raybench.errors import ConfigError, RunError

_LOCAL_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: no address discovery, every listener on loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
}
_ENGINES_FIRST = {"RAY_worker_niceness": "0"}
"""Ray's workers otherwise run at nice 15, and yield the CPU to everything else."""
_START_ATTEMPTS = 3
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
_MAX_TEMP_DIR = 43
"""Ray's socket paths must fit 107 bytes."""
log = logging.getLogger(__name__)


def cluster_address(address: str | None) -> str | None:
    """The cluster to use: the one given, the one of a Ray job, or the one that the calling program has joined."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return "auto"
    address = address or os.environ.get("RAY_ADDRESS")
    return None if address in ("", "local") else address


@contextlib.contextmanager
def joined(address: str) -> Iterator[None]:
    import ray

    if ray.is_initialized():
        yield
        return
    if "://" in address:
        raise ConfigError(
            f"--address {address}: give the head's HOST:PORT, or `auto`. From afar use `raybench submit`."
        )
    try:
        host, _, port = address.rpartition(":")
        if port.isdigit():  # Ray itself would keep trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address=address, **_QUIET)
    except Exception as error:
        raise ConfigError(
            f"--address {address}: cannot join a Ray cluster there ({str(error).strip().splitlines()[0]}). "
            "Check the address and the authentication token, or leave it out to run on this machine."
        ) from None
    try:
        with ray_private.no_news_of_workers():
            yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextlib.contextmanager
def local_only() -> Iterator[None]:
    """Within this, a Ray that is started listens on loopback and contacts nothing."""
    with _environment(_LOCAL_ONLY), ray_private.no_outward_calls():
        yield


@contextlib.contextmanager
def embedded(cpus: int, logical: dict[str, int]) -> Iterator[None]:
    """`logical` declares devices that do not exist, for a rehearsal."""
    with local_only(), _environment(_ENGINES_FIRST), ray_private.no_news_of_workers():
        folder = _start_patiently(cpus, logical)
        try:
            yield
        finally:
            _clean_up(folder)


def _start_patiently(cpus: int, logical: dict[str, int]) -> str:
    """On a busy machine Ray's start can time out, and a later one work. Returns the folder of the one that did."""
    for attempt in range(1, _START_ATTEMPTS + 1):
        folder = tempfile.mkdtemp(prefix="rb", dir=None if len(tempfile.gettempdir()) + 11 <= _MAX_TEMP_DIR else "/tmp")
        try:
            _start(folder, cpus, logical)
            return folder
        except BaseException as error:
            _clean_up(folder)
            if not isinstance(error, Exception):
                raise
            reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        if attempt < _START_ATTEMPTS:
            log.info(f"Ray did not start, and is tried again ({attempt + 1} of {_START_ATTEMPTS}).")
    raise RunError(
        f"Ray did not start in {_START_ATTEMPTS} tries ({reason}). This machine's load is {os.getloadavg()[0]:.1f} on "
        f"{os.cpu_count()} cores. If that is high, run the same command when it is less busy, or join a running "
        "cluster with --address. What is stored is intact."
    )


def _start(folder: str, cpus: int, logical: dict[str, int]) -> None:
    ray_private.create_token_quietly()
    # Ray's processes inherit this. A closed terminal then reaches only the driver, which ends them in order.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    try:
        ray_private.init_in(
            folder,
            num_cpus=cpus,
            num_gpus=logical.get("GPU"),
            resources={name: count for name, count in logical.items() if name != "GPU"},
            object_store_memory=256 * 2**20,
            include_dashboard=False,
            **_QUIET,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _clean_up(folder: str) -> None:
    """Ray does not end the processes of a start that failed. Ours are the children that were given this folder."""
    import ray

    family = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if any(folder in argument for argument in child.cmdline()):
                family += [child, *child.children(recursive=True)]
    try:
        ray.shutdown()
    finally:
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        shutil.rmtree(folder, ignore_errors=True)
