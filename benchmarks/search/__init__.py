"""Replaying the results of full grids through the search, beside ASHA and TPE at the same cost."""

from benchmarks.search.figures import run

__all__ = ["run"]
