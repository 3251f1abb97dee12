"""An engine that is a client: its requests run on an event loop, beside the engine's thread."""

import asyncio
import contextlib
import os
import queue
import resource
import threading
import time
from collections import deque
from collections.abc import Coroutine
from importlib import metadata
from typing import Any, TypeVar

from raybench.config import secrets
from raybench.config.settings import Settings
from raybench.engines.protocol import Backend, Engine, Request, Seat, Stats
from raybench.engines.server import commands, diffulex, launch
from raybench.engines.server.client import Client, Doubts, Unreachable
from raybench.engines.server.warden import scrub
from raybench.records import Answer

_STARTED_READY_S = 1700.0
"""Less than the default resources.start_timeout_s, whose error has no log in it."""
_RUNNING_READY_S = 3.0
_STEP_S = 0.1
_PACED_STEP_S = 0.002
"""A request that falls due is sent only between two steps."""
_LONGEST_ERROR = 1000
_SERVERS = ("vllm", "vllm-ascend", "sglang")
T = TypeVar("T")


class ServerEngine(Engine):
    def __init__(self, settings: Settings, seat: Seat, backend: Backend) -> None:
        self._backend = backend
        self._options = options = backend.options(settings)
        key = secrets.reveal(settings.get(f"envs.{options.api_key_env}")) or os.environ.get(options.api_key_env)
        key = key and str(key).strip()
        self._hidden = launch.secrets_of(settings, key or "")
        self._name = str(settings["base_url"])
        self._waiting: deque[tuple[Request, float]] = deque()
        self._running: set[asyncio.Task[None]] = set()
        self._finished: queue.SimpleQueue[Answer | Exception] = queue.SimpleQueue()
        self._step_s = _STEP_S
        _allow_many_sockets()
        takes_turns = diffulex.is_started_by(settings) and backend.devices(settings) > 1
        with diffulex.turn_to_start() if takes_turns else contextlib.nullcontext():
            self._start(settings, seat, key)

    def _start(self, settings: Settings, seat: Seat, key: str | None) -> None:
        self._server = server = launch.Server(settings, seat, self._hidden) if settings["serve_cmd"] else None
        url, model = secrets.reveal(settings["base_url"]), settings["model_path"]
        if server:
            url, model = server.url, commands.flag_value(server.command, "--served-model-name") or model
            key = commands.flag_value(server.command, "--api-key") or server.environment.get("VLLM_API_KEY") or key
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="raybench-client", daemon=True).start()
        self._client = self._run(self._connect(url, model, key, is_timed=settings["timing"]))
        try:
            self._await_health()
        except BaseException:
            self.close()
            raise

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _connect(self, url: str, model: str, key: str | None, *, is_timed: bool) -> Client:
        client = Client(url, model, key, self._options)
        self._watch = asyncio.create_task(client.watch_own_delay()) if is_timed else None
        return client

    def _await_health(self) -> None:
        patience_s = self._options.ready_timeout_s or (_STARTED_READY_S if self._server else _RUNNING_READY_S)
        deadline = time.monotonic() + patience_s
        while trouble := self._run(self._client.trouble()):
            self.check()
            if time.monotonic() > deadline:
                raise self._failure(f"was not ready in {patience_s:g} s (backend_args.ready_timeout_s): {trouble}")
            time.sleep(0.1)

    def _failure(self, what: str) -> RuntimeError:
        if self._server:
            return self._server.failure(what)
        return RuntimeError(scrub(f"the server at {self._name} {what}", self._hidden))

    def submit(self, request: Request) -> None:
        self._step_s = _PACED_STEP_S if request.settings["request_rate"] and request.settings["timing"] else _STEP_S
        self._waiting.append((request, time.perf_counter()))
        self._loop.call_soon_threadsafe(self._admit)

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._backend.capacity(self._waiting[0][0].settings):
            self._running.add(self._loop.create_task(self._serve(*self._waiting.popleft())))

    async def _serve(self, request: Request, since: float) -> None:
        outcome: Answer | Exception
        try:
            outcome = await self._client.ask(request, since)
            if outcome.error:
                # The secrets of extra_body can differ from one request to the next.
                error_text = secrets.scrub(scrub(outcome.error, self._hidden), secrets.found_in(request.settings))
                outcome.error = error_text[:_LONGEST_ERROR]
        except Exception as error:
            outcome = error
        self._running.discard(asyncio.current_task())
        self._finished.put(outcome)
        self._admit()

    def step(self) -> list[Answer]:
        answers: list[Answer] = []
        with contextlib.suppress(queue.Empty):
            while True:
                outcome = self._finished.get(timeout=0 if answers else self._step_s)
                if isinstance(outcome, Exception):
                    self.check()
                    is_gone = isinstance(outcome, Unreachable)
                    raise self._failure(f"is gone: {outcome}" if is_gone else f"could not be asked: {outcome!r}")
                answers.append(outcome)
        if not answers or any(answer.error for answer in answers):
            self.check()
        return answers

    def check(self) -> None:
        if self._server:
            self._server.check()

    def reset(self) -> None:
        self._client.doubts = Doubts()

    def stats(self) -> Stats:
        return Stats(notes=self._client.doubts.notes())

    def package_versions(self) -> dict[str, str]:
        found = {}
        if self._server:
            for package in _SERVERS:
                with contextlib.suppress(metadata.PackageNotFoundError):
                    found[package] = metadata.version(package)
        return found

    async def _hang_up(self) -> None:
        self._waiting.clear()
        tasks = [*self._running, *filter(None, [self._watch])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._client.close()

    def close(self) -> None:
        try:
            self._run(self._hang_up())
            self._loop.call_soon_threadsafe(self._loop.stop)
        finally:
            if self._server:
                self._server.close()


def _allow_many_sockets() -> None:
    """The usual soft limit of 1,024 files is less than a large batch_size needs."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
