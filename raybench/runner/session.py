"""One command's work on one store. `run`, `rescore` and `search` all drive a session."""

import contextlib
import dataclasses
import gc
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from raybench.config.sweep import Sweep
from raybench.engines.protocol import Identity
from raybench.errors import Missing, RaybenchError
from raybench.keys import text_key
from raybench.planner import grid
from raybench.planner.case import Case
from raybench.planner.planner import Planner, one_per_model
from raybench.runner.board import Board
from raybench.runner.fleet import Fleet
from raybench.runner.interrupts import Interrupts
from raybench.runner.job import Job
from raybench.runner.ledger import Ledger
from raybench.runner.progress import Progress, machine
from raybench.runner.site import Site
from raybench.runner.usage import Usage
from raybench.store import schema
from raybench.store.files import Location
from raybench.store.writer import StoreWriter
from raybench.tasks.pool import TaskPool

_FLUSH_S = 0.5
_PUBLISH_S = 1.0
_SCORING_BACKLOG = 100_000
_LAST_WORDS_S = 3.0
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunOptions:
    command: str = "run"
    address: str | None = None
    fresh: bool = False
    shortcuts: bool = True
    on_progress: Callable[[Progress], None] | None = None
    stored: dict[str, Any] | None = None
    """For `rescore`: the record of the sweep whose answers are scored again. Nothing is generated."""


def sweep_id(sweep: Sweep, command: str) -> str:
    """The same for the same command on the same sweep, wherever it runs."""
    return text_key(sweep.name, command, sweep.to_dict() | {"resources": None})


