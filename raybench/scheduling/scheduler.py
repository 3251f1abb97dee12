"""Which engines to start where, and what to give them. Plain logic: events in, actions out."""

import heapq
import math
from collections.abc import Hashable, Iterable, Iterator
from operator import attrgetter

from raybench.scheduling.actions import Action, Fail, GiveUp, Send, SetAside, Start, Stop
from raybench.scheduling.backlog import DocumentBacklog, Unit, Work
from raybench.scheduling.retries import Retries
from raybench.scheduling.workload import EngineState, Workload

_START_ATTEMPTS = 3
"""For one workload on one node. Also the number of nodes on which a workload that has never started is tried."""
_UNITS_PER_BLIND_START = 32
"""Until a workload's pace is known, it gets one engine for each this many units."""
_REPLAN_S = 1.0
_SLACK = 1e-6


class Scheduler:
    def __init__(self, *, engines: int | None = None, max_retries: int = 3) -> None:
        self.keep_warm = False
        """More work may come, so an idle engine stops only to make room."""
        self.is_thrifty = False
        """With `keep_warm`, an idle engine stays only for as long as it would take to load it again."""
        self.engines: set[EngineState] = set()
        self._wanted_engines = engines
        self._retries = Retries(max_retries)
        self._workloads: dict[Workload, None] = {}
        self._nodes: dict[str, float] = {}
        self._used: dict[str, float] = {}
        self._users: dict[Hashable, Workload] = {}
        """For each `Workload.exclusive`, the workload that used it last."""
        self._proven: set[str] = set()
        """The nodes on which an engine has started."""
        self._set_aside: set[str] = set()
        self._failed: set[Hashable] = set()
        self._hungry: dict[EngineState, None] = {}
        self._actions: list[Action] = []
        self._plan_at = -math.inf
        self._is_winding_down = False

    @property
    def busy(self) -> bool:
        return bool(self._actions) or any(workload.backlog.size or workload.in_flight for workload in self._workloads)

    @property
    def has_backlog(self) -> bool:
        return any(workload.backlog.size for workload in self._workloads)

    def add(self, workload: Workload, work: Work) -> None:
        self._workloads[workload] = None
        workload.backlog.add([entry for entry in work if entry[0] not in self._failed])
        self._changed(workload)

    def set_nodes(self, devices: dict[str, float]) -> None:
        """The devices on which engines may start. Engines on a node that is left out run on."""
        if devices != self._nodes:
            self._nodes = dict(devices)
            self._plan_at = -math.inf

    def started(self, engine: EngineState, now: float) -> None:
        engine.workload.load_s = now - engine.since
        engine.workload.start_failures.pop(engine.node, None)
        engine.ready = True
        engine.since = now
        self._proven.add(engine.node)
        self._hungry[engine] = None

    def finished(self, engine: EngineState, units: list[Unit], now: float) -> None:
        workload = engine.workload
        for unit in units:
            del engine.in_flight[unit]
        workload.in_flight -= len(units)
        workload.units_done += len(units)
        workload.busy_s += now - engine.since
        engine.since = now
        self._retries.succeeded(units)
        self._hungry[engine] = None

    def lost(self, engine: EngineState, error: str, *, excused: bool = False, would_recur: bool = False) -> None:
        """The engine failed to start, died or hung.

        With `excused`, the work is not to blame. With `would_recur`, the very same attempt is not worth repeating.
        """
        workload = engine.workload
        units = [unit for unit in engine.in_flight if unit[0] not in self._failed]
        self._remove(engine)
        if excused:
            if spent := self._retries.excuse(units, workload.backlog):
                self._actions.append(GiveUp(spent, error))
        elif not engine.ready:
            workload.start_failures[engine.node] += _START_ATTEMPTS if would_recur else 1
            workload.start_error = error
        else:
            blame = self._retries.blame(units, workload.backlog, would_recur=would_recur)
            if blame.job is not None:
                self.fail(workload, [blame.job], error)
            elif blame.units:
                self._actions.append(GiveUp(blame.units, error))
        self._changed(workload)

    def fail(self, workload: Workload, jobs: Iterable[Hashable], error: str) -> None:
        """Give up these jobs, with all that they have waiting."""
        failing = [job for job in jobs if job not in self._failed]
        for job in failing:
            workload.backlog.drop(job)
        self._fail(failing, error)
        self._changed(workload)

    def abandon(self, error: str) -> None:
        """Fail all the work that waits."""
        for workload in self._workloads:
            self._fail(workload.backlog.drop_all(), error)

    def wind_down(self) -> None:
        """Hand out nothing more. What is in flight finishes, and the rest is left undone without failing."""
        self._is_winding_down = True
        for workload in self._workloads:
            workload.backlog.drop_all()
            self._changed(workload)

    def decide(self, now: float) -> list[Action]:
        if self._is_winding_down:
            for workload in self._workloads:
                workload.backlog.drop_all()  # what a lost engine has put back
        hungry, self._hungry = self._hungry, {}
        for engine in hungry:
            if engine in self.engines:
                self._feed(engine, now)
        if now >= self._plan_at:
            self._plan_at = now + _REPLAN_S
            self._judge_starts()
            self._stop_the_needless(now)
            self._place(now)
        actions, self._actions = self._actions, []
        return actions

    def unmet_demand(self, most: int) -> list[float]:
        """The devices of each further engine that would be worth starting, if there were room."""
        room = most if self._wanted_engines is None else min(most, self._wanted_engines - len(self.engines))
        demand: list[float] = []
        for workload in sorted(self._workloads, key=lambda workload: bool(workload.engines)):
            engines = len(workload.engines)
            while len(demand) < room and self._wants(workload, engines) and not self._rivals(workload):
                demand.append(workload.devices)
                engines += 1
        return demand

    def _rivals(self, workload: Workload) -> list[EngineState]:
        """The engines of another workload that use what this one needs for itself."""
        user = self._users.get(workload.exclusive, workload)
        return [] if user is workload else list(user.engines)

    def _changed(self, workload: Workload) -> None:
        self._hungry.update(dict.fromkeys(engine for engine in workload.engines if engine.ready))
        self._plan_at = -math.inf

    def _fail(self, jobs: list[Hashable], error: str) -> None:
        if jobs:
            self._failed.update(jobs)
            self._actions.append(Fail(jobs, error))

    def _feed(self, engine: EngineState, now: float) -> None:
        workload, backlog, idle = engine.workload, engine.workload.backlog, not engine.in_flight
        if engine.isolated and not idle:
            return
        units = backlog.take_isolated() if idle else []
        engine.isolated = bool(units)
        units = units or self._take_fresh(engine)
        if not units and idle:
            units = backlog.take_isolated(last=True)
            engine.isolated = bool(units)
        if units:
            engine.since = now if idle else engine.since
            engine.in_flight.update(dict.fromkeys(units))
            workload.in_flight += len(units)
            self._actions.append(Send(engine, units))
        elif idle:
            self._plan_at = -math.inf
            if not self.keep_warm:
                self._stop(engine)

    def _take_fresh(self, engine: EngineState) -> list[Unit]:
        workload, backlog = engine.workload, engine.workload.backlog
        # No more than a fair share, so that the engines of a workload finish together.
        share = math.ceil((backlog.size + workload.in_flight) / len(workload.engines))
        room = min(2 * workload.appetite if workload.prefetch else 1, share) - len(engine.in_flight)
        if not isinstance(backlog, DocumentBacklog):
            return backlog.take(room)
        # Engines that still load count only at the outset, when they began together with this one.
        idle = (other for other in workload.engines if not other.in_flight and (other.ready or not workload.units_done))
        others_idle = sum(other is not engine for other in idle)
        return backlog.take_documents(room, is_idle=not engine.in_flight, others_idle=others_idle)

    def _stop(self, engine: EngineState) -> None:
        self._remove(engine)
        self._actions.append(Stop(engine))

    def _stop_the_needless(self, now: float) -> None:
        for engine in list(self.engines):
            workload = engine.workload
            if self.is_thrifty and engine.is_spare and now - engine.since > max(_REPLAN_S, workload.load_s or 0):
                self._stop(engine)
        for engine in list(self.engines):
            if not (self.keep_warm or engine.ready or engine.workload.backlog.size):
                self._stop(engine)  # the others finished its work while it loaded

    def _remove(self, engine: EngineState) -> None:
        self.engines.remove(engine)
        engine.workload.engines.remove(engine)
        engine.workload.in_flight -= len(engine.in_flight)
        self._used[engine.node] -= engine.workload.devices

    def _judge_starts(self) -> None:
        """Tell a broken node from a broken case: only the first leaves the same engine starting elsewhere."""
        for workload in self._workloads:
            refusing = {node for node, count in workload.start_failures.items() if count >= _START_ATTEMPTS}
            if not refusing:
                continue
            if workload.load_s is not None:
                for node in sorted(refusing - self._proven - self._set_aside):
                    self._set_aside.add(node)
                    self._actions.append(SetAside(node, workload.start_error))
            is_hopeless = workload.load_s is None and len(refusing) >= _START_ATTEMPTS
            if not workload.engines and (is_hopeless or not any(self._candidates(workload))):
                self._fail(workload.backlog.drop_all(), workload.start_error)

    def _candidates(self, workload: Workload) -> Iterable[str]:
        return (
            node
            for node, devices in self._nodes.items()
            if devices + _SLACK >= workload.devices
            and node not in self._set_aside
            and workload.start_failures[node] < _START_ATTEMPTS
        )

    def _free(self, node: str) -> float:
        return self._nodes[node] - self._used.get(node, 0.0) + _SLACK

    def _is_at_limit(self) -> bool:
        return len(self.engines) >= (self._wanted_engines or math.inf)

    def _wants(self, workload: Workload, engines: int) -> bool:
        """Whether one more engine than `engines` would repay its model load."""
        waiting = workload.backlog.size
        if not waiting or engines >= (workload.max_engines or math.inf):
            return False
        if not engines:
            return True
        if workload.load_s is None and workload.start_failures:
            return False  # one engine is enough to find out whether it can start at all
        if self._wanted_engines is not None or not workload.prefetch:
            return waiting + workload.in_flight > engines
        if not workload.units_done or workload.load_s is None:
            return waiting + workload.in_flight > _UNITS_PER_BLIND_START * engines
        return workload.time_left_s() * len(workload.engines) / engines > 2 * workload.load_s

    def _place(self, now: float) -> None:
        roomy = {node for node in self._nodes if self._free(node) > 2 * _SLACK}
        has_reserved = False
        for workload in self._by_need():
            if not (roomy or self.keep_warm):
                return
            rivals = self._rivals(workload)
            if not all(engine.is_spare for engine in rivals):
                continue
            for engine in rivals:
                self._stop(engine)
                roomy.update(self._nodes.keys() & {engine.node})
            if not workload.engines and self.keep_warm:
                roomy.update(self._make_room(workload))
            if self._is_at_limit():
                return
            nodes = [node for node in self._candidates(workload) if node in roomy]
            if (node := self._best_node(workload, nodes)) is not None:
                self._start(workload, node, now)
                if self._free(node) <= 2 * _SLACK:
                    roomy.remove(node)
            elif nodes and not workload.engines and not has_reserved:
                # Smaller engines would take each device as it frees up, for ever. Hold one node until it has room.
                roomy.remove(max(nodes, key=self._free))
                has_reserved = True

    def _by_need(self) -> Iterator[Workload]:
        """The workloads that want an engine. One that is given an engine comes up again if it wants another."""
        paces = [workload.busy_s / workload.units_done for workload in self._workloads if workload.units_done]
        unit_s = sum(paces) / len(paces) if paces else 1.0

        def rank(workload: Workload) -> tuple[float, ...]:
            # Every workload gets a first engine, the largest first. Further ones go where the end is farthest.
            return (1, -workload.time_left_s(unit_s)) if workload.engines else (0, -workload.devices)

        wanting = (workload for workload in self._workloads if self._wants(workload, len(workload.engines)))
        queue = [(rank(workload), order, workload) for order, workload in enumerate(wanting)]
        heapq.heapify(queue)
        while queue:
            _, order, workload = heapq.heappop(queue)
            engines = len(workload.engines)
            yield workload
            if len(workload.engines) > engines and self._wants(workload, len(workload.engines)):
                heapq.heappush(queue, (rank(workload), order, workload))

    def _best_node(self, workload: Workload, nodes: list[str]) -> str | None:
        fitting = [node for node in nodes if self._free(node) >= workload.devices]
        failures = workload.start_failures
        if workload.load_s is None and len(failures) >= _START_ATTEMPTS + 2:
            # It has failed on many nodes. Using up their attempts ends it sooner than trying every other node.
            return max(fitting, key=lambda node: failures[node], default=None)
        # A failed start moves to another node. Otherwise the tightest fit keeps whole nodes free.
        return min(fitting, key=lambda node: (failures[node] > 0, self._free(node)), default=None)

    def _make_room(self, workload: Workload) -> list[str]:
        """Stop as few idle engines as let this workload start. Returns the nodes that gained room."""
        idle = sorted((engine for engine in self.engines if engine.is_spare), key=attrgetter("since"))
        at_limit = self._is_at_limit()
        if not at_limit and any(self._free(node) >= workload.devices for node in self._candidates(workload)):
            return []
        candidates = set(self._candidates(workload))
        for node in dict.fromkeys(engine.node for engine in idle if engine.node in candidates):
            here = [engine for engine in idle if engine.node == node]
            if self._free(node) + sum(engine.workload.devices for engine in here) >= workload.devices:
                while at_limit or self._free(node) < workload.devices:
                    self._stop(here.pop(0))
                    at_limit = False
                return [node]
        if at_limit and idle:
            self._stop(idle[0])
        return []

    def _start(self, workload: Workload, node: str, now: float) -> None:
        engine = EngineState(workload, node, now)
        self.engines.add(engine)
        workload.engines.add(engine)
        if workload.exclusive is not None:
            self._users[workload.exclusive] = workload
        self._used[node] = self._used.get(node, 0.0) + workload.devices
        self._actions.append(Start(engine))
