"""What the scheduler knows of a kind of engine, and of each engine."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from raybench.scheduling.backlog import Backlog, DocumentBacklog, Unit


@dataclass(eq=False)
class Workload:
    """The work that runs on one kind of engine."""

    devices: float
    capacity: int
    """The units that keep one engine busy."""
    max_engines: int | None = None
    prefetch: bool = True
    """Whether the next units wait at the engine. Without it an engine holds one unit at a time."""
    backlog: Backlog = field(default_factory=Backlog)
    shared_documents: int = 0
    """With a `DocumentBacklog`: how many documents, each with all its jobs, keep one engine busy."""
    exclusive: Hashable | None = None
    """Something, such as a running server, that only one workload may use at a time."""
    engines: set["EngineState"] = field(default_factory=set)
    in_flight: int = 0
    units_done: int = 0
    busy_s: float = 0.0
    load_s: float | None = None
    start_failures: Counter[str] = field(default_factory=Counter)
    start_error: str = ""

    @property
    def appetite(self) -> int:
        """The units that keep one engine busy, given how many jobs its documents have."""
        widest = self.backlog.widest if isinstance(self.backlog, DocumentBacklog) else 0
        return max(self.capacity, self.shared_documents * widest)

    def time_left_s(self, unit_s: float = 1.0) -> float:
        """With the engines that it has. `unit_s` stands in until it has finished something."""
        pace = self.busy_s / self.units_done if self.units_done else unit_s
        return self.backlog.size * pace / max(1, len(self.engines))


@dataclass(eq=False)
class EngineState:
    """One engine, from the decision to start it until it ends."""

    workload: Workload
    node: str
    since: float
    """When it was started, became ready, last finished something, or was given work while idle."""
    ready: bool = False
    isolated: bool = False
    """Whether it runs suspects of a crash, and so gets nothing else meanwhile."""
    in_flight: dict[Unit, None] = field(default_factory=dict)

    @property
    def is_spare(self) -> bool:
        return self.ready and not self.in_flight and not self.workload.backlog.size
