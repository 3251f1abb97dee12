"""A Diffulex engine, driven through `add_request` and `step` so that no request affects another's answer."""

import logging
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raybench.config.settings import Settings
from raybench.engines import lengths
from raybench.engines.diffulex import loading, ranks
from raybench.engines.diffulex.backend import DiffulexBackend
from raybench.engines.protocol import Engine, Request, Seat, Stats, too_long
from raybench.records import Answer


@dataclass(slots=True)
class _Flight:
    request: Request
    prompt_ids: list[int]
    forwards: int = 0
    decode_tokens: int = 0
    first_token_at: float | None = None


class DiffulexEngine(Engine):
    def __init__(self, settings: Settings, seat: Seat, backend: DiffulexBackend) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="raybench-")
        checks = backend.options(settings).checks
        if seat.devices > 1:
            ranks.detach_resource_tracker()
        self._diffulex = loading.construct(settings, seat, Path(self._scratch.name), check_weights=checks)
        logging.disable(logging.INFO)
        ranks.guard(self._diffulex)
        self._seat = seat
        self._config = self._diffulex.config
        self._live = backend.live_fields(settings)
        scheduler = getattr(self._diffulex, "scheduler", None)
        self._schedulers = list(getattr(scheduler, "schedulers", filter(None, [scheduler])))
        if not settings["timing"]:
            for each in self._schedulers:
                each.kv_cache_manager.enable_prefix_caching = False  # one strategy forces it on
        self._waiting: deque[_Flight] = deque()
        self._flying: dict[int, _Flight] = {}
        self._refused: list[Answer] = []
        self._most = self._room = backend.capacity(settings)
        self._forwards = 0
        self._preempted = 0
        self._seeds_requests = backend.is_studied(settings) and settings["data_parallel_size"] == 1
        if self._seeds_requests:
            self._seed_each_request()

    def submit(self, request: Request) -> None:
        tokenizer, config, settings = self._diffulex.tokenizer, self._config, request.settings
        text = request.prompt.text
        if settings["add_bos_token"] and tokenizer.bos_token:
            text = tokenizer.bos_token + text
        ids = tokenizer.encode(text)
        # Diffulex takes each of these, and then fails on every step.
        needed = (-(-len(ids) // config.block_size) + settings["buffer_size"] + 1) * config.block_size
        needed -= config.block_size if len(ids) % config.block_size else 0
        if not ids:
            self._refused.append(Answer(request_id=request.id, error="the prompt has no tokens", permanent=True))
        elif len(ids) >= config.max_model_len:
            self._refused.append(too_long(request.id, len(ids), config.max_model_len))
        elif needed > config.max_num_batched_tokens:
            error = f"prompt too long: with its window it takes {needed} tokens. Raise max_num_batched_tokens to that."
            self._refused.append(Answer(request_id=request.id, input_tokens=len(ids), error=error))
        else:
            self._waiting.append(_Flight(request, ids))

    def step(self) -> list[Answer]:
        if self._refused:
            answers, self._refused = self._refused, []
            return answers
        self._admit()
        try:
            stepped, _ = self._diffulex.step()
        except RuntimeError as error:
            if "unable to schedule" not in str(error):
                raise
            return self._out_of_pages()
        now = time.perf_counter()
        self._forwards += len(stepped)
        answers = []
        for req in stepped:
            flight = self._flying[req.req_id]
            # A request's first forward is its prefill. `step`'s own flag is for a whole batch of several ranks.
            flight.decode_tokens += req.new_tokens if flight.forwards else 0
            flight.forwards += 1
            if flight.first_token_at is None and req.new_tokens:
                flight.first_token_at = now
            if req.is_finished:
                answers.append(self._answer(self._flying.pop(req.req_id), req))
        self._restart_preempted(finished=len(answers))
        return answers

    def _admit(self) -> None:
        from diffulex import SamplingParams

        while self._waiting and len(self._flying) < self._room:
            settings = self._waiting[0].request.settings
            if "buffer_size" in self._live and settings["buffer_size"] != self._config.buffer_size:
                if self._flying:
                    return  # the window is the engine's, so it changes only between requests
                self._config.buffer_size = settings["buffer_size"]
            flight = self._waiting.popleft()
            if self._live:
                # A new object: the requests in flight keep the one that they were added under.
                self._config.decoding_thresholds = type(self._config.decoding_thresholds)(**settings.thresholds())
            if settings["temperature"] > 0 and not self._seeds_requests:
                import torch

                torch.manual_seed(flight.request.seed)
            sampling = SamplingParams(**lengths.sampling_for(settings))
            self._flying[self._diffulex.add_request(flight.prompt_ids, sampling)] = flight

    def _seed_each_request(self) -> None:
        """Diffulex draws from torch's global generator, request by request as it walks their temperatures."""
        import torch

        sampler = self._diffulex.model_runner.sampler
        forward = sampler.forward

        def reseeding(reqs: list[Any], temperatures: Any) -> Iterator[Any]:
            for req, temperature in zip(reqs, temperatures, strict=True):
                if req.temperature > 0:
                    torch.manual_seed((self._flying[req.req_id].request.seed + req.nfe * 0x9E3779B1) % 2**63)
                yield temperature

        def sample(reqs: list[Any], logits: Any, temperatures: Any) -> Any:
            # Diffulex runs only the model in this mode. The sampler's many small operations are quicker in it too.
            with torch.inference_mode():
                return forward(reqs, logits, reseeding(reqs, temperatures))

        sampler.forward = sample

    def _restart_preempted(self, finished: int) -> None:
        """A request that lost its KV pages would resume with other tokens, so it starts again, in less of a crowd."""
        preempted = [req.req_id for each in self._schedulers for req in each.waiting_reqs if req.nfe]
        if preempted:
            self._preempted += len(preempted)
            self._take_back(preempted)
            self._room = max(1, len(self._flying))
        elif finished and self._room < self._most and self._forwards % 4 == 0:
            self._room += 1

    def _out_of_pages(self) -> list[Answer]:
        crowd = len(self._flying)
        self._take_back(list(self._flying))
        self._room = max(1, crowd // 2)
        if crowd > 1:
            return []
        flight = self._waiting.popleft()
        error = "the KV cache cannot hold this request even alone. Raise gpu_memory_utilization or num_pages."
        return [Answer(request_id=flight.request.id, input_tokens=len(flight.prompt_ids), error=error)]

    def _take_back(self, req_ids: list[int]) -> None:
        for req_id in sorted(req_ids, reverse=True):
            self._diffulex.abort_request(req_id)
            flight = self._flying.pop(req_id)
            self._waiting.appendleft(_Flight(flight.request, flight.prompt_ids))
        self._diffulex.model_runner.call("evict_sampler_state", req_ids)

    def _answer(self, flight: _Flight, req: Any) -> Answer:
        ids, reason = lengths.trimmed(flight.request.settings, list(req.truncated_response), req.completion_reason)
        real = [token for token in ids if token != self._config.mask_token_id]
        tokenizer = self._diffulex.tokenizer
        text = tokenizer.decode(real, skip_special_tokens=False)
        return Answer(
            request_id=flight.request.id,
            text=text.split(tokenizer.eos_token)[0] if tokenizer.eos_token else text,
            output_ids=ids,
            input_tokens=len(flight.prompt_ids),
            output_tokens=len(real),
            nfe=req.nfe,
            decode_tokens=flight.decode_tokens,
            decode_nfe=flight.forwards - 1,
            finish_reason=reason,
            first_token_at=flight.first_token_at,
        )

    def check(self) -> None:
        ranks.check_alive(self._diffulex)

    def reset(self) -> None:
        import torch

        for each in self._schedulers:
            each.kv_cache_manager.hash_to_page_id.clear()
        self._preempted, self._room = 0, self._most
        if self._seat.device != "cpu":
            torch.cuda.reset_peak_memory_stats()

    def stats(self) -> Stats:
        import torch

        peak = torch.cuda.memory_stats().get("allocated_bytes.all.peak") if self._seat.device != "cpu" else None
        notes = [f"{self._preempted} requests ran out of KV pages and started again"] if self._preempted else []
        return Stats(self._forwards, peak, notes)

    def close(self) -> None:
        self._diffulex.exit()
        self._scratch.cleanup()
