"""A job: the samples that some equivalent cases need of one task's documents, and what is known of them so far."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raybench.config.settings import Settings
from raybench.engines.protocol import Identity, Request
from raybench.keys import int_key, text_key
from raybench.planner.case import Case
from raybench.records import TRUNCATIONS, Prompt
from raybench.store.columns import Place, Tally
from raybench.store.schema import COUNTS, SAMPLE_COUNTS, Sample, document_salt
from raybench.tasks.protocol import Graded, Loaded, TaskRef

MISSING, QUEUED, AWAITED, ANSWERED, ERROR = range(5)
"""The states of a prompt. One is awaited when another job with the same generation key has queued it."""
UNKNOWN = -1
_counts_of = attrgetter(*SAMPLE_COUNTS)


class Documents:
    """A task's documents. A document has an index in `items`, and each of its prompts a position in `prompts`."""

    def __init__(self, ref: TaskRef, loaded: Loaded) -> None:
        self.ref = ref
        self.loaded = loaded
        self.items = loaded.documents
        self.key = text_key(loaded.scorer_key, [(document.doc_id, document.key) for document in self.items])
        self.prompts = [prompt for document in self.items for prompt in document.prompts]
        self.position_of = {prompt.key: position for position, prompt in enumerate(self.prompts)}
        self.index_of = [index for index, document in enumerate(self.items) for _ in document.prompts]
        self.salts = [document_salt(loaded.scorer_key, document.key) for document in self.items]


@dataclass(slots=True, eq=False)
class Job:
    """`Jobs` records its samples and `Scoring` its scores. Everything else only reads it."""

    key: str
    """The generation key of its samples."""
    base_key: str
    """The same before `--fresh` salted it."""
    case: Case
    """The first of `cases`, whose engine runs the job."""
    settings: Settings
    """What engines and requests get."""
    identity: Identity
    documents: Documents
    cases: list[Case] = field(default_factory=list)
    state: bytearray = field(default_factory=bytearray)
    counts: NDArray[np.int32] | None = None
    """For each prompt, the `COUNTS` of its sample."""
    graded: dict[int, Graded] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    held: dict[int, dict[int, Sample]] = field(default_factory=dict)
    """For each document that still waits for other repeats, its samples by position."""
    places: set[Place] = field(default_factory=set)
    first_at: int | None = None
    last_at: int | None = None
    failure: str | None = None
    pruned: str | None = None
    timing: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self.state = bytearray(len(self.documents.prompts))

    @property
    def is_timed(self) -> bool:
        return bool(self.settings["timing"])

    @property
    def is_settled(self) -> bool:
        """Whether nothing more will come in this run."""
        return self.failure is not None or len(self.graded) + len(self.errors) == len(self.documents.items)

    @property
    def n_answered(self) -> int:
        """How many documents the answers amount to."""
        return self.state.count(ANSWERED) * len(self.documents.items) // len(self.state)

    def request(self, request_id: int, prompt: Prompt) -> Request:
        may_draw = self.settings["temperature"] or self.case.rule_source
        seed = int_key(self.settings["seed"], prompt.key) if may_draw else 0
        return Request(request_id, prompt, self.settings, seed, self.case.rule_source)

    def prompts_in(self, state: int, indices: Iterable[int] | None = None) -> list[Prompt]:
        """The prompts in this state, of these documents or of all."""
        documents = self.documents
        if indices is None:
            if self.state.count(state) == len(self.state):
                return documents.prompts
            return [prompt for prompt, now in zip(documents.prompts, self.state, strict=True) if now == state]
        prompts = (prompt for index in indices for prompt in documents.items[index].prompts)
        return [prompt for prompt in prompts if self.state[documents.position_of[prompt.key]] == state]

    def move(self, prompts: list[Prompt], old: int, new: int) -> list[Prompt]:
        """Put those of these prompts that this job has in the state `old` into `new`, and return them."""
        if prompts is self.documents.prompts and self.state.count(old) == len(prompts):
            self.state[:] = bytes([new]) * len(prompts)
            return prompts
        positions = (self.documents.position_of.get(prompt.key) for prompt in prompts)
        moved = [position for position in positions if position is not None and self.state[position] == old]
        for position in moved:
            self.state[position] = new
        return [self.documents.prompts[position] for position in moved]

    def count(self, position: int, sample: Sample) -> None:
        if self.counts is None:
            self.counts = np.full((len(self.state), len(COUNTS)), UNKNOWN, np.int32)
        truncated = None if sample.finish_reason is None else sample.finish_reason in TRUNCATIONS
        row: tuple[Any, ...] = (*_counts_of(sample), truncated)
        self.counts[position] = [UNKNOWN if value is None else value for value in row] if None in row else row
        self.state[position] = ANSWERED
        self.places.add((sample.node, sample.device_ids, sample.device_model))
        if self.first_at is None or sample.created_at < self.first_at:
            self.first_at = sample.created_at
        if self.last_at is None or sample.created_at > self.last_at:
            self.last_at = sample.created_at

    def counts_of(self, index: int) -> dict[str, int | None]:
        """One answered document's `COUNTS`, summed over its repeats."""
        assert self.counts is not None
        prompts = self.documents.items[index].prompts
        first = self.documents.position_of[prompts[0].key]
        columns = self.counts[first : first + len(prompts)].T.tolist()
        return {name: None if UNKNOWN in each else sum(each) for name, each in zip(COUNTS, columns, strict=True)}

    def tally(self) -> Tally:
        documents = self.documents
        return Tally(
            n_docs=len(self.graded),
            n_docs_total=len(documents.items),
            n_unextracted=sum(bool(graded.unextracted) for graded in self.graded.values()),
            counts=self._scored_counts(),
            errors={documents.items[index].doc_id: error for index, error in self.errors.items()},
            places=self.places,
            first_at=self.first_at,
            last_at=self.last_at,
            failure=self.failure,
            pruned=self.pruned,
            timing=self.timing,
        )

    def _scored_counts(self) -> dict[str, list[int]]:
        if self.counts is None or not self.graded:
            return {}
        counts = self.counts
        if len(self.graded) < len(self.documents.items):
            counts = counts[[index in self.graded for index in self.documents.index_of]]
        return {name: each for name, each in zip(COUNTS, counts.T.tolist(), strict=True) if UNKNOWN not in each}


Work = list[tuple[Job, list[Prompt]]]
"""Jobs, each with the prompts to generate."""
