"""Diffulex's `d2f` and `multi_bd`: a window of blocks that slides over the answer."""

import math
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import cast

from raybench import records
from raybench.engines import lengths
from raybench.engines.decoding.families import family_of
from raybench.engines.decoding.history import Decision, History
from raybench.engines.decoding.policy import Conventions, Policy
from raybench.engines.decoding.tree import Node, Tokens, Tree
from raybench.engines.decoding.walk import Outcome, Steps, Walk, ends_in_a_run
from raybench.engines.protocol import Request

_FORCED = "forced"


@dataclass(frozen=True, slots=True)
class _Draft:
    """A block as it stands after a forward."""

    tokens: Tokens
    filled: int
    """How many of the tokens are the prompt's, or have been accepted."""
    accepted: Sequence[int] = ()
    """Which masks of the block's previous version that forward filled."""
    eos_at: int | None = None
    """The position of the first end token among them."""
    hidden: Sequence[int] = ()
    """The places in the answer that it made masks again."""


class BlockWalk(Walk):
    _whole_prompt = False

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
        sampling = lengths.sampling_for(settings)
        self._max_length = max_length
        self._max_tokens: int = sampling["max_tokens"]
        self._max_nfe: int | None = sampling["max_nfe"]
        self._max_repetition_run: int | None = sampling["max_repetition_run"]
        self.stops_at_eos: bool = not sampling["ignore_eos"]
        self.accepts_in_prefill = family_of(settings).accepts_in_prefill

    @property
    def tree_key(self) -> Hashable:
        return tuple(self.prompt), self.policy.block, self._whole_prompt, self.sampling

    def new_tree(self) -> Tree:
        tree = super().new_tree()
        return replace(tree, block=self.policy.block, prompt_length=len(self.prompt), whole_prompt=self._whole_prompt)

    def _steps(self, tree: Tree, history: History) -> Steps:
        window = _Window(self, tree)
        policy, first = self.policy, len(self.prompt)
        max_nfe = self._max_nfe
        guess_at = self.request.settings["auto_max_nfe_warmup_steps"]
        length_limit = min(first + self._max_tokens, self._max_length)
        span = policy.buffer * policy.block
        first_token_at = None
        nfe = accepted = prefill_tokens = prefill_rows = after_prefill = 0
        settings, mask, eos = self.request.settings, self.conventions.mask, self.conventions.eos
        last_kept = first + settings["max_tokens"] if settings["exact_length"] else math.inf
        while True:
            nfe = history.forward = nfe + 1
            window.open_block(in_prefill=nfe == 1)
            if nfe == 1:
                prefill_rows = window.end if first % policy.block else first
                nodes = window.prefill_nodes() if self.accepts_in_prefill else []
            else:
                nodes = window.nodes()
            needed = self._needed(nodes, window.base)
            if needed is not None and needed.scores is None:
                yield needed
            accepted += window.accept(nodes, history)
            if accepted and first_token_at is None:
                first_token_at = time.perf_counter()
            if nfe == 1:
                prefill_tokens = accepted
                after_prefill = lengths.tokens_to_go(settings, window.generated(), mask)
            window.slide(nodes)

            if max_nfe is None and nfe >= guess_at:
                max_nfe = self._guessed_cap(nfe, accepted)
            is_full = window.end >= last_kept and lengths.is_full(settings, window.generated(), mask, eos)
            if is_full:
                reason = records.MAX_TOKENS
            elif window.start + span >= length_limit:
                is_answer_full = window.start + span - first >= self._max_tokens
                reason = records.MAX_TOKENS if is_answer_full else records.MAX_MODEL_LEN
            elif (max_nfe and nfe >= max_nfe) or self._is_going_in_circles(history, settings["max_tokens"]):
                reason = records.MAX_NFE
            elif self._max_repetition_run and ends_in_a_run(self._output(window), self._max_repetition_run):
                reason = records.MAX_REPETITION
            elif window.eos_at is not None and window.complete == len(window.drafts):
                reason = records.EOS
            else:
                continue
            output = window.generated() if is_full else self._output(window)
            output_ids, reason = lengths.trimmed(settings, output, reason)
            decode_tokens = after_prefill if is_full else accepted - prefill_tokens
            if history.has_hidden:
                counted = (each for place, each in history.standing().items() if not is_full or place < len(output_ids))
                decode_tokens = sum(each.forward > 1 for each in counted)
            return Outcome(
                output_ids=output_ids,
                finish_reason=reason,
                nfe=nfe,
                decode_tokens=decode_tokens,
                decode_nfe=nfe - 1,
                rows=prefill_rows + (nfe - 1) * span,
                first_token_at=first_token_at,
                history=history,
            )

    def _output_index(self, position: int) -> int:
        return position - len(self.prompt)

    def _needed(self, nodes: list[Node], base: Node) -> Node | None:
        """The last node that this forward must have. A block without masks can wait until a later one needs it."""
        if not self.shares:
            return nodes[-1] if nodes else base
        for node in reversed(nodes):
            if node.masks:
                return node
        return None

    def _guessed_cap(self, nfe: int, accepted: int) -> int:
        """Without `max_nfe`, Diffulex caps a request by its pace so far."""
        pace = max(accepted / nfe, self.request.settings["auto_max_nfe_tpf_floor"])
        return max(nfe, math.ceil(self._max_tokens / pace))

    def _output(self, window: "_Window") -> list[int]:
        """Lengths count the whole window, its closed blocks too, so a length stop leaves masks in the output."""
        first, length = len(self.prompt), window.start + self.policy.buffer * self.policy.block
        if window.eos_at is not None:
            end = window.eos_at
        elif length >= self._max_length:
            end = self._max_length
        elif length - first >= self._max_tokens:
            end = first + self._max_tokens
        else:
            end = window.end
        tokens = window.generated()
        return (tokens + [self.conventions.mask] * (end - first - len(tokens)))[: end - first]


