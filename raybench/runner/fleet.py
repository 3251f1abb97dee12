"""Carrying out the scheduler's decisions on Ray, and telling it what happened."""

import itertools
import logging
import math
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, cast

from raybench.config.schema import Resources
from raybench.config.settings import Settings
from raybench.engines.protocol import Seat
from raybench.errors import ConfigError
from raybench.records import Answer, Prompt
from raybench.runner.actor import Actor, Lost
from raybench.runner.cluster import Cluster, on_node
from raybench.runner.host import Charter, Origin
from raybench.runner.job import Job, Listener, headline
from raybench.runner.timing import load_of
from raybench.runner.usage import Usage
from raybench.scheduling import scheduler as plans
from raybench.scheduling.backlog import Backlog, DocumentBacklog, Unit
from raybench.scheduling.scheduler import Group, Scheduler, Slot

_WATCH_S = 1.0
_CLOSE_S = 10.0
_UNPLACED_S = 30.0
_SHUN_S = 15.0
"""Ray lists a dead node as alive for a while."""
_MOST_DEMAND = 256
log = logging.getLogger(__name__)


class Fleet:
    def __init__(self, cluster: Cluster, resources: Resources, listener: Listener) -> None:
        self.cluster = cluster
        self.listener = listener
        self.scheduler = Scheduler(engines=resources.engines, max_retries=resources.max_retries)
        self.usage = Usage()
        self.is_verifying = False
        self._resources = resources
        self._groups: dict[str, Group] = {}
        self._charters: dict[Group, tuple[Job, Settings]] = {}
        self._timed_prompts: dict[Job, Sequence[Prompt]] = {}
        self._actors: dict[Slot, Actor] = {}
        self._closing: list[tuple[float, Actor]] = []
        self._freed: list[tuple[float, Slot]] = []
        self._shunned: dict[str, float] = {}
        self._ids = itertools.count()
        self._watch_at = 0.0
        self._active_at = self._charged_at = time.monotonic()

    def add(self, work: Iterable[tuple[Job, Sequence[Prompt]]]) -> None:
        """Queue work. Raises `ConfigError`, with nothing queued, if no node could hold one of its engines."""
        by_group = defaultdict(list)
        for job, prompts in work:
            if job.is_timed:
                self._timed_prompts[job] = prompts
            by_group[self._group(job)].append((job, [None] if job.is_timed else prompts))
        for group, own in by_group.items():
            self.scheduler.add(group, own)
        self._active_at = time.monotonic()

    def _group(self, job: Job) -> Group:
        if job.case.engine_key not in self._groups:
            backend, settings = job.case.backend, self._fitted(job)
            devices = backend.devices(settings)
            # A device holds a whole number of shares.
            size = 1 / math.floor(1 / self._resources.device_share + 1e-9) if devices == 1 else devices
            shared = 0 if job.is_timed else backend.shared_documents(settings)
            backlog = DocumentBacklog(attrgetter("text")) if shared else Backlog(backend.bundle)
            group = Group(
                size,
                backend.capacity(settings),
                backend.max_engines(settings),
                backlog=backlog,
                shared_documents=shared,
            )
            group.prefetch = not job.is_timed
            self._groups[job.case.engine_key] = group
            self._charters[group] = job, settings
        return self._groups[job.case.engine_key]

    def _fitted(self, job: Job) -> Settings:
        settings, largest = job.settings, self.cluster.largest()
        devices = job.case.backend.devices(settings)
        if largest is None or devices <= largest:
            return settings
        replicas = largest // settings["tensor_parallel_size"]
        split = Settings(settings, data_parallel_size=max(1, replicas))
        if job.is_timed or job.case.backend.devices(split) > largest:
            raise ConfigError(
                f"case {job.case.case_id} needs {self.cluster.describe(devices)} on one node, and the nodes are: "
                f"{self.cluster.shapes()}. Lower tensor_parallel_size or data_parallel_size, or change "
                "resources.device. If the autoscaler can add larger nodes, say so in resources.devices_per_node."
            )
        log.info(
            f"data_parallel_size {settings['data_parallel_size']} is wider than a node, so engines of "
            f"data_parallel_size {replicas} share the documents."
        )
        return split

    def pump(self, wait_s: float) -> None:
        """Act on the scheduler's decisions, then take in the replies that come within `wait_s`."""
        now = time.monotonic()
        self.usage.device_s += (now - self._charged_at) * sum(slot.group.devices for slot in self._actors)
        self._charged_at = now
        if now >= self._watch_at:
            self._watch_at = now + _WATCH_S
            self._watch(now)
        for action in self.scheduler.decide(now):
            self._carry_out(action)
        for actor in self._actors.values():
            if actor.call is None and (actor.slot.in_flight or not actor.slot.ready):
                actor.exchange()
        self.collect(wait_s)

    def collect(self, wait_s: float) -> None:
        import ray

        calls = {actor.call: actor for actor in self._actors.values() if actor.call is not None}
        if not calls:
            time.sleep(wait_s if self.scheduler.busy else 0)
        elif ray.wait(list(calls), timeout=wait_s)[0]:
            for call in ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]:
                self._hear(calls[call])

    def _carry_out(self, action: plans.Action) -> None:
        match action:
            case plans.Start(slot):
                self._start(slot)
            case plans.Send(slot, units):
                self._send(self._actors[slot], units)
            case plans.Stop(slot):
                self._retire(slot, gently=True)
            case plans.GiveUp(units, error):
                for job, prompt in cast(list[tuple[Job, Prompt | None]], units):
                    if prompt is None:
                        self.listener.failed([job], error)
                    else:
                        message = f"each engine that was given this document failed: {headline(error)}\n{error}"
                        self.listener.answered(job, prompt, Answer(request_id=-1, error=message), None)
            case plans.Fail(jobs, error):
                self.listener.failed(cast(list[Job], jobs), error)
            case plans.SetAside(node, error):
                log.warning(f"node {self._name(node)} is set aside, since no engine starts on it: {headline(error)}")

    def _start(self, slot: Slot) -> None:
        job, settings = self._charters[slot.group]
        size, device = slot.group.devices, self.cluster.device
        seat = Seat(device, math.ceil(size), min(1.0, size), name=f"raybench-{uuid.uuid4().hex[:12]}")
        # An actor that asks Ray for no devices would otherwise see all of its node's.
        hide = device == "cpu" and any(node.has_accelerators for node in self.cluster.nodes if node.id == slot.node)
        charter = Charter(settings, job.identity, seat, hide)
        options = self.cluster.options(math.floor(size * 10_000) / 10_000) | on_node(slot.node)
        self._actors[slot] = Actor(slot, charter, options)

    def _send(self, actor: Actor, units: list[Unit]) -> None:
        if len(actor.slot.in_flight) == len(units):
            actor.progress_at = time.monotonic()
        for unit in units:
            job, prompt = cast(tuple[Job, Prompt | None], unit)
            if prompt is None:
                actor.timed_prompts = dict(enumerate(self._timed_prompts[job]))
                requests = [job.request(*item) for item in actor.timed_prompts.items()]
                actor.load = load_of(requests, actor.slot.group.capacity)
            else:
                actor.requests.append(job.request(next(self._ids), prompt))
                actor.units[actor.requests[-1].id] = unit

    def _hear(self, actor: Actor) -> None:
        slot, now = actor.slot, time.monotonic()
        try:
            report = actor.report()
        except Lost as lost:
            if lost.with_node:
                self._shunned[slot.node] = now + _SHUN_S
            self._lose(slot, str(lost), preempted=lost.with_node or slot.node in self.cluster.draining())
            return
        if report.origin and not slot.ready:
            kind = next((node.accelerator_type for node in self.cluster.nodes if node.id == slot.node), None)
            actor.origin = Origin(self._name(slot.node), report.origin.device_ids, report.origin.device_model or kind)
            self.usage.engine_starts += 1
            self.usage.versions |= report.versions
            self.scheduler.started(slot, now)
        finished = [actor.units.pop(answer.request_id) for answer in report.answers]
        for (job, prompt), answer in zip(cast(list[tuple[Job, Prompt]], finished), report.answers, strict=True):
            self.listener.answered(job, prompt, answer, actor.origin)
        if report.measurement is not None:
            finished = list(slot.in_flight)
            self.listener.measured(cast(Job, finished[0][0]), actor.timed_prompts, report.measurement, actor.origin)
        if finished:
            self.scheduler.finished(slot, finished, now)
        if actor.origin is not None and not self.is_verifying:
            self.usage.update(slot, actor.origin.node, report.stats)
        if report.error is not None:
            self._lose(slot, report.error, gently=True)

    def _lose(self, slot: Slot, error: str, *, preempted: bool = False, gently: bool = False) -> None:
        stage = f"failed with {len(slot.in_flight)} unfinished" if slot.ready else "did not start"
        log.warning(f"an engine on {self._name(slot.node)} {stage}: {headline(error)}")
        self.scheduler.lost(slot, error, preempted=preempted)
        self._retire(slot, gently=gently)

    def _retire(self, slot: Slot, *, gently: bool) -> None:
        actor = self._actors.pop(slot)
        self._freed.append((time.monotonic() + _CLOSE_S, slot))
        if gently and slot.ready:
            actor.call = actor.handle.close.remote()
            # The actor ends as soon as its engine has closed, which frees the devices for the next one.
            actor.handle.__ray_terminate__.remote()
            self._closing.append((time.monotonic() + _CLOSE_S, actor))
        else:
            actor.kill()

    def _watch(self, now: float) -> None:
        """Notice what no reply announces: nodes that come and go, and engines that have fallen silent."""
        cluster, resources = self.cluster, self._resources
        cluster.refresh()
        available, draining = cluster.available(), cluster.draining()
        alive = {node.id for node in cluster.all_nodes}
        for slot, actor in list(self._actors.items()):
            silent_s = now - actor.progress_at
            if slot.node not in alive or slot.node in draining:
                self._lose(slot, "its node is being drained, or has gone.", preempted=True)
            elif slot.ready:
                if slot.in_flight and silent_s > resources.hang_timeout_s:
                    self._lose(slot, f"the engine hung: no step in {silent_s:.0f} s (resources.hang_timeout_s).")
            elif silent_s > resources.start_timeout_s:
                self._lose(slot, f"the engine did not load in {silent_s:.0f} s (resources.start_timeout_s).")
            elif not actor.has_replied and silent_s > _UNPLACED_S and self._is_crowded_out(slot, available):
                self._lose(slot, "another job took its devices.", preempted=True)
        while self._closing and self._closing[0][0] < now:
            self._closing.pop(0)[1].kill()
        self._freed = [(until, slot) for until, slot in self._freed if until > now]
        ours: dict[str, float] = defaultdict(float)
        for slot in (*self._actors, *(slot for _, slot in self._freed if slot.ready)):
            ours[slot.node] += slot.group.devices
        usable = (node for node in cluster.nodes if node.id not in draining and self._shunned.get(node.id, 0) < now)
        # What other jobs hold is not ours to plan with.
        self.scheduler.set_nodes(
            {n.id: min(n.resources[cluster.resource], available.get(n.id, 0.0) + ours[n.id]) for n in usable}
        )
        demand = self.scheduler.unmet_demand(_MOST_DEMAND)
        cluster.demand(demand)
        if not demand or any(slot.in_flight or not slot.ready for slot in self._actors):
            self._active_at = now
        elif now - self._active_at > resources.placement_timeout_s:
            self.scheduler.abandon(cluster.no_room(min(demand)))

    def _is_crowded_out(self, slot: Slot, available: dict[str, float]) -> bool:
        import ray

        state = ray._private.state.actors(self._actors[slot].handle._actor_id.hex())
        return available.get(slot.node, 0.0) < slot.group.devices and not state.get("Pid")

    def _name(self, node_id: str) -> str:
        return next((node.name for node in self.cluster.all_nodes if node.id == node_id), node_id[:8])

    def close(self) -> None:
        import ray

        self.cluster.demand([])
        for slot in list(self._actors):
            self._retire(slot, gently=True)
        calls: list[Any] = [actor.call for _, actor in self._closing]
        if calls:
            ray.wait(calls, num_returns=len(calls), timeout=_CLOSE_S / 2)
        for _, actor in self._closing:
            actor.kill()
        self._closing = []
