"""What passes between tasks, engines and the store."""

import json
import random
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from typing import Any

EOS = "eos_token_generated"
MAX_TOKENS = "max_new_tokens_reached"
MAX_MODEL_LEN = "max_model_len_reached"
MAX_NFE = "max_nfe_reached"
MAX_REPETITION = "max_repetition_run_reached"
TRUNCATIONS = frozenset({MAX_TOKENS, MAX_MODEL_LEN, MAX_NFE, MAX_REPETITION})
NO_ANSWER = frozenset({"abort", "aborted", "cancelled", "canceled", "content_filter", "error", "timeout"})
"""The reasons with which a server says that it gave up on a request."""

# A stored metric value that JSON has no type for is an object with one of these keys, and "value".
NUMPY_TAG = "$numpy"
TUPLE_TAG = "$tuple"
FUTURE_TAG = "$future"
OBJECT_TAG = "$object"
VALUE_TAGS = frozenset({NUMPY_TAG, TUPLE_TAG, FUTURE_TAG, OBJECT_TAG})


@dataclass(frozen=True, slots=True)
class Hide:
    """Makes a prompt an infill problem. The engine picks the positions, since it has the tokenizer."""

    count: int
    seed: int

    def choose(self, positions: list[int]) -> list[int]:
        """Which of the positions of a text's ordinary tokens to hide, in order."""
        # Only random() is promised to give the same stream in every Python version.
        draw = random.Random(self.seed).random
        return sorted(sorted(positions, key=lambda _: draw())[: self.count])


@dataclass(frozen=True)
class Trim:
    """What lm-eval's models remove from an answer, besides all that follows a stop string."""

    think_end: str | None = None
    """All up to the last of these is reasoning."""
    ends: tuple[str, ...] = ()
    """The tokens with which the checkpoint ends its turn."""
    special: tuple[str, ...] = ()
    """Its special tokens, which are no part of the text."""

    def cut(self, answer: str, until: Sequence[str]) -> str:
        answer = _before(answer, self.ends)
        if self.think_end:
            answer = answer.rpartition(self.think_end)[2]
            while (found := self._special.match(answer.lstrip())) and found[0] not in until:
                answer = answer.lstrip()[found.end() :]
            answer = answer.lstrip()
        # A stop string can be a special token, and dropping one can complete another.
        return _before(self._special.sub("", _before(answer, until)), until)

    @cached_property
    def _special(self) -> re.Pattern[str]:
        return _any_of(self.special)

    def to_json(self) -> str:
        return self._json

    @cached_property
    def _json(self) -> str:
        return json.dumps(asdict(self), ensure_ascii=False)

    @staticmethod
    @cache
    def from_json(text: str) -> "Trim":
        parts = json.loads(text)
        return Trim(parts["think_end"], tuple(parts["ends"]), tuple(parts["special"]))


def _any_of(texts: tuple[str, ...]) -> re.Pattern[str]:
    never = "(?!)"
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or never)


def _before(text: str, stops: Iterable[str]) -> str:
    for stop in stops:
        text = text.partition(stop)[0]
    return text


@dataclass(frozen=True, slots=True)
class Prompt:
    """One thing to generate for a document. A task with repeats has one for each."""

    key: int
    text: str
    until: tuple[str, ...] = ()
    hide: Hide | None = None
    is_messages: bool = False
    """`text` is a JSON list of chat messages, for an engine that applies the chat template itself."""
    trim: Trim | None = None

    @property
    def stops(self) -> tuple[str, ...]:
        """Where an engine may stop. Reasoning can hold any stop string, so a model that thinks is not stopped."""
        return () if self.trim and self.trim.think_end else self.until

    def cut(self, answer: str) -> str:
        """The part of an answer that is scored. lm-eval leaves this to the model."""
        return self.trim.cut(answer, self.until) if self.trim else _before(answer, self.until)

    def is_cut_in_reasoning(self, answer: str) -> bool:
        """Whether the model thinks aloud in this answer, and nobody has said where its thinking ends."""
        has_reasoning = answer.lstrip().startswith("<think>") or "</think>" in answer
        return has_reasoning and not (self.trim and self.trim.think_end)


@dataclass(frozen=True, slots=True)
class Document:
    doc_id: int
    key: int
    """Covers all that scoring reads: the content, the prompts and their stop strings."""
    prompts: tuple[Prompt, ...]
    content: str
    """The document as JSON."""
    target: str
    pickled: bytes | None = None
    """What the filters and the scorer get, where `content` does not give it exactly. It is never stored."""


@dataclass(slots=True, kw_only=True)
class Answer:
    """An engine's reply to one request. What it cannot measure stays None."""

    request_id: int
    text: str = ""
    """Without mask tokens, and not cut at stop strings."""
    output_ids: list[int] | None = None
    accepted_at: list[int | None] | None = None
    """For each of `output_ids`, the forward that accepted it, from 1. None for a mask, or if the engine cannot tell."""
    confidence: list[float | None] | None = None
    """For each of `output_ids`, its confidence at that forward."""
    account: Any = None
    """The engine's `decoding.rounding.Account` of this answer, if the request wanted one. It is never stored."""
    target_ids: list[int] | None = None
    """For infill, the tokens that were hidden; `output_ids` are what came back in their places."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    nfe: int | None = None
    decode_tokens: int | None = None
    """Tokens accepted after the prefill. With `decode_nfe` it gives Diffulex's per-request TPF."""
    decode_nfe: int | None = None
    rows_asked: int | None = None
    """The token positions of all its forwards, had it been decoded alone."""
    finish_reason: str | None = None
    first_token_at: float | None = None
    """By `time.perf_counter()`."""
    finished_at: float | None = None
    """Needed only from an engine whose requests can finish between two steps."""
    error: str | None = None
    permanent: bool = False
    """The error would recur under the same settings, so a later run does not try again."""
