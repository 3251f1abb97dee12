"""The driver's handle on one engine actor."""

import time
from functools import cache
from typing import Any

from raybench.engines.protocol import Request
from raybench.records import Prompt
from raybench.runner.host import Charter, Host, Origin, Report
from raybench.runner.timing import Load
from raybench.scheduling.backlog import Unit
from raybench.scheduling.scheduler import Slot

_WAIT_S = 0.5
"""The longest that a finished sample stays in its actor."""


class Lost(Exception):
    def __init__(self, message: str, *, with_node: bool) -> None:
        super().__init__(message)
        self.with_node = with_node


@cache
def _actor_class() -> Any:
    import ray

    return ray.remote(max_restarts=0, enable_task_events=False)(Host)


class Actor:
    def __init__(self, slot: Slot, charter: Charter, options: dict[str, Any]) -> None:
        self.slot = slot
        self.handle = _actor_class().options(**options).remote(charter)
        self.call: Any = None
        self.requests: list[Request] = []
        self.load: Load | None = None
        self.units: dict[int, Unit] = {}
        self.timed_prompts: dict[int, Prompt] = {}
        self.origin: Origin | None = None
        self.has_replied = False
        self.created_at = self.progress_at = time.monotonic()
        self._steps = 0

    def exchange(self) -> None:
        self.call = self.handle.exchange.remote(self.requests, self.load, self.slot.group.appetite, _WAIT_S)
        self.requests, self.load = [], None

    def report(self) -> Report:
        """The reply to the finished call."""
        import ray
        from ray import exceptions

        call, self.call = self.call, None
        try:
            report: Report = ray.get(call)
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
        if report.steps != self._steps or not self.has_replied:
            self._steps, self.progress_at = report.steps, time.monotonic()
        self.has_replied = True
        return report

    def kill(self) -> None:
        import ray

        ray.kill(self.handle)
