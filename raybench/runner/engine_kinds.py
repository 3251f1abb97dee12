"""The settings with which a kind of engine starts: fitted to the nodes, and lowered when it runs out of memory."""

import logging
import math
import uuid
from operator import attrgetter
from typing import Any

from raybench.cluster.nodes import Nodes
from raybench.cluster.pool import EngineSpec
from raybench.config import secrets
from raybench.config.settings import Settings
from raybench.engines.protocol import Seat
from raybench.errors import ConfigError
from raybench.planner.engine_cost import EngineCost
from raybench.runner.job import Job
from raybench.runner.messages import headline
from raybench.scheduling.backlog import Backlog, DocumentBacklog
from raybench.scheduling.workload import Workload

_MEMORY_ADVICE = (
    "Lower max_num_reqs, or give the KV cache less with gpu_memory_utilization or num_pages. "
    "If it is the KV cache that is full, give it more."
)
log = logging.getLogger(__name__)


def with_memory_advice(error: str) -> str:
    return f"{headline(error).rstrip('.')}. {_MEMORY_ADVICE}\n{error}"


class EngineKind:
    """For the jobs that have one `engine_key`. Raises `ConfigError` if no node could hold their engine."""

    def __init__(self, first: Job, nodes: Nodes, device_share: float, cost: EngineCost) -> None:
        self.jobs: dict[Job, None] = {}
        self.cost = cost
        self._first = first
        self._backend = backend = first.case.backend
        self._device = nodes.device
        self._fitted = _fitted(first, nodes)
        self._lowered: dict[str, Any] = {}
        settings = self._settings(first)
        devices = backend.devices(settings)
        is_sharing = not first.is_timed and backend.shared_documents(settings) > 0
        self.workload = Workload(
            # A device holds a whole number of shares.
            devices=1 / math.floor(1 / device_share + 1e-9) if devices == 1 else devices,
            capacity=backend.capacity(settings),
            max_engines=backend.max_engines(settings),
            prefetch=not first.is_timed,
            backlog=DocumentBacklog(attrgetter("text")) if is_sharing else Backlog(),
            shared_documents=backend.shared_documents(settings) if is_sharing else 0,
            exclusive=backend.service_address(settings),
        )

    def _settings(self, job: Job) -> Settings:
        return Settings(job.settings | self._fitted | self._lowered)

    def spec(self) -> EngineSpec:
        # The fault of a failed start may lie in a live field of the one job, so the next start takes another's.
        failures = self.workload.start_failures.total()
        job = list(self.jobs)[-failures % len(self.jobs)] if failures else self._first
        size = self.workload.devices
        seat = Seat(self._device, math.ceil(size), min(1.0, size), name=f"raybench-{uuid.uuid4().hex[:12]}")
        return EngineSpec(self._settings(job), job.identity, seat)

    def without_secrets(self, error: str) -> str:
        return secrets.scrub(error, {part for job in self.jobs for part in secrets.found_in(job.case.settings)})

    def shrink_below(self, spec: EngineSpec, error: str, *, had_started: bool) -> bool:
        """Whether engines will now start with smaller settings than this one, which ran out of memory."""
        if any(spec.settings[name] > value for name, value in self._lowered.items()):
            return True
        # A timed case measures the very settings that it was given.
        if self._first.is_timed:
            return False
        lower = self._backend.with_less_memory(spec.settings, error, had_started=had_started)
        if lower:
            changes = " and ".join(f"{name}={lower[name]:g} in place of {spec.settings[name]:g}" for name in lower)
            log.warning(f"engines of this kind now start with {changes}.")
            self._resize(self._lowered | lower)
        return bool(lower)

    def grow_back(self) -> None:
        """Call when a document or a case has been given up. It may be what the engines were shrunk for."""
        if self._lowered and self.workload.units_done:
            self._resize({})

    def _resize(self, lowered: dict[str, Any]) -> None:
        self._lowered = lowered
        settings = self._settings(self._first)
        self.workload.capacity = self._backend.capacity(settings)
        if self.workload.shared_documents:
            self.workload.shared_documents = self._backend.shared_documents(settings)


def _fitted(job: Job, nodes: Nodes) -> dict[str, int]:
    """The settings that must change for the engine to fit on one node."""
    settings, largest = job.settings, nodes.largest()
    devices = job.case.backend.devices(settings)
    if largest is None or devices <= largest:
        return {}
    changes = {"data_parallel_size": max(1, largest // settings["tensor_parallel_size"])}
    if job.is_timed or job.case.backend.devices(Settings(settings, **changes)) > largest:
        raise ConfigError(
            f"case {job.case.case_id} needs {nodes.describe(devices)} on one node, and the nodes are: "
            f"{nodes.shapes()}. Lower tensor_parallel_size or data_parallel_size, or change "
            "resources.device. If the autoscaler can add larger nodes, say so in resources.devices_per_node."
        )
    log.info(
        f"data_parallel_size {settings['data_parallel_size']} is wider than a node, so engines of "
        f"data_parallel_size {changes['data_parallel_size']} share the documents."
    )
    return changes
