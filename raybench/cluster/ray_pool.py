"""The pool of engine actors, on an embedded Ray or on a cluster."""

import contextlib
import logging
import math
import os
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

from raybench.cluster import connection, ray_private
from raybench.cluster.actor import EngineActor
from raybench.cluster.nodes import RESOURCE, Node, Nodes
from raybench.cluster.pool import EngineSpec, Lost, Order, Report
from raybench.config.schema import Resources
from raybench.config.settings import Settings
from raybench.engines import weights
from raybench.engines.protocol import Device, Identity
from raybench.engines.registry import backend_type
from raybench.errors import ConfigError, Missing

TYPE_LABEL = "ray.io/accelerator-type"
_CLOSE_S = 10.0
_REHEARSAL_DEVICES = 8
_MOST_PRETENDED_CORES = 256
log = logging.getLogger(__name__)


def live_nodes() -> list[Node]:
    import ray

    alive = [node for node in ray.nodes() if node["Alive"]]
    hosts = Counter(node["NodeManagerHostname"] for node in alive)
    free, draining = ray_private.free_resources(), ray_private.draining_nodes()
    nodes = []
    for node in alive:
        node_id, host, resources = node["NodeID"], node["NodeManagerHostname"], node["Resources"]
        # Declared by hand, a type may be a label or a resource, and neither implies the other.
        kinds = (name.partition(":")[2] for name in resources if name.startswith("accelerator_type:"))
        kind = node.get("Labels", {}).get(TYPE_LABEL) or next(kinds, None)
        name = host if hosts[host] == 1 else f"{host}/{node_id[:8]}"
        nodes.append(Node(node_id, name, resources, kind, free.get(node_id, {}), is_draining=node_id in draining))
    return nodes


def _reserved_by_groups(resource: str) -> dict[str, float]:
    """By node, how much of a resource placement groups hold."""
    import ray

    reserved: dict[str, float] = defaultdict(float)
    for group in ray.util.placement_group_table().values():
        if group["state"] == "CREATED":
            for index, node_id in group["bundles_to_node_id"].items():
                reserved[node_id] += group["bundles"][index].get(resource, 0.0)
    return reserved


def on_node(node_id: str) -> dict[str, Any]:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


@cache
def _actor_class() -> Any:
    import ray

    return ray.remote(max_restarts=0, enable_task_events=False)(EngineActor)


class RayActor:
    def __init__(self, handle: Any, closing: list[tuple[float, "RayActor"]]) -> None:
        self.handle = handle
        self.call: Any = None
        self._closing = closing

    def send(self, order: Order) -> None:
        self.call = self.handle.exchange.remote(order)

    def report(self) -> Report:
        import ray
        from ray import exceptions

        try:
            report: Report = ray.get(self.call)
        except exceptions.RayError as error:
            text = str(error)
            with_node = (
                isinstance(error, exceptions.ActorUnavailableError | exceptions.ActorUnschedulableError)
                or getattr(error, "preempted", False)
                or "node has died" in text
                or "node was" in text
            )
            what = "was lost with its node" if with_node else "died"
            raise Lost(f"the engine's process {what}.\n{type(error).__name__}: {text}", with_node=with_node) from None
        return report

    def has_process(self) -> bool:
        return ray_private.has_process(self.handle)

    def stop(self, *, gently: bool) -> None:
        import ray

        if gently:
            self.call = self.handle.close.remote()
            # The actor ends as soon as its engine has closed, which frees the devices for the next one.
            self.handle.__ray_terminate__.remote()
            self._closing.append((time.monotonic() + _CLOSE_S, self))
        else:
            ray.kill(self.handle)


