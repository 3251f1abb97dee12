"""Joining a Ray cluster, or starting an embedded one that stays on this machine."""

import contextlib
import logging
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

from raybench.errors import ConfigError

_LOCAL_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: no address discovery, every listener on loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
}
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
_MAX_TEMP_DIR = 43
"""Ray's socket paths must fit 107 bytes."""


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
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def local_only() -> Iterator[None]:
    """Within this, a Ray that is started listens on loopback and contacts nothing."""
    with mock.patch.dict(os.environ, _LOCAL_ONLY):
        from ray._private import node, ray_constants

        with (
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # in case Ray was imported earlier
            # The API server probes three clouds' metadata addresses, even with usage statistics off.
            mock.patch.object(node.Node, "start_api_server", lambda *_, **__: None),
        ):
            yield


@contextlib.contextmanager
def embedded(cpus: int, logical: dict[str, int]) -> Iterator[None]:
    """`logical` declares devices that do not exist, for a rehearsal."""
    folder = tempfile.mkdtemp(prefix="rb", dir=None if len(tempfile.gettempdir()) + 11 <= _MAX_TEMP_DIR else "/tmp")
    with local_only():
        import ray

        try:
            ray.init(
                address="local",
                num_cpus=cpus,
                num_gpus=logical.get("GPU"),
                resources={name: count for name, count in logical.items() if name != "GPU"},
                object_store_memory=256 * 2**20,
                include_dashboard=False,
                _temp_dir=folder,
                **_QUIET,
            )
            yield
        finally:
            ray.shutdown()
            shutil.rmtree(folder, ignore_errors=True)
