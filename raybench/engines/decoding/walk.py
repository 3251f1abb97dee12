"""What all kinds of walk have in common."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from raybench.engines.decoding.acceptance import Threshold
from raybench.engines.decoding.policy import Conventions, Policy
from raybench.engines.decoding.rounding import Account, Choice
from raybench.engines.decoding.scores import Measure, Sampling
from raybench.engines.decoding.tree import Node, Tree
from raybench.engines.protocol import Request
from raybench.records import Answer


class Decision(NamedTuple):
    """What one forward accepted of a node's masks."""

    forward: int
    """Counted from 1."""
    node: Node
    accepted: Sequence[int]
    """Indices into the node's masks and scores."""


@dataclass(slots=True, kw_only=True)
class Outcome:
    output_ids: list[int]
    finish_reason: str
    nfe: int
    decode_tokens: int
    decode_nfe: int
    rows: int
    """The token positions that the request would put through the model in Diffulex's loop, or in the published code."""
    first_token_at: float | None
    decisions: list[Decision] = field(default_factory=list)


Steps = Generator[Node, None, Outcome]


class Walk(ABC):
    """One request's way from its prompt to its answer. It counts its own forwards, whoever ran them."""

    def __init__(
        self, request: Request, prompt: Sequence[int], policy: Policy, conventions: Conventions, *, shares: bool
    ) -> None:
        self.request = request
        self.prompt = prompt
        self.policy = policy
        self.conventions = conventions
        self.shares = shares and not request.settings["temperature"] and not request.wants_account
        """A walk that does not share has a tree of its own, and waits for every forward that it counts."""

    @property
    @abstractmethod
    def tree_key(self) -> Hashable:
        """Equal for walks that can go through one tree."""

    @property
    def sampling(self) -> Sampling:
        return Sampling(temperature=self.request.settings["temperature"], top_p=self.request.settings["top_p"])

    def new_tree(self) -> Tree:
        measures: set[Measure] = {"margin"} if self.request.wants_account else set()
        return Tree(sampling=self.sampling, seed=self.request.seed, measures=measures)

    def join(self, tree: Tree) -> None:
        """Tell the tree what this walk needs of nodes, whichever walk makes them."""
        tree.measures |= self.policy.rule.measures

    @abstractmethod
    def steps(self, tree: Tree) -> Steps:
        """Yield each node that must be computed, with its ancestors, before the walk can go on."""

    def answer(self, outcome: Outcome, text: str) -> Answer:
        ids = outcome.output_ids
        accepted_at, confidence = self._trace(outcome)
        return Answer(
            request_id=self.request.id,
            text=text,
            output_ids=ids,
            input_tokens=len(self.prompt),
            output_tokens=len(ids) - ids.count(self.conventions.mask),
            nfe=outcome.nfe,
            decode_tokens=outcome.decode_tokens,
            decode_nfe=outcome.decode_nfe,
            rows_asked=outcome.rows,
            finish_reason=outcome.finish_reason,
            first_token_at=outcome.first_token_at,
            accepted_at=accepted_at,
            confidence=confidence,
            account=self.account(outcome) if self.request.wants_account else None,
        )

    def account(self, outcome: Outcome) -> Account:
        choices = []
        for forward, node, accepted in outcome.decisions:
            assert node.scores is not None
            choices.append(Choice(forward, list(map(self._output_index, node.masks)), node.scores, accepted))
        return Account(
            output_ids=outcome.output_ids,
            nfe=outcome.nfe,
            finish_reason=outcome.finish_reason,
            choices=choices,
            threshold=self.policy.threshold if isinstance(self.policy.rule, Threshold) else None,
            tolerance=self.conventions.tolerance,
        )

    @abstractmethod
    def _output_index(self, position: int) -> int:
        """Where in the output the token at this position goes."""

    def _trace(self, outcome: Outcome) -> tuple[list[int | None], list[float | None]]:
        count = len(outcome.output_ids)
        accepted_at: list[int | None] = [None] * count
        confidence: list[float | None] = [None] * count
        for forward, node, accepted in outcome.decisions:
            assert node.scores is not None
            for index in accepted:
                if (place := self._output_index(node.masks[index])) < count:
                    accepted_at[place], confidence[place] = forward, node.scores.confidence[index]
        return accepted_at, confidence


def ends_in_a_run(tokens: Sequence[int], length: int) -> bool:
    return len(tokens) >= length and len(set(tokens[-length:])) == 1
