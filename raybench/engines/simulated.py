"""A backend with no model, for rehearsing a sweep. Its answers are made up, and its rows say so."""

import math
import random
import time
import zlib
from collections import deque
from typing import Any

from raybench.config import fields, schema
from raybench.config.settings import Settings
from raybench.engines.protocol import Backend, Engine, Identity, Options, Request, Seat, too_long
from raybench.records import EOS, MAX_TOKENS, Answer

_STEP_S = 0.05


class SimulatedOptions(Options):
    load_s: schema.NonNegative = 0.0
    tokens_per_s: schema.Positive | None = None
    """Of one engine, over all its requests."""
    failure_rate: schema.Share = 0.0
    """The chance that a request brings its engine down."""
    output_tokens: schema.Count = 64


class SimulatedBackend(Backend):
    name = "simulated"
    options_type = SimulatedOptions
    loads_weights = False
    infills = True
    is_simulated = True

    def check(self, settings: Settings) -> None:
        """Any sweep can be rehearsed."""

    def identify(self, settings: Settings, *, download: bool) -> Identity:
        return Identity("simulated-1", settings["model_path"])

    def live_fields(self, settings: Settings) -> frozenset[str]:
        return _LIVE

    def simplify(self, settings: Settings) -> dict[str, Any]:
        return _PACE

    def start(self, settings: Settings, seat: Seat) -> Engine:
        options = self.options(settings)
        time.sleep(options.load_s)
        return _SimulatedEngine(options)


_LIVE = frozenset(fields.THRESHOLDS)
_PACE = dict.fromkeys(f"backend_args.{name}" for name in ("load_s", "tokens_per_s", "failure_rate"))


class _SimulatedEngine(Engine):
    def __init__(self, options: SimulatedOptions) -> None:
        self._options = options
        self._waiting: deque[Answer] = deque()
        self._luck = random.Random()
        self._tokens_due = 0.0

    def submit(self, request: Request) -> None:
        self._waiting.append(_make_up(request, self._options.output_tokens))

    def step(self) -> list[Answer]:
        speed = self._options.tokens_per_s
        if speed is not None:
            pause = min(_STEP_S, max(0.0, (self._waiting[0].output_tokens or 0) - self._tokens_due) / speed)
            started = time.perf_counter()
            time.sleep(pause)
            self._tokens_due += (time.perf_counter() - started) * speed
        finished = []
        while self._waiting and (speed is None or self._tokens_due >= (self._waiting[0].output_tokens or 0)):
            if self._luck.random() < self._options.failure_rate:
                raise RuntimeError("a simulated failure (backend_args.failure_rate)")
            answer = self._waiting.popleft()
            answer.first_token_at = time.perf_counter()
            self._tokens_due -= answer.output_tokens or 0
            finished.append(answer)
        if not self._waiting:
            self._tokens_due = 0.0
        return finished

    def close(self) -> None:
        self._waiting.clear()


def _make_up(request: Request, length: int) -> Answer:
    """A word is a token. A lower accept_threshold and a wider buffer are faster, and get more wrong."""
    settings, prompt = request.settings, request.prompt
    words = prompt.text.split()
    if len(words) >= settings["max_model_len"]:
        return too_long(request.id, len(words), settings["max_model_len"])
    haste = 1 - settings["accept_threshold"]
    draw = random.Random(prompt.key ^ request.seed).random
    targets = None
    if prompt.hide:
        targets = [zlib.crc32(words[i].encode()) % 30_000 for i in prompt.hide.choose(list(range(len(words))))]
        ids = [token if draw() < 0.8 - 0.4 * haste**2 else 30_000 for token in targets]
    else:
        ids = [int(draw() * 100)] * min(length, settings["max_tokens"])
    nfe = max(1, math.ceil(len(ids) / (1 + 6 * haste) / settings["buffer_size"] ** 0.25))
    return Answer(
        request_id=request.id,
        text=f"A simulated answer. #### {ids[0]}",
        output_ids=ids,
        target_ids=targets,
        input_tokens=len(words),
        output_tokens=len(ids),
        nfe=nfe,
        decode_tokens=len(ids),
        decode_nfe=nfe,
        finish_reason=EOS if prompt.hide or length < settings["max_tokens"] else MAX_TOKENS,
    )
