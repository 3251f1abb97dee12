"""What passes between tasks, engines and the store."""

import random
from dataclasses import dataclass

EOS = "eos_token_generated"
MAX_TOKENS = "max_new_tokens_reached"
MAX_MODEL_LEN = "max_model_len_reached"
MAX_NFE = "max_nfe_reached"
MAX_REPETITION = "max_repetition_run_reached"
TRUNCATIONS = frozenset({MAX_TOKENS, MAX_MODEL_LEN, MAX_NFE, MAX_REPETITION})

# A stored metric value that JSON has no type for is an object with one of these keys, and "value".
NUMPY_TAG = "$numpy"
TUPLE_TAG = "$tuple"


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


@dataclass(frozen=True, slots=True)
class Prompt:
    """One thing to generate for a document. A task with repeats has one for each."""

    key: int
    text: str
    until: tuple[str, ...] = ()
    hide: Hide | None = None
    is_messages: bool = False
    """`text` is a JSON list of chat messages, for an engine that applies the chat template itself."""

    def cut(self, answer: str) -> str:
        """The answer up to its stop strings, which lm-eval leaves to the model."""
        for stop in self.until:
            answer = answer.split(stop, 1)[0]
        return answer


@dataclass(frozen=True, slots=True)
class Document:
    doc_id: int
    key: int
    """Covers all that scoring reads: the content, the prompts and their stop strings."""
    prompts: tuple[Prompt, ...]
    content: str
    """The document as JSON."""
    target: str


@dataclass(slots=True, kw_only=True)
class Answer:
    """An engine's reply to one request. What it cannot measure stays None."""

    request_id: int
    text: str = ""
    """Without mask tokens, and not cut at stop strings."""
    output_ids: list[int] | None = None
    target_ids: list[int] | None = None
    """For infill, the tokens that were hidden; `output_ids` are what came back in their places."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    nfe: int | None = None
    decode_tokens: int | None = None
    """Tokens accepted after the prefill. With `decode_nfe` it gives Diffulex's per-request TPF."""
    decode_nfe: int | None = None
    finish_reason: str | None = None
    first_token_at: float | None = None
    """By `time.perf_counter()`."""
    finished_at: float | None = None
    """Needed only from an engine whose requests can finish between two steps."""
    error: str | None = None
    permanent: bool = False
    """The error would recur under the same settings, so a later run does not try again."""
