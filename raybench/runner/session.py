"""One command's work on one store. `run`, `rescore`, `search` and `time` all drive a session."""

import contextlib
import dataclasses
import gc
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from raybench.cluster.pool import Pool
from raybench.config import secrets
from raybench.config.sweep import Sweep
from raybench.engines import weights
from raybench.engines.protocol import Identity
from raybench.errors import ConfigError, Missing, RaybenchError
from raybench.keys import text_key
from raybench.planner import grid
from raybench.planner.case import Case
from raybench.planner.generations import ENDS_WHEN_FULL
from raybench.planner.planner import Planner, one_per_model
from raybench.runner.case_rows import CaseRows
from raybench.runner.correcting import correct
from raybench.runner.dispatcher import Dispatcher, Receiver
from raybench.runner.interrupts import Interrupts
from raybench.runner.jobs import Jobs, check_size
from raybench.runner.messages import Messages
from raybench.runner.progress import Pace, Progress
from raybench.runner.redoing import tell_of_redoing
from raybench.runner.scoring import Scoring
from raybench.runner.usage import Usage
from raybench.store import fresh, schema
from raybench.store.files import Location
from raybench.store.results import Results
from raybench.store.writer import StoreWriter
from raybench.tasks.pool import TaskPool
from raybench.tasks.protocol import Loaded

_OBJECTS_BETWEEN_COLLECTIONS = 200_000
_FLUSH_S = 0.5
_PUBLISH_S = 1.0
_RECORD_S = 2.0
_GATHER_S = 0.01
"""Scores are taken in a few at a time, since waking for each one would cost more than the score does."""
_LAST_WORDS_S = 3.0
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunOptions:
    command: str = "run"
    pool: Pool | None = None
    """Where engines run. The session connects it when it must, and closes it."""
    fresh: bool = False
    undo_fresh: bool = False
    shortcuts: bool = True
    on_progress: Callable[[Progress], None] | None = None
    on_case: Callable[[dict[str, Any]], object] | None = None
    stored: dict[str, Any] | None = None
    """For `rescore`: the record of the sweep whose answers are scored again. Nothing is generated."""
    shown_keys: frozenset[str] = frozenset()
    """For `rescore`: the generation keys of that sweep's rows. It keeps to them, whatever `--fresh` has done since."""

    def __post_init__(self) -> None:
        if self.fresh and self.undo_fresh:
            raise ConfigError("--fresh and --undo-fresh are opposites. Give one of them.")


def sweep_id(sweep: Sweep, command: str) -> str:
    """The same for the same command on the same sweep, wherever it runs."""
    return text_key(sweep.name, command, sweep.to_dict() | {"resources": None})


