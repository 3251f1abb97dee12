"""One copy of the model: the documents that it holds, its cache, and what goes into its next batch."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from raybench.engines.decoding.acceptance import RuleError
from raybench.engines.decoding.block import LacksMeasure
from raybench.engines.decoding.tree import Node, Tree
from raybench.engines.decoding.walk import Outcome, Steps, Walk
from raybench.errors import RunError

Finished = tuple[Walk, Outcome | RunError]


class NotForTheTree(RunError):
    """The tree cannot decode this request. An engine that has another way may still do so."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Rows are token positions. What one walk needs for one forward stays together, even beyond a batch's limits."""

    batch_rows: int
    batch_nodes: float = math.inf
    spare_rows: float
    """Once the cache holds more than this, the blocks that no walk stands on are given up."""
    cache_rows: float = math.inf
    """The cache never holds more than this."""


class WalkGroup:
    """The walks that go through one tree."""

    def __init__(self) -> None:
        self.unstarted: list[Walk] = []
        self.tree: Tree | None = None
        self.waiting: dict[Node, list[tuple[Walk, Steps]]] = {}
        self.cached: list[Node] = []
        self.lacks_measure = False


class Replica:
    def __init__(self, limits: Limits, release: Callable[[Node], None]) -> None:
        self.documents: dict[Hashable, WalkGroup] = {}
        """The oldest first. Younger ones get only the room in a batch that older ones leave."""
        self.forwards = 0
        """How many times a walk has had nodes put into a batch."""
        self._limits = limits
        self._release = release
        self._cached_rows = 0
        self._batch: dict[Node, WalkGroup] = {}
        self._batch_rows = 0
        self._finished: list[Finished] = []

    def next_batch(self) -> list[Node]:
        """The nodes to compute. Each comes after its parent, unless that is in the cache."""
        if self._cached_rows > self._limits.spare_rows:
            for document in self.documents.values():
                self._keep_only(document, list(document.waiting))
        for document in self.documents.values():
            # Answers grow, so a document begins only while half of the cache is free.
            is_crowded = 2 * (self._cached_rows + self._batch_rows) > self._limits.cache_rows
            if document.tree is None and is_crowded:
                break
            self._start(document)
            # The walks that moved last go first. In a cache that is too small for all, they then finish one by one.
            if not all(self._add(document, node) for node in reversed(list(document.waiting))):
                break
        return list(self._batch)

    def advance(self) -> list[Finished]:
        """Once the batch is computed, move its walks on, and return those that have finished."""
        batch, self._batch, self._batch_rows = self._batch, {}, 0
        for node, document in batch.items():
            if not node.is_kept:
                self._release(node)
                node.cache = None
            elif node.cache is not None:
                document.cached.append(node)
                self._cached_rows += len(node.tokens)
            for walk, steps in document.waiting.pop(node, ()):
                self._resume(document, walk, steps)
        for key in [key for key, document in self.documents.items() if not document.waiting and not document.unstarted]:
            self._forget(self.documents.pop(key))
        finished, self._finished = self._finished, []
        return finished

    def drop_cache(self) -> None:
        for document in self.documents.values():
            self._keep_only(document, [])

    def _start(self, document: WalkGroup) -> None:
        walks, document.unstarted = document.unstarted, []
        if document.lacks_measure:
            # This happens only until a rule has been seen to ask. Then trees have the measure from their start.
            walks += [walk for waiting in document.waiting.values() for walk, _ in waiting]
            self._forget(document)
            document.tree, document.waiting, document.lacks_measure = None, {}, False
        for walk in walks:
            document.tree = document.tree or walk.new_tree()
            walk.join(document.tree)
        for walk in walks:
            assert document.tree is not None
            self._resume(document, walk, walk.run(document.tree))

    def _resume(self, document: WalkGroup, walk: Walk, steps: Steps) -> None:
        try:
            node = next(steps)
        except StopIteration as end:
            self._finished.append((walk, end.value))
        except RuleError as error:
            self._finished.append((walk, error))
        except LacksMeasure:
            document.unstarted.append(walk)
            document.lacks_measure = True
        else:
            document.waiting.setdefault(node, []).append((walk, steps))

    def _add(self, document: WalkGroup, node: Node) -> bool:
        """Put a node and its uncached ancestors into the batch. False if the batch has no room for them."""
        limits = self._limits
        lacking = []
        for ancestor in node.lineage():
            if ancestor.cache is not None or ancestor in self._batch:
                break
            lacking.append(ancestor)
        if not lacking:
            return True
        rows = self._batch_rows + sum(len(each.tokens) for each in lacking)
        if self._batch:
            is_full = len(self._batch) + len(lacking) > limits.batch_nodes or rows > limits.batch_rows
            if is_full or self._cached_rows + rows > limits.cache_rows:
                return False
        elif not self._make_room(rows, node):
            error = NotForTheTree("the KV cache cannot hold this request. Raise gpu_memory_utilization or num_pages.")
            self._finished += [(walk, error) for walk, _ in document.waiting.pop(node)]
            return True
        self._batch.update(dict.fromkeys(reversed(lacking), document))
        self._batch_rows = rows
        self.forwards += 1
        return True

    def _make_room(self, rows: int, node: Node) -> bool:
        """Take the cache from other walks, the youngest document's first. They will have it computed again."""
        for document in reversed(self.documents.values()):
            if self._cached_rows + rows <= self._limits.cache_rows:
                break
            self._keep_only(document, [node])
        return self._cached_rows + rows <= self._limits.cache_rows

    def _keep_only(self, document: WalkGroup, nodes: list[Node]) -> None:
        """Give up a document's cache, but for these nodes and their ancestors."""
        kept: set[Node] = set()
        for node in nodes:
            for ancestor in node.lineage():
                if ancestor in kept:
                    break
                kept.add(ancestor)
        for node in document.cached:
            if node not in kept:
                self._release(node)
                node.cache = None
                self._cached_rows -= len(node.tokens)
        document.cached = [node for node in document.cached if node in kept]

    def _forget(self, document: WalkGroup) -> None:
        self._keep_only(document, [])
        if document.tree is not None:
            document.tree.nodes.clear()  # nodes refer to their tree, and would wait for the cycle collector
