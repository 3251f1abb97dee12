"""What the driver and the task workers say to each other."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from raybench.config import fields, secrets
from raybench.config.settings import Settings
from raybench.errors import ConfigError
from raybench.keys import int_key
from raybench.records import Document, Hide, Prompt


class TaskError(ConfigError):
    """A task cannot be used as asked. The planner adds the place where `name` was written."""

    def __init__(self, message: str, name: str = "dataset_name") -> None:
        super().__init__(message)
        self.name = name


class TaskMissing(TaskError):
    """The task's data or code is not on this machine."""


class TaskSpec(NamedTuple):
    """A name from `dataset_name` (a task, a tag or a group) with all that shapes its prompts."""

    name: str
    options: str
    tokenizer: str | None = None
    """The folder whose chat template to apply. None with `apply_chat_template` leaves the messages as JSON."""
    hidden: tuple[str, ...] = ()
    """The secrets in `options`."""

    @classmethod
    def of(cls, name: str, settings: Settings, tokenizer: str | None) -> "TaskSpec":
        options = {
            key: value
            for key, value in settings.items()
            if key.partition(".")[0] in fields.SHAPES_TASK and value != fields.DEFAULTS.get(key)
        }
        return cls(
            name, json.dumps(secrets.reveal(options), sort_keys=True), tokenizer, tuple(secrets.found_in(options))
        )

    @property
    def settings(self) -> Settings:
        return Settings(json.loads(self.options))


class TaskRef(NamedTuple):
    """One task of a spec."""

    spec: TaskSpec
    task: str


@dataclass(frozen=True)
class Leaf:
    """What a task's definition says, known without its data."""

    name: str
    sampling: dict[str, Any] = field(default_factory=dict)
    """Its `generation_kwargs`, under the names of our settings."""
    unsupported: tuple[str, ...] = ()
    """Its `generation_kwargs` that no setting stands for."""
    unsafe: bool = False
    infill: bool = False
    local: bool = False
    """Whether its data is in files here, so that loading it downloads nothing."""
    zero_shot: bool = False
    variant: str = ""
    """A key of what its groups say about it, or "" if they change nothing."""


@dataclass(frozen=True)
class Outline:
    leaves: list[Leaf]
    groups: dict[str, list[str]] = field(default_factory=dict)
    """The tasks of each group that has a score of its own."""
    notices: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Loaded:
    documents: list[Document]
    scorer_key: str
    """Changes whenever the definition of the score does."""
    higher_is_better: bool = True
    scale: float = 1.0
    """The score of a perfect answer: 1, or 100 for metrics such as BLEU."""
    notices: tuple[str, ...] = ()
    encoding: str = ""
    """Enters the generation key of prompts that earlier releases turned into other tokens."""


class Asked(NamedTuple):
    """A document as its prompts were made from it. A scorer's own copy of the data may be shuffled otherwise."""

    content: str
    pickled: bytes | None = None

    @classmethod
    def of(cls, document: Document) -> "Asked":
        return cls(document.content, document.pickled)


class Reply(NamedTuple):
    """An answer as a scorer sees it: cut at the stop strings, and with token ids only for infill."""

    text: str
    output_ids: list[int] | None = None
    target_ids: list[int] | None = None


class Graded(NamedTuple):
    """One document's result."""

    metrics: str
    """JSON: the value for each "metric,filter", the ranking one first."""
    score: float | None
    unextracted: str = ""
    """The filters that found nothing in the answer, joined by commas."""
    filtered: str | None = None
    """JSON: what each filter made of the answer."""


class Task(Protocol):
    def load(self, limit: float | None) -> Loaded: ...

    def prepare(self, count: int) -> None:
        """Get ready to grade any of the first `count` documents."""

    def grade(self, asked: Asked, replies: Sequence[Reply]) -> Graded: ...

    def aggregate(self, graded: Sequence[str], *, final: bool) -> dict[str, Any]:
        """lm-eval's results for these documents, the ranking metric first. Slow bootstraps only when `final`.

        They end with `score_scale: None` if they show that the scale in `Loaded` cannot be right.
        """


def content_of(doc: Any) -> str:
    return json.dumps(doc, ensure_ascii=False, skipkeys=True, default=str)


class DocumentMaker:
    """Gives documents and their prompts their keys."""

    def __init__(self) -> None:
        self._seen: Counter[tuple[str, Hide | None]] = Counter()

    def prompt(
        self, text: str, until: Iterable[str] = (), hide: Hide | None = None, *, is_messages: bool = False
    ) -> Prompt:
        # Counting occurrences keeps repeats and twin documents apart, and leaves a key free of the document's place.
        occurrence = self._seen[text, hide]
        self._seen[text, hide] += 1
        # A server is told to continue an answer that the task has begun. Earlier releases did not tell it.
        form = "continued" if is_messages and json.loads(text)[-1]["role"] == "assistant" else is_messages
        key = int_key(text, hide and (hide.count, hide.seed), form, occurrence)
        return Prompt(key, text, tuple(until), hide, is_messages)

    def document(self, doc_id: int, prompts: Sequence[Prompt], content: Any, target: Any) -> Document:
        text = content_of(content)
        key = int_key(text, str(target), [(prompt.key, prompt.until) for prompt in prompts])
        return Document(doc_id, key, tuple(prompts), text, str(target))
