"""What the records of runs say about shared work. Those of earlier releases say nothing of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

Runs = Sequence[dict[str, Any]]


class SharedRows(NamedTuple):
    """Token positions: those that the samples would take if each were decoded alone, and those that were run."""

    asked: int
    run: int

    @property
    def ratio(self) -> str:
        return f"{self.asked / self.run:,.2f}x"


def rows_of(runs: Runs) -> SharedRows | None:
    counted = [run for run in runs if run.get("rows_run") and run.get("rows_asked") is not None]
    if not counted:
        return None
    return SharedRows(sum(run["rows_asked"] for run in counted), sum(run["rows_run"] for run in counted))


def rows_in_words(runs: Runs) -> str | None:
    rows = rows_of(runs)
    return f"{rows.asked:,} rows asked for, {rows.run:,} run ({rows.ratio})" if rows else None


def audits_in_words(runs: Runs) -> str | None:
    audits = [audit for run in runs for audit in run.get("audits", ())]
    if not audits:
        return None
    parts = [f"audit: {sum(audit['requests'] for audit in audits):,} requests run both ways"]
    if rounding := sum(audit["rounding"] for audit in audits):
        parts.append(f"{rounding:,} parted by rounding")
    if fallbacks := sum(bool(audit["fallback"]) for audit in audits):
        parts.append(f"{fallbacks:,} of {len(audits):,} engines fell back to fewer shortcuts")
    return ", ".join(parts if rounding or fallbacks else [*parts, "no difference"])
