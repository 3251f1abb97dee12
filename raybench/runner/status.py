"""How far a store's latest command has got, from the store alone. Nothing here writes or locks."""

import time
from typing import Any

import pyarrow.compute as pc

from raybench.errors import ConfigError
from raybench.store import lease
from raybench.store.files import Files, Location
from raybench.store.marker import read_marker, run_records
from raybench.store.results import Results

_LOOK_S = 0.25


class Watcher:
    """A driver counts as dead once its lock has not been renewed for `patience_s`."""

    def __init__(self, store: Location, *, patience_s: float) -> None:
        self._store = store
        self._files = Files(store)
        if read_marker(self._files) is None:
            raise ConfigError(f"{self._files.label} is not a raybench store. Give the --out of a `raybench run`.")
        self._pulse = lease.Pulse(self._files, patience_s)

    def look(self) -> dict[str, Any]:
        """The row of `raybench status`. If the store is locked, the first call waits for a sign of life."""
        while _are_in_doubt(drivers := self._pulse.drivers()):
            time.sleep(_LOOK_S)
        run, is_alive = self._latest_run(drivers)
        if not run.get("outcome") and not is_alive and self._pulse.drivers() != drivers:
            return self.look()  # a driver began in between
        is_running = is_alive and not run.get("outcome")
        progress = run.get("progress", {}) if is_running else {}
        # A search decides as it goes how much more it needs.
        has_end = run.get("command") != "search"
        state = "dead" if not is_alive else "running" if "sweep" in run else "starting"
        return {
            "state": run.get("outcome") or (state if run else "empty"),
            "alive": is_alive,
            "command": run.get("command"),
            "host": run.get("host"),
            "started_at": run.get("started_at"),
            "finished_at": run.get("finished_at"),
            **self._sweep_columns(run.get("sweep")),
            "samples_generated": run.get("samples_generated") if _has_counts(run) else None,
            "samples_left": progress["samples"] - progress["samples_done"] if progress and has_end else None,
            "device_s": run.get("device_s") if _has_counts(run) else None,
            "engines": progress.get("engines"),
            "left_s": progress.get("left_s") if has_end else None,
            "note": progress.get("note") or None,
        }

    def _latest_run(self, drivers: list[lease.Driver]) -> tuple[dict[str, Any], bool]:
        """Its record, or only its host if it has not written one yet, and whether its driver lives."""
        records = {record["run_id"]: record for record in run_records(self._files)[0]}
        if drivers:
            driver = max(drivers, key=lambda driver: (bool(driver.is_alive), driver.run_id in records))
            return records.get(driver.run_id, {"host": driver.host}), bool(driver.is_alive)
        # The order of the marker's list owes nothing to the drivers' clocks. The first release kept no such list.
        marker = read_marker(self._files, warn=False)
        listed = marker.runs if marker else []
        order = [*records, *(run_id for run_id in listed if run_id in records)]
        return records[order[-1]] if order else {}, False

    def _sweep_columns(self, sweep_id: str | None) -> dict[str, Any]:
        columns = dict.fromkeys(
            ("sweep", "cases", "cases_done", "cases_failed", "cases_pruned", "n_docs", "n_docs_total")
        )
        marker = read_marker(self._files, warn=False)
        if marker is None or not marker.sweeps:
            return columns
        entry = next((entry for entry in marker.sweeps if entry["id"] == sweep_id), marker.sweeps[-1])
        results = Results(self._store, sweep=entry["id"])
        cases = results.cases()
        cases = cases.filter(pc.is_null(cases["members"]))
        statuses, record = cases["status"].to_pylist(), results.record()
        planned = record["n_cases"] - len(record.get("removed", ()))
        return {
            "sweep": entry["name"],
            "cases": max(planned, len(cases)),
            **{f"cases_{status}": statuses.count(status) for status in ("done", "failed", "pruned")},
            "n_docs": pc.sum(cases["n_docs"]).as_py() or 0,
            # In a very large sweep a case has no row before its first sample.
            "n_docs_total": pc.sum(cases["n_docs_total"]).as_py() if len(cases) >= planned else None,
        }


def _are_in_doubt(drivers: list[lease.Driver]) -> bool:
    signs = {driver.is_alive for driver in drivers}
    return None in signs and True not in signs


def _has_counts(run: dict[str, Any]) -> bool:
    """The first release wrote them only when a run ended."""
    return bool(run.get("outcome") or "progress" in run)
