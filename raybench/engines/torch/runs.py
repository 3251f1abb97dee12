"""How one request moves from state to state. Plain Python: no tensor is touched here."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from raybench import records
from raybench.config.settings import Settings
from raybench.engines import lengths
from raybench.engines.torch.rules import Rules
from raybench.engines.torch.states import Result, Score, Segment, State


class Run(ABC):
    """Fills `slots` block by block. Blocks before `done` are complete, and those from `hi` on are closed."""

    state: State
    """The forward that it waits for."""
    wanted: int
    """How many of the state's masks, from the first, it needs scores for."""

    def __init__(self, rules: Rules, slots: list[int], first: int, mask: int, eos: int | None) -> None:
        self.rules = rules
        self.slots = slots
        self.first = first
        """The slot at which the output begins."""
        self.mask = mask
        self.eos = eos
        self.done = self.hi = first // rules.block
        self.eos_at: int | None = None
        self.nfe = self.accepted = self.decode_nfe = self.decode_tokens = 0
        self.first_token_at: float | None = None
        self.finish_reason: str | None = None

    @abstractmethod
    def advance(self, result: Result, scores: Sequence[Score]) -> None:
        """Take in the forward of `state`. Then either `finish_reason` is set, or `state` is the next one."""

    @abstractmethod
    def outcome(self) -> tuple[list[int], str]:
        """The output ids and the finish reason."""

    def _masks(self, low: int, high: int) -> list[int]:
        """The unfilled slots of blocks `low` to `high - 1`."""
        size, slots = self.rules.block, self.slots
        return [i for i in range(max(low * size, self.first), min(high * size, len(slots))) if slots[i] == self.mask]

    def _filled(self, block: int) -> int:
        return self.rules.block - len(self._masks(block, block + 1))

    def _may_open(self, low: int) -> bool:
        """Whether one more block may join a window that begins at block `low`."""
        rules = self.rules
        return self.hi < low + rules.buffer and self.eos_at is None and self._filled(self.hi - 1) >= rules.add

    def _accept(self, masks: Sequence[int], scores: Sequence[Score]) -> int:
        """Write the tokens that pass, and return how many did."""
        rules = self.rules
        blocks: dict[int, list[tuple[int, int, float]]] = {}
        for slot, (token, confidence) in zip(masks, scores, strict=True):
            blocks.setdefault(slot // rules.block, []).append((slot, token, confidence))
        chosen = []
        for block, candidates in blocks.items():
            if passed := [candidate for candidate in candidates if candidate[2] > rules.accept]:
                chosen += passed
            elif rules.block - len(blocks.get(block - 1, ())) >= rules.semi:
                chosen.append(max(candidates, key=lambda candidate: candidate[2]))
        for slot, token, _ in chosen:
            self.slots[slot] = token
            if token == self.eos and (self.eos_at is None or slot < self.eos_at):
                self.eos_at = slot
        if chosen and self.first_token_at is None:
            self.first_token_at = time.perf_counter()
        self.accepted += len(chosen)
        self.nfe += 1
        return len(chosen)

    def _pass_complete_blocks(self) -> None:
        while self.done < self.hi and not self._masks(self.done, self.done + 1):
            self.done += 1


class MaskedRun(Run):
    """A masked LM sees the whole text in every forward. The slots are the positions to fill, in order."""

    def __init__(
        self,
        rules: Rules,
        tokens: Sequence[int],
        positions: Sequence[int],
        *,
        mask: int,
        when_full: str,
        eos: int | None = None,
        max_nfe: int | None = None,
        max_repetition_run: int | None = None,
    ) -> None:
        super().__init__(rules, [mask] * len(positions), 0, mask, eos)
        self._tokens = list(tokens)
        self._positions = positions
        self._when_full = when_full
        self._max_nfe = max_nfe or math.inf
        self._max_repetition_run = max_repetition_run
        self._prepare()

    def text_ids(self) -> list[int]:
        """The whole text as it stands."""
        for position, token in zip(self._positions, self.slots, strict=True):
            self._tokens[position] = token
        return self._tokens

    def advance(self, result: Result, scores: Sequence[Score]) -> None:
        self._accept(self._masks(self.done, self.hi), scores)
        self.decode_nfe, self.decode_tokens = self.nfe, self.accepted
        self._pass_complete_blocks()
        if self.eos_at is not None and self.mask not in self.slots[: self.eos_at]:
            self.finish_reason = records.EOS
        elif self.mask not in self.slots:
            self.finish_reason = self._when_full
        elif self.nfe >= self._max_nfe:
            self.finish_reason = records.MAX_NFE
        elif self._max_repetition_run and _repeats(self.slots[: self.slots.index(self.mask)], self._max_repetition_run):
            self.finish_reason = records.MAX_REPETITION
        else:
            self._prepare()

    def outcome(self) -> tuple[list[int], str]:
        assert self.finish_reason
        return self.slots[: self.eos_at], self.finish_reason

    def _prepare(self) -> None:
        if self.hi == self.done or self._may_open(self.done):
            self.hi += 1
        tokens = tuple(self.text_ids())
        # The closed masks too, so that the key is the text alone, and cases with other windows share the forward.
        masks = [position for position in self._positions if tokens[position] == self.mask]
        self.state = State(tokens, tokens, masks)
        self.wanted = len(self._masks(self.done, self.hi))


class DecoderRun(Run):
    """Diffulex's d2f and multi_bd. The slots are the whole sequence, and blocks before `lo` are cached."""

    def __init__(
        self, rules: Rules, prompt: Sequence[int], settings: Settings, *, mask: int, eos: int | None, max_length: int
    ) -> None:
        sampling = lengths.sampling_for(settings)
        super().__init__(rules, list(prompt), len(prompt), mask, None if sampling["ignore_eos"] else eos)
        self._settings = settings
        self._max_tokens: int = sampling["max_tokens"]
        self._max_nfe: int | None = sampling["max_nfe"]
        self._max_repetition_run: int | None = sampling["max_repetition_run"]
        self._max_length = max_length
        self._is_d2f = settings["decoding_strategy"] == "d2f"
        self._cache: tuple[Segment, ...] = ()
        self.lo = self.done
        self._extend()
        self._prepare_prefill()

    def advance(self, result: Result, scores: Sequence[Score]) -> None:
        accepted = self._accept(self.state.masks[: self.wanted], scores)
        if self.nfe > 1:
            self.decode_nfe += 1
            self.decode_tokens += accepted
        if result.segment:
            self._cache += (result.segment,)
        self.lo = self.done
        self._extend()
        self._pass_complete_blocks()
        if self._max_nfe is None and self.nfe >= self._settings["auto_max_nfe_warmup_steps"]:
            tpf = max(self.accepted / self.nfe, self._settings["auto_max_nfe_tpf_floor"])
            self._max_nfe = max(self.nfe, math.ceil(self._max_tokens / tpf))
        self.finish_reason = self._stop()
        if not self.finish_reason:
            self._prepare()

    def outcome(self) -> tuple[list[int], str]:
        assert self.finish_reason
        return lengths.trimmed(self._settings, self._output(), self.finish_reason)

    def _extend(self) -> None:
        self.slots += [self.mask] * ((self.lo + self.rules.buffer) * self.rules.block - len(self.slots))

    def _prepare_prefill(self) -> None:
        size = self.rules.block
        if self.first % size:
            self.hi += 1
            self.hi += self._may_open(self.lo)
            end = self.hi * size
        else:
            self.hi += self.rules.add == 0
            end = self.first
        masks = range(self.first, end)
        whole_prompt = self.first if self._is_d2f else 0
        key = (self._is_d2f, size, end)
        self.state = State(key, self.slots[:end], masks, keep=self.lo * size, block=size, whole_prompt=whole_prompt)
        self.wanted = 0 if self._settings["model_name"] == "fast_dllm_v2" else len(masks)

    def _prepare(self) -> None:
        if self.hi == self.lo or self._may_open(self.lo):
            self.hi += 1
        size = self.rules.block
        start, end = self.lo * size, self.hi * size
        masks = self._masks(self.done, self.hi)
        # A block sees no later one, so its cache follows from the tokens, by whichever route they were reached.
        key = (self._is_d2f, size, start, tuple(self.slots[self.first : end]))
        self.state = State(key, self.slots[start:end], masks, start, self._cache, self.done * size - start, size)
        self.wanted = len(masks)

    def _stop(self) -> str | None:
        if len(self.slots) - self.first >= self._max_tokens:
            return records.MAX_TOKENS
        if len(self.slots) >= self._max_length:
            return records.MAX_MODEL_LEN
        if self._max_nfe is not None and self.nfe >= self._max_nfe:
            return records.MAX_NFE
        if self._max_repetition_run and _repeats(self._output(), self._max_repetition_run):
            return records.MAX_REPETITION
        return records.EOS if self.eos_at is not None and self.done == self.hi else None

    def _output(self) -> list[int]:
        if self.eos_at is not None:
            end = self.eos_at
        elif len(self.slots) >= self._max_length:
            end = self._max_length
        elif len(self.slots) - self.first >= self._max_tokens:
            end = self.first + self._max_tokens
        else:
            end = self.hi * self.rules.block
        return self.slots[self.first : end]


def _repeats(tokens: list[int], run: int) -> bool:
    return len(tokens) >= run and len(set(tokens[-run:])) == 1
