"""Searching a sweep: spaces, samplers, and a race that spends samples only where the answer is open."""
