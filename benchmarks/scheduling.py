"""The real scheduler on a simulated cluster that loses nodes, beside one case per worker."""

import heapq
import itertools
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from raybench.scheduling import actions
from raybench.scheduling.backlog import Unit
from raybench.scheduling.scheduler import Scheduler
from raybench.scheduling.workload import EngineState, Workload


@dataclass(frozen=True)
class Scenario:
    nodes: int = 125
    devices_per_node: int = 8
    groups: int = 40
    cases_per_group: int = 30
    documents: int = 1319
    document_s: float = 1.8
    """A case takes about 40 minutes, between half and one and a half times that."""
    capacity: int = 32
    load_s: float = 60.0
    node_losses_per_hour: float = 0.05
    notice_s: float = 65.0
    """How long Ray takes to report a frozen node."""
    replacement_s: float = 300.0
    crash_rate: float = 0.0
    """The chance that a start or a batch kills its engine."""


@dataclass(frozen=True)
class Case:
    group: int
    number: int
    devices: int
    document_s: float


def cases_of(scenario: Scenario, seed: int) -> list[Case]:
    luck = random.Random(seed)
    return [
        Case(group, number, 2 ** (group % 4), scenario.document_s * luck.uniform(0.5, 1.5))
        for group in range(scenario.groups)
        for number in range(scenario.cases_per_group)
    ]


def lower_bound_s(scenario: Scenario, cases: list[Case]) -> float:
    """All the work and one load for each group, spread over every device with no loss."""
    work = sum(case.devices * case.document_s * scenario.documents for case in cases)
    loads = sum(devices * scenario.load_s for _, devices in {(case.group, case.devices) for case in cases})
    return (work + loads) / (scenario.nodes * scenario.devices_per_node)


class World:
    """A clock, and nodes that die and are replaced. Both policies meet the same losses."""

    def __init__(self, scenario: Scenario, seed: int) -> None:
        self.scenario = scenario
        self.now = 0.0
        self.listed: dict[str, float] = {}
        self.dead: set[str] = set()
        self.on_loss: Callable[[str], None] = lambda node: None
        self._luck = random.Random(seed)
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        for _ in range(scenario.nodes):
            self._join()

    def after(self, seconds: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._order), event))

    def advance(self) -> None:
        self.now, _, event = heapq.heappop(self._events)
        event()

    def _join(self) -> None:
        node = f"node-{len(self.listed) + len(self.dead)}-{self.now}"
        self.listed[node] = self.scenario.devices_per_node
        self.after(self._luck.expovariate(self.scenario.node_losses_per_hour / 3600), lambda: self._die(node))

    def _die(self, node: str) -> None:
        def notice() -> None:
            del self.listed[node]
            self.on_loss(node)

        self.dead.add(node)
        self.after(self.scenario.notice_s, notice)
        self.after(self.scenario.replacement_s, self._join)


@dataclass
class Outcome:
    makespan_s: float = 0.0
    loads: int = 0
    done: Counter[Unit] = field(default_factory=Counter)
    given_up: list[Any] = field(default_factory=list)
    most_on_a_node: float = 0.0


