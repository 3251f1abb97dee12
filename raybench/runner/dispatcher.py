"""Carrying out the scheduler's decisions on a pool of engines, and telling it what happened."""

import itertools
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from raybench.cluster.pool import Actor, EngineSpec, Lost, Order, Origin, Pool, Report
from raybench.cluster.timing import Measurement, load_of
from raybench.config.schema import Resources
from raybench.errors import is_out_of_memory
from raybench.planner.engine_cost import effort_of
from raybench.records import Answer, Prompt
from raybench.runner.engine_kinds import EngineKind, with_memory_advice
from raybench.runner.job import Job, Work
from raybench.runner.messages import headline
from raybench.runner.usage import Usage
from raybench.scheduling import actions
from raybench.scheduling.backlog import Unit
from raybench.scheduling.scheduler import Scheduler
from raybench.scheduling.workload import EngineState, Workload

_WATCH_S = 1.0
_FREEING_S = 10.0
"""How long a stopped engine may still hold its devices."""
_UNPLACED_S = 30.0
_SHUN_S = 15.0
"""Ray lists a dead node as alive for a while."""
_MOST_DEMAND = 256
log = logging.getLogger(__name__)


class Receiver(Protocol):
    """Where the results go."""

    def answered(self, job: Job, prompt: Prompt, answer: Answer, origin: Origin | None) -> None: ...

    def measured(self, job: Job, prompts: Sequence[Prompt], measurement: Measurement, origin: Origin | None) -> None:
        """A request's id is the position of its prompt in `prompts`."""

    def failed(self, job: Job, error: str) -> Work:
        """Returns any work that must be queued in its place."""

    def gave_up(self, job: Job, prompt: Prompt, error: str) -> Work:
        """The same for one prompt, on which every engine failed."""


@dataclass(eq=False)
class _Link:
    """The driver's side of the exchange with one actor."""

    actor: Actor
    spec: EngineSpec
    progress_at: float
    order: Order = field(default_factory=Order)
    """What goes out next."""
    units: dict[int, Unit] = field(default_factory=dict)
    """By request id."""
    origin: Origin | None = None
    steps: int | None = None
    """None until its first reply."""
    is_open: bool = False
    """Whether an order waits for its reply."""
    is_audited: bool = False