class D2fWalk(BlockWalk):
    """In its prefill, the prompt's positions see each other and nothing else."""

    _whole_prompt = True


class _Window:
    """The open blocks of one walk. The first `complete` have no masks, and await the forward that caches them."""

    def __init__(self, walk: BlockWalk, tree: Tree) -> None:
        self._walk = walk
        self._tree = tree
        self._policy = walk.policy
        self._conventions = walk.conventions
        self._stops_at_eos = walk.stops_at_eos
        size, mask, first = tree.block, walk.conventions.mask, tree.prompt_length
        self._empty = _Draft((mask,) * size, 0)
        self._behind: list[int] = []
        """The tokens of the blocks that have left the window."""
        padded = (*walk.prompt, *[mask] * (-first % size))
        self.base = tree.root(padded, range(first, len(padded) if walk.accepts_in_prefill else first))
        """The node before the window."""
        self.start = first - first % size
        self.drafts = [_Draft(padded[self.start :], first % size)] if first % size else []
        self.complete = 0
        self.eos_at: int | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.drafts) * self._tree.block

    def generated(self) -> list[int]:
        tokens = self._behind + [token for draft in self.drafts for token in draft.tokens]
        return tokens[self._tree.prompt_length % self._tree.block :]

    def open_block(self, *, in_prefill: bool) -> None:
        if self.drafts:
            has_ended = self.eos_at is not None
            opens = self._policy.opens_block(len(self.drafts), self.drafts[-1].filled, has_ended=has_ended)
        else:
            opens = not in_prefill or self._policy.add == 0
        if opens:
            self.drafts.append(self._empty)

    def prefill_nodes(self) -> list[Node]:
        """The prefill of a prompt of whole blocks covers no mask. Any other has some in the prompt's own node."""
        if self.start == self.base.end:
            return []
        mask = self._conventions.mask
        later = [self._tree.child(self.base, self.base.end, draft.tokens, mask) for draft in self.drafts[1:]]
        return [self.base, *later]

    def nodes(self) -> list[Node]:
        tree, mask = self._tree, self._conventions.mask
        nodes, node, start = [], self.base, self.start
        for draft in self.drafts:
            node = tree.child(node, start, draft.tokens, mask)
            nodes.append(node)
            start += tree.block
        return nodes

    def accept(self, nodes: list[Node], history: History) -> int:
        """Fill the masks that the rule lets through, note that in the history, and return how many fewer are left."""
        drafts, rule, semi = self.drafts, self._policy.rule, self._policy.semi
        count, must_accept = 0, True
        for index, node in enumerate(nodes):
            before = drafts[index]
            if node.masks:
                draft = node.decisions.get(rule) or self._by_the_rule(node, history)
                if must_accept and not draft.accepted:
                    draft = self._forced(node, draft.hidden)
                drafts[index] = draft
                count += len(draft.accepted) - len(draft.hidden)
                history.decisions.append(Decision(history.forward, node, draft.accepted, draft.hidden))
                if draft.hidden and self._stops_at_eos:
                    tokens, eos = self.generated(), self._conventions.eos
                    self.eos_at = self._tree.prompt_length + tokens.index(eos) if eos in tokens else None
                elif draft.eos_at is not None and self._stops_at_eos:
                    self.eos_at = min(draft.eos_at, self.eos_at or draft.eos_at)
            must_accept = before.filled >= semi
        return count

    def _by_the_rule(self, node: Node, history: History) -> _Draft:
        assert node.scores is not None
        first = self._tree.prompt_length
        masks = [position - first for position in node.masks]
        places = range(node.end - self._tree.block - first, node.end - first)
        accepted, hidden, is_personal = self._walk.verdict(node, node.scores, masks, places, history)
        draft = self._filled(node, accepted, hidden)
        if not is_personal:
            node.decisions[self._policy.rule] = draft
        return draft

    def _forced(self, node: Node, hidden: Sequence[int]) -> _Draft:
        assert node.scores is not None
        key = (_FORCED, *hidden)
        if key not in node.decisions:
            node.decisions[key] = self._filled(node, [self._conventions.surest(node.scores.confidence)], hidden)
        return cast(_Draft, node.decisions[key])

    def _filled(self, node: Node, accepted: Sequence[int], hidden: Sequence[int]) -> _Draft:
        assert node.scores is not None
        size, candidates = self._tree.block, node.scores.token
        tokens, start = list(node.tokens[-size:]), node.end - size
        for index in accepted:
            tokens[node.masks[index] - start] = candidates[index]
        for place in hidden:
            tokens[self._tree.prompt_length + place - start] = self._conventions.mask
        ends = [node.masks[index] for index in accepted if candidates[index] == self._conventions.eos]
        filled = size - len(node.masks) + len(accepted) - len(hidden)
        return _Draft(tuple(tokens), filled, accepted, min(ends, default=None), hidden)

    def slide(self, nodes: list[Node]) -> None:
        """The blocks that were complete before this forward are cached by it, and leave."""
        drafts, size = self.drafts, self._tree.block
        if self.complete:
            self.base = nodes[self.complete - 1]
            self.start += self.complete * size
            for draft in drafts[: self.complete]:
                self._behind += draft.tokens
            del drafts[: self.complete]
            self.complete = 0
        while self.complete < len(drafts) and drafts[self.complete].filled == size:
            self.complete += 1
