"""What a run ran on, what its engines cost, and what they found when they audited themselves."""

import contextlib
import dataclasses
import logging
import platform
import socket
from collections.abc import Hashable
from functools import cache
from importlib import metadata
from typing import Any

from raybench.cluster.nodes import Nodes
from raybench.engines.protocol import Audit, Stats
from raybench.planner.case import Case
from raybench.planner.engine_cost import EngineCost, kind_of, model_of
from raybench.runner.messages import Messages
from raybench.store import schema


@cache
def _driver_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("raybench", "ray", "lm-eval", "pyarrow"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


class Usage:
    def __init__(self, messages: Messages) -> None:
        self.engine_starts = 0
        self.device_s = 0.0
        self.versions: dict[str, str] = {}
        self.costs: dict[str, EngineCost] = {}
        """By `Case.engine_key`."""
        self._messages = messages
        self._started_at = schema.now()
        self._counts_work = True
        self._latest: dict[Hashable, tuple[str, Stats]] = {}

    def stop_counting_work(self) -> None:
        """What engines generate from now on is no sample, and stays out of the forwards and rows."""
        self._counts_work = False

    def cost_of(self, case: Case) -> EngineCost:
        """Where to count what this case's kind of engine costs."""
        cost = EngineCost(kind=kind_of(case), model=model_of(case))
        return self.costs.setdefault(case.engine_key, cost) if self._counts_work else cost

    def update(self, engine: Hashable, node: str, stats: Stats, cost: EngineCost) -> None:
        """An engine's counts are totals since its start, so its latest replace its earlier ones."""
        if not self._counts_work:
            return
        _, before = self._latest.get(engine, (node, Stats()))
        cost.rows_asked += (stats.rows_asked or 0) - (before.rows_asked or 0)
        cost.rows_run += (stats.rows_run or 0) - (before.rows_run or 0)
        self._latest[engine] = node, stats
        if stats.audit is not None:
            self._tell_of(stats.audit, node)

    def _tell_of(self, audit: Audit, node: str) -> None:
        if audit.fallback:
            self._messages.once("fallback", f"an engine on {node} takes fewer shortcuts from now on: {audit.fallback}")
        if audit.rounding:
            message = (
                f"on {node}, {audit.rounding} of {audit.requests} audited requests got another answer with shared work "
                "than alone, at a decision that was within the dtype's rounding. Sharing goes on."
            )
            self._messages.once("rounding", message, logging.INFO)

    def _total(self, name: str) -> int | None:
        counts = [count for _, stats in self._latest.values() if (count := getattr(stats, name)) is not None]
        return sum(counts) if counts else None

    def as_record(self, nodes: Nodes | None) -> dict[str, Any]:
        audited = ((node, stats.audit) for node, stats in self._latest.values() if stats.audit)
        return {
            "started_at": self._started_at,
            "host": socket.gethostname(),
            "platform": platform.platform(),
            "device": nodes and nodes.device,
            "nodes": [{"name": node.name, "shape": node.shape()} for node in nodes.by_id.values()] if nodes else [],
            "engine_starts": self.engine_starts,
            "device_s": self.device_s,
            "forwards_run": self._total("forwards"),
            "rows_asked": self._total("rows_asked"),
            "rows_run": self._total("rows_run"),
            "audits": [{"node": node, **dataclasses.asdict(audit)} for node, audit in audited],
            "engine_costs": [dataclasses.asdict(cost) for cost in self.costs.values() if cost.samples],
            "versions": _driver_versions() | self.versions,
        }
