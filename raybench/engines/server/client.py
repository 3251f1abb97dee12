"""Sending requests to one server, with bounded retries, and noticing when the client is what is slow."""

import asyncio
import json
import random
import re
import time
from dataclasses import dataclass, field
from http import HTTPStatus
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

# httpx's pool does work for every open connection on every request, which shows at hundreds of streams.
import aiohttp

from raybench.config import targets
from raybench.engines.protocol import Request
from raybench.engines.server import diffulex, wire
from raybench.engines.server.options import ServerOptions
from raybench.records import Answer

_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 30.0
_PROBE = aiohttp.ClientTimeout(total=10)
_TICK_S = 0.002
_TOLERATED_SHARE = 0.025
"""Of the time to first token. It is half of the error that is promised, as the delay is only an estimate."""
_TOO_LONG = re.compile(r"context (length|size|window)|max_model_len|maximum model length", re.IGNORECASE)


class Unreachable(Exception):
    pass


class _Refused(Exception):
    def __init__(self, status: int, text: str, retry_after: str) -> None:
        super().__init__(f"the server answered {status}: {' '.join(text.split())}")
        self.status = status
        self.pause_s = float(retry_after) if re.fullmatch(r"\d+(\.\d+)?", retry_after) else 0.0


@dataclass
class Doubts:
    """What happened in one timed round."""

    waited_s: float = 0.0
    own_delay_s: float = 0.0
    """The part of `waited_s`, the sum of the times to first token, that passed in this process."""
    retries: int = 0
    remarks: dict[str, None] = field(default_factory=dict)

    def notes(self) -> list[str]:
        notes = list(self.remarks)
        if self.retries:
            notes.append(f"requests were sent again {self.retries} times, and their times include the pauses")
        if self.own_delay_s > _TOLERATED_SHARE * self.waited_s:
            share = min(1.0, self.own_delay_s / self.waited_s)
            notes.append(f"the client was the bottleneck: about {share:.0%} of the time to first token is its own")
        return notes


