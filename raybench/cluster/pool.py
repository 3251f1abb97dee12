"""All that a session knows of where engines run. `ray_pool.py` provides it on Ray, and the tests on threads."""

import copyreg
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from raybench.cluster.nodes import Nodes
from raybench.cluster.timing import Load, Measurement
from raybench.config.settings import Settings
from raybench.engines.protocol import Identity, Request, Seat, Stats
from raybench.records import Answer, Hide, Prompt


def _pickle_by_arguments(kind: Any) -> None:
    """Several times faster than a dataclass with slots pickles itself, and the driver does it for every sample."""
    values_of = attrgetter(*(each.name for each in fields(kind)))
    copyreg.pickle(kind, lambda value: (kind, values_of(value)))


_pickle_by_arguments(Hide)
_pickle_by_arguments(Prompt)
_pickle_by_arguments(Request)


@dataclass(frozen=True)
class EngineSpec:
    """All that an actor needs to start its engine."""

    settings: Settings
    identity: Identity
    seat: Seat


@dataclass
class Order:
    """What an actor is sent."""

    requests: list[Request] = field(default_factory=list)
    load: Load | None = None
    """A timed pass, in place of requests."""
    appetite: int = 0
    """The actor replies as soon as no more than this many requests are unanswered, so that it gets more in time."""


class Origin(NamedTuple):
    """Where an engine runs."""

    node: str
    device_ids: str | None
    device_model: str | None


@dataclass
class Report:
    """What an actor replies."""

    origin: Origin | None = None
    """None while the engine loads."""
    answers: list[Answer] = field(default_factory=list)
    measurement: Measurement | None = None
    steps: int = 0
    stats: Stats = field(default_factory=Stats)
    audit_s: float | None = None
    """How long the engine's audit took, once it is over. It comes once after a start, however much work follows."""
    versions: dict[str, str] = field(default_factory=dict)
    error: str | None = None
    """The engine is beyond use."""
    stuck_rule: str | None = None
    """The `accept_rule` that hangs, if that is the error."""
    would_recur: bool = False
    """The error is that of a start which cannot succeed on this node."""


class Lost(Exception):
    """An actor has died, alone or with its node."""

    def __init__(self, message: str, *, with_node: bool) -> None:
        super().__init__(message)
        self.with_node = with_node


class Actor(Protocol):
    """The driver's handle on one engine. It has at most one order open."""

    def send(self, order: Order) -> None: ...

    def report(self) -> Report:
        """The reply to the open order, once `Pool.wait` has named this actor. Raises `Lost`."""

    def has_process(self) -> bool:
        """Whether it has been given its devices, and no longer waits for them."""

    def stop(self, *, gently: bool) -> None:
        """With `gently`, the engine first gets a few seconds to close."""


class Pool(Protocol):
    nodes: Nodes
    """Known once connected."""
    is_remote: bool
    """Whether engines may run on other machines, whose weights and backends can differ from the driver's."""

    def connect(self, widest: int, *, is_rehearsal: bool) -> None:
        """Call once. `widest` is the most devices of one engine. A rehearsal may pretend to have devices."""

    def refresh(self) -> None:
        """Bring `nodes` up to date."""

    def identify(self, settings: Settings) -> Identity:
        """What would run where this engine would. Raises `Missing`."""

    def start(self, spec: EngineSpec, node_id: str) -> Actor: ...

    def wait(self, actors: Sequence[Actor], timeout_s: float) -> list[Actor]:
        """Those whose reply has come, as soon as there is one."""

    def demand(self, engines: list[float]) -> None:
        """Ask for nodes for engines of these sizes, in place of what was asked before."""

    def close(self) -> None: ...
