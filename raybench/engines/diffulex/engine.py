"""A Diffulex engine. Each request goes through the tree of blocks where it can, and else through Diffulex's loop."""

import logging
import tempfile
from functools import lru_cache
from pathlib import Path

import torch

from raybench.config.settings import Settings
from raybench.engines.decoding.replica import NotForTheTree
from raybench.engines.decoding.walk import Outcome
from raybench.engines.diffulex import claims, loading
from raybench.engines.diffulex.loop import Flight, Loop
from raybench.engines.diffulex.ranks import Ranks
from raybench.engines.diffulex.sharing import Sharing
from raybench.engines.prompts import text_to_encode
from raybench.engines.protocol import Engine, Request, Seat, Stats, too_long
from raybench.records import Answer


class DiffulexEngine(Engine):
    def __init__(self, settings: Settings, seat: Seat, *, live: frozenset[str], is_studied: bool) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="raybench-")
        scratch, checks = Path(self._scratch.name), claims.DiffulexOptions(**settings.family("backend_args")).checks
        self._ranks = Ranks(seat.devices, scratch)
        self._diffulex = loading.construct(settings, seat, scratch, self._ranks, check_weights=checks)
        logging.disable(logging.INFO)
        self._seat = seat
        self._config = self._diffulex.config
        self._is_studied = is_studied
        self._loop = Loop(self._diffulex, self._ranks, settings, live=live, is_studied=is_studied)
        self._sharing: Sharing | None = None
        self._for_loop: list[tuple[Request, list[int]]] = []
        self._refused: list[Answer] = []
        self._loop_forwards = self._loop_rows_asked = self._loop_rows_run = 0
        self._bos_token = self._diffulex.tokenizer.bos_token
        # The cases of a document have one prompt, and many of them have one answer.
        self._encode = lru_cache(maxsize=256)(self._diffulex.tokenizer.encode)
        self._text = lru_cache(maxsize=1024)(self._decode)

    def submit(self, request: Request) -> None:
        text, adds_special_tokens = text_to_encode(request, self._bos_token)
        ids = self._encode(text, add_special_tokens=adds_special_tokens)
        if refusal := self._refusal(request, ids):
            self._refused.append(refusal)
        elif self._can_share(request, ids):
            self._sharing = self._sharing or Sharing(self._diffulex, self._ranks, self._loop)
            self._sharing.submit(request, ids)
        else:
            fallback = self._sharing.fallback if self._sharing else None
            self._leave_to_loop(request, ids, fallback or "the tree of blocks does not run here")

    def _leave_to_loop(self, request: Request, ids: list[int], reason: str) -> None:
        if claims.needs_the_tree(request.settings):
            error = f"Diffulex's own loop cannot apply accept_rule, and {reason}"
            self._refused.append(Answer(request_id=request.id, input_tokens=len(ids), error=error))
        else:
            self._for_loop.append((request, ids))

    def reconfigure(self, settings: Settings, names: list[str]) -> None:
        """Change these fields of an idle engine."""
        self._loop.reconfigure(settings, names)

    def step(self) -> list[Answer]:
        with self._ranks.finding_the_cause():
            return self._step()

    def _step(self) -> list[Answer]:
        if self._refused:
            answers, self._refused = self._refused, []
            return answers
        sharing = self._sharing
        if sharing and (sharing.is_auditing or not (self._for_loop or self._loop.is_busy)):
            return self._step_tree(sharing)
        if sharing and not sharing.fallback:
            sharing.decoder.drop_cache()  # the loop is about to write over it
        for request, ids in self._for_loop:
            self._loop.submit(request, ids)
        self._for_loop = []
        return [self._answer(flight) for flight in self._loop.step()]

    def _refusal(self, request: Request, ids: list[int]) -> Answer | None:
        """Diffulex takes each of these, and then fails on every step."""
        config, size = self._config, self._config.block_size
        if not ids:
            return Answer(request_id=request.id, error="the prompt has no tokens", permanent=True)
        unit = size * config.buffer_size if config.decoding_strategy == "fast_dllm_v2" else 1
        if len(ids) >= (limit := config.max_model_len // unit * unit):
            return too_long(request.id, len(ids), limit)
        needed = (len(ids) // size + request.settings["buffer_size"] + 1) * size
        if needed > config.max_num_batched_tokens:
            error = f"prompt too long: with its window it takes {needed} tokens. Raise max_num_batched_tokens to that."
            return Answer(request_id=request.id, input_tokens=len(ids), error=error)
        return None

    def _can_share(self, request: Request, ids: list[int]) -> bool:
        if not self._is_studied or (self._sharing and self._sharing.fallback):
            return False
        # Diffulex counts a mask in the prompt as work to do, and never does it. The walk does not imitate that.
        is_able = claims.why_unsuited(request.settings) is None and self._config.mask_token_id not in ids
        is_wanted = request.wants_account or claims.shares_forwards(request.settings)
        return (is_able and is_wanted) or claims.needs_the_tree(request.settings)

    def _step_tree(self, sharing: Sharing) -> list[Answer]:
        answers = []
        for walk, outcome in sharing.step():
            if isinstance(outcome, Outcome):
                answers.append(walk.answer(outcome, self._text(tuple(outcome.output_ids))))
            elif isinstance(outcome, NotForTheTree):
                self._leave_to_loop(walk.request, list(walk.prompt), str(outcome))
            else:
                answers.append(Answer(request_id=walk.request.id, input_tokens=len(walk.prompt), error=str(outcome)))
        return answers

    def _answer(self, flight: Flight) -> Answer:
        self._loop_forwards += flight.nfe + flight.lost_forwards
        self._loop_rows_run += flight.rows + flight.lost_rows
        if flight.error is not None:
            return Answer(request_id=flight.request.id, input_tokens=len(flight.prompt_ids), error=flight.error)
        self._loop_rows_asked += flight.rows
        ids = flight.output_ids
        trace = [flight.accepted.get(place) for place in range(len(ids))]
        return Answer(
            request_id=flight.request.id,
            text=self._text(tuple(ids)),
            output_ids=ids,
            input_tokens=len(flight.prompt_ids),
            output_tokens=len(ids) - ids.count(self._config.mask_token_id),
            nfe=flight.nfe,
            decode_tokens=flight.decode_tokens,
            decode_nfe=flight.nfe - 1,
            rows_asked=flight.rows if self._is_studied else None,
            finish_reason=flight.finish_reason,
            first_token_at=flight.first_token_at,
            accepted_at=[each and each.forward for each in trace] if self._is_studied else None,
            confidence=[each and each.confidence for each in trace] if self._is_studied else None,
        )

    def _decode(self, ids: tuple[int, ...]) -> str:
        tokenizer, mask = self._diffulex.tokenizer, self._config.mask_token_id
        text: str = tokenizer.decode([token for token in ids if token != mask], skip_special_tokens=False)
        return text.split(tokenizer.eos_token)[0] if tokenizer.eos_token else text

    def check(self) -> None:
        self._ranks.check()

    def reset(self) -> None:
        self._loop.reset()
        if self._seat.device != "cpu":
            torch.cuda.reset_peak_memory_stats()

    def stats(self) -> Stats:
        stats = Stats(forwards=self._loop_forwards, peak_memory_bytes=self._peak_bytes())
        if self._loop.preempted:
            stats.notes.append(f"{self._loop.preempted} requests ran out of KV pages and started again")
        if self._is_studied:
            stats.rows_asked, stats.rows_run = self._loop_rows_asked, self._loop_rows_run
        if self._sharing:
            decoder, stats.audit = self._sharing.decoder, self._sharing.audit
            stats.forwards = self._loop_forwards + decoder.forwards
            stats.rows_asked = self._loop_rows_asked + decoder.rows_asked
            stats.rows_run = self._loop_rows_run + decoder.rows_run
        return stats

    def _peak_bytes(self) -> int | None:
        """Diffulex fills the device with its KV cache at the start, so only the pages that were in use count."""
        peak = torch.cuda.memory_stats().get("allocated_bytes.all.peak") if self._seat.device != "cpu" else None
        if peak is None:
            return None
        runner = self._diffulex.model_runner
        parts = (getattr(runner, name, None) for name in ("kv_cache", "k_cache", "v_cache"))
        cache = sum(part.nbytes for part in parts if part is not None)
        return int(peak - cache * (1 - self._loop.peak_pages / self._config.num_pages))

    def close(self) -> None:
        self._diffulex.exit()
        self._ranks.close()
        self._scratch.cleanup()
