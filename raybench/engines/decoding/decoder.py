"""Drives walks with an executor."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from raybench.engines.decoding.replica import Finished, Limits, Replica, WalkGroup
from raybench.engines.decoding.tree import Node
from raybench.engines.decoding.walk import Outcome, Walk

SHARED_DOCUMENTS = 16
"""With a grid's cases, about this many documents have enough distinct blocks at each step to fill a batch."""


class Executor(ABC):
    """Puts nodes through a model."""

    limits: Limits
    replicas = 1
    """How many copies of the model there are, each with a cache of its own."""

    @abstractmethod
    def run(self, batches: Sequence[Sequence[Node]]) -> None:
        """Compute one batch on each replica. Set each node's `cache`, and its `scores` where it has none."""

    def release(self, node: Node) -> None:
        """The node's `cache` is about to be dropped."""
        return None


class Decoder:
    def __init__(self, executor: Executor) -> None:
        self.rows_asked = self.rows_run = 0
        self.unfinished: dict[Walk, None] = {}
        self._executor = executor
        self._replicas = [Replica(executor.limits, executor.release) for _ in range(executor.replicas)]

    @property
    def forwards(self) -> int:
        return sum(replica.forwards for replica in self._replicas)

    def submit(self, walk: Walk) -> None:
        key = walk.tree_key if walk.shares else walk
        holders = (replica for replica in self._replicas if key in replica.documents)
        replica = next(holders, None) or min(self._replicas, key=lambda replica: len(replica.documents))
        if key not in replica.documents:
            replica.documents[key] = WalkGroup()
        replica.documents[key].unstarted.append(walk)
        self.unfinished[walk] = None

    def step(self) -> list[Finished]:
        """Run one batch on each replica, and return the walks that have finished."""
        batches = [replica.next_batch() for replica in self._replicas]
        if any(batches):
            self._executor.run(batches)
            self.rows_run += sum(len(node.tokens) for batch in batches for node in batch)
        finished = [each for replica in self._replicas for each in replica.advance()]
        for walk, outcome in finished:
            del self.unfinished[walk]
            if isinstance(outcome, Outcome):
                self.rows_asked += outcome.rows
        return finished

    def drop_cache(self) -> None:
        """Leave the cache to somebody else. Unfinished walks will have their blocks computed again."""
        for replica in self._replicas:
            replica.drop_cache()
