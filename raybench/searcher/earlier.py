"""What earlier runs of the same search left in the store."""

from dataclasses import dataclass, field, replace
from typing import Any

from raybench.config.sweep import Sweep
from raybench.config.yaml_reader import located, plain
from raybench.errors import ConfigError
from raybench.runner.session import Session, sweep_id
from raybench.searcher.race import RACE_VERSION
from raybench.searcher.settings import Search
from raybench.store.files import Location
from raybench.store.results import Results


@dataclass(frozen=True)
class Earlier:
    device_s: float = 0.0
    rows_run: int = 0
    found: dict[str, Any] = field(default_factory=dict)
    """The search's record."""
    rows: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def read(cls, out: Location, sweep_id: str) -> "Earlier":
        try:
            results = Results(out, sweep=sweep_id)
            runs, found, cases = results.runs(), results.record().get("search", {}), results.cases()
        except ConfigError:
            return cls()
        return cls(
            device_s=sum(run["device_s"] for run in runs),
            rows_run=sum(run.get("rows_run") or 0 for run in runs),
            found=found,
            rows=cases.select(["case_id", "n_docs", "score", "pruned_reason"]).to_pylist(),
        )

    @property
    def is_decided_by_another_race(self) -> bool:
        """Today's race would ask for other samples, so it cannot resume through those of an earlier release's."""
        found = self.found
        is_decided = bool(found.get("decided")) and not found["n_failed"] and not found.get("rescored")
        return is_decided and found.get("race") != RACE_VERSION

    def still_holds(self, session: Session, out: Location) -> bool:
        """Take up the search as it ended, and say whether the store has all that it was decided on, unchanged."""
        planner = session.planner
        for values in self.found["points"]:
            planner.add(values)
        session.enter(list(planner.cases.values()))
        reasons = {row["case_id"]: row["pruned_reason"] for row in self.rows}
        for case, job in session.jobs.of.items():
            session.jobs.prune(job, reasons.get(case.case_id))
        session.extra["search"] = self.found
        session.wait()
        session.publish()
        now = {row["case_id"]: row for row in Results(out, sweep=session.sweep_id).cases().to_pylist()}

        def is_there(old: dict[str, Any]) -> bool:
            new = now.get(old["case_id"])
            if new is None or new["n_docs"] != old["n_docs"]:
                return new is not None and new["n_docs"] > old["n_docs"]
            return bool(new["score"] == old["score"])

        return all(map(is_there, self.rows))


def find_earlier(search: Search, sweep: Sweep, out: Location) -> tuple[Sweep, Earlier]:
    """What the store has of this search, and the sweep under whose id it is stored.

    Where earlier releases searched as measured, their default, the id was made without the key `safe`.
    """
    earlier = Earlier.read(out, sweep_id(sweep, "search"))
    if earlier.found or search.options.within is None or search.section.get("safe"):
        return sweep, earlier
    assert sweep.search is not None
    without = {key: value for key, value in plain(sweep.search).items() if key != "safe"}
    former_sweep = replace(sweep, search=located(without, sweep.search.place))
    former = Earlier.read(out, sweep_id(former_sweep, "search"))
    return (former_sweep, former) if former.is_decided_by_another_race else (sweep, earlier)