class Client:
    """Made and used on one event loop."""

    def __init__(self, url: str, model: str, key: str | None, options: ServerOptions) -> None:
        self.doubts = Doubts()
        self._url = urlsplit(url)
        self._path = self._url.path.rstrip("/") or "/v1"
        self._model = model
        self._options = options
        self._refused: set[str] = set()
        self._is_diffulex = False
        self._reasoning: set[str] = set()
        """The kinds of request that the model has met with reasoning."""
        self._tick_due = float("inf")
        trace = aiohttp.TraceConfig()
        trace.on_request_chunk_sent.append(_note_sent)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),  # uvicorn hangs up after five seconds
            headers={"Authorization": f"Bearer {key}"} if key and not self._url.username else {},
            timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=options.request_timeout_s),
            trace_configs=[trace],
        )

    def _address(self, path: str) -> str:
        return self._url._replace(path=path).geturl()

    async def trouble(self) -> str | None:
        """Why the server is not ready, or None if it is. Diffulex's has no /health, and others have no /models."""
        try:
            for path in (self._path.removesuffix("/v1") + "/health", self._path + "/models"):
                async with self._session.get(self._address(path), timeout=_PROBE, allow_redirects=False) as response:
                    if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                        return f"{path} answered {response.status}"
                    if response.status == HTTPStatus.OK:
                        self._is_diffulex = bool(re.search(rb'"owned_by": ?"diffulex"', await _content(response)))
                        break
        except (aiohttp.ClientError, TimeoutError, wire.BadReply) as error:
            return str(error) or type(error).__name__
        return None

    async def watch_own_delay(self) -> None:
        """A timer that is overdue shows how long arriving bytes wait for this loop."""
        while True:
            self._tick_due = time.perf_counter() + _TICK_S
            await asyncio.sleep(_TICK_S)

    async def ask(self, request: Request, since: float) -> Answer:
        """`since` is when the request could have been sent."""
        body = wire.body_of(request, self._model, stream=self._options.stream)
        kind = repr([(name, value) for name, value in body.items() if name not in ("prompt", "messages", "seed")])
        try:
            if self._is_diffulex:
                body = diffulex.body_of(request, body)
            elif kind not in self._reasoning:
                try:
                    return await self._ask(request, body, since)
                except wire.Reasons:
                    self._reasoning.add(kind)
                    since = time.perf_counter()
            return await self._ask(request, {name: value for name, value in body.items() if name != "stop"}, since)
        except wire.Unfit as error:
            return Answer(request_id=request.id, error=str(error))

    async def _ask(self, request: Request, body: dict[str, Any], since: float) -> Answer:
        # The diffusion modes of vLLM and SGLang refuse a seed. Without one, a sample is still a fair draw.
        extras = {"stream_options", "seed"} | ({"ignore_eos"} if targets.is_performance(request.settings) else set())
        optional = (extras & body.keys()) - (request.settings.get("backend_args.extra_body") or {}).keys()
        left_out = self._refused & optional
        failures = 0
        while True:
            try:
                answer = await self._send(request, {k: v for k, v in body.items() if k not in left_out}, since)
            except (_Refused, wire.BadReply, aiohttp.ClientError, TimeoutError) as error:
                status = error.status if isinstance(error, _Refused) else None
                if status in (400, 422) and optional - left_out and not _TOO_LONG.search(str(error)):
                    # Servers differ in the extra fields that they take, and not all say which one they refuse.
                    rest = sorted(optional - left_out)
                    left_out |= {next((name for name in rest if name in str(error)), rest[0])}
                elif failures < self._options.retries and (status is None or status in (408, 429) or status >= 500):
                    pause_s = _FIRST_PAUSE_S * 2 ** min(failures, 10) * random.uniform(0.75, 1.25)
                    await asyncio.sleep(min(_LONGEST_PAUSE_S, max(pause_s, getattr(error, "pause_s", 0.0))))
                    failures += 1
                    self.doubts.retries += 1
                elif isinstance(error, aiohttp.ClientConnectorError):
                    raise Unreachable(str(error)) from None
                else:
                    return self._failure(request, error, status, failures)
                since = time.perf_counter()
                continue
            self._refused |= left_out
            if "ignore_eos" in left_out:
                self.doubts.remarks["the server refuses ignore_eos, so answers can end before max_out_len"] = None
            if answer.output_tokens is None:
                self.doubts.remarks["the server reports no token counts, so there is no throughput"] = None
            return answer

    async def _send(self, request: Request, body: dict[str, Any], since: float) -> Answer:
        raw = self._path.removesuffix("/v1") + "/generate" if self._is_diffulex else self._path + "/completions"
        address = self._address(self._path + "/chat/completions" if request.prompt.is_messages else raw)
        is_stopped = "stop" in body and "stop" not in (request.settings.get("backend_args.extra_body") or {})
        reply = (diffulex.Reply if self._is_diffulex else wire.Reply)(request, is_stopped=is_stopped)
        trace = SimpleNamespace(sent_at=since)
        data = aiohttp.BytesPayload(json.dumps(body).encode(), content_type="application/json")
        async with self._session.post(address, data=data, allow_redirects=False, trace_request_ctx=trace) as response:
            if response.status != HTTPStatus.OK:
                text = (await _content(response)).decode(errors="replace")
                raise _Refused(response.status, text, response.headers.get("Retry-After", ""))
            if response.content_type == "application/json":
                reply.take_whole(await _content(response), time.perf_counter())
                return reply.finished()
            overdue_s = 0.0
            async for piece in response.content.iter_any():
                now = time.perf_counter()
                if reply.answer.first_token_at is None:
                    overdue_s = max(0.0, now - self._tick_due)
                reply.feed(piece, now)
        reply.feed(b"\n", time.perf_counter())  # the last line may lack its end
        answer = reply.finished()
        if answer.first_token_at is not None:
            self.doubts.waited_s += answer.first_token_at - since
            self.doubts.own_delay_s += trace.sent_at - since + overdue_s
        return answer

    def _failure(self, request: Request, error: Exception, status: int | None, failures: int) -> Answer:
        message = str(error) if isinstance(error, _Refused | wire.BadReply) else f"the request broke off ({error!r})"
        if isinstance(error, TimeoutError):
            message = f"the server was silent for {self._options.request_timeout_s:g} s (request_timeout_s)"
        if status in (401, 403):
            message = f"Set {self._options.api_key_env} to its API key on the engine's node: {message}"
        elif status == HTTPStatus.NOT_FOUND and not request.prompt.is_messages:
            message = f"Check model_path, or set apply_chat_template if the server only chats: {message}"
        elif status == HTTPStatus.BAD_REQUEST and re.search(r"temperature.*diffusion", message):
            message = f"If the server takes no temperature, give it `temperature: null` in extra_body: {message}"
        tries = f"after {failures + 1} tries, " if failures else ""
        if status in (400, 413, 422) and _TOO_LONG.search(message):
            # A server that raybench starts would say the same again. A running one may be started another way.
            is_started = bool(request.settings["serve_cmd"])
            return Answer(request_id=request.id, error=f"prompt too long: {message}", permanent=is_started)
        return Answer(request_id=request.id, error=tries + message)

    async def close(self) -> None:
        await self._session.close()


async def _content(response: aiohttp.ClientResponse) -> bytes:
    content = bytearray()
    async for piece in response.content.iter_any():
        content += piece
        wire.check_size(len(content))
    return bytes(content)


async def _note_sent(session: Any, context: Any, chunk: Any) -> None:
    if context.trace_request_ctx is not None:
        context.trace_request_ctx.sent_at = time.perf_counter()
