"""Where a run's engines live. An embedded Ray starts only once there is something to generate."""

import contextlib
import os
from collections.abc import Sequence
from typing import Self

from raybench.cluster import connection
from raybench.config.schema import Resources
from raybench.engines.protocol import Identity
from raybench.planner.case import Case
from raybench.runner.cluster import RESOURCE, Cluster
from raybench.runner.interrupts import Interrupts

_REHEARSAL_DEVICES = 8


class Site:
    def __init__(self, resources: Resources, address: str | None, interrupts: Interrupts) -> None:
        self.address = connection.cluster_address(address)
        self._resources = resources
        self._interrupts = interrupts
        self._stack = contextlib.ExitStack()
        self._cluster: Cluster | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._interrupts.deferred():
            self._stack.close()

    def identify(self, case: Case) -> Identity:
        if self.address is None or not case.backend.loads_weights:
            return case.backend.identify(case.settings, download=True)
        return self.cluster([case]).identify(case.settings)

    def cluster(self, cases: Sequence[Case]) -> Cluster:
        """Connect, if that has not happened. `cases` has one for each kind of engine that is about to run."""
        if self._cluster is None:
            if self.address is None:
                with self._interrupts.deferred():
                    self._stack.enter_context(connection.embedded(self._cpus(cases), self._logical_devices(cases)))
            else:
                self._stack.enter_context(connection.joined(self.address))
            self._interrupts.install()
            self._interrupts.check()
            self._cluster = Cluster(self._resources, can_grow=self.address is not None)
        if self.address is None:
            for backend in {case.backend for case in cases}:
                backend.check_device(self._cluster.device)
        return self._cluster

    def _cpus(self, cases: Sequence[Case]) -> int:
        """On the CPU a device is a core, and more can be asked for than the machine has."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        widest = max(case.backend.devices(case.settings) for case in cases)
        return max(cores, widest * (self._resources.engines or 1))

    def _logical_devices(self, cases: Sequence[Case]) -> dict[str, int]:
        resources = self._resources
        if resources.device in ("auto", "cpu") or any(case.backend.name != "simulated" for case in cases):
            return {}
        kind = {f"accelerator_type:{resources.accelerator_type}": 1} if resources.accelerator_type else {}
        return {RESOURCE[resources.device]: resources.devices_per_node or _REHEARSAL_DEVICES, **kind}
