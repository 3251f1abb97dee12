"""The nodes of a cluster, as far as they matter for placing engines. Plain data, with no call to Ray."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from raybench.config.schema import Resources
from raybench.engines.protocol import Device

RESOURCE: dict[str, str] = {"cpu": "CPU", "gpu": "GPU", "npu": "NPU"}
"""Ray's name for each kind of device."""


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    resources: dict[str, float]
    accelerator_type: str | None = None
    free: dict[str, float] = field(default_factory=dict)
    """The resources that no job holds."""
    is_draining: bool = False

    @property
    def has_accelerators(self) -> bool:
        return bool(self.resources.get("GPU") or self.resources.get("NPU"))

    def shape(self) -> str:
        counts = [f"{self.resources[name]:g} {name}" for name in ("GPU", "NPU", "CPU") if self.resources.get(name)]
        return (", ".join(counts) or "nothing") + (f" ({self.accelerator_type})" if self.accelerator_type else "")


def choose_device(resources: Resources, nodes: Sequence[Node], *, can_grow: bool = False) -> Device:
    if resources.device != "auto":
        return resources.device
    for device in ("gpu", "npu"):
        if any(node.resources.get(RESOURCE[device]) for node in nodes):
            return device
    return "gpu" if can_grow and (resources.devices_per_node or resources.accelerator_type) else "cpu"


class Nodes:
    """The live nodes, seen by a sweep that asks for `resources`. With `can_grow`, an autoscaler may add more."""

    def __init__(self, nodes: Sequence[Node], resources: Resources, *, can_grow: bool) -> None:
        self.device = choose_device(resources, nodes, can_grow=can_grow)
        self.resource = RESOURCE[self.device]
        self._resources = resources
        self._can_grow = can_grow
        self.update(nodes)

    def update(self, nodes: Sequence[Node]) -> None:
        self.by_id = {node.id: node for node in nodes}

    @property
    def suitable(self) -> list[Node]:
        """Those that have the right devices."""
        wanted = self._resources.accelerator_type
        return [
            n for n in self.by_id.values() if n.resources.get(self.resource) and wanted in (None, n.accelerator_type)
        ]

    def name_of(self, node_id: str) -> str:
        return self.by_id[node_id].name if node_id in self.by_id else node_id[:8]

    def largest(self) -> int | None:
        """The most devices that one engine can get, or None if that is up to the autoscaler."""
        sizes = [int(node.resources[self.resource]) for node in self.suitable]
        if self._can_grow and self._resources.devices_per_node:
            sizes.append(self._resources.devices_per_node)
        return max(sizes, default=None if self._can_grow else 0)

    def shapes(self) -> str:
        counts = Counter(node.shape() for node in self.by_id.values())
        return "; ".join(f"{count} x [{shape}]" for shape, count in counts.items())

    def describe(self, devices: float) -> str:
        kind = self._resources.accelerator_type
        return f"{devices:g} {self.resource}{'' if devices == 1 else 's'}" + (f" of type {kind}" if kind else "")

    def no_room(self, devices: float) -> str:
        return (
            f"no node had room for an engine of {self.describe(devices)} within "
            f"{self._resources.placement_timeout_s:g} s (resources.placement_timeout_s). Nodes: {self.shapes()}."
        )