class RayPool:
    """Nothing starts before `connect`, so a run with nothing to generate needs no Ray."""

    nodes: Nodes

    def __init__(self, resources: Resources, address: str | None) -> None:
        self._address = connection.cluster_address(address)
        self.is_remote = self._address is not None
        self._resources = resources
        self._stack = contextlib.ExitStack()
        self._closing: list[tuple[float, RayActor]] = []
        self._demand: list[Any] = []
        self._demanded: tuple[Any, ...] = ()

    def connect(self, widest: int, *, is_rehearsal: bool) -> None:
        if self._address is None:
            pretended = self._pretended_devices() if is_rehearsal else {}
            self._stack.enter_context(connection.embedded(self._cores(widest), pretended))
        else:
            self._stack.enter_context(connection.joined(self._address))
        self.nodes = Nodes(live_nodes(), self._resources, can_grow=self.is_remote)
        self._widest = widest * self._resources.device_share
        self._check_room_beside_trials()
        self._stack.callback(self._end_work)
        if self._resources.device == "auto" and self.nodes.device == "cpu":
            hint = " Set resources.device to wait for the autoscaler." if self.is_remote else ""
            log.info(f"no GPU or NPU was found, so engines run on the CPU.{hint}")

    def _check_room_beside_trials(self) -> None:
        """Trials keep their devices while they wait for engines, so engines that need those would never start."""
        import ray

        if ray.util.get_current_placement_group() is None:
            return
        resource, reserved = self.nodes.resource, _reserved_by_groups(self.nodes.resource)
        rooms = [node.resources[resource] - reserved[node.id] for node in self.nodes.suitable]
        if rooms and max(rooms) < self._widest <= (self.nodes.largest() or 0):
            raise ConfigError(
                f"raybench runs inside a Ray Tune trial or another placement group, and such groups have reserved "
                f"the {resource}s that its engines need. Call it from the driver: raybench.search(sweep, space=..., "
                "sampler=...) takes Tune's spaces and searchers, and keeps models loaded. Or leave room for engines: "
                "give trials no GPU, and lower max_concurrent_trials."
            )

    def _cores(self, widest: int) -> int:
        """On the CPU a device is a core, and more can be asked for than the machine has."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return max(cores, min(_MOST_PRETENDED_CORES, widest * (self._resources.engines or 1)))

    def _pretended_devices(self) -> dict[str, int]:
        resources = self._resources
        if resources.device in ("auto", "cpu"):
            return {}
        kind = {f"accelerator_type:{resources.accelerator_type}": 1} if resources.accelerator_type else {}
        return {RESOURCE[resources.device]: resources.devices_per_node or _REHEARSAL_DEVICES, **kind}

    def refresh(self) -> None:
        self.nodes.update(live_nodes())
        self._check_room_beside_trials()
        while self._closing and self._closing[0][0] < time.monotonic():
            self._closing.pop(0)[1].stop(gently=False)

    def _options(self, devices: float) -> dict[str, Any]:
        devices = math.floor(devices * 10_000) / 10_000  # Ray's precision
        if self.nodes.device == "npu":
            return {"num_cpus": 0, "resources": {"NPU": devices}}
        return {"num_cpus": 0, "num_gpus": devices} if self.nodes.device == "gpu" else {"num_cpus": devices}

    def start(self, spec: EngineSpec, node_id: str) -> RayActor:
        # An actor that asks Ray for no devices would otherwise see all of its node's.
        hide = spec.seat.device == "cpu" and self.nodes.by_id[node_id].has_accelerators
        options = self._options(spec.seat.devices * spec.seat.share) | on_node(node_id)
        return RayActor(_actor_class().options(**options).remote(spec, hide_devices=hide), self._closing)

    def wait(self, actors: Sequence[Any], timeout_s: float) -> list[Any]:
        import ray

        calls = {actor.call: actor for actor in actors}
        if not ray.wait(list(calls), timeout=timeout_s)[0]:
            return []
        return [calls[call] for call in ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]]

    def demand(self, engines: list[float]) -> None:
        """Show the autoscaler these engines, as empty tasks that only a new node may run.

        Unlike `request_resources` they end with the driver, so a killed sweep does not hold a cluster at full size.
        """
        import ray

        wanted = (sorted(engines), sorted(self.nodes.by_id))
        if not self.is_remote or wanted == self._demanded:
            return
        for task in self._demand:
            ray.cancel(task)
        self._demanded = wanted
        selector = {"ray.io/node-id": f"!in({','.join(wanted[1])})"}
        if self._resources.accelerator_type:
            selector[TYPE_LABEL] = self._resources.accelerator_type
        nothing = ray.remote(max_retries=0, scheduling_strategy="DEFAULT")(_nothing)  # outside a caller's group
        self._demand = [nothing.options(label_selector=selector, **self._options(size)).remote() for size in engines]

    def identify(self, settings: Settings) -> Identity:
        import ray

        deadline = time.monotonic() + self._resources.placement_timeout_s
        while not self.nodes.suitable:
            if time.monotonic() > deadline:
                raise Missing(self.nodes.no_room(1))
            self.demand([1])
            time.sleep(1)
            self.refresh()
        self.demand([])
        errors = []
        for node in self.nodes.suitable[:5]:
            probe = ray.remote(num_cpus=0, max_retries=0)(_identify).options(**on_node(node.id))
            with contextlib.suppress(ray.exceptions.GetTimeoutError):
                try:
                    found = ray.get(probe.remote(settings, self.nodes.device), timeout=self._resources.start_timeout_s)
                except (ray.exceptions.RayTaskError, ray.exceptions.WorkerCrashedError) as error:
                    found = f"{str(error).strip().splitlines()[-1]}. Is raybench installed there?"
                except (ray.exceptions.NodeDiedError, ray.exceptions.TaskUnschedulableError):
                    continue
                if isinstance(found, Identity):
                    return found
                errors.append(f"on {node.name}: {found}")
        raise Missing(errors[0] if errors else "no node answered. Check the cluster with `raybench doctor`.")

    def _end_work(self) -> None:
        import ray

        self.demand([])
        if calls := [actor.call for _, actor in self._closing]:
            ray.wait(calls, num_returns=len(calls), timeout=_CLOSE_S / 2)
        while self._closing:
            self._closing.pop()[1].stop(gently=False)

    def close(self) -> None:
        self._stack.close()


def _nothing() -> None:
    pass


def _identify(settings: Settings, device: Device) -> Identity | str:
    try:
        backend = backend_type(settings["backend"])()
        backend.check_device(device)
        return weights.identify(backend, settings, download=True)
    except ConfigError as error:
        return str(error)
