"""Diffulex's own loop, driven through `add_request` and `step` so that no request affects another's answer."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from raybench import records
from raybench.config import fields
from raybench.config.settings import Settings
from raybench.engines import lengths
from raybench.engines.decoding.rounding import Acceptance, Run
from raybench.engines.diffulex import claims
from raybench.engines.diffulex.ranks import Ranks
from raybench.engines.protocol import Request


@dataclass(slots=True)
class Flight:
    """One request in the loop. When the loop returns it, it has either an `error` or a `finish_reason`."""

    request: Request
    prompt_ids: list[int]
    nfe: int = 0
    rows: int = 0
    decode_tokens: int = 0
    after_prefill: int = 0
    """How many of `max_tokens` its prefill left to fill."""
    first_token_at: float | None = None
    accepted: dict[int, Acceptance] = field(default_factory=dict)
    """By place in the answer. Only for the studied models, whose tokens never change."""
    lost_forwards: int = 0
    """With `lost_rows`, the work of attempts that ran out of pages."""
    lost_rows: int = 0
    output_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    error: str | None = None

    def run(self) -> Run:
        return Run(output_ids=self.output_ids, nfe=self.nfe, finish_reason=self.finish_reason, accepted=self.accepted)


@dataclass
class _Reseeding:
    """A batch's temperatures. Diffulex draws from torch's global generator, request by request as it walks them."""

    temperatures: list[float]
    seeds: list[int]

    def __iter__(self) -> Iterator[float]:
        for temperature, seed in zip(self.temperatures, self.seeds, strict=True):
            if temperature > 0:
                torch.manual_seed(seed)
            yield temperature


class Loop:
    def __init__(
        self, diffulex: Any, ranks: Ranks, settings: Settings, *, live: frozenset[str], is_studied: bool
    ) -> None:
        self.preempted = self.peak_pages = 0
        self._diffulex = diffulex
        self._ranks = ranks
        self._config = diffulex.config
        self._live = live
        self._is_studied = is_studied
        self._captured_buffer = None if self._config.enforce_eager else self._config.buffer_size
        scheduler = getattr(diffulex, "scheduler", None)
        self._schedulers = list(getattr(scheduler, "schedulers", filter(None, [scheduler])))
        if not settings["timing"]:
            for each in self._schedulers:
                each.kv_cache_manager.enable_prefix_caching = False  # one strategy forces it on
        self._waiting: dict[int, deque[Flight]] = {}
        """By `buffer_size`. The window is the engine's, so it changes only between requests."""
        self._flying: dict[int, Flight] = {}
        self._most = self._room = settings["max_num_reqs"] * settings["data_parallel_size"]
        self._forwards = 0
        self._seeds_requests = is_studied and settings["data_parallel_size"] == 1
        if self._seeds_requests:
            self._wrap_sampler()
        if is_studied:
            self._watch_acceptances()

    @property
    def is_busy(self) -> bool:
        return bool(self._flying or self._waiting)

    def submit(self, request: Request, prompt_ids: list[int]) -> Flight:
        flight = Flight(request, prompt_ids)
        self._queue_of(flight).append(flight)
        return flight

    def step(self) -> list[Flight]:
        """One forward. Returns the requests that have ended."""
        self._admit()
        try:
            stepped, _ = self._diffulex.step()
        except RuntimeError as error:
            if "unable to schedule" not in str(error):
                raise
            return self._out_of_pages()
        now = time.perf_counter()
        self._forwards += len(stepped)
        self.peak_pages = max([self.peak_pages, *(len(s.kv_cache_manager.used_page_ids) for s in self._schedulers[:1])])
        finished = []
        for req in stepped:
            flight = self._flying[req.req_id]
            # A request's first forward is its prefill. `step`'s own flag is for a whole batch of several ranks.
            flight.decode_tokens += req.new_tokens if flight.nfe else 0
            flight.nfe += 1
            if self._is_studied:
                flight.rows += req._last_execution_prefill_tokens or req.chunk_size
            if flight.first_token_at is None and req.new_tokens:
                flight.first_token_at = now
            if self._is_full(flight, req):
                finished.append(self._end_at_limit(req))
            elif req.is_finished:
                finished.append(self._land(req))
        self._restart_preempted(has_finished=bool(finished))
        return finished

    def reset(self) -> None:
        for each in self._schedulers:
            each.kv_cache_manager.hash_to_page_id.clear()
        self.preempted, self.peak_pages, self._room = 0, 0, self._most

    def reconfigure(self, settings: Settings, names: list[str]) -> None:
        self._set_thresholds(settings)
        for name in names:
            if name == "buffer_size":
                self._resize_window(settings[name])
            elif name not in fields.THRESHOLDS:
                # A fork's own field that this case leaves out has the default of its `Config`.
                value = settings.engine_kwargs().get(name, getattr(type(self._config), name, None))
                self._ranks.call(_set_config, name, value)

    def _set_thresholds(self, settings: Settings) -> None:
        # A new object: the requests in flight keep the one that they were added under.
        self._config.decoding_thresholds = type(self._config.decoding_thresholds)(**settings.thresholds())

    def _queue_of(self, flight: Flight) -> deque[Flight]:
        size = flight.request.settings["buffer_size"] if self._is_studied else self._config.buffer_size
        return self._waiting.setdefault(size, deque())

    def _admit(self) -> None:
        if not self._flying and self._config.buffer_size not in self._waiting:
            self._resize_window(next(iter(self._waiting)))
        queue = self._waiting.get(self._config.buffer_size, deque())
        while queue and len(self._flying) < self._room:
            flight = queue.popleft()
            settings = flight.request.settings
            if self._live:
                self._set_thresholds(settings)
            if settings["temperature"] > 0 and not self._seeds_requests:
                torch.manual_seed(flight.request.seed)
            self._flying[self._diffulex.add_request(flight.prompt_ids, self._sampling(flight))] = flight
        if not queue:
            self._waiting.pop(self._config.buffer_size, None)

    def _resize_window(self, buffer_size: int) -> None:
        self._config.buffer_size = buffer_size
        if self._captured_buffer is not None:
            # CUDA graphs are captured for one window, so any other runs without them.
            self._ranks.call(setattr, "enforce_eager", buffer_size != self._captured_buffer)

    def _sampling(self, flight: Flight) -> Any:
        from diffulex import SamplingParams

        config, sampling = self._config, lengths.sampling_for(flight.request.settings)
        if config.decoding_strategy == "fast_dllm_v2":
            # This strategy breaks in a last window that a length limit cuts short. `_land` cuts the answer instead.
            window, first = config.block_size * config.buffer_size, len(flight.prompt_ids)
            windows = min(-(-(first + sampling["max_tokens"]) // window), config.max_model_len // window)
            sampling["max_tokens"] = windows * window - first
        return SamplingParams(**sampling)

    def _is_full(self, flight: Flight, req: Any) -> bool:
        """A sampler that edits can still change a token that it has filled in, so only Diffulex ends its requests."""
        settings, mask = flight.request.settings, self._config.mask_token_id
        if not settings["exact_length"] or not claims.keeps_its_tokens(settings):
            return False
        generated = req.token_ids[len(flight.prompt_ids) :]
        if flight.nfe == 1:
            flight.after_prefill = lengths.tokens_to_go(settings, generated, mask)
        return lengths.is_full(settings, generated, mask, self._config.eos)

    def _end_at_limit(self, req: Any) -> Flight:
        (flight,) = self._abort([req.req_id])
        flight.output_ids = req.token_ids[len(flight.prompt_ids) :][: flight.request.settings["max_tokens"]]
        flight.finish_reason, flight.decode_tokens = records.MAX_TOKENS, flight.after_prefill
        return flight

    def _land(self, req: Any) -> Flight:
        flight = self._flying.pop(req.req_id)
        settings = flight.request.settings
        ids, reason = lengths.trimmed(settings, list(req.truncated_response), req.completion_reason)
        if self._config.decoding_strategy == "fast_dllm_v2":
            if len(ids) > settings["max_tokens"]:
                ids, reason = ids[: settings["max_tokens"]], records.MAX_TOKENS
            elif reason == records.MAX_TOKENS and req.max_tokens < settings["max_tokens"]:
                reason = records.MAX_MODEL_LEN
        flight.output_ids, flight.finish_reason = ids, reason
        return flight

    def _wrap_sampler(self) -> None:
        """Give each request a seed of its own, and run the sampler's many small operations in inference mode."""
        sampler = self._diffulex.model_runner.sampler
        forward = sampler.forward

        def sample(reqs: list[Any], logits: Any, temperatures: Any) -> Any:
            seeds = [(self._flying[req.req_id].request.seed + req.nfe * 0x9E3779B1) % 2**63 for req in reqs]
            with torch.inference_mode():
                return forward(reqs, logits, _Reseeding(temperatures, seeds))

        sampler.forward = sample

    def _watch_acceptances(self) -> None:
        scheduler = self._diffulex.scheduler
        postprocess = scheduler.postprocess

        def note(reqs: list[Any], sampled: Any) -> None:
            for req in reqs:
                flight, key = self._flying[req.req_id], str(req.req_id)
                for block, indices in sampled.accepted_ids_map[key].items():
                    start = req.dllm_blocks[int(block)].start - len(flight.prompt_ids)
                    offsets = sampled.true_local_ids_map[key][block]
                    tokens, confidences = sampled.sampled_tokens_map[key][block], sampled.confidence_map[key][block]
                    for offset, index in zip(offsets, indices, strict=True):
                        flight.accepted[start + offset] = Acceptance(req.nfe + 1, tokens[index], confidences[index])
            postprocess(reqs, sampled)

        scheduler.postprocess = note

    def _restart_preempted(self, *, has_finished: bool) -> None:
        """A request that lost its KV pages would resume with other tokens, so it starts again, in less of a crowd."""
        preempted = [req.req_id for each in self._schedulers for req in each.waiting_reqs if req.nfe]
        if preempted:
            self.preempted += len(preempted)
            self._take_back(preempted)
            self._room = max(1, len(self._flying))
        elif has_finished and self._room < self._most and self._forwards % 4 == 0:
            self._room += 1

    def _out_of_pages(self) -> list[Flight]:
        crowd = len(self._flying)
        self._room = max(1, crowd // 2)
        if crowd > 1:
            self._take_back(list(self._flying))
            return []
        (flight,) = self._abort(list(self._flying))
        flight.error = "the KV cache cannot hold this request even alone. Raise gpu_memory_utilization or num_pages."
        return [flight]

    def _take_back(self, req_ids: list[int]) -> None:
        for flight in self._abort(sorted(req_ids, reverse=True)):
            flight.lost_forwards += flight.nfe
            flight.lost_rows += flight.rows
            flight.nfe = flight.rows = flight.decode_tokens = 0
            flight.first_token_at, flight.accepted = None, {}
            self._queue_of(flight).appendleft(flight)

    def _abort(self, req_ids: list[int]) -> list[Flight]:
        for req_id in req_ids:
            self._diffulex.abort_request(req_id)
        self._diffulex.model_runner.call("evict_sampler_state", req_ids)
        return [self._flying.pop(req_id) for req_id in req_ids]


def _set_config(runner: Any, name: str, value: Any) -> None:
    setattr(runner.config, name, value)
