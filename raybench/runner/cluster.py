"""The nodes of a Ray cluster, as far as they matter for placing engines."""

import contextlib
import logging
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from raybench.config.schema import Resources
from raybench.config.settings import Settings
from raybench.engines.protocol import Device, Identity
from raybench.engines.registry import backend_type
from raybench.errors import ConfigError, Missing

RESOURCE: dict[str, str] = {"cpu": "CPU", "gpu": "GPU", "npu": "NPU"}
_TYPE_LABEL = "ray.io/accelerator-type"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    resources: dict[str, float]
    accelerator_type: str | None

    @property
    def has_accelerators(self) -> bool:
        return bool(self.resources.get("GPU") or self.resources.get("NPU"))

    def shape(self) -> str:
        counts = [f"{self.resources[name]:g} {name}" for name in ("GPU", "NPU", "CPU") if self.resources.get(name)]
        return (", ".join(counts) or "nothing") + (f" ({self.accelerator_type})" if self.accelerator_type else "")


def live_nodes() -> list[Node]:
    import ray

    alive = [node for node in ray.nodes() if node["Alive"]]
    hosts = Counter(node["NodeManagerHostname"] for node in alive)
    nodes = []
    for node in alive:
        host, resources = node["NodeManagerHostname"], node["Resources"]
        # Declared by hand, a type may be a label or a resource, and neither implies the other.
        kinds = (name.partition(":")[2] for name in resources if name.startswith("accelerator_type:"))
        kind = node.get("Labels", {}).get(_TYPE_LABEL) or next(kinds, None)
        nodes.append(
            Node(node["NodeID"], host if hosts[host] == 1 else f"{host}/{node['NodeID'][:8]}", resources, kind)
        )
    return nodes


def on_node(node_id: str) -> dict[str, Any]:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


class Cluster:
    def __init__(self, resources: Resources, *, can_grow: bool) -> None:
        self._resources = resources
        self._can_grow = can_grow
        self._nodes = live_nodes()
        self._demand: list[Any] = []
        self._demanded: tuple[Any, ...] = ()
        self.device = self._choose_device()
        self.resource = RESOURCE[self.device]

    def _choose_device(self) -> Device:
        if self._resources.device != "auto":
            return self._resources.device
        for device in ("gpu", "npu"):
            if any(node.resources.get(RESOURCE[device]) for node in self._nodes):
                return device
        if self._can_grow and (self._resources.devices_per_node or self._resources.accelerator_type):
            return "gpu"
        hint = " Set resources.device to wait for the autoscaler." if self._can_grow else ""
        log.info(f"no GPU or NPU was found, so engines run on the CPU.{hint}")
        return "cpu"

    def refresh(self) -> None:
        self._nodes = live_nodes()

    @property
    def all_nodes(self) -> list[Node]:
        return self._nodes

    @property
    def nodes(self) -> list[Node]:
        """Those that have the right devices."""
        wanted = self._resources.accelerator_type
        return [n for n in self._nodes if n.resources.get(self.resource) and wanted in (None, n.accelerator_type)]

    def available(self) -> dict[str, float]:
        from ray._private import state

        return {node: free.get(self.resource, 0.0) for node, free in state.available_resources_per_node().items()}

    def draining(self) -> set[str]:
        from ray._private import state

        return set(state.state.get_draining_nodes())

    def largest(self) -> int | None:
        """The most devices that one engine can get, or None if that is up to the autoscaler."""
        sizes = [int(node.resources[self.resource]) for node in self.nodes]
        if self._can_grow and self._resources.devices_per_node:
            sizes.append(self._resources.devices_per_node)
        return max(sizes, default=None if self._can_grow else 0)

    def shapes(self) -> str:
        return "; ".join(f"{count} x [{shape}]" for shape, count in Counter(n.shape() for n in self._nodes).items())

    def describe(self, devices: float) -> str:
        kind = self._resources.accelerator_type
        return f"{devices:g} {self.resource}{'s' * (devices != 1)}" + (f" of type {kind}" if kind else "")

    def options(self, devices: float) -> dict[str, Any]:
        if self.device == "npu":
            return {"num_cpus": 0, "resources": {"NPU": devices}}
        return {"num_cpus": 0, "num_gpus": devices} if self.device == "gpu" else {"num_cpus": devices}

    def demand(self, engines: list[float]) -> None:
        """Show the autoscaler these engines, as empty tasks that only a new node may run.

        Unlike `request_resources` they end with the driver, so a killed sweep does not hold a cluster at full size.
        """
        import ray

        wanted = (sorted(engines), sorted(node.id for node in self._nodes))
        if not self._can_grow or wanted == self._demanded:
            return
        for task in self._demand:
            ray.cancel(task)
        self._demanded = wanted
        selector = {"ray.io/node-id": f"!in({','.join(wanted[1])})"}
        if self._resources.accelerator_type:
            selector[_TYPE_LABEL] = self._resources.accelerator_type
        nothing = ray.remote(max_retries=0)(_nothing)
        self._demand = [nothing.options(label_selector=selector, **self.options(size)).remote() for size in engines]

    def identify(self, settings: Settings) -> Identity:
        """Ask the nodes that would run this engine, since the driver may have neither the weights nor the backend."""
        import ray

        deadline = time.monotonic() + self._resources.placement_timeout_s
        while not self.nodes:
            if time.monotonic() > deadline:
                raise Missing(self.no_room(1))
            self.demand([1])
            time.sleep(1)
            self.refresh()
        self.demand([])
        errors = []
        for node in self.nodes[:5]:
            probe = ray.remote(num_cpus=0, max_retries=0)(_identify).options(**on_node(node.id))
            with contextlib.suppress(ray.exceptions.GetTimeoutError):
                try:
                    found = ray.get(probe.remote(settings, self.device), timeout=self._resources.start_timeout_s)
                except (ray.exceptions.RayTaskError, ray.exceptions.WorkerCrashedError) as error:
                    found = f"{str(error).strip().splitlines()[-1]}. Is raybench installed there?"
                except (ray.exceptions.NodeDiedError, ray.exceptions.TaskUnschedulableError):
                    continue
                if isinstance(found, Identity):
                    return found
                errors.append(f"on {node.name}: {found}")
        raise Missing(errors[0] if errors else "no node answered. Check the cluster with `raybench doctor`.")

    def no_room(self, devices: float) -> str:
        return (
            f"no node had room for an engine of {self.describe(devices)} within "
            f"{self._resources.placement_timeout_s:g} s (resources.placement_timeout_s). Nodes: {self.shapes()}."
        )


def _nothing() -> None:
    pass


def _identify(settings: Settings, device: Device) -> Identity | str:
    try:
        backend = backend_type(settings["backend"])()
        backend.check_device(device)
        return backend.identify(settings, download=True)
    except ConfigError as error:
        return str(error)
