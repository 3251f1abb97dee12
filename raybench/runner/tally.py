"""What is known so far about one job's answers to one set of documents."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raybench.keys import text_key
from raybench.planner.case import Case
from raybench.records import TRUNCATIONS, Prompt
from raybench.runner.job import Job
from raybench.store.schema import Sample, document_salt
from raybench.tasks.protocol import Graded, Loaded, Reply, TaskRef

MISSING, QUEUED, ANSWERED, ERROR = range(4)
COUNTS = ("input_tokens", "output_tokens", "nfe", "decode_tokens", "decode_nfe", "truncated")
UNKNOWN = -1


class Documents:
    """A task's documents, laid out as one slot for each prompt."""

    def __init__(self, ref: TaskRef, loaded: Loaded) -> None:
        self.ref = ref
        self.loaded = loaded
        self.items = loaded.documents
        self.key = text_key(loaded.scorer_key, [(document.doc_id, document.key) for document in self.items])
        self.prompts = [prompt for document in self.items for prompt in document.prompts]
        self.slot_of = {prompt.key: slot for slot, prompt in enumerate(self.prompts)}
        self.index_of = [index for index, document in enumerate(self.items) for _ in document.prompts]
        self.salts = [document_salt(loaded.scorer_key, document.key) for document in self.items]


@dataclass(slots=True, eq=False)
class Tally:
    """Shared by equivalent cases. Documents are named by their index in `documents.items`."""

    job: Job
    documents: Documents
    cases: list[Case] = field(default_factory=list)
    state: bytearray = field(default_factory=bytearray)
    counts: NDArray[np.int32] | None = None
    """For each slot, the `COUNTS` of its sample."""
    graded: dict[int, Graded] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    held: dict[int, dict[int, tuple[int, Reply]]] = field(default_factory=dict)
    """The answers of documents that still wait for other repeats."""
    origins: set[tuple[Any, ...]] = field(default_factory=set)
    first_at: int | None = None
    last_at: int | None = None
    failure: str | None = None
    pruned: str | None = None
    timing: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self.state = bytearray(len(self.documents.prompts))

    @property
    def is_settled(self) -> bool:
        """Whether nothing more will come in this run."""
        return self.failure is not None or len(self.graded) + len(self.errors) == len(self.documents.items)

    @property
    def status(self) -> str:
        if len(self.graded) == len(self.documents.items):
            return "done"
        if self.failure is not None or (self.is_settled and not self.graded):
            return "failed"
        return "partial" if self.pruned is None else "pruned"

    def missing(self, indices: Iterable[int] | None = None) -> list[Prompt]:
        documents = self.documents
        if indices is None:
            if not any(self.state):
                return documents.prompts
            return [prompt for prompt, state in zip(documents.prompts, self.state, strict=True) if state == MISSING]
        prompts = (prompt for index in indices for prompt in documents.items[index].prompts)
        return [prompt for prompt in prompts if self.state[documents.slot_of[prompt.key]] == MISSING]

    def mark_queued(self, prompts: list[Prompt]) -> None:
        if prompts is self.documents.prompts:
            self.state[:] = bytes([QUEUED]) * len(prompts)
            return
        for prompt in prompts:
            slot = self.documents.slot_of.get(prompt.key)
            if slot is not None and self.state[slot] == MISSING:
                self.state[slot] = QUEUED

    def count(self, slot: int, sample: Sample) -> None:
        if self.counts is None:
            self.counts = np.full((len(self.state), len(COUNTS)), UNKNOWN, np.int32)
        truncated = None if sample.finish_reason is None else sample.finish_reason in TRUNCATIONS
        row = (
            sample.input_tokens,
            sample.output_tokens,
            sample.nfe,
            sample.decode_tokens,
            sample.decode_nfe,
            truncated,
        )
        self.counts[slot] = [UNKNOWN if value is None else value for value in row]
        self.state[slot] = ANSWERED
        self.origins.add((sample.node, sample.device_ids, sample.device_model))
        self.first_at = min(self.first_at or sample.created_at, sample.created_at)
        self.last_at = max(self.last_at or 0, sample.created_at)

    def counts_of(self, index: int) -> dict[str, int | None]:
        """One answered document's `COUNTS`, summed over its repeats."""
        assert self.counts is not None
        prompts = self.documents.items[index].prompts
        first = self.documents.slot_of[prompts[0].key]
        columns = self.counts[first : first + len(prompts)].T.tolist()
        return {name: None if UNKNOWN in own else sum(own) for name, own in zip(COUNTS, columns, strict=True)}
