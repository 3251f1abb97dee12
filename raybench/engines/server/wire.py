"""OpenAI's completions and chat protocols: the body of a request, and the reading of a reply."""

import json
import re
from typing import Any

from raybench.config import secrets
from raybench.engines.protocol import Request
from raybench.records import EOS, MAX_REPETITION, MAX_TOKENS, NO_ANSWER, Answer

_MOST_STOPS = 4
"""OpenAI's limit. The answer is cut at all of them afterwards."""
_FINISH_REASONS = {"stop": EOS, "eos": EOS, "length": MAX_TOKENS, "repetition": MAX_REPETITION}
_OF_A_FAILURE = re.compile(r"abort|cancel|error|fail|timeout|insufficient", re.IGNORECASE)
_REASONING = ("reasoning_content", "reasoning")
MAX_REPLY_BYTES = 256 * 2**20


class BadReply(Exception):
    pass


class Unfit(Exception):
    """This server cannot give what the request asks for, however often it is tried."""


class Reasons(Exception):
    """The model thinks before it answers, and the server would look for the stop strings in its thoughts too."""


def check_size(size: int) -> None:
    if size > MAX_REPLY_BYTES:
        raise BadReply(f"the reply is longer than the limit of {MAX_REPLY_BYTES // 2**20} MiB")


def body_of(request: Request, model: str, *, stream: bool) -> dict[str, Any]:
    settings, prompt = request.settings, request.prompt
    body = {
        "model": model,
        **(_chat_fields(request) if prompt.is_messages else {"prompt": prompt.text}),
        "max_tokens": settings["max_tokens"],
        "temperature": settings["temperature"],
        "stream": stream,
    }
    if stream:
        body["stream_options"] = {"include_usage": True}
    if settings["ignore_eos"]:
        body["ignore_eos"] = True
    elif prompt.stops:
        body["stop"] = list(prompt.stops[:_MOST_STOPS])
    if settings["temperature"]:
        body["seed"] = request.seed % 2**31
    if settings["top_p"] < 1:
        body["top_p"] = settings["top_p"]
    extra = secrets.reveal(settings.get("backend_args.extra_body") or {})
    if "chat_template_kwargs" in body and extra.get("chat_template_kwargs"):
        extra["chat_template_kwargs"] = body["chat_template_kwargs"] | extra["chat_template_kwargs"]
    return {name: value for name, value in (body | extra).items() if value is not None or name not in body}


def _chat_fields(request: Request) -> dict[str, Any]:
    fields: dict[str, Any] = {"messages": json.loads(request.prompt.text)}
    if fields["messages"][-1]["role"] == "assistant":
        # The task's gen_prefix. Without these the server would close that turn and begin another.
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    if arguments := request.settings.template_arguments():
        fields["chat_template_kwargs"] = arguments
    return fields


class Reply:
    """Fed the bytes of an event stream as they come, or one whole JSON reply."""

    def __init__(self, request: Request, *, is_stopped: bool = False) -> None:
        """`is_stopped` says that the server was given the task's stop strings."""
        self.request = request
        self.answer = Answer(request_id=request.id)
        self._is_stopped = is_stopped
        self._is_done = self._has_reasoning = self._is_error_next = False
        self._texts: list[str] = []
        self._line = bytearray()
        self._size = 0

    def feed(self, data: bytes, now: float) -> None:
        self._size += len(data)
        check_size(self._size)
        self._line += data
        if b"\n" not in data:
            return
        *lines, self._line = self._line.split(b"\n")
        for line in lines:
            name, _, payload = (part.strip() for part in bytes(line).partition(b":"))
            # llama.cpp has a field of its own for an error, and then ends the stream as usual.
            if name == b"error" or (name == b"data" and self._is_error_next):
                raise BadReply(f"the server reported {payload.decode(errors='replace')}")
            if name == b"event":
                self._is_error_next = payload == b"error"
            elif name == b"data" and payload == b"[DONE]":
                self._is_done = True
            elif name == b"data" and payload and self._read(payload, now):
                self.answer.first_token_at = self.answer.first_token_at or now

    def take_whole(self, payload: bytes, now: float) -> None:
        self._read(payload, now)
        self._is_done = True

    def _read(self, payload: bytes, now: float) -> bool:
        self.answer.finished_at = now
        try:
            chunk = json.loads(payload)
            if chunk.get("error") or chunk.get("object") == "error":
                raise BadReply(f"the server reported {payload.decode(errors='replace')}")
            return self.take(chunk)
        except (ValueError, AttributeError, KeyError, TypeError, RecursionError):
            raise BadReply(f"the reply is not in OpenAI's form: {payload!r}") from None

    def take(self, chunk: dict[str, Any]) -> bool:
        """Whether the chunk has a token in it, or ends the answer. One with only a role does neither."""
        answer, usage = self.answer, chunk.get("usage") or {}
        answer.input_tokens = _count(usage.get("prompt_tokens"), answer.input_tokens)
        answer.output_tokens = _count(usage.get("completion_tokens"), answer.output_tokens)
        answer.nfe = _count(usage.get("nfe", chunk.get("nfe")), answer.nfe)
        # With `n` in extra_body, the chunks of several answers take turns.
        choice = next((choice for choice in chunk.get("choices") or () if not choice.get("index")), None)
        if choice is None:
            return False
        message, reason = choice.get("delta") or choice.get("message") or {}, choice.get("finish_reason")
        if failure := message.get("refusal") or _failure_of(choice):
            raise BadReply(f"the server gave no answer: {failure}")
        reasons_aloud = any(map(message.get, _REASONING))
        if reasons_aloud and self._is_stopped:
            raise Reasons
        self._has_reasoning |= reasons_aloud
        self._texts.append("" + (choice.get("text") or message.get("content") or ""))
        if reason:
            answer.finish_reason = _FINISH_REASONS.get(reason, str(reason))
        return bool(self._texts[-1] or reason or reasons_aloud or message.get("tool_calls"))

    def finished(self) -> Answer:
        text, has_reason = "".join(self._texts), self.answer.finish_reason is not None
        # Some servers end a stream without [DONE], and some give no reason. Without either it was cut.
        if not self._is_done and not has_reason:
            raise BadReply("the stream was cut before its end")
        if not self._texts:
            raise BadReply("the reply has no `choices`")
        if not text and not has_reason:
            raise BadReply("the reply has neither text nor a finish_reason")
        is_empty_chat = self.request.prompt.is_messages and not text.strip() and self.answer.finish_reason == EOS
        if is_empty_chat and self._is_stopped:
            raise Reasons  # perhaps, on a server that does not show it
        # The blank line after reasoning is a stop string of many tasks. lm-eval drops it too.
        self.answer.text = (text.lstrip() if self._has_reasoning else text).encode(errors="replace").decode()
        return self.answer


def _failure_of(choice: dict[str, Any]) -> str | None:
    reason = choice.get("finish_reason") or ""
    if reason in NO_ANSWER or _OF_A_FAILURE.search(reason):
        return f"finish_reason {reason}"
    # SGLang ends a request whose logits are not numbers as if it had met a stop string.
    return "NaN happened" if choice.get("matched_stop") == "NaN happened" else None


def _count(value: Any, before: int | None) -> int | None:
    return value if type(value) is int and value >= 0 else before
