"""What a run's engines cost, and what they found when they audited themselves."""

import dataclasses
import logging
from collections.abc import Hashable
from typing import Any

from raybench.engines.protocol import Audit, Stats

log = logging.getLogger(__name__)


class Usage:
    def __init__(self) -> None:
        self.engine_starts = 0
        self.device_s = 0.0
        self.versions: dict[str, str] = {}
        self._latest: dict[Hashable, tuple[str, Stats]] = {}
        self._told_of_fallback = self._told_of_rounding = False

    def update(self, engine: Hashable, node: str, stats: Stats) -> None:
        """An engine's counts are totals since its start, so its latest replace its earlier ones."""
        self._latest[engine] = node, stats
        if stats.audit is not None:
            self._tell_of(stats.audit, node)

    def _tell_of(self, audit: Audit, node: str) -> None:
        if audit.fallback and not self._told_of_fallback:
            self._told_of_fallback = True
            log.warning(f"an engine on {node} has stopped sharing work between cases: {audit.fallback}")
        if audit.rounding and not self._told_of_rounding:
            self._told_of_rounding = True
            log.info(
                f"on {node}, {audit.rounding} of {audit.requests} audited requests got another answer with shared work "
                "than alone, at a decision that was within the dtype's rounding. Sharing goes on."
            )

    def _total(self, name: str) -> int | None:
        counts = [count for _, stats in self._latest.values() if (count := getattr(stats, name)) is not None]
        return sum(counts) if counts else None

    def as_record(self) -> dict[str, Any]:
        audited = ((node, stats.audit) for node, stats in self._latest.values() if stats.audit)
        return {
            "engine_starts": self.engine_starts,
            "device_s": self.device_s,
            "forwards_run": self._total("forwards"),
            "rows_asked": self._total("rows_asked"),
            "rows_run": self._total("rows_run"),
            "audits": [{"node": node, **dataclasses.asdict(audit)} for node, audit in audited],
            "versions": self.versions,
        }
