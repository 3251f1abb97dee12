"""The blocks that the cases of one document have reached.

A block attends only to itself and to earlier blocks. So its scores and its cache follow from the tokens up to its
end, whichever case reached them, and at whichever step.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from raybench.engines.decoding.scores import Measure, Sampling, Scores

Tokens = tuple[int, ...]


@dataclass(eq=False, slots=True)
class Node:
    """Some tokens, masks included, after those of its ancestors. Positions count from the start of the prompt.

    A node without a parent is a prompt, padded with masks to whole blocks, or a whole text or canvas. Any other
    begins with one block. It may overlap its parent, and then sees the parent's tokens only where it has none.
    """

    tree: "Tree"
    parent: "Node | None"
    start: int
    tokens: Tokens
    masks: Sequence[int]
    """The positions to score."""
    scores: Scores | None = None
    """Set by the executor, and kept when the cache is given up."""
    cache: Any = None
    """The executor's handle on the keys and values. A node has one only while all its ancestors do."""
    is_kept: bool = True
    """False if it will have no children, so that its cache is given up as soon as it has been computed."""
    decisions: dict[Hashable, Any] = field(default_factory=dict)
    """What walks have made of the scores, for the next walk that comes by."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def lineage(self) -> Iterator["Node"]:
        """The node, then its ancestors."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent


@dataclass(eq=False)
class Tree:
    block: int = 0
    """0 where every position attends to every other."""
    prompt_length: int = 0
    whole_prompt: bool = False
    """As in d2f's prefill, the prompt's positions see each other and nothing else."""
    sampling: Sampling = field(default_factory=Sampling)
    """A tree that draws serves one walk."""
    seed: int = 0
    measures: set[Measure] = field(default_factory=set)
    nodes: dict[Hashable, Node] = field(default_factory=dict)

    def child(self, parent: Node, start: int, tokens: Tokens, mask: int) -> Node:
        node = self.nodes.get((parent, start, tokens))
        if node is None:
            first = self.prompt_length
            masks = [position for position, token in enumerate(tokens, start) if token == mask and position >= first]
            node = self.nodes[parent, start, tokens] = Node(self, parent, start, tokens, masks)
        return node

    def root(self, tokens: Tokens, masks: Sequence[int]) -> Node:
        if tokens not in self.nodes:
            self.nodes[tokens] = Node(self, None, 0, tokens, masks)
        return self.nodes[tokens]
