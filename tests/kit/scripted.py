"""A backend that does what a test tells it to. It registers through an entry point, as any outside backend would."""

import json
import os
import signal
import socket
import sys
import time
import zlib
from collections import deque
from pathlib import Path
from typing import Any

from raybench.config import fields
from raybench.config.settings import Settings
from raybench.engines import Answer, Backend, Engine, Identity, Options, Stats, weights
from raybench.engines.protocol import Audit, too_long


def hashed_answer(prompt, salt=0):
    """Right about half the time for sums whose answer is 0 or 1, with noise after a stop string."""
    number = zlib.crc32(f"{salt} {prompt}".encode())
    return f"It is {number % 7}.\n#### {number % 2}\nQuestion: and 5 more?"


class ScriptedOptions(Options):
    log: str | None = None
    """A file that gets a JSON line for each start and each answer."""
    delay_s: float = 0.0
    company: int = 0
    """A start waits until the log has this many, so that a quick engine cannot finish the work of a slow one."""
    shared_documents: int = 0
    """Above 0, an engine runs the rows of each prompt only once."""
    audit: dict[str, Any] | None = None
    """What an engine that shares work reports from its second answer on."""
    faults: list[dict[str, Any]] = []  # noqa: RUF012
    """Each has `do`, and any of `when` (settings), `prompt` (a part of it), `at: start` and `once` (a marker file)."""


class ScriptedBackend(Backend):
    """A model is a folder whose answers.json, if there is one, has `text`, `tokens`, `nfe` or `nfe_if` a word."""

    name = "scripted"
    options_type = ScriptedOptions
    honours = (
        Backend.honours
        | {*fields.THRESHOLDS, "block_size", "buffer_size", "max_model_len"}
        | {
            "tensor_parallel_size",
            "data_parallel_size",
        }
    )

    def identify(self, settings, *, download):
        return Identity("scripted-1", weights.fingerprint(settings, download=download))

    def live_fields(self, settings):
        return frozenset(fields.THRESHOLDS)

    def simplify(self, settings):
        return dict.fromkeys(f"backend_args.{name}" for name in ScriptedOptions.model_fields)

    def shared_documents(self, settings):
        return self.options(settings).shared_documents

    def without_sharing(self, settings):
        return Settings(settings | {"backend_args.shared_documents": 0})

    def start(self, settings, seat):
        return ScriptedEngine(settings, seat, self.options(settings))


class ScriptedEngine(Engine):
    def __init__(self, settings, seat, options):
        self._options = options
        self._name, self._max_num_reqs = seat.name, settings["max_num_reqs"]
        self._waiting = deque()
        self._answered = []
        script = Path(settings["model_path"], "answers.json")
        self._script = json.loads(script.read_text()) if script.exists() else {}
        variable = {"gpu": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}.get(seat.device, "")
        self._note(
            event="start",
            max_num_reqs=settings["max_num_reqs"],
            port=seat.port,
            name=seat.name,
            devices=seat.devices,
            visible=os.getenv(variable),
        )
        self._listener = socket.create_server(("127.0.0.1", seat.port))
        self._misbehave("start", settings, "")
        while options.company and Path(options.log).read_text().count('"event": "start"') < options.company:
            time.sleep(0.02)

    def _note(self, **entry):
        if self._options.log:
            with open(self._options.log, "a") as file:
                file.write(json.dumps({"pid": os.getpid(), "at": time.time(), **entry}) + "\n")

    def _misbehave(self, at, settings, prompt):
        for fault in self._options.faults:
            if fault.get("at", "step") != at or fault.get("prompt", "") not in prompt:
                continue
            if any(settings[name] != value for name, value in fault.get("when", {}).items()):
                continue
            if "env" in fault and not os.getenv(fault["env"]):
                continue
            if "once" in fault:
                try:
                    Path(fault["once"]).touch(exist_ok=False)
                except FileExistsError:
                    continue
            match fault["do"]:
                case "kill":
                    assert "_pytest" not in sys.modules, "this fault needs an actor of its own: use `warm_ray`"
                    os.kill(os.getpid(), signal.SIGKILL)
                case "hang":
                    time.sleep(3600)
                case "collide":
                    socket.create_server(self._listener.getsockname())
                case "oom":
                    raise MemoryError("out of memory")
                case message:
                    raise ValueError(message)

    def submit(self, request):
        self._waiting.append(request)

    def step(self):
        request = self._waiting.popleft()
        settings, prompt = request.settings, request.prompt.text
        time.sleep(self._options.delay_s)
        self._misbehave("step", Settings(settings, max_num_reqs=self._max_num_reqs), prompt)
        words = len(prompt.split())
        if words >= settings["max_model_len"]:
            return [too_long(request.id, words, settings["max_model_len"])]
        threshold = settings["accept_threshold"]
        salt = request.seed or (0 if threshold == 0.9 else threshold)
        tokens = min(self._script.get("tokens", 12), settings["max_tokens"])
        nfe = self._script.get("nfe", 2 + round(10 * threshold))
        nfe = next((count for word, count in self._script.get("nfe_if", {}).items() if word in prompt), nfe)
        self._note(
            event="answer",
            prompt=prompt,
            accept_threshold=threshold,
            block_size=settings["block_size"],
            engine=self._name,
            sharing=[self._options.shared_documents, settings.get("backend_args.shared_documents")],
        )
        self._answered.append(prompt)
        answer = Answer(
            request_id=request.id,
            text=self._script.get("text") or hashed_answer(prompt, salt),
            output_ids=list(range(tokens)),
            accepted_at=[1 + index % (nfe or 1) for index in range(tokens)],
            confidence=[0.9001] * tokens,
            input_tokens=words,
            output_tokens=tokens,
            nfe=nfe,
            decode_tokens=tokens,
            decode_nfe=nfe,
            finish_reason="max_new_tokens_reached" if tokens == settings["max_tokens"] else "eos_token_generated",
            first_token_at=time.perf_counter(),
        )
        return [answer]

    def stats(self):
        options, asked = self._options, len(self._answered)
        run = len(set(self._answered)) if options.shared_documents else asked
        audit = Audit(**options.audit) if options.audit and options.shared_documents and asked > 1 else None
        return Stats(rows_asked=10 * asked, rows_run=10 * run, audit=audit)

    def close(self):
        self._listener.close()