@contextlib.contextmanager
def _in_bulk() -> Iterator[None]:
    """Making many objects that all stay alive, the cycle collector would only walk them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Session:
    """Use as `with Session(...) as session`: plan cases with `planner`, `enter` them, `request` documents, `wait`."""

    def __init__(self, sweep: Sweep, out: Location, options: RunOptions, *, swept: Iterable[str] = ()) -> None:
        self.sweep = sweep
        self.options = options
        self.swept = tuple(dict.fromkeys([*sweep.swept, *swept]))
        self.note = ""
        """A line for the progress display."""
        self.extra: dict[str, Any] = {}
        """Saved in the sweep's record."""
        self.keep_warm = False
        self.identities: dict[tuple[Any, ...], Identity] = {}
        self.fleet: Fleet | None = None
        self._out = out
        self._definition = sweep.to_dict()
        self._stack = contextlib.ExitStack()
        self._noticed: set[str] = set()
        self._is_open = self._has_begun = False
        self._saved_salts: dict[str, str] = {}
        self._flush_at = self._publish_at = 0.0
        self._first_sample_at: tuple[float, int] | None = None
        self._started_at = schema.now()

    def __enter__(self) -> Self:
        sweep = self.sweep
        points = (sweep.common, *sweep.include)
        consent = any(point.values.get("confirm_run_unsafe_code") for point in points)
        self.interrupts = self._stack.enter_context(Interrupts())
        self.pool = self._stack.enter_context(TaskPool(sweep.resources.scorers, allow_unsafe_code=consent))
        self.site = self._stack.enter_context(Site(sweep.resources, self.options.address, self.interrupts))
        stored = self.options.stored or {}
        self.identities = {tuple(model): Identity(*identity) for model, identity in stored.get("identities", ())}
        self.planner = self._new_planner()
        return self

    def _new_planner(self) -> Planner:
        versions = {model[0]: identity.version for model, identity in self.identities.items()}
        return Planner(self.sweep, self.pool, shortcuts=self.options.shortcuts, versions=versions)

    @_in_bulk()
    def plan(self, make: Callable[[Planner], list[Case]]) -> list[Case]:
        """The first cases, checked with their tasks and models. `make` runs again if the workers' backend differs."""
        cases = make(self.planner)
        self._prepare(cases)
        if any(case.backend.version not in (None, self.identities[case.model].version) for case in cases):
            self.planner = self._new_planner()
            cases = make(self.planner)
        return cases

    def _prepare(self, cases: Sequence[Case]) -> None:
        for case in {(id(case.ref), case.settings["dataset_limit"]): case for case in cases}.values():
            self.planner.documents(case)
        for case in one_per_model(cases):
            if case.model in self.identities:
                continue
            try:
                if self.options.stored is not None:
                    raise Missing(f"the store has no answers of {case.settings['model_path']}. Run the sweep first.")
                self.identities[case.model] = self.site.identify(case)
            except Missing as error:
                name = "backend" if case.backend.lacks() else "model_path"
                raise Missing(f"{grid.place_of(self.sweep, (name, 'model_path'), None)}: {error}") from None

    @_in_bulk()
    def enter(self, cases: Sequence[Case]) -> None:
        """Open the books for planned cases. What the store has for them is there when this returns."""
        self._prepare(cases)
        for notice in self.planner.notices:
            if notice not in self._noticed:
                self._noticed.add(notice)
                log.info(notice)
        if not self._is_open:
            self._open()
        entries = ((case, self.identities[case.model], self.planner.documents(case)) for case in cases)
        self.ledger.enter(((c, i, loaded) for c, i, loaded in entries if loaded), fresh=self.options.fresh)

    def _open(self) -> None:
        options = self.options
        self.sweep_id = options.stored["id"] if options.stored else sweep_id(self.sweep, options.command)
        self.store = self._stack.enter_context(StoreWriter(self._out))
        self.ledger = Ledger(
            self.store, self.pool, self.describe, rescore=options.stored is not None, shortcuts=options.shortcuts
        )
        self.board = Board(self.planner, self.ledger, self.pool, self.sweep_id, self.swept)
        self._is_open = True

    def describe(self, case: Case) -> str:
        params = ", ".join(f"{name}={value}" for name, value in case.params(self.swept).items())
        return f"case {case.case_id} ({params or case.task})"

    @_in_bulk()
    def request(self, wanted: Iterable[tuple[Case, Sequence[int] | None]]) -> None:
        """Have these documents generated where they are not stored. None stands for all of a case's."""
        work = self.ledger.claim(wanted)
        if work:
            self.fleet_for([job for job, _ in work]).add(work)

    def fleet_for(self, jobs: Sequence[Job]) -> Fleet:
        cluster = self.site.cluster(list({job.case.engine_key: job.case for job in jobs}.values()))
        if self.fleet is None:
            self.fleet = Fleet(cluster, self.sweep.resources, self.ledger)
            self._stack.callback(self.fleet.close)
        return self.fleet

    def wait(self, until: Callable[[], bool] = lambda: False) -> None:
        """Work until all that was requested is generated and scored, or `until` holds."""
        with self.interrupts.deferred():
            if not self._has_begun:
                self._begin()
            elif self.store.salts != self._saved_salts:
                self._save_salts()
            while (self._is_generating or self.pool.pending) and not until():
                self.interrupts.check()
                self._turn()
            self.interrupts.check()

    @property
    def _is_generating(self) -> bool:
        return self.fleet is not None and self.fleet.scheduler.busy

    def _begin(self) -> None:
        # The table must not look emptier than the last run left it, so stored answers are scored first.
        self._settle(interruptible=True)
        self.store.begin_sweep(self._record(), self.board.table())
        self._has_begun = True
        self._save_salts()
        self.store.put_run(self._run_record(None))
        self._report()

    def _save_salts(self) -> None:
        self.store.save_marker()
        self._saved_salts = dict(self.store.salts)

    def _turn(self) -> None:
        if self.fleet is not None and self.pool.pending < _SCORING_BACKLOG:
            self.fleet.scheduler.keep_warm = self.keep_warm
            self.fleet.pump(0.01 if self.pool.pending else 0.1)
        self.pool.collect(0.05 if not self._is_generating or self.pool.pending >= _SCORING_BACKLOG else 0.0)
        now = time.monotonic()
        if now >= self._flush_at or (self._first_sample_at is None and self.ledger.samples_generated):
            self._flush_at = now + _FLUSH_S
            self.store.flush()
            self.board.refresh(settled_only=True)
            self._report()
        if now >= self._publish_at:
            self.board.refresh()
            if self.board.has_news:
                self.store.publish(self.board.table())
            # A large table is rewritten less often, so that it never takes more than a tenth of the time.
            self._publish_at = now + max(_PUBLISH_S, 10 * (time.monotonic() - now))

    def _settle(self, *, interruptible: bool = False, deadline: float = float("inf")) -> None:
        while not self.board.is_current and time.monotonic() < deadline:
            if interruptible:
                self.interrupts.check()
            if not self.pool.pending or time.monotonic() > deadline - _LAST_WORDS_S / 2:
                self.board.refresh()
            self.pool.collect(0.05)

    def _report(self) -> None:
        ledger, now = self.ledger, time.monotonic()
        done = ledger.samples_generated + ledger.samples_failed
        left_s = None
        if self._first_sample_at is None:
            self._first_sample_at = (now, done) if done else None
        elif done > self._first_sample_at[1]:
            since, before = self._first_sample_at
            left_s = max(0, ledger.samples_wanted - done) * (now - since) / (done - before)
        if self.options.on_progress is not None:
            slots = self.fleet.scheduler.slots if self.fleet else set()
            ready = sum(slot.ready for slot in slots)
            statuses = self.board.statuses
            self.options.on_progress(
                Progress(
                    cases=len(ledger.tally_of),
                    cases_done=statuses["done"],
                    cases_failed=statuses["failed"] + statuses["partial"],
                    samples=max(done, ledger.samples_wanted),
                    samples_done=done,
                    engines=ready,
                    engines_starting=len(slots) - ready,
                    left_s=left_s,
                    note=self.note,
                )
            )

    def publish(self, *, deadline: float = float("inf")) -> None:
        """Bring everything in the store up to date."""
        self.store.flush()
        self._settle(deadline=deadline, interruptible=deadline == float("inf"))
        self.store.flush()
        self.store.publish(self.board.table())
        self.store.put_sweep(self._record())

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._stack, self.interrupts.deferred():
            if not self._has_begun:
                return
            outcome = "interrupted" if kind is KeyboardInterrupt else "stopped"
            try:
                if kind is None:
                    self.publish()
                    outcome = "finished"
            finally:
                with contextlib.suppress(*[RaybenchError] * (outcome != "finished")):
                    if outcome != "finished":
                        if self.fleet is not None:
                            self.fleet.collect(0.5)
                        self.publish(deadline=time.monotonic() + _LAST_WORDS_S)
                    self.store.put_run(self._run_record(outcome))
                    self._report()

    def _record(self) -> dict[str, Any]:
        return {
            **(self.options.stored or {}),
            "id": self.sweep_id,
            "name": self.sweep.name,
            "swept": self.swept,
            "updated_at": schema.now(),
            "n_cases": len(self.planner.cases),
            "definition": self._definition,
            "portable": self.sweep.portable,
            "shortcuts": self.options.shortcuts,
            "identities": [(model, dataclasses.astuple(identity)) for model, identity in self.identities.items()],
            "notices": list(self.planner.notices),
            **self.extra,
        }

    def _run_record(self, outcome: str | None) -> dict[str, Any]:
        usage = (self.fleet.usage if self.fleet else Usage()).as_record()
        record = machine()
        record["versions"] |= usage.pop("versions")
        nodes = self.fleet.cluster.all_nodes if self.fleet else []
        return {
            "command": self.options.command,
            "sweep": self.sweep_id,
            "started_at": self._started_at,
            "finished_at": outcome and schema.now(),
            "outcome": outcome,
            **record,
            "device": self.fleet and self.fleet.cluster.device,
            "nodes": [{"name": node.name, "shape": node.shape()} for node in nodes],
            "samples_generated": self.ledger.samples_generated,
            "samples_reused": self.ledger.samples_reused,
            "forwards_asked": self.ledger.forwards_asked,
            **usage,
        }
