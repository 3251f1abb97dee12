"""Which engines to start where, and what to give them. Plain logic: events in, actions out."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from raybench.scheduling.backlog import Backlog, DocumentBacklog, Unit, Work
from raybench.scheduling.retries import Retries

_START_ATTEMPTS = 3
"""For one group on one node. Also the number of nodes on which a group that has never started is tried."""
_UNITS_PER_BLIND_START = 32
_REPLAN_S = 1.0
_SLACK = 1e-6


@dataclass(eq=False)
class Group:
    """Work that runs on one kind of engine."""

    devices: float
    capacity: int
    """The units that keep one engine busy."""
    max_engines: int | None = None
    prefetch: bool = True
    """Whether the next units wait at the engine. Without it an engine holds one unit at a time."""
    backlog: Backlog = field(default_factory=Backlog)
    shared_documents: int = 0
    """With a `DocumentBacklog`: how many documents, each with all its jobs, keep one engine busy."""
    engines: set["Slot"] = field(default_factory=set)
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
class Slot:
    """One engine, from the decision to start it until it ends."""

    group: Group
    node: str
    since: float
    ready: bool = False
    isolated: bool = False
    in_flight: dict[Unit, None] = field(default_factory=dict)


class Start(NamedTuple):
    slot: Slot


class Send(NamedTuple):
    slot: Slot
    units: list[Unit]


class Stop(NamedTuple):
    slot: Slot


class GiveUp(NamedTuple):
    units: list[Unit]
    error: str


class Fail(NamedTuple):
    jobs: list[Hashable]
    error: str


class SetAside(NamedTuple):
    node: str
    error: str


Action = Start | Send | Stop | GiveUp | Fail | SetAside


class Scheduler:
    def __init__(self, *, engines: int | None = None, max_retries: int = 3) -> None:
        self.keep_warm = False
        """More work may come, so an idle engine stops only to make room."""
        self.slots: set[Slot] = set()
        self._wanted_engines = engines
        self._retries = Retries(max_retries)
        self._groups: dict[Group, None] = {}
        self._nodes: dict[str, float] = {}
        self._used: dict[str, float] = {}
        self._proven: set[str] = set()
        self._set_aside: set[str] = set()
        self._failed: set[Hashable] = set()
        self._hungry: dict[Slot, None] = {}
        self._actions: list[Action] = []
        self._plan_at = -math.inf

    @property
    def busy(self) -> bool:
        return bool(self._actions) or any(group.backlog.size or group.in_flight for group in self._groups)

    def add(self, group: Group, work: Work) -> None:
        self._groups[group] = None
        group.backlog.add([entry for entry in work if entry[0] not in self._failed])
        self._changed(group)

    def set_nodes(self, devices: dict[str, float]) -> None:
        """The devices on which engines may start. Engines on a node that is left out run on."""
        if devices != self._nodes:
            self._nodes = dict(devices)
            self._plan_at = -math.inf

    def started(self, slot: Slot, now: float) -> None:
        slot.group.load_s = now - slot.since
        slot.group.start_failures.pop(slot.node, None)
        slot.ready = True
        self._proven.add(slot.node)
        self._hungry[slot] = None

    def finished(self, slot: Slot, units: list[Unit], now: float) -> None:
        group = slot.group
        for unit in units:
            del slot.in_flight[unit]
        group.in_flight -= len(units)
        group.units_done += len(units)
        group.busy_s += now - slot.since
        slot.since = now
        self._retries.succeeded(units)
        self._hungry[slot] = None

    def lost(self, slot: Slot, error: str, *, preempted: bool = False) -> None:
        """The engine failed to start, died or hung. With `preempted`, its node is to blame."""
        group = slot.group
        units = [unit for unit in slot.in_flight if unit[0] not in self._failed]
        self._remove(slot)
        if preempted:
            if spent := self._retries.excuse(units, group.backlog):
                self._actions.append(GiveUp(spent, error))
        elif not slot.ready:
            group.start_failures[slot.node] += 1
            group.start_error = error
        else:
            verdict = self._retries.blame(units, group.backlog)
            if verdict.job is not None:
                group.backlog.drop(verdict.job)
                self._fail([verdict.job], error)
            elif verdict.units:
                self._actions.append(GiveUp(verdict.units, error))
        self._changed(group)

    def abandon(self, error: str) -> None:
        """Fail all the work that waits."""
        for group in self._groups:
            self._fail(group.backlog.drop_all(), error)

    def decide(self, now: float) -> list[Action]:
        hungry, self._hungry = self._hungry, {}
        for slot in hungry:
            if slot in self.slots:
                self._feed(slot, now)
        if now >= self._plan_at:
            self._plan_at = now + _REPLAN_S
            self._judge_starts()
            self._place(now)
        actions, self._actions = self._actions, []
        return actions

    def unmet_demand(self, most: int) -> list[float]:
        """The devices of each further engine that would be worth starting, if there were room."""
        room = most if self._wanted_engines is None else min(most, self._wanted_engines - len(self.slots))
        extra = (
            group.devices
            for group in sorted(self._groups, key=lambda group: bool(group.engines))
            for _ in itertools.takewhile(lambda n, g=group: self._wants(g, n), itertools.count(len(group.engines)))  # type: ignore[misc]
        )
        return list(itertools.islice(extra, max(0, room)))

    def _changed(self, group: Group) -> None:
        self._hungry.update(dict.fromkeys(slot for slot in group.engines if slot.ready))
        self._plan_at = -math.inf

    def _fail(self, jobs: list[Hashable], error: str) -> None:
        if jobs:
            self._failed.update(jobs)
            self._actions.append(Fail(jobs, error))

    def _feed(self, slot: Slot, now: float) -> None:
        group, backlog, idle = slot.group, slot.group.backlog, not slot.in_flight
        if slot.isolated and not idle:
            return
        units = backlog.take_isolated() if idle else []
        slot.isolated = bool(units)
        units = units or self._take_fresh(slot)
        if not units and idle:
            units = backlog.take_isolated(last=True)
            slot.isolated = bool(units)
        if units:
            slot.since = now if idle else slot.since
            slot.in_flight.update(dict.fromkeys(units))
            group.in_flight += len(units)
            self._actions.append(Send(slot, units))
        elif idle:
            self._plan_at = -math.inf
            if not self.keep_warm:
                self._stop(slot)

    def _take_fresh(self, slot: Slot) -> list[Unit]:
        group, backlog = slot.group, slot.group.backlog
        # No more than a fair share, so that the engines of a group finish together.
        share = math.ceil((backlog.size + group.in_flight) / len(group.engines))
        room = min(2 * group.appetite if group.prefetch else 1, share) - len(slot.in_flight)
        if not isinstance(backlog, DocumentBacklog):
            return backlog.take(room, share=share if group.prefetch else 1)
        # Engines that still load count only at the outset, when they began together with this one.
        idle = (other for other in group.engines if not other.in_flight and (other.ready or not group.units_done))
        others_idle = sum(other is not slot for other in idle)
        return backlog.take_documents(room, is_idle=not slot.in_flight, others_idle=others_idle)

    def _stop(self, slot: Slot) -> None:
        self._remove(slot)
        self._actions.append(Stop(slot))

    def _remove(self, slot: Slot) -> None:
        self.slots.remove(slot)
        slot.group.engines.remove(slot)
        slot.group.in_flight -= len(slot.in_flight)
        self._used[slot.node] -= slot.group.devices

    def _judge_starts(self) -> None:
        """Tell a broken node from a broken case: only the first leaves the same engine starting elsewhere."""
        for group in self._groups:
            refusing = {node for node, count in group.start_failures.items() if count >= _START_ATTEMPTS}
            if not refusing:
                continue
            if group.load_s is not None:
                for node in sorted(refusing - self._proven - self._set_aside):
                    self._set_aside.add(node)
                    self._actions.append(SetAside(node, group.start_error))
            is_hopeless = group.load_s is None and len(refusing) >= _START_ATTEMPTS
            if not group.engines and (is_hopeless or not any(self._candidates(group))):
                self._fail(group.backlog.drop_all(), group.start_error)

    def _candidates(self, group: Group) -> Iterable[str]:
        return (
            node
            for node, devices in self._nodes.items()
            if devices + _SLACK >= group.devices
            and node not in self._set_aside
            and group.start_failures[node] < _START_ATTEMPTS
        )

    def _free(self, node: str) -> float:
        return self._nodes[node] - self._used.get(node, 0.0) + _SLACK

    def _wants(self, group: Group, engines: int) -> bool:
        """Whether one more engine than `engines` would repay its model load."""
        waiting = group.backlog.size
        if not waiting or engines >= (group.max_engines or math.inf):
            return False
        if not engines:
            return True
        if group.load_s is None and group.start_failures:
            return False  # one engine is enough to find out whether it can start at all
        if self._wanted_engines is not None or not group.prefetch:
            return waiting + group.in_flight > engines
        if not group.units_done or group.load_s is None:
            return waiting + group.in_flight > _UNITS_PER_BLIND_START * engines
        return group.time_left_s() * len(group.engines) / engines > 2 * group.load_s

    def _place(self, now: float) -> None:
        for slot in [slot for slot in self.slots if not slot.ready and not slot.group.backlog.size]:
            if not self.keep_warm:
                self._stop(slot)  # the others finished its work while it loaded
        paces = [group.busy_s / group.units_done for group in self._groups if group.units_done]
        unit_s = sum(paces) / len(paces) if paces else 1.0

        def rank(group: Group) -> tuple[float, ...]:
            # Every group gets a first engine, the largest first. Further ones go where the end is farthest.
            return (1, -group.time_left_s(unit_s)) if group.engines else (0, -group.devices)

        wanting = (group for group in self._groups if self._wants(group, len(group.engines)))
        queue = [(rank(group), order, group) for order, group in enumerate(wanting)]
        heapq.heapify(queue)
        roomy = {node for node in self._nodes if self._free(node) > 2 * _SLACK}
        reserved = False
        while queue and (roomy or self.keep_warm):
            _, order, group = heapq.heappop(queue)
            if not group.engines and self.keep_warm:
                roomy.update(self._make_room(group))
            if len(self.slots) >= (self._wanted_engines or math.inf):
                return
            nodes = [node for node in self._candidates(group) if node in roomy]
            fitting = [node for node in nodes if self._free(node) >= group.devices]
            if fitting:
                # A failed start moves to another node. Otherwise the tightest fit keeps whole nodes free.
                node = min(fitting, key=lambda node: (group.start_failures[node] > 0, self._free(node)))
                if group.load_s is None and len(group.start_failures) >= _START_ATTEMPTS + 2:
                    node = max(fitting, key=group.start_failures.__getitem__)
                self._start(group, node, now)
                if self._free(node) <= 2 * _SLACK:
                    roomy.remove(node)
                if self._wants(group, len(group.engines)):
                    heapq.heappush(queue, (rank(group), order, group))
            elif nodes and not group.engines and not reserved:
                # Smaller engines would take each device as it frees up, for ever. Hold one node until it has room.
                roomy.remove(max(nodes, key=self._free))
                reserved = True

    def _make_room(self, group: Group) -> list[str]:
        """Stop as few idle engines as let this group start. Returns the nodes that gained room."""
        idle = sorted((s for s in self.slots if s.ready and not s.in_flight and not s.group.backlog.size), key=_age)
        at_limit = len(self.slots) >= (self._wanted_engines or math.inf)
        if not at_limit and any(self._free(node) >= group.devices for node in self._candidates(group)):
            return []
        candidates = set(self._candidates(group))
        for node in dict.fromkeys(slot.node for slot in idle if slot.node in candidates):
            here = [slot for slot in idle if slot.node == node]
            if self._free(node) + sum(slot.group.devices for slot in here) >= group.devices:
                while at_limit or self._free(node) < group.devices:
                    self._stop(here.pop(0))
                    at_limit = False
                return [node]
        if at_limit and idle:
            self._stop(idle[0])
        return []

    def _start(self, group: Group, node: str, now: float) -> None:
        slot = Slot(group, node, now)
        self.slots.add(slot)
        group.engines.add(slot)
        self._used[node] = self._used.get(node, 0.0) + group.devices
        self._actions.append(Start(slot))


def _age(slot: Slot) -> float:
    return slot.since
