"""Every use of a name that Ray does not promise to keep. Check this file when Ray's version changes."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any


def free_resources() -> dict[str, dict[str, float]]:
    from ray._private import state

    return dict(state.available_resources_per_node())


def draining_nodes() -> set[str]:
    from ray._private import state

    return set(state.state.get_draining_nodes())


def has_process(handle: Any) -> bool:
    from ray._private import state

    return bool(state.actors(handle._actor_id.hex()).get("Pid"))


def local_accelerators() -> dict[str, tuple[int, str | None]]:
    """The number and type of this machine's GPUs and NPUs, found without starting Ray."""
    from ray._private import accelerators

    managers = {"GPU": accelerators.NvidiaGPUAcceleratorManager, "NPU": accelerators.NPUAcceleratorManager}
    return {
        name: (count, manager.get_current_node_accelerator_type())
        for name, manager in managers.items()
        if (count := manager.get_current_node_num_accelerators())
    }


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def no_outward_calls() -> Iterator[None]:
    from ray._private import node, ray_constants

    with (
        _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False),  # Ray reads its variable only when it is imported
        # The API server probes three clouds' metadata addresses, even with usage statistics off.
        _replaced(node.Node, "start_api_server", lambda *_, **__: None),
    ):
        yield


def no_news_of_workers() -> contextlib.AbstractContextManager[None]:
    """Ray prints the death of a worker whatever `log_to_driver` says. We tell of it ourselves."""
    from ray._private import worker

    return _replaced(worker, "_worker_logs_enabled", False)


def create_token_quietly() -> None:
    """The first start on a machine makes a token, which Ray's C++ side announces on standard error."""
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

    standard_error = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        ensure_token_if_auth_enabled()
    finally:
        os.dup2(standard_error, 2)
        os.close(standard_error)


def init_in(folder: str, **options: Any) -> None:
    """Start a Ray whose sockets and logs are in `folder`."""
    import ray

    ray.init(address="local", _temp_dir=folder, **options)
