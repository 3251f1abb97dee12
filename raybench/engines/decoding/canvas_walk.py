"""LLaDA's and Dream's own samplers, and Fast-dLLM's caches: blocks filled in turn on a canvas that is all in view.

A forward over the whole canvas is a root of the tree, whichever strategy or rule reached it. With a cache, a block's
later forwards are children of its first, whose keys and values serve every position that they do not cover.
"""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from raybench import records
from raybench.config import strategies
from raybench.engines.decoding.families import family_of
from raybench.engines.decoding.history import Decision, History
from raybench.engines.decoding.policy import Conventions, Policy
from raybench.engines.decoding.schedule import Schedule, block_sizes, fills_first_position_alone
from raybench.engines.decoding.scores import Sampling
from raybench.engines.decoding.tree import Node, Tokens, Tree
from raybench.engines.decoding.walk import Outcome, Steps, Walk
from raybench.engines.protocol import Request


@dataclass(eq=False)
class CanvasTree(Tree):
    sizes: set[int] = field(default_factory=set)
    """The block sizes of its walks."""
    cached_sizes: set[int] = field(default_factory=set)
    """Those of the walks that have a cache."""


class CanvasWalk(Walk):
    def __init__(
        self,
        request: Request,
        prompt: Sequence[int],
        policy: Policy,
        conventions: Conventions,
        *,
        shares: bool,
        max_length: int,
    ) -> None:
        super().__init__(request, prompt, policy, conventions, shares=shares)
        settings = request.settings
        self._may_skip = shares and not request.wants_account
        """Also a walk that draws, and so shares nothing, can leave out forwards that change no answer."""
        self._length: int = settings["max_tokens"]
        self._sizes = block_sizes(settings)
        self._strategy = settings["decoding_strategy"]
        self._is_first_alone = fills_first_position_alone(settings)
        self._eos = None if settings["ignore_eos"] else conventions.eos

    @property
    def tree_key(self) -> Hashable:
        return CanvasTree, tuple(self.prompt), self._length, self.sampling

    @property
    def sampling(self) -> Sampling:
        is_dream = family_of(self.request.settings).canvas_sampler == "dream"
        return replace(super().sampling, tempers_confidence=is_dream, prefers_high_ids=False)

    def new_tree(self) -> Tree:
        return CanvasTree(**vars(super().new_tree()))

    def join(self, tree: Tree) -> None:
        super().join(tree)
        assert isinstance(tree, CanvasTree)
        tree.sizes.add(self.policy.block)
        if self._strategy != strategies.FULL:
            tree.cached_sizes.add(self.policy.block)

    def _steps(self, tree: Tree, history: History) -> Steps:
        assert isinstance(tree, CanvasTree)
        mask, first, rule = self.conventions.mask, len(self.prompt), self.policy.rule
        max_nfe = self.request.settings["max_nfe"]
        answer = [mask] * self._length
        forwards: list[int] = []
        """Of each block so far."""
        first_token_at = None
        for low, size in zip(range(0, self._length, self.policy.block), self._sizes, strict=True):
            places = range(low, low + size)
            masks = list(places)
            forwards.append(0)
            while masks:
                if forwards[-1] == 0 or self._strategy == strategies.FULL:
                    node = opening = self._whole(tree, answer, masks[0])
                else:
                    node = self._part(tree, opening, answer, low, size, masks)
                if node.scores is None:
                    yield node
                assert node.scores is not None
                if not node.is_kept:
                    node.tokens = ()  # it is never computed again, and a tree has thousands
                forwards[-1] += 1
                history.forward += 1
                _, _, accepted, hidden = decision = self._decide(node, masks, places, history)
                for index in accepted:
                    answer[node.masks[index] - first] = node.scores.token[index]
                for place in hidden:
                    answer[place] = mask
                masks = [place for place in places if answer[place] == mask]
                history.decisions.append(decision)
                if accepted and first_token_at is None:
                    first_token_at = time.perf_counter()

                if history.forward == max_nfe or self._is_going_in_circles(history, self._length):
                    return self._outcome(answer, forwards, history, first_token_at)
                if isinstance(rule, Schedule) and self._may_skip and self._has_ended(answer, masks, low + size):
                    return self._outcome(answer, _capped(rule.forwards, max_nfe), history, first_token_at)
        return self._outcome(answer, forwards, history, first_token_at)

    def _whole(self, tree: CanvasTree, answer: list[int], first_mask: int) -> Node:
        """It scores as far as the block of any walk reaches, so that one node serves them all."""
        mask, first = self.conventions.mask, len(self.prompt)
        end = min(max(first_mask // size * size + size for size in tree.sizes), self._length)
        opens_block = any(
            first_mask % size == 0 and set(answer[first_mask:end]) == {mask} for size in tree.cached_sizes
        )
        key = (tuple(answer[:end]), opens_block)
        if key in tree.nodes:
            return tree.nodes[key]
        masks = [first + place for place in range(first_mask, end) if answer[place] == mask]
        return self._noted(key, Node(tree, None, 0, (*self.prompt, *answer), masks, is_kept=opens_block))

    def _part(self, tree: Tree, opening: Node, answer: list[int], low: int, size: int, masks: list[int]) -> Node:
        first, width = len(self.prompt), self._later_width(low, size)
        key = (opening, width, tuple(answer[low : low + size]))
        if key in tree.nodes:
            return tree.nodes[key]
        tokens: Tokens = tuple(answer[low : low + width])
        return self._noted(key, Node(tree, opening, first + low, tokens, [first + m for m in masks], is_kept=False))

    def _noted(self, key: Hashable, node: Node) -> Node:
        """A step may accept nothing. A walk that does not share then runs the same canvas again, and draws anew."""
        if self.shares:
            node.tree.nodes[key] = node
        return node

    def _later_width(self, low: int, size: int) -> int:
        """The rows of a block's forwards after its first."""
        if self._strategy == strategies.FULL:
            return len(self.prompt) + self._length
        return size if self._strategy == strategies.DUAL_CACHE else self._length - low

    def _decide(self, node: Node, masks: list[int], places: range, history: History) -> Decision:
        assert node.scores is not None
        if self._is_first_alone:
            if masks[0] == places[0]:
                return Decision(history.forward, node, [0])
            places = places[1:]  # no later forward could fill the first again
        scores = node.scores[: len(masks)]
        accepted, hidden, _ = self.verdict(node, scores, masks, places, history)
        if not accepted and not isinstance(self.policy.rule, Schedule):
            accepted = [self.conventions.surest(scores.confidence)]
        return Decision(history.forward, node, accepted, hidden)

    def _has_ended(self, answer: list[int], masks: list[int], block_end: int) -> bool:
        """Whether every position before an end token is filled."""
        return self._eos in answer[: masks[0] if masks else block_end]

    def _outcome(
        self, answer: list[int], forwards: list[int], history: History, first_token_at: float | None
    ) -> Outcome:
        output = answer[: answer.index(self._eos)] if self._eos in answer else answer
        unfilled = output.count(self.conventions.mask)
        reason = records.EOS if len(output) < self._length else records.MAX_TOKENS
        whole, lows = len(self.prompt) + self._length, range(0, self._length, self.policy.block)
        blocks = zip(forwards, lows, self._sizes, strict=False)
        return Outcome(
            output_ids=output,
            finish_reason=records.MAX_NFE if unfilled else reason,
            nfe=sum(forwards),
            decode_tokens=len(output) - unfilled,
            decode_nfe=sum(forwards),
            rows=sum(whole + (count - 1) * self._later_width(low, size) for count, low, size in blocks),
            first_token_at=first_token_at,
            history=history,
        )

    def _output_index(self, position: int) -> int:
        return position - len(self.prompt)


def _capped(forwards: list[int], most: int | None) -> list[int]:
    """The forwards of each block, as far as `most` in all."""
    left, capped = most or sum(forwards), []
    for count in forwards:
        if left > 0:
            capped.append(min(count, left))
        left -= count
    return capped
