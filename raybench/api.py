"""What the commands that work on a sweep do, one function for each. Notices go to the `raybench` logger."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from raybench.cluster.pool import Pool
from raybench.cluster.ray_pool import RayPool
from raybench.config.loading import load_sweep, read_sweep
from raybench.config.schema import Resources
from raybench.config.secrets import reveal
from raybench.config.sweep import Sweep
from raybench.config.yaml_reader import Section
from raybench.planner.planner import Planner, one_per_model
from raybench.planner.preview import Plan, preview
from raybench.results import Results
from raybench.runner import rescore as rescoring
from raybench.runner import verify as verification
from raybench.runner.budget import parse_budget as parse_budget
from raybench.runner.budget import read_budget
from raybench.runner.progress import Progress
from raybench.runner.rounds import Rounds
from raybench.runner.session import RunOptions, Session
from raybench.runner.status import Watcher
from raybench.store import lease
from raybench.store.files import Location
from raybench.store.results import Results as StoredResults
from raybench.tasks.pool import TaskPool
from raybench.trackers import OnCase, tracking

if TYPE_CHECKING:
    from raybench.cluster.submit import Submission
    from raybench.searcher.driver import SearchResults

SweepLike = Sweep | str | os.PathLike[str] | Mapping[str, Any]
UNDER_WAY = ("starting", "running")
_WATCH_EVERY_S = 2.0
log = logging.getLogger(__name__)


def as_sweep(sweep: SweepLike) -> Sweep:
    return sweep if isinstance(sweep, Sweep) else load_sweep(sweep)


def store_of(sweep: Sweep, out: Location | None) -> Location:
    """The store to use: the one given, else the sweep's `output_dir`, else `results/NAME`."""
    return out or reveal(sweep.common.values.get("output_dir")) or os.path.join("results", sweep.name)


def pool_for(sweep: Sweep, address: str | None) -> Pool:
    """Where the sweep's engines will run."""
    return RayPool(sweep.resources, address)


def as_grid(sweep: Sweep, out: Location | None = None, *, must_be_stored: bool = False) -> Sweep:
    """Check the sweep's `search` section, if it has one, and spell out its space."""
    if sweep.search is None:
        return sweep
    from raybench.searcher import proposals
    from raybench.searcher.settings import read_search

    return proposals.as_grid(read_search(sweep), store_of(sweep, out), must_be_stored=must_be_stored)


def plan(sweep: SweepLike, out: Location | None = None, *, shortcuts: bool = True) -> Plan:
    """Check a sweep and list its cases, with what the store at `out` has, and what the rest would cost.

    It starts and downloads nothing.
    """
    sweep = as_sweep(sweep)
    out = store_of(sweep, out)
    return preview(as_grid(sweep, out), out, shortcuts=shortcuts)


def run(
    sweep: SweepLike,
    out: Location | None = None,
    *,
    fresh: bool = False,
    undo_fresh: bool = False,
    address: str | None = None,
    shortcuts: bool = True,
    verify: bool = False,
    budget: Mapping[str, float] | None = None,
    on_case: OnCase | None = None,
    _on_progress: Callable[[Progress], None] | None = None,
    _trackers: Sequence[str] = (),
) -> Results:
    """Generate and score what the store lacks. A case that fails becomes a row, and raises nothing.

    `on_case` is called with the row of each case as it finishes, and of each that the store had finished.
    With a `budget`, such as `{"gpu_hours": 2}`, all cases advance together, and those that it cuts short are `partial`.

    >>> run("sweeps/quickstart.yaml", "results/quickstart").cases()
    """
    sweep = as_sweep(sweep)
    out = store_of(sweep, out)
    limits = read_budget({} if budget is None else budget, "the argument `budget`")
    if sweep.search and sweep.search.get("budget"):
        log.info("search.budget is for `raybench search`, and `run` ignores it. A run is limited by --budget KIND=N.")
    sweep = as_grid(sweep, out, must_be_stored=True)
    options = RunOptions(
        pool=pool_for(sweep, address), fresh=fresh, undo_fresh=undo_fresh, shortcuts=shortcuts, on_progress=_on_progress
    )
    with (
        tracking(_trackers, sweep.name, sweep.swept, on_case) as on_case,
        Session(sweep, out, replace(options, on_case=on_case)) as session,
    ):
        cases = session.plan(Planner.add_grid)
        session.enter(cases)
        if limits:
            Rounds(session, limits).run()
        else:
            session.request((case, None) for case in cases)
            session.wait()
        if verify and session.shortfall:
            log.info("--verify waits for the run that finishes the sweep, since the budget is spent.")
        elif verify:
            session.publish()
            verification.verify(session, Results(out, sweep=session.sweep_id))
    return Results(out, sweep=session.sweep_id)


