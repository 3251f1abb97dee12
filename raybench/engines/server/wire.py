"""OpenAI's completions and chat protocols: the body of a request, and the reading of a reply."""

import json
from typing import Any

from raybench.config import secrets
from raybench.engines.protocol import Request
from raybench.records import EOS, MAX_TOKENS, Answer

_MOST_STOPS = 4
"""OpenAI's limit. The answer is cut at all of them afterwards."""
_FINISH_REASONS = {"stop": EOS, "eos": EOS, "length": MAX_TOKENS}


class BadReply(Exception):
    pass


def body_of(request: Request, model: str, *, stream: bool) -> dict[str, Any]:
    settings, prompt = request.settings, request.prompt
    body = {
        "model": model,
        **({"messages": json.loads(prompt.text)} if prompt.is_messages else {"prompt": prompt.text}),
        "max_tokens": settings["max_tokens"],
        "temperature": settings["temperature"],
        "stream": stream,
    }
    if stream:
        body["stream_options"] = {"include_usage": True}
    if settings["ignore_eos"]:
        body["ignore_eos"] = True
    elif prompt.until:
        body["stop"] = list(prompt.until[:_MOST_STOPS])
    if settings["temperature"]:
        body["seed"] = request.seed % 2**31
    return body | secrets.reveal(settings.get("backend_args.extra_body") or {})


class Reply:
    """Fed the bytes of an event stream as they come, or one whole JSON reply."""

    def __init__(self, request_id: int) -> None:
        self.answer = Answer(request_id=request_id)
        self.is_done = False
        self._texts: list[str] = []
        self._rest = b""

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            payload = line[5:].strip()
            if payload == b"[DONE]":
                self.is_done = True
            elif payload:
                self.answer.first_token_at = self.answer.first_token_at or now
                self.take(payload, now)

    def take(self, payload: bytes, now: float) -> None:
        answer = self.answer
        try:
            chunk = json.loads(payload)
            if chunk.get("error"):
                raise BadReply(f"the server reported {payload[:500].decode(errors='replace')}")
            for choice in (chunk.get("choices") or ())[:1]:
                text = choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content")
                self._texts.append("" + (text or ""))
                if reason := choice.get("finish_reason"):
                    answer.finish_reason = _FINISH_REASONS.get(reason, str(reason))
            usage = chunk.get("usage") or {}
            answer.input_tokens = _count(usage.get("prompt_tokens"), answer.input_tokens)
            answer.output_tokens = _count(usage.get("completion_tokens"), answer.output_tokens)
            answer.nfe = _count(usage.get("nfe", chunk.get("nfe")), answer.nfe)
        except (ValueError, AttributeError, TypeError):
            raise BadReply(f"the reply is not in OpenAI's form: {payload[:200]!r}") from None
        answer.finished_at = now

    def finished(self) -> Answer:
        # Some servers end a stream without [DONE], and some give no reason. Without either it was cut.
        if not self.is_done and self.answer.finish_reason is None:
            raise BadReply("the stream was cut before its end")
        if not self._texts:
            raise BadReply("the reply has no `choices`")
        self.answer.text = "".join(self._texts).encode(errors="replace").decode()
        return self.answer


def _count(value: Any, before: int | None) -> int | None:
    return value if type(value) is int and value >= 0 else before
