"""A session's jobs: what the store has for them, what must be generated, and each sample as it comes in."""

import json
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat

import pyarrow as pa

from raybench.cluster.pool import Origin
from raybench.cluster.timing import Measurement
from raybench.config import secrets
from raybench.engines.protocol import Identity
from raybench.errors import ConfigError, headline
from raybench.keys import int_key
from raybench.planner import generations
from raybench.planner.case import Case
from raybench.records import Answer, Prompt
from raybench.runner.job import ANSWERED, AWAITED, ERROR, MISSING, QUEUED, Documents, Job, Work
from raybench.runner.messages import Messages
from raybench.runner.scoring import Scoring
from raybench.store import holdings
from raybench.store.schema import SAMPLE_COUNTS, Sample
from raybench.store.writer import StoreWriter
from raybench.tasks.protocol import Loaded

MOST_SAMPLES = 10**9
_NUMBER_BYTES = 36
"""Of a number in a Python list."""
_RESTORED = [name for name in Sample._fields if name not in ("accepted_at", "confidence")]
log = logging.getLogger(__name__)


def check_size(sweep_name: str, sets: Sequence[tuple[int, Loaded | None]]) -> None:
    """`sets` has each set of documents, after the number of cases that use it."""
    samples = sum(cases * len(each.prompts) for cases, loaded in sets if loaded for each in loaded.documents)
    if samples > MOST_SAMPLES:
        raise ConfigError(
            f"{sweep_name}: its {sum(cases for cases, _ in sets):,} cases have {samples:,} samples, and the limit is "
            f"{MOST_SAMPLES:,}. Lower dataset_limit, or split the grid."
        )


def _samples_of(batch: pa.RecordBatch) -> Iterator[Sample]:
    """Without the long lists that scoring does not read."""
    columns = {name: batch[name] for name in _RESTORED} | {"created_at": batch["created_at"].cast("int64")}
    if batch["target_ids"].null_count == len(batch):
        del columns["output_ids"]  # only infill is scored by its ids
    return map(Sample, *(columns[name].to_pylist() if name in columns else repeat(None) for name in Sample._fields))


def _storable(text: str) -> str:
    """Parquet takes no half of a surrogate pair, which a cut stream or a file name can leave."""
    return text.encode(errors="replace").decode()


