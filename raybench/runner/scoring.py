"""Scoring answers. Equal answers to a document are scored once, so every case gets the same score for them."""

from collections import Counter
from functools import partial

from raybench.errors import headline
from raybench.records import MAX_TOKENS, Prompt
from raybench.runner.job import Job
from raybench.runner.messages import Messages
from raybench.store.schema import Sample, Score
from raybench.store.writer import StoreWriter
from raybench.tasks.pool import TaskPool
from raybench.tasks.protocol import Asked, Graded, Reply

_BACKLOG_BYTES = 48 * 2**20
_CALL_BYTES = 2000
"""What a waiting call takes in memory, besides its text."""
_REASONING = (
    "answers are scored with, or cut inside, their reasoning. If the model thinks first, set eval.think_end_token, "
    'such as "</think>".'
)
_NO_ROOM = (
    "some replies reach max_tokens before their answer begins, and score as wrong. Raise it if the model reasons."
)


def _reply(prompt: Prompt, sample: Sample) -> Reply:
    ids = sample.output_ids if sample.target_ids else None
    return Reply(prompt.cut(sample.raw_text or ""), ids, sample.target_ids)


class Scoring:
    def __init__(self, store: StoreWriter, scorers: TaskPool, messages: Messages, *, rescore: bool) -> None:
        self.changed: dict[Job, None] = {}
        """The jobs whose rows are out of date."""
        self.sent: Counter[str] = Counter()
        """For each task, how many documents went to a scorer."""
        self._store = store
        self._scorers = scorers
        self._messages = messages
        self._grades: dict[int, Graded] = {}
        self._distinct: dict[Graded, Graded] = {}
        self._waiting: dict[int, list[tuple[Job, int]]] = {}
        self._waiting_bytes = 0
        for batch in () if rescore else store.scores.scan(["score_key", "metrics", "score", "unextracted"]):
            for key, metrics, score, unextracted in zip(*batch.to_pydict().values(), strict=True):
                if metrics is None:
                    self._grades.pop(key, None)  # the scorer failed, and gets another try
                else:
                    self._remember(key, Graded(metrics, score, unextracted))

    @property
    def is_behind(self) -> bool:
        """Whether so many answers wait in memory for a scorer that no more should be taken in."""
        return self._waiting_bytes > _BACKLOG_BYTES

    def add(self, job: Job, position: int, sample: Sample) -> None:
        """A document is scored once it has all its repeats."""
        documents = job.documents
        index = documents.index_of[position]
        self.changed[job] = None
        if sample.error is not None:
            self._fail(job, index, sample.error)
            return
        if documents.prompts[position].is_cut_in_reasoning(sample.raw_text or ""):
            self._messages.once(("reasoning", job.case.task), f"{job.case.task}: {_REASONING}")
        if sample.finish_reason == MAX_TOKENS and not sample.raw_text and job.case.backend.takes_text:
            self._messages.once(("no room", job.case.task), f"{job.case.task}: {_NO_ROOM}")
        repeats = len(documents.items[index].prompts)
        if repeats == 1:
            self._score(job, index, [sample])
            return
        held = job.held.setdefault(index, {})
        held[position] = sample
        if len(held) == repeats:
            self._score(job, index, [each for _, each in sorted(job.held.pop(index).items())])

    def _score(self, job: Job, index: int, samples: list[Sample]) -> None:
        documents = job.documents
        job.errors.pop(index, None)
        key = documents.salts[index]
        for sample in samples:
            key ^= sample.answer_key
        if key in self._grades:
            job.graded[index] = self._grades[key]
        elif key in self._waiting:
            self._waiting[key].append((job, index))
        else:
            self._waiting[key] = [(job, index)]
            replies = list(map(_reply, documents.items[index].prompts, samples))
            size = _CALL_BYTES + sum(len(reply.text) for reply in replies)
            self._waiting_bytes += size
            self.sent[job.case.task] += 1
            arguments = (documents.ref, len(documents.items), Asked.of(documents.items[index]), replies)
            done = partial(self._scored, key, size)
            self._scorers.submit("grade", *arguments, done=done, timeout_s=job.settings["score_timeout_s"])

    def _scored(self, key: int, size: int, graded: Graded | None, error: Exception | None) -> None:
        self._waiting_bytes -= size
        message = None if graded else f"not scored: {headline(str(error))}\n{error}"
        row = Score(key, *graded, None) if graded else Score(key, None, None, None, None, message)
        self._store.scores.append(row, size)
        kept = graded and self._remember(key, graded._replace(filtered=None))
        for job, index in self._waiting.pop(key):
            self.changed[job] = None
            if kept:
                job.graded[index] = kept
            else:
                self._fail(job, index, str(message))

    def _fail(self, job: Job, index: int, error: str) -> None:
        job.errors[index] = error
        self._messages.document_failed(job.case, job.documents.items[index].doc_id, error)

    def _remember(self, key: int, graded: Graded) -> Graded:
        # Most documents get one of a few results, and share one object.
        self._grades[key] = kept = self._distinct.setdefault(graded, graded)
        return kept
