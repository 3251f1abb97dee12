"""What all kinds of walk have in common."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass

from raybench.engines.decoding.acceptance import Threshold, Verdict
from raybench.engines.decoding.history import History
from raybench.engines.decoding.policy import Conventions, Policy
from raybench.engines.decoding.rounding import Account, Weighing
from raybench.engines.decoding.scores import Measure, Sampling, Scores
from raybench.engines.decoding.tree import Node, Tree
from raybench.engines.protocol import Request
from raybench.records import Answer

_FORWARDS_FOR_EACH_TOKEN = 4
"""Without `max_nfe`, this ends a request whose rule hides tokens again."""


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
    history: History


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

    def run(self, tree: Tree) -> Steps:
        """Yield each node that must be computed, with its ancestors, before the walk can go on."""
        outcome = yield from self._steps(tree, History(self.request.seed, self._output_index))
        self.policy.rule.check()
        return outcome

    @abstractmethod
    def _steps(self, tree: Tree, history: History) -> Steps: ...

    def verdict(self, node: Node, scores: Scores, masks: Sequence[int], places: range, history: History) -> Verdict:
        """The rule's, on one block of the node."""
        verdict = self.policy.rule.choose(scores, masks, places, history)
        if verdict.hidden:
            history.has_hidden = True
            if not self.shares:
                # It can now come back to a node, and must then run it again.
                node.tree.nodes.clear()
        return verdict

    def _is_going_in_circles(self, history: History, length: int) -> bool:
        if not history.has_hidden:
            return False
        return history.forward >= (self.request.settings["max_nfe"] or _FORWARDS_FOR_EACH_TOKEN * length)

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
        choices, standing = [], outcome.history.standing()
        for forward, node, accepted, _ in outcome.history.decisions:
            assert node.scores is not None
            places = list(map(self._output_index, node.masks))
            # A stored trace has only each token's last acceptance.
            lasting = [i for i in accepted if places[i] in standing and standing[places[i]].forward == forward]
            choices.append(Weighing(forward, places, node.scores, lasting))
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
        for forward, node, accepted, hidden in outcome.history.decisions:
            assert node.scores is not None
            for index in accepted:
                if (place := self._output_index(node.masks[index])) < count:
                    accepted_at[place], confidence[place] = forward, node.scores.confidence[index]
            for place in hidden:
                if place < count:
                    accepted_at[place] = confidence[place] = None
        return accepted_at, confidence


def ends_in_a_run(tokens: Sequence[int], length: int) -> bool:
    return len(tokens) >= length and len(set(tokens[-length:])) == 1
