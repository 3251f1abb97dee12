"""OpenAI's completions and chat protocols: the body of a request, and the reading of a reply."""

import json
from typing import Any

from raybench.config import secrets
from raybench.engines.protocol import Request
from raybench.records import EOS, MAX_REPETITION, MAX_TOKENS, NO_ANSWER, Answer

_MOST_STOPS = 4
"""OpenAI's limit. The answer is cut at all of them afterwards."""
_FINISH_REASONS = {"stop": EOS, "eos": EOS, "length": MAX_TOKENS, "repetition": MAX_REPETITION}
_BESIDE_THE_ANSWER = ("reasoning_content", "reasoning", "tool_calls")
"""Where a chat server puts the tokens that its parsers take out of `content`."""
MAX_REPLY_BYTES = 256 * 2**20


class BadReply(Exception):
    pass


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

    def __init__(self, request_id: int) -> None:
        self.answer = Answer(request_id=request_id)
        self._is_done = False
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
            if not line.startswith(b"data:"):
                continue
            payload = bytes(line[5:].strip())
            if payload == b"[DONE]":
                self._is_done = True
            elif payload and self._take(payload, now):
                self.answer.first_token_at = self.answer.first_token_at or now

    def take_whole(self, payload: bytes, now: float) -> None:
        self._take(payload, now)
        self._is_done = True

    def _take(self, payload: bytes, now: float) -> bool:
        """Whether the chunk has a token in it, or ends the answer. One with only a role does neither."""
        answer, has_token = self.answer, False
        try:
            chunk = json.loads(payload)
            if chunk.get("error") or chunk.get("object") == "error":
                raise BadReply(f"the server reported {payload[:500].decode(errors='replace')}")
            # With `n` in extra_body, the chunks of several answers take turns.
            for choice in [choice for choice in chunk.get("choices") or () if not choice.get("index")][:1]:
                message = choice.get("delta") or choice.get("message") or {}
                self._texts.append("" + (choice.get("text") or message.get("content") or ""))
                reason = choice.get("finish_reason")
                if reason in NO_ANSWER or message.get("refusal"):
                    raise BadReply(f"the server gave no answer: {message.get('refusal') or f'finish_reason {reason}'}")
                if reason:
                    answer.finish_reason = _FINISH_REASONS.get(reason, str(reason))
                has_token = bool(self._texts[-1] or reason or any(map(message.get, _BESIDE_THE_ANSWER)))
            usage = chunk.get("usage") or {}
            answer.input_tokens = _count(usage.get("prompt_tokens"), answer.input_tokens)
            answer.output_tokens = _count(usage.get("completion_tokens"), answer.output_tokens)
            answer.nfe = _count(usage.get("nfe", chunk.get("nfe")), answer.nfe)
        except (ValueError, AttributeError, TypeError, RecursionError):
            raise BadReply(f"the reply is not in OpenAI's form: {payload[:200]!r}") from None
        answer.finished_at = now
        return has_token

    def finished(self) -> Answer:
        text, has_reason = "".join(self._texts), self.answer.finish_reason is not None
        # Some servers end a stream without [DONE], and some give no reason. Without either it was cut.
        if not self._is_done and not has_reason:
            raise BadReply("the stream was cut before its end")
        if not self._texts:
            raise BadReply("the reply has no `choices`")
        if not text and not has_reason:
            raise BadReply("the reply has neither text nor a finish_reason")
        self.answer.text = text.encode(errors="replace").decode()
        return self.answer


def _count(value: Any, before: int | None) -> int | None:
    return value if type(value) is int and value >= 0 else before