@contextlib.contextmanager
def _in_bulk() -> Iterator[None]:
    """The driver makes many objects and hardly any cycles. The collector would only walk them again and again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


class Session:
    """Use as `with Session(...) as session`: `plan` cases, `enter` them, `request` documents, and `wait`."""

    def __init__(self, sweep: Sweep, out: Location, options: RunOptions, *, swept: Iterable[str] = ()) -> None:
        self.sweep = sweep
        self.options = options
        self.swept = tuple(dict.fromkeys([*sweep.swept, *swept]))
        self.sweep_id: str = options.stored["id"] if options.stored else sweep_id(sweep, options.command)
        self.messages = Messages(self.swept)
        self.usage = Usage(self.messages)
        self.note = ""
        """A line for the progress display."""
        self.extra: dict[str, Any] = {}
        """Saved in the sweep's record."""
        self.keep_warm = False
        """Whether more may be requested, so that idle engines should stay."""
        self.samples_to_come = 0
        """How many more are expected to be requested, for the progress display."""
        self.shortfall: dict[str, Any] | None = None
        """What a budget left undone. It is saved in the run's record."""
        stored = (options.stored or {}).get("identities", ())
        self._identities = {tuple(model): Identity(*identity) for model, identity in stored}
        self._out = out
        self._stack = contextlib.ExitStack()
        self.dispatcher: Dispatcher | None = None
        self._pace = Pace()
        self._announced: set[str] = set()
        self._is_open = self._is_connected = self._has_begun = False
        self._flush_at = self._publish_at = self._record_at = 0.0

    def __enter__(self) -> Self:
        sweep = self.sweep
        if self.options.undo_fresh:
            Results(self._out)  # raises where there is no store, so that none is made
        points = (sweep.common, *sweep.include, *sweep.per_task.values())
        consent = any(point.values.get("confirm_run_unsafe_code") for point in points)
        self.interrupts = self._stack.enter_context(Interrupts())
        self._scorers = self._stack.enter_context(TaskPool(sweep.resources.scorers, allow_unsafe_code=consent))
        if self.options.pool is not None:
            self._stack.callback(self.options.pool.close)
        self.planner = self._new_planner()
        return self

    def _new_planner(self) -> Planner:
        versions = {model[0]: identity.version for model, identity in self._identities.items()}
        stored, shortcuts = self.options.stored, self.options.shortcuts
        tokens = stored and stored.get("special_tokens", {})
        return Planner(
            self.sweep,
            self._scorers,
            shortcuts=shortcuts,
            versions=versions,
            special_tokens=tokens,
            rule_sources=stored and stored.get("rule_sources"),
        )

    @_in_bulk()
    def plan(self, make: Callable[[Planner], list[Case]]) -> list[Case]:
        """The first cases, checked with their tasks and models. `make` runs again if the workers' backend differs."""
        cases = make(self.planner)
        self._check(cases)
        if any(case.backend.version not in (None, self._identities[case.model].version) for case in cases):
            self.planner = self._new_planner()
            cases = make(self.planner)
        return cases

    def _check(self, cases: Sequence[Case]) -> None:
        alike = defaultdict(list)
        for case in cases:
            alike[id(case.ref), case.settings["dataset_limit"]].append(case)
        check_size(self.sweep.name, [(len(each), self.planner.documents(each[0])) for each in alike.values()])
        if self.options.stored is None:
            self.planner.check_checkpoints(cases)
        for case in one_per_model(cases):
            try:
                if case.model not in self._identities:
                    self._identities[case.model] = self._identify(case)
            except Missing as error:
                name = "backend" if case.backend.lacks() else "model_path"
                raise Missing(f"{grid.place_of(self.sweep, (name, 'model_path'), None)}: {error}") from None

    def identity_of(self, case: Case) -> Identity:
        """Of a case that `plan` has returned."""
        return self._identities[case.model]

    def _identify(self, case: Case) -> Identity:
        model = case.settings["model_path"]
        if self.options.pool is None:
            raise Missing(f"the store has no answers of {model}. Run the sweep first.")
        if self.options.pool.is_remote and case.backend.loads_weights:
            # The driver may have neither the weights nor the backend.
            return self.connected_pool([case]).identify(case.settings)
        with contextlib.suppress(Missing):
            if case.backend.loads_weights:
                return weights.identify(case.backend, case.settings, download=False)
        if case.backend.loads_weights and not weights.is_folder(model) and not case.backend.lacks():
            log.info(f"fetching {model} from the hub. Later runs find it in the hub's cache.")
        return weights.identify(case.backend, case.settings, download=True)

    @_in_bulk()
    def enter(self, cases: Sequence[Case]) -> None:
        """Take up planned cases. What the store has for them is there when this returns."""
        self._check(cases)
        for notice in self.planner.notices:
            self.messages.once(("notice", notice), notice, logging.INFO)
        if not self._is_open:
            self._open()
        if self.options.undo_fresh:
            keys = {self.jobs.base_key(*entry) for entry in self._entries(cases)}
            restored = fresh.undo(self.store, keys, self.sweep.name)
            log.info(f"the samples that --fresh set aside count again, for {restored:,} of the distinct runs.")
        if self.options.stored is None and not self.options.fresh:
            exact = [case for case in cases if case.settings["exact_length"] and case not in self.jobs.of]
            correct(self.store, {self.jobs.base_key(*entry): entry[0] for entry in self._entries(exact)})
        if new := self.jobs.add(self._entries(cases), fresh=self.options.fresh):
            self.jobs.restore(new, self._let_scorers_catch_up)
            if self.options.stored is None and not self._has_begun:
                tell_of_redoing(self.jobs, self._scoring.sent, self.store.files)

    def _entries(self, cases: Sequence[Case]) -> Iterator[tuple[Case, Identity, Loaded]]:
        for case in cases:
            if loaded := self.planner.documents(case):
                yield case, self._identities[case.model], loaded

    def _open(self) -> None:
        self.store = self._stack.enter_context(StoreWriter(self._out, while_paused=self.interrupts.check))
        self._scoring = Scoring(self.store, self._scorers, self.messages, rescore=self.options.stored is not None)
        self.jobs = Jobs(self.store, self._scoring, self.messages, shortcuts=self.options.shortcuts)
        if shown := self.options.shown_keys:
            self.jobs.pinned = {base: key for key, (base, _) in self.store.marker.unsalted(shown).items()}
        self._rows = CaseRows(self.planner, self._scoring.changed, self._scorers, self.messages, self.sweep_id)
        self._is_open = True

    def _let_scorers_catch_up(self) -> None:
        while self._scoring.is_behind:
            self._scorers.collect(0.1)
        if self.store.is_full:
            self.store.flush()

    @_in_bulk()
    def request(self, wanted: Iterable[tuple[Case, Sequence[int] | None]]) -> None:
        """Have these documents generated where they are not stored. None stands for all of a case's."""
        if work := self.jobs.claim(wanted):
            pool = self.connected_pool([job.case for job, _ in work])
            self.dispatcher = self.dispatcher or self.new_dispatcher(pool, self.jobs)
            self.dispatcher.add(work)

    def new_dispatcher(self, pool: Pool, receiver: Receiver) -> Dispatcher:
        dispatcher = Dispatcher(pool, self.sweep.resources, receiver, self.usage)
        self._stack.callback(dispatcher.close)
        return dispatcher

    def connected_pool(self, cases: Sequence[Case]) -> Pool:
        """The pool, ready for the engines of these cases."""
        pool = self.options.pool
        assert pool is not None
        cases = list({case.engine_key: case for case in cases}.values())
        if not self._is_connected:
            for name, value in self.sweep.written_values():
                secrets.refuse_lost(name, value)
            if self.options.on_progress is not None:
                self.options.on_progress(Progress(note="joining the cluster" if pool.is_remote else "starting Ray"))
            widest = max(case.backend.devices(case.settings) for case in cases)
            # A Ray that is interrupted while it starts leaves processes behind.
            with contextlib.nullcontext() if pool.is_remote else self.interrupts.deferred():
                pool.connect(widest, is_rehearsal=all(case.backend.is_simulated for case in cases))
            self._is_connected = True
            self.interrupts.install()
            self.interrupts.check()
        if not pool.is_remote:
            for backend in {case.backend for case in cases}:
                backend.check_device(pool.nodes.device)
        return pool

    @property
    def is_generating(self) -> bool:
        return self.dispatcher is not None and self.dispatcher.scheduler.busy

    @_in_bulk()
    def wait(self, until: Callable[[], bool] = lambda: False) -> None:
        """Work until all that was requested is generated and scored, or `until` holds."""
        with self.interrupts.deferred():
            if not self._has_begun:
                self._begin()
            self.store.save_marker()
            while (self.is_generating or self._scorers.pending) and not until():
                self.interrupts.check()
                self._turn()
            self.interrupts.check()

    def _begin(self) -> None:
        # The table must not look emptier than the last run left it, so stored answers are scored first.
        self._settle()
        self.store.begin_sweep(self._sweep_record(), self._rows.table(), keep_place=self.options.stored is not None)
        self._has_begun = True
        self._record()

    def _record(self) -> None:
        """For `status`, and so that the cost of a run is known even if its driver is killed."""
        self._record_at = time.monotonic() + _RECORD_S
        self.store.put_run(self._run_record(None) | {"progress": dataclasses.asdict(self._report())})

    def _turn(self) -> None:
        had_samples = bool(self.jobs.samples_generated)
        dispatcher = None if self._scoring.is_behind else self.dispatcher
        if dispatcher is not None:
            dispatcher.scheduler.keep_warm = self.keep_warm
            dispatcher.turn(0.01 if self._scorers.pending else 0.1)
        if dispatcher is None or not self.is_generating:
            time.sleep(_GATHER_S)
        self._scorers.collect()
        now = time.monotonic()
        if now >= self._flush_at or self.store.is_full or (self.jobs.samples_generated and not had_samples):
            self._flush_at = now + _FLUSH_S
            self.store.flush()
            self._rows.refresh(settled_only=True)
            self._report()
        if now >= self._publish_at:
            self._rows.refresh()
            if self._rows.has_news:
                self.store.publish(self._rows.table())
                self._announce(is_over=False)
            if now >= self._record_at:
                self._record()
            # A large table is rewritten less often, so that it never takes more than a tenth of the time.
            self._publish_at = now + max(_PUBLISH_S, 10 * (time.monotonic() - now))

    def _announce(self, *, is_over: bool) -> None:
        """Give `on_case` the published rows that it has not had, and that nothing in this run will change."""
        if self.options.on_case is None:
            return
        table = self._rows.table()
        for index, row in enumerate(table.select(["case_id", "status", "timed", "output_tokens_per_s"]).to_pylist()):
            case_id, awaits_timing = row["case_id"], row["timed"] and row["output_tokens_per_s"] is None
            is_last = is_over and not (self.shortfall and row["status"] == "partial")
            if case_id not in self._announced and (is_last or (row["status"] == "done" and not awaits_timing)):
                self._announced.add(case_id)
                try:
                    self.options.on_case(table.slice(index, 1).to_pylist()[0])
                except Exception as error:
                    message = f"on_case raised {error!r} for case {case_id}, and the sweep goes on."
                    self.messages.once(("on_case", type(error).__name__), message)

    def _settle(self, deadline: float = math.inf) -> None:
        """Wait for the scorers until every row is current. Without a deadline, an interrupt ends the wait."""
        while not self._rows.is_current and time.monotonic() < deadline:
            if deadline == math.inf:
                self.interrupts.check()
            if not self._scorers.pending or time.monotonic() > deadline - _LAST_WORDS_S / 2:
                self._rows.refresh()
            self._scorers.collect(0.05)

    def _report(self) -> Progress:
        """How far the run is now. The display is told too."""
        wanted = self.jobs.samples_wanted + self.samples_to_come
        done, statuses = self.jobs.samples_done, self._rows.statuses
        engines = self.dispatcher.scheduler.engines if self.dispatcher else set()
        ready = sum(engine.ready for engine in engines)
        is_scoring = self._scorers.pending and not self.is_generating
        progress = Progress(
            cases=len(self.jobs.of),
            cases_done=statuses["done"],
            cases_failed=statuses["failed"] + statuses["partial"],
            samples=max(done, wanted),
            samples_done=done,
            engines=ready,
            engines_starting=len(engines) - ready,
            left_s=self._pace.left_s(done, wanted, in_flight=sum(len(engine.in_flight) for engine in engines)),
            note=self.note or (f"{self._scorers.pending:,} waiting for a scorer" if is_scoring else ""),
        )
        if self.options.on_progress is not None:
            self.options.on_progress(progress)
        return progress

    def publish(self, *, deadline: float = math.inf) -> None:
        """Bring everything in the store up to date."""
        self.store.flush()
        self._settle(deadline)
        self.store.publish(self._rows.table())
        self.store.put_sweep(self._sweep_record())

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self.interrupts.deferred(), self._stack:
            if not self._has_begun:
                return
            self._stack.callback(self._tell_of_way_back)
            if kind is not None:
                self._end_early(kind)
                return
            try:
                self.publish()
            except BaseException as error:
                self._end_early(type(error))
                raise
            self.store.put_run(self._run_record("out of budget" if self.shortfall else "finished"))
            self._announce(is_over=True)
            self._report()

    def _tell_of_way_back(self) -> None:
        is_unfinished = self._rows.statuses["done"] < len(self.jobs.of)
        if self.options.command == "run" and self.jobs.has_set_aside and is_unfinished:
            log.warning("not every case is done again. `run --undo-fresh` brings back what --fresh set aside.")

    def _end_early(self, cause: type[BaseException]) -> None:
        """Save what can be saved in a few seconds. The cause is what the user must hear of, not a second error."""
        with contextlib.suppress(RaybenchError):
            if self.dispatcher is not None:
                self.dispatcher.collect(0.5)
            self.publish(deadline=time.monotonic() + _LAST_WORDS_S)
            self.store.put_run(self._run_record("interrupted" if cause is KeyboardInterrupt else "stopped"))

    def _sweep_record(self) -> dict[str, Any]:
        return {
            **(self.options.stored or {}),
            "id": self.sweep_id,
            "name": self.sweep.name,
            "swept": self.swept,
            "updated_at": schema.now(),
            "n_cases": len(self.planner.cases),
            "definition": self.sweep.to_dict(),
            "portable": self.sweep.portable,
            "shortcuts": self.options.shortcuts,
            "identities": [(model, (each.version, each.weights)) for model, each in self._identities.items()],
            "special_tokens": self.planner.special_tokens,
            "rule_sources": self.planner.rules.sources,
            "notices": list(self.planner.notices),
            **self.extra,
        }

    def _run_record(self, outcome: str | None) -> dict[str, Any]:
        nodes = self.options.pool.nodes if self.options.pool and self._is_connected else None
        return {
            "command": self.options.command,
            "fresh": self.options.fresh,
            ENDS_WHEN_FULL: True,
            "sweep": self.sweep_id,
            "finished_at": outcome and schema.now(),
            "outcome": outcome,
            "samples_generated": self.jobs.samples_generated,
            "samples_reused": self.jobs.samples_reused,
            "forwards_asked": self.jobs.forwards_asked,
            **self.usage.as_record(nodes),
            **({"shortfall": self.shortfall} if self.shortfall else {}),
        }