def with_our_scheduler(scenario: Scenario, seed: int) -> Outcome:
    world, outcome, luck = World(scenario, seed), Outcome(), random.Random(seed + 1)
    scheduler = Scheduler()
    documents = range(scenario.documents)
    for (_, devices), own in itertools.groupby(cases_of(scenario, seed), lambda case: (case.group, case.devices)):
        scheduler.add(Workload(devices, scenario.capacity), [(case, documents) for case in own])
    working: set[EngineState] = set()
    used: Counter[str] = Counter()

    def later(engine: EngineState, seconds: float, event: Callable[[], None]) -> None:
        def happen() -> None:
            working.discard(engine)
            if engine in scheduler.engines and engine.node not in world.dead:
                if luck.random() < scenario.crash_rate:
                    lose(engine, excused=False)
                else:
                    event()

        working.add(engine)
        world.after(seconds, happen)

    def lose(engine: EngineState, *, excused: bool) -> None:
        used[engine.node] -= int(engine.workload.devices)
        scheduler.lost(engine, "lost", excused=excused)

    def work(engine: EngineState) -> None:
        batch: list[Any] = list(itertools.islice(engine.in_flight, scenario.capacity))
        if batch and engine not in working:
            # A batch under a quarter full takes as long as one that is a quarter full.
            seconds = sum(case.document_s for case, _ in batch) * max(1, scenario.capacity / 4 / len(batch))

            def finish() -> None:
                outcome.done.update(batch)
                scheduler.finished(engine, batch, world.now)
                work(engine)

            later(engine, seconds, finish)

    def on_loss(node: str) -> None:
        for engine in [engine for engine in scheduler.engines if engine.node == node]:
            lose(engine, excused=True)

    world.on_loss = on_loss
    while scheduler.busy:
        scheduler.set_nodes(world.listed)
        for action in scheduler.decide(world.now):
            match action:
                case actions.Start(engine):
                    outcome.loads += 1
                    used[engine.node] += int(engine.workload.devices)
                    outcome.most_on_a_node = max(outcome.most_on_a_node, used[engine.node])
                    later(engine, scenario.load_s, lambda engine=engine: scheduler.started(engine, world.now))
                case actions.Send(engine, _):
                    work(engine)
                case actions.Stop(engine):
                    used[engine.node] -= int(engine.workload.devices)
                case actions.GiveUp() | actions.Fail():
                    outcome.given_up.append(action)
        if scheduler.busy:
            world.advance()
    outcome.makespan_s = world.now
    return outcome


def with_one_case_per_worker(scenario: Scenario, seed: int) -> Outcome:
    """Largest engines first, tightest fit. Each case loads its model, and starts over if its node is lost."""
    world, outcome = World(scenario, seed), Outcome()
    waiting = sorted(cases_of(scenario, seed), key=lambda case: case.devices)
    running: dict[Case, str] = {}
    used: Counter[str] = Counter()

    def on_loss(node: str) -> None:
        for case in [case for case, where in running.items() if where == node]:
            del running[case]
            waiting.append(case)

    def finish(case: Case, node: str) -> None:
        if node not in world.dead:
            used[running.pop(case)] -= case.devices

    world.on_loss = on_loss
    while waiting or running:
        for case in waiting[::-1]:
            free = {node: devices - used[node] for node, devices in world.listed.items() if devices > used[node]}
            if not free:
                break
            if fitting := [node for node in free if free[node] >= case.devices]:
                running[case] = node = min(fitting, key=free.__getitem__)
                used[node] += case.devices
                waiting.remove(case)
                outcome.loads += 1
                seconds = scenario.load_s + case.document_s * scenario.documents
                world.after(seconds, lambda case=case, node=node: finish(case, node))
        world.advance()
    outcome.makespan_s = world.now
    return outcome


def run(seeds: int = 3) -> dict[str, Any]:
    scenario, rows = Scenario(), []
    for seed in range(seeds):
        bound = lower_bound_s(scenario, cases_of(scenario, seed))
        ours, theirs = with_our_scheduler(scenario, seed), with_one_case_per_worker(scenario, seed)
        assert len(ours.done) == ours.done.total() == scenario.groups * scenario.cases_per_group * scenario.documents
        rows.append(
            {
                "lower_bound_h": round(bound / 3600, 2),
                "raybench_over_bound": round(ours.makespan_s / bound, 3),
                "one_case_per_worker_over_bound": round(theirs.makespan_s / bound, 3),
                "raybench_loads": ours.loads,
                "one_case_per_worker_loads": theirs.loads,
            }
        )
    return {"devices": scenario.nodes * scenario.devices_per_node, "seeds": rows}
