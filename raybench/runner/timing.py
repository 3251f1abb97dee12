"""Moved to `raybench.cluster.timing`."""

from raybench.cluster.timing import load_of, measure, poisson_arrivals

__all__ = ["load_of", "measure", "poisson_arrivals"]