class Dispatcher:
    def __init__(self, pool: Pool, resources: Resources, receiver: Receiver, usage: Usage) -> None:
        self.scheduler = Scheduler(engines=resources.engines, max_retries=resources.max_retries)
        self._pool = pool
        self._resources = resources
        self._receiver = receiver
        self._usage = usage
        self._kind_with_key: dict[str, EngineKind] = {}
        self._kind_of: dict[Workload, EngineKind] = {}
        self._links: dict[EngineState, _Link] = {}
        self._freeing: list[tuple[float, EngineState]] = []
        self._shunned: dict[str, float] = {}
        self._stuck_rules: dict[str, str] = {}
        """The error of each."""
        self._request_ids = itertools.count()
        self._watch_at = 0.0
        self._active_at = self._charged_at = self._listened_at = time.monotonic()

    def add(self, work: Work) -> None:
        """Queue work. Raises `ConfigError`, with nothing queued, if no node could hold one of its engines."""
        work_of: dict[Workload, list[tuple[Job, Sequence[Prompt | None]]]] = defaultdict(list)
        for job, prompts in work:
            if (kind := self._kind_with_key.get(job.case.engine_key)) is None:
                kind = EngineKind(job, self._pool.nodes, self._resources.device_share, self._usage.cost_of(job.case))
                self._kind_with_key[job.case.engine_key] = self._kind_of[kind.workload] = kind
            kind.jobs[job] = None
            work_of[kind.workload].append((job, [None] if job.is_timed else prompts))
        for workload, its_work in work_of.items():
            self.scheduler.add(workload, its_work)
            self._active_at = time.monotonic()
        self._fail_stuck_rules()

    def is_warm(self, engine_key: str) -> bool:
        """Whether an engine of this kind is there, so that more work for it needs no start."""
        return engine_key in self._kind_with_key and bool(self._kind_with_key[engine_key].workload.engines)

    def turn(self, wait_s: float) -> None:
        """Act on the scheduler's decisions, then take in the replies that come within `wait_s`."""
        now = time.monotonic()
        self._charge()
        if (away_s := now - self._listened_at) > _WATCH_S:
            # The driver waited for scorers or for the store, and that silence is no fault of the engines.
            for link in self._links.values():
                link.progress_at += away_s
        if now >= self._watch_at:
            self._watch_at = now + _WATCH_S
            self._watch(now)
        for action in self.scheduler.decide(now):
            self._carry_out(action)
        for engine, link in self._links.items():
            if not link.is_open and (engine.in_flight or not engine.ready):
                link.order.appetite = engine.workload.appetite
                link.actor.send(link.order)
                link.order, link.is_open = Order(), True
        self.collect(wait_s)

    def collect(self, wait_s: float) -> None:
        engine_of = {link.actor: engine for engine, link in self._links.items() if link.is_open}
        if not engine_of:
            time.sleep(wait_s if self.scheduler.busy else 0)
        replied = self._pool.wait(list(engine_of), wait_s) if engine_of else []
        self._charge()
        for actor in replied:
            self._hear(engine_of[actor])
        self._listened_at = time.monotonic()

    def _charge(self) -> None:
        """Count the time since the last call. Call before the state of an engine changes."""
        now = time.monotonic()
        passed_s, self._charged_at = now - self._charged_at, now
        for engine in self._links:
            cost, device_s = self._kind_of[engine.workload].cost, passed_s * engine.workload.devices
            self._usage.device_s += device_s
            if not engine.ready:
                cost.start_s += device_s
            elif engine.is_spare:
                cost.idle_s += device_s
            else:
                cost.work_s += device_s

    def _carry_out(self, action: actions.Action) -> None:
        match action:
            case actions.Start(engine):
                spec = self._kind_of[engine.workload].spec()
                self._links[engine] = _Link(self._pool.start(spec, engine.node), spec, progress_at=time.monotonic())
            case actions.Send(engine, units):
                self._prepare_order(engine, units)
            case actions.Stop(engine):
                self._stop(engine, gently=True)
            case actions.GiveUp(units, error):
                for job, prompt in units:
                    if prompt is None:
                        self.add(self._receiver.failed(job, error))
                    else:
                        self.add(self._receiver.gave_up(job, prompt, error))
                self._kind_with_key[job.case.engine_key].grow_back()
            case actions.Fail(jobs, error):
                self.add([entry for job in jobs for entry in self._receiver.failed(job, error)])
                self._kind_with_key[jobs[0].case.engine_key].grow_back()
            case actions.SetAside(node, error):
                name = self._pool.nodes.name_of(node)
                log.warning(f"node {name} is set aside, since no engine starts on it: {headline(error)}")

    def _prepare_order(self, engine: EngineState, units: list[Unit]) -> None:
        link = self._links[engine]
        if len(engine.in_flight) == len(units):
            link.progress_at = time.monotonic()
        for unit in units:
            job, prompt = unit
            if prompt is None:
                requests = [job.request(*item) for item in enumerate(job.documents.prompts)]
                link.order.load = load_of(requests, engine.workload.capacity)
            else:
                request = job.request(next(self._request_ids), prompt)
                link.order.requests.append(request)
                link.units[request.id] = unit
        if engine.workload.shared_documents:
            widths = self._kind_of[engine.workload].cost.widths
            for width in map(str, Counter(prompt.text for _, prompt in units).values()):
                widths[width] = widths.get(width, 0) + 1

    def _hear(self, engine: EngineState) -> None:
        link, now = self._links[engine], time.monotonic()
        link.is_open = False
        try:
            report = link.actor.report()
        except Lost as lost:
            if lost.with_node:
                self._shunned[engine.node] = now + _SHUN_S
            self._pool.refresh()
            self._lose(engine, str(lost), excused=lost.with_node or self._is_leaving(engine.node))
            return
        if report.steps != link.steps:
            link.steps, link.progress_at = report.steps, now
        if report.origin is not None:
            self._take_results(engine, report.origin, report, now)
        if report.error is not None and report.stuck_rule is not None:
            self._stuck_rules[report.stuck_rule] = report.error
            self._lose(engine, report.error, excused=True)
            self._fail_stuck_rules()
        elif report.error is not None:
            self._lose(engine, report.error, gently=True, would_recur=report.would_recur)

    def _fail_stuck_rules(self) -> None:
        """Each further try would cost another engine."""
        for rule, error in self._stuck_rules.items():
            for kind in self._kind_of.values():
                self.scheduler.fail(kind.workload, [j for j in kind.jobs if j.settings["accept_rule"] == rule], error)

    def _take_results(self, engine: EngineState, origin: Origin, report: Report, now: float) -> None:
        link, nodes = self._links[engine], self._pool.nodes
        if link.origin is None:
            model = origin.device_model or nodes.by_id[engine.node].accelerator_type
            link.origin = Origin(nodes.name_of(engine.node), origin.device_ids, model)
            link.progress_at = now
            self._usage.engine_starts += 1
            self._kind_of[engine.workload].cost.starts += 1
            self._usage.versions |= report.versions
            self.scheduler.started(engine, now)
        self._count_work(engine, link.origin.node, report)
        finished = [link.units.pop(answer.request_id) for answer in report.answers]
        for (job, prompt), answer in zip(finished, report.answers, strict=True):
            self._receiver.answered(job, prompt, answer, link.origin)
        if report.measurement is not None:
            ((job, _),) = finished = list(engine.in_flight)
            self._receiver.measured(job, job.documents.prompts, report.measurement, link.origin)
        if finished:
            self.scheduler.finished(engine, finished, now)

    def _count_work(self, engine: EngineState, node: str, report: Report) -> None:
        link, cost = self._links[engine], self._kind_of[engine.workload].cost
        self._usage.update(engine, node, report.stats, cost)
        cost.most_at_once = max(cost.most_at_once, len(engine.workload.engines))
        if report.audit_s is not None and not link.is_audited:
            link.is_audited = True
            audit_s = min(cost.work_s, report.audit_s * engine.workload.devices)
            cost.start_s += audit_s
            cost.work_s -= audit_s
        answers = [timed.answer for timed in report.measurement.samples] if report.measurement else report.answers
        cost.samples += len(answers)
        cost.effort += sum(effort_of(answer.nfe, answer.output_tokens) for answer in answers)

    def _lose(
        self, engine: EngineState, cause: str, *, excused: bool = False, gently: bool = False, would_recur: bool = False
    ) -> None:
        cause = self._kind_of[engine.workload].without_secrets(cause)
        spec, lacks_memory = self._links[engine].spec, not excused and is_out_of_memory(cause)
        error = with_memory_advice(cause) if lacks_memory else cause
        stage = f"failed with {len(engine.in_flight)} unfinished" if engine.ready else "did not start"
        log.warning(f"an engine on {self._pool.nodes.name_of(engine.node)} {stage}: {headline(error)}")
        if lacks_memory:
            excused = self._kind_of[engine.workload].shrink_below(spec, cause, had_started=engine.ready)
        self.scheduler.lost(engine, error, excused=excused, would_recur=would_recur or lacks_memory)
        self._stop(engine, gently=gently)

    def _stop(self, engine: EngineState, *, gently: bool) -> None:
        self._links.pop(engine).actor.stop(gently=gently and engine.ready)
        if engine.ready:
            self._freeing.append((time.monotonic() + _FREEING_S, engine))

    def _is_leaving(self, node_id: str) -> bool:
        node = self._pool.nodes.by_id.get(node_id)
        return node is None or node.is_draining

    def _watch(self, now: float) -> None:
        """Notice what no reply announces: nodes that come and go, and engines that have fallen silent."""
        self._pool.refresh()
        for engine, link in list(self._links.items()):
            self._check(engine, link, now - link.progress_at)
        self.scheduler.set_nodes(self._usable_devices(now))
        demand = self.scheduler.unmet_demand(_MOST_DEMAND)
        self._pool.demand(demand)
        if not demand or any(engine.in_flight or not engine.ready for engine in self._links):
            self._active_at = now
        elif now - self._active_at > self._resources.placement_timeout_s:
            self.scheduler.abandon(self._pool.nodes.no_room(min(demand)))

    def _check(self, engine: EngineState, link: _Link, silent_s: float) -> None:
        nodes = self._pool.nodes
        if self._is_leaving(engine.node):
            self._lose(engine, "its node is being drained, or has gone.", excused=True)
        elif engine.ready:
            if engine.in_flight and silent_s > self._resources.hang_timeout_s:
                self._lose(engine, f"the engine hung: no step in {silent_s:.0f} s (resources.hang_timeout_s).")
        elif silent_s > self._resources.start_timeout_s:
            self._lose(engine, f"the engine did not load in {silent_s:.0f} s (resources.start_timeout_s).")
        elif link.steps is None and silent_s > _UNPLACED_S:
            free = nodes.by_id[engine.node].free.get(nodes.resource, 0.0)
            if free < engine.workload.devices and not link.actor.has_process():
                self._lose(engine, "another job took its devices.", excused=True)

    def _usable_devices(self, now: float) -> dict[str, float]:
        """For each node, the devices that are free or ours. What other jobs hold is not ours to plan with."""
        nodes = self._pool.nodes
        self._freeing = [(until, engine) for until, engine in self._freeing if until > now]
        ours: dict[str, float] = defaultdict(float)
        for engine in (*self._links, *(engine for _, engine in self._freeing)):
            ours[engine.node] += engine.workload.devices
        return {
            node.id: min(node.resources[nodes.resource], node.free.get(nodes.resource, 0.0) + ours[node.id])
            for node in nodes.suitable
            if not node.is_draining and self._shunned.get(node.id, 0) < now
        }

    def close(self) -> None:
        for engine in list(self._links):
            self._stop(engine, gently=True)
