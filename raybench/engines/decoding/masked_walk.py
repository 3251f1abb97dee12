"""A masked LM as a diffusion decoder. Every forward sees the whole text, so each node is one version of all of it."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from raybench import records
from raybench.engines.decoding.history import Decision, History
from raybench.engines.decoding.policy import Conventions, Policy
from raybench.engines.decoding.tree import Node, Tree
from raybench.engines.decoding.walk import Outcome, Steps, Walk, ends_in_a_run
from raybench.engines.protocol import Request


@dataclass(frozen=True, kw_only=True)
class Gaps:
    """A text, the positions in it to fill, and when to stop."""

    text: Sequence[int]
    positions: Sequence[int]
    """In order. They are cut into blocks of `block_size`."""
    when_full: str
    """The finish reason once all are filled."""
    eos: int | None = None
    max_repetition_run: int | None = None


class MaskedWalk(Walk):
    def __init__(
        self,
        request: Request,
        prompt: Sequence[int],
        policy: Policy,
        conventions: Conventions,
        *,
        shares: bool,
        gaps: Gaps,
    ) -> None:
        super().__init__(request, prompt, policy, conventions, shares=shares)
        self.gaps = gaps
        self._output_indices = {position: index for index, position in enumerate(gaps.positions)}

    @property
    def tree_key(self) -> Hashable:
        return tuple(self.prompt), self.request.prompt.hide, self.sampling

    def _steps(self, tree: Tree, history: History) -> Steps:
        policy, positions, mask = self.policy, self.gaps.positions, self.conventions.mask
        text = list(self.gaps.text)
        for position in positions:
            text[position] = mask
        spans = [positions[start : start + policy.block] for start in range(0, len(positions), policy.block)]
        """The positions of each block, from the first incomplete one on."""
        blocks = list(map(list, spans))
        """The masks that are left in each."""
        first_token_at = None
        opened = nfe = 0
        while True:
            nfe = history.forward = nfe + 1
            has_ended = any(text[position] == self.gaps.eos for position in positions)
            if not opened or policy.opens_block(opened, policy.block - len(blocks[opened - 1]), has_ended=has_ended):
                opened = min(opened + 1, len(blocks))
            # With the closed masks scored too, a case that has another window can use the same forward.
            scored = blocks if self.shares else blocks[:opened]
            node = tree.root(tuple(text), [position for block in scored for position in block])
            if node.scores is None:
                yield node
            assert node.scores is not None
            accepted, hidden = self._decide(node, blocks[:opened], history)
            for index in accepted:
                text[node.masks[index]] = node.scores.token[index]
            for place in hidden:
                text[positions[place]] = mask
            history.decisions.append(Decision(nfe, node, accepted, hidden))
            first_token_at = first_token_at or time.perf_counter()
            blocks = [[position for position in span if text[position] == mask] for span in spans]
            while blocks and not blocks[0]:
                del blocks[0], spans[0]
                opened -= 1

            output = [text[position] for position in positions]
            if reason := self._finish_reason(output, history):
                return Outcome(
                    output_ids=output[: output.index(self.gaps.eos)] if self.gaps.eos in output else output,
                    finish_reason=reason,
                    nfe=nfe,
                    decode_tokens=len(output) - output.count(mask),
                    decode_nfe=nfe,
                    rows=nfe * len(text),
                    first_token_at=first_token_at,
                    history=history,
                )

    def _output_index(self, position: int) -> int:
        return self._output_indices[position]

    def _decide(self, node: Node, window: list[list[int]], history: History) -> tuple[list[int], list[int]]:
        """The indices of the node's masks to fill, and the places to hide again."""
        assert node.scores is not None
        accepted: list[int] = []
        hidden: list[int] = []
        offset, must_accept, size = 0, True, self.policy.block
        for masks in window:
            if masks:
                scores, places = node.scores[offset : offset + len(masks)], list(map(self._output_index, masks))
                low = places[0] - places[0] % size
                chosen, to_hide, _ = self.verdict(node, scores, places, range(low, low + size), history)
                if must_accept and not chosen:
                    chosen = [self.conventions.surest(scores.confidence)]
                accepted += [offset + index for index in chosen]
                hidden += to_hide
            offset += len(masks)
            must_accept = size - len(masks) >= self.policy.semi
        return accepted, hidden

    def _finish_reason(self, output: list[int], history: History) -> str | None:
        mask, gaps = self.conventions.mask, self.gaps
        settled = output[: output.index(mask)] if mask in output else output
        if gaps.eos in settled:
            return records.EOS
        if len(settled) == len(output):
            return gaps.when_full
        if history.forward == self.request.settings["max_nfe"] or self._is_going_in_circles(history, len(output)):
            return records.MAX_NFE
        if gaps.max_repetition_run and ends_in_a_run(settled, gaps.max_repetition_run):
            return records.MAX_REPETITION
        return None
