"""Where engines run: Ray, its nodes, and the pool of engine actors. It knows nothing of cases or scores."""