class Jobs:
    def __init__(self, store: StoreWriter, scoring: Scoring, messages: Messages, *, shortcuts: bool) -> None:
        self.of: dict[Case, Job] = {}
        self.samples_wanted = self.samples_generated = self.samples_reused = 0
        self.samples_done = 0
        """Generated in this run, or tried in vain."""
        self.forwards_asked = 0
        self.aborted: set[Job] = set()
        """Those with a stored reply that was no answer. The first release took such a reply for one."""
        self.has_set_aside = False
        """Whether `--fresh` has hidden anything."""
        self.pinned: dict[str, str] = {}
        """For some unsalted keys, the key to use, even if its samples were set aside."""
        self._store = store
        self._scoring = scoring
        self._messages = messages
        self._shortcuts = shortcuts
        self._documents: dict[int, Documents] = {}
        self._with_key: dict[str, list[Job]] = {}
        """Jobs of different tasks have one generation key if their settings agree, and share equal prompts."""

    def base_key(self, case: Case, identity: Identity, loaded: Loaded) -> str:
        """The case's generation key before any salt."""
        marker, once = self._store.marker, self._messages.once
        return generations.key_of(
            case, identity, loaded, marker, lambda text: once(text, text), shortcuts=self._shortcuts
        )

    def add(self, entries: Iterable[tuple[Case, Identity, Loaded]], *, fresh: bool) -> dict[str, list[Job]]:
        """Give each case its job. Returns the new jobs by their key."""
        new: dict[str, list[Job]] = {}
        for case, identity, loaded in entries:
            if case in self.of:
                continue
            if id(loaded) not in self._documents:
                self._documents[id(loaded)] = documents = Documents(case.ref, loaded)
                self._store.put_documents(documents.key, documents.items, loaded.scorer_key)
            documents = self._documents[id(loaded)]
            base = self.base_key(case, identity, loaded)
            if fresh:
                self.has_set_aside = self.has_set_aside or self._store.marker.has_samples(base)
                key = self._store.set_aside(base)
            else:
                key = self.pinned.get(base) or self._store.marker.salted(base)
            siblings = self._with_key.setdefault(key, [])
            job = next((job for job in siblings if job.documents is documents), None)
            if job is None:
                settings = case.settings if self._shortcuts else case.backend.without_sharing(case.settings)
                job = Job(key, base, case, settings.for_engines(), identity, documents)
                siblings.append(job)
                new.setdefault(key, []).append(job)
            job.cases.append(case)
            self.of[case] = job
            self._scoring.changed[job] = None
        return new

    def restore(self, new: dict[str, list[Job]], catch_up: Callable[[], None]) -> None:
        """Give new jobs what the store has. `catch_up` is called between batches, for the scorers' sake."""
        self._store.flush()
        for batch in self._store.samples.scan(_RESTORED, keys=list(new)):
            for sample, is_final in zip(_samples_of(batch), holdings.is_final(batch).tolist(), strict=True):
                if is_final:
                    self.samples_reused += self._take(new[sample.generation_key], sample)
                elif sample.error is None:
                    self.aborted.update(new[sample.generation_key])
            catch_up()
        for batch in self._store.timings.scan(keys=list(new)):
            for key, metrics in zip(*batch.to_pydict().values(), strict=True):
                for job in new[key]:
                    job.timing = json.loads(metrics)

    def claim(self, wanted: Iterable[tuple[Case, Sequence[int] | None]]) -> Work:
        """What must still be generated for these documents (None: all of them). It now counts as queued."""
        work: Work = []
        for case, indices in wanted:
            job = self.of[case]
            if job.is_timed:
                if QUEUED in job.state or (job.timing is not None and MISSING not in job.state):
                    continue
                job, indices = self._start_over(job), None
            work += self._queue(job, job.prompts_in(MISSING, indices))
        return work

    def _queue(self, job: Job, prompts: list[Prompt]) -> Work:
        if job.failure is not None or not (prompts := job.move(prompts, MISSING, QUEUED)):
            return []
        for sibling in self._with_key[job.key]:
            if sibling is not job:
                sibling.move(prompts, MISSING, AWAITED)
        self.samples_wanted += len(prompts)
        return [(job, prompts)]

    def _start_over(self, old: Job) -> Job:
        """A timing is of one unbroken pass, so the remains of another are set aside."""
        if old.timing is None and not any(old.state):
            return old
        key = self._store.set_aside(old.base_key)
        job = Job(key, old.base_key, old.case, old.settings, old.identity, old.documents, cases=old.cases)
        old.cases = []
        self.samples_reused -= old.state.count(ANSWERED)
        self._with_key[key] = [job]
        self.of.update(dict.fromkeys(job.cases, job))
        self._scoring.changed[job] = None
        return job

    def prune(self, job: Job, reason: str | None) -> None:
        """Say why a search wants no more of this job, or with None that it does after all."""
        if job.pruned != reason:
            job.pruned = reason
            self._scoring.changed[job] = None

    def answered(self, job: Job, prompt: Prompt, answer: Answer, origin: Origin | None) -> None:
        self._take(self._with_key[job.key], self._stored(job, prompt, answer, origin))

    def _stored(
        self,
        job: Job,
        prompt: Prompt,
        answer: Answer,
        origin: Origin | None,
        ttft_s: float | None = None,
        latency_s: float | None = None,
    ) -> Sample:
        infill = (answer.output_ids, answer.target_ids) if answer.target_ids else None
        node, device_ids, device_model = origin or (None, None, None)
        sample = Sample(
            generation_key=job.key,
            prompt_key=prompt.key,
            answer_key=int_key(prompt.key, answer.text, infill),
            raw_text=None if answer.error else _storable(answer.text),
            output_ids=answer.output_ids,
            target_ids=answer.target_ids,
            finish_reason=answer.finish_reason,
            error=answer.error and _storable(secrets.scrub(answer.error, secrets.found_in(job.case.settings))),
            permanent=answer.permanent,
            ttft_s=ttft_s,
            latency_s=latency_s,
            node=node,
            device_ids=device_ids,
            device_model=device_model,
            run_id=self._store.run_id,
            created_at=time.time_ns() // 10**6,
            accepted_at=answer.accepted_at,
            confidence=answer.confidence,
            **{name: getattr(answer, name) for name in SAMPLE_COUNTS},
        )
        numbers = len(answer.output_ids or ()) + 2 * len(answer.confidence or ())
        self._store.samples.append(sample, len(answer.text) + _NUMBER_BYTES * numbers)
        self.samples_generated += answer.error is None
        self.samples_done += 1
        self.forwards_asked += answer.nfe or 0
        return sample

    def measured(self, job: Job, prompts: Sequence[Prompt], measurement: Measurement, origin: Origin | None) -> None:
        for timed in measurement.samples:
            answer = timed.answer
            self._take(
                [job], self._stored(job, prompts[answer.request_id], answer, origin, timed.ttft_s, timed.latency_s)
            )
        self._store.timings.append((job.key, json.dumps(measurement.metrics)))
        job.timing = measurement.metrics
        if measurement.metrics["timing_note"]:
            log.warning(f"{self._messages.describe(job.case)}: {measurement.metrics['timing_note']}")

    def failed(self, job: Job, error: str) -> Work:
        prompts = job.prompts_in(QUEUED)
        if not prompts:
            return []
        self.samples_wanted -= len(prompts)
        job.failure = error
        self._scoring.changed[job] = None
        for case in job.cases:
            self._messages.case_failed(case, error)
        return self._pass_on(job, prompts)

    def gave_up(self, job: Job, prompt: Prompt, error: str) -> Work:
        work = self._pass_on(job, [prompt])
        message = f"each engine that was given this document failed: {headline(error)}\n{error}"
        self._take([job], self._stored(job, prompt, Answer(request_id=-1, error=message), None))
        return work

    def _pass_on(self, job: Job, prompts: list[Prompt]) -> Work:
        """Other jobs awaited these prompts from this one. Its trouble may not be theirs, so they try themselves."""
        released = [(sibling, sibling.move(prompts, AWAITED, MISSING)) for sibling in self._with_key[job.key]]
        return [entry for sibling, awaited in released for entry in self._queue(sibling, awaited)]

    def _take(self, jobs: list[Job], sample: Sample) -> bool:
        """Whether any of the jobs wanted this answer."""
        wanted = False
        for job in jobs:
            position = job.documents.position_of.get(sample.prompt_key)
            if position is None or job.state[position] == ANSWERED:
                continue
            if sample.error is None:
                wanted = True
                job.count(position, sample)
            else:
                job.state[position] = ERROR
            self._scoring.add(job, position, sample)
        return wanted