def search(
    sweep: SweepLike,
    out: Location | None = None,
    *,
    within: float | None = None,
    front: bool | None = None,
    each_task: bool | None = None,
    safe: bool | None = None,
    metric: str | None = None,
    mode: str | None = None,
    space: Mapping[str, Any] | None = None,
    sampler: Any = None,
    budget: Mapping[str, float] | None = None,
    confirm: float | None = None,
    seed: int | None = None,
    fresh: bool = False,
    address: str | None = None,
    shortcuts: bool = True,
    on_case: OnCase | None = None,
    _on_progress: Callable[[Progress], None] | None = None,
    _trackers: Sequence[str] = (),
    _place_of: Callable[[str], str] = "the argument `{}`".format,
) -> "SearchResults":
    """Spend samples only where the answer is still open. An argument replaces that key of the `search` section.

    >>> search("sweeps/quickstart.yaml", "results/quickstart", within=1).answer()
    """
    from raybench.searcher.driver import run_search
    from raybench.searcher.settings import read_search

    sweep = as_sweep(sweep)
    given = {"within": within, "front": front, "metric": metric, "mode": mode, "space": space, "sampler": sampler}
    given |= {"budget": budget, "confirm": confirm, "seed": seed, "each_task": each_task, "safe": safe}
    checked = read_search(sweep, {key: (value, _place_of(key)) for key, value in given.items()})
    return run_search(
        checked,
        store_of(sweep, out),
        pool=pool_for(sweep, address),
        fresh=fresh,
        shortcuts=shortcuts,
        on_progress=_on_progress,
        on_case=on_case,
        trackers=_trackers,
    )


def rescore(source: str, out: str | None, name: str | None, overrides: Section) -> StoredResults:
    """Score stored answers again. `source` is a store, or a sweep file whose store is `out`."""
    sweep = read_sweep(source, overrides) if out or os.path.isfile(source) else None
    return rescoring.rescore(store_of(sweep, out) if sweep else source, name=name, sweep=sweep, overrides=overrides)


def status(store: Location, *, watch: bool) -> Iterator[dict[str, Any]]:
    """The row of `raybench status`. With `watch`, another follows every few seconds until the run has ended."""
    # One who watches must not be sent away by a driver that only stalls.
    watcher = Watcher(store, patience_s=lease.LEASE_S if watch else lease.SILENT_S)
    yield (row := watcher.look())
    while watch and row["state"] in UNDER_WAY:
        time.sleep(_WATCH_EVERY_S)
        yield (row := watcher.look())


def submit(sweep: Sweep, command: list[str], out: str, address: str) -> "Submission":
    """Check a sweep, and start a Ray job that gives it to this command of raybench."""
    from raybench.cluster.submit import Submission

    plan(sweep)
    return Submission(address, sweep, command, out)


def doctor(sweep: Sweep | None, address: str | None) -> list[dict[str, Any]]:
    """The rows of `raybench doctor`."""
    from raybench.cluster.doctor import examine

    if sweep is None:
        return examine([], Resources(), address)
    with TaskPool(1) as scorers:
        cases = Planner(as_grid(sweep), scorers, lenient=True).add_grid()
    return examine([case.settings for case in one_per_model(cases)], sweep.resources, address)
