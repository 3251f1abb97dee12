"""The driver's books: every sample is stored, counted and scored here, whether it is new or from the store."""

import json
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from raybench.engines.protocol import Identity
from raybench.keys import int_key
from raybench.planner import generations
from raybench.planner.case import Case
from raybench.records import Answer, Prompt
from raybench.runner.host import Origin
from raybench.runner.job import Job, headline
from raybench.runner.tally import ANSWERED, ERROR, MISSING, QUEUED, Documents, Tally
from raybench.runner.timing import Measurement
from raybench.store.schema import Sample, Score
from raybench.store.writer import StoreWriter
from raybench.tasks.pool import TaskPool
from raybench.tasks.protocol import Graded, Loaded, Reply

_RESTORE_BACKLOG = 20_000
_SHOWN = 3
"""How many of a kind of error to print. The rest are in their rows."""
log = logging.getLogger(__name__)


def _storable(text: str) -> str:
    """Parquet takes no half of a surrogate pair, which a cut stream or a file name can leave."""
    return text.encode(errors="replace").decode()


class Ledger:
    def __init__(
        self, store: StoreWriter, pool: TaskPool, describe: Callable[[Case], str], *, rescore: bool, shortcuts: bool
    ) -> None:
        self._shortcuts = shortcuts
        self.tally_of: dict[Case, Tally] = {}
        self.changed: dict[Tally, None] = {}
        self.samples_wanted = self.samples_generated = self.samples_reused = self.samples_failed = 0
        self.forwards_asked = 0
        self._store = store
        self._pool = pool
        self._describe = describe
        self._documents: dict[int, Documents] = {}
        self._tallies: dict[str, list[Tally]] = {}
        self._base_keys: dict[Job, str] = {}
        self._kinds: dict[Graded, Graded] = {}
        self._grades: dict[int, Graded] = {}
        self._grading: dict[int, list[tuple[Tally, int]]] = {}
        self._shown: dict[str, int] = {}
        for part in () if rescore else store.scores.scan(["score_key", "metrics", "score", "unextracted"]):
            for key, metrics, score, unextracted in zip(*part.to_pydict().values(), strict=True):
                if metrics is None:
                    self._grades.pop(key, None)  # the scorer failed, and gets another try
                else:
                    self._remember(key, Graded(metrics, score, unextracted))

    def enter(self, entries: Iterable[tuple[Case, Identity, Loaded]], *, fresh: bool) -> None:
        """Open the books for these cases, with all that the store has for them."""
        new: dict[str, list[Tally]] = {}
        for case, identity, loaded in entries:
            if case in self.tally_of:
                continue
            if id(loaded) not in self._documents:
                self._documents[id(loaded)] = documents = Documents(case.ref, loaded)
                self._store.put_documents(documents.key, documents.items, loaded.scorer_key)
            documents = self._documents[id(loaded)]
            base = generations.base_key(case, identity, loaded)
            if fresh:
                self._store.salts[base] = self._store.run_id
            key = generations.salted(base, self._store.salts)
            siblings = self._tallies.setdefault(key, [])
            tally = next((tally for tally in siblings if tally.documents is documents), None)
            if tally is None:
                settings = case.settings if self._shortcuts else case.backend.without_sharing(case.settings)
                tally = Tally(siblings[0].job if siblings else Job(key, case, identity, settings), documents)
                siblings.append(tally)
                new.setdefault(key, []).append(tally)
                if tally.job.is_timed:
                    self._base_keys[tally.job] = base
            tally.cases.append(case)
            self.tally_of[case] = tally
            self.changed[tally] = None
        if new:
            self._restore(new)

    def _restore(self, new: dict[str, list[Tally]]) -> None:
        self._store.flush()
        keys = pa.array(list(new))
        for part in self._store.samples.scan():
            part = part.filter(pc.is_in(part["generation_key"], keys))
            columns = {name: part[name] for name in Sample._fields} | {"created_at": part["created_at"].cast("int64")}
            if part["target_ids"].null_count == len(part):
                columns["output_ids"] = part["target_ids"]  # only infill is scored by its ids
            for sample in map(Sample._make, zip(*(column.to_pylist() for column in columns.values()), strict=True)):
                if sample.error is None or sample.permanent:
                    self.samples_reused += self._take(new[sample.generation_key], sample)
                while self._pool.pending > _RESTORE_BACKLOG:
                    self._pool.collect(0.1)
            self._store.flush()
        for part in self._store.timings.scan():
            for key, metrics in zip(*part.to_pydict().values(), strict=True):
                for tally in new.get(key, ()):
                    tally.timing = json.loads(metrics)

    def claim(self, wanted: Iterable[tuple[Case, Sequence[int] | None]]) -> list[tuple[Job, list[Prompt]]]:
        """What must still be generated for these documents (None: all of them). It now counts as queued."""
        work = []
        for case, indices in wanted:
            tally = self.tally_of[case]
            if tally.job.is_timed:
                if QUEUED in tally.state or (tally.timing is not None and MISSING not in tally.state):
                    continue
                tally, indices = self._start_over(tally), None
            prompts = tally.missing(indices) if tally.failure is None else []
            if prompts:
                for sibling in self._tallies[tally.job.key]:
                    sibling.mark_queued(prompts)
                self.samples_wanted += len(prompts)
                work.append((tally.job, prompts))
        return work

    def _start_over(self, tally: Tally) -> Tally:
        """A timing is of one unbroken pass, so the remains of another are set aside."""
        if tally.timing is None and not any(tally.state):
            return tally
        base = self._base_keys[tally.job]
        self._store.salts[base] = self._store.run_id
        job = Job(generations.salted(base, self._store.salts), tally.job.case, tally.job.identity, tally.job.settings)
        fresh = Tally(job, tally.documents, tally.cases)
        self.samples_reused -= tally.state.count(ANSWERED)
        self._base_keys[job] = base
        self._tallies[job.key] = [fresh]
        self.tally_of.update(dict.fromkeys(tally.cases, fresh))
        self.changed[fresh] = None
        tally.cases = []
        return fresh

    def answered(
        self,
        job: Job,
        prompt: Prompt,
        answer: Answer,
        origin: Origin | None,
        seconds: tuple[float | None, float | None] = (None, None),
    ) -> None:
        infill = (answer.output_ids, answer.target_ids) if answer.target_ids else None
        node, device_ids, device_model = origin or (None, None, None)
        sample = Sample(
            job.key,
            prompt.key,
            int_key(prompt.key, answer.text, infill),
            None if answer.error else _storable(answer.text),
            answer.output_ids,
            answer.target_ids,
            answer.input_tokens,
            answer.output_tokens,
            answer.nfe,
            answer.decode_tokens,
            answer.decode_nfe,
            answer.finish_reason,
            answer.error and _storable(answer.error),
            answer.permanent,
            *seconds,
            node,
            device_ids,
            device_model,
            self._store.run_id,
            time.time_ns() // 10**6,
        )
        self._store.samples.rows.append(sample)
        self._take(self._tallies[job.key], sample)
        self.samples_generated += answer.error is None
        self.samples_failed += answer.error is not None
        self.forwards_asked += answer.nfe or 0

    def measured(self, job: Job, prompts: dict[int, Prompt], measurement: Measurement, origin: Origin | None) -> None:
        for sample in measurement.samples:
            answer = sample.answer
            self.answered(job, prompts[answer.request_id], answer, origin, (sample.ttft_s, sample.latency_s))
        self._store.timings.rows.append((job.key, json.dumps(measurement.metrics)))
        for tally in self._tallies[job.key]:
            tally.timing = measurement.metrics
        if measurement.metrics["timing_note"]:
            log.warning(f"{self._describe(job.case)}: {measurement.metrics['timing_note']}")

    def failed(self, jobs: list[Job], error: str) -> None:
        for job in jobs:
            for tally in self._tallies[job.key]:
                if QUEUED in tally.state:
                    self.samples_wanted -= tally.state.count(QUEUED)
                    tally.failure = error
                    self.changed[tally] = None
                    for case in tally.cases:
                        self._say(logging.ERROR, f"{self._describe(case)} failed", error, most=10 * _SHOWN)

    def _say(self, level: int, subject: str, error: str, most: int = _SHOWN) -> None:
        line = headline(error)
        kind = "".join(letter for letter in line if not letter.isdigit())
        self._shown[kind] = self._shown.get(kind, 0) + 1
        if self._shown[kind] <= most:
            log.log(level, f"{subject}: {line}{' (More of these are only stored.)' * (self._shown[kind] == most)}")

    def _take(self, tallies: list[Tally], sample: Sample) -> bool:
        """Whether any of the tallies wanted this answer."""
        wanted = False
        for tally in tallies:
            documents = tally.documents
            slot = documents.slot_of.get(sample.prompt_key)
            if slot is None or tally.state[slot] == ANSWERED:
                continue
            index = documents.index_of[slot]
            self.changed[tally] = None
            if sample.error is not None:
                tally.state[slot] = ERROR
                self._spoil(tally, index, sample.error)
                continue
            wanted = True
            tally.count(slot, sample)
            ids = sample.output_ids if sample.target_ids else None
            reply = Reply(documents.prompts[slot].cut(sample.raw_text or ""), ids, sample.target_ids)
            if len(documents.items[index].prompts) == 1:
                self._grade(tally, index, [(sample.answer_key, reply)])
                continue
            held = tally.held.setdefault(index, {})
            held[slot] = sample.answer_key, reply
            if len(held) == len(documents.items[index].prompts):
                self._grade(tally, index, [answer for _, answer in sorted(tally.held.pop(index).items())])
        return wanted

    def _spoil(self, tally: Tally, index: int, error: str) -> None:
        tally.errors[index] = error
        subject = f"{self._describe(tally.job.case)}, document {tally.documents.items[index].doc_id}"
        self._say(logging.WARNING, subject, error)

    def _grade(self, tally: Tally, index: int, answers: list[tuple[int, Reply]]) -> None:
        """Equal answers to a document are scored once, so that every case gets the same score for them."""
        documents = tally.documents
        tally.errors.pop(index, None)
        key = documents.salts[index]
        for answer_key, _ in answers:
            key ^= answer_key
        if key in self._grades:
            tally.graded[index] = self._grades[key]
        elif key in self._grading:
            self._grading[key].append((tally, index))
        else:
            self._grading[key] = [(tally, index)]
            arguments = (documents.ref, documents.items[index].doc_id, [reply for _, reply in answers])
            timeout_s = tally.job.settings["score_timeout_s"]
            self._pool.submit("grade", *arguments, done=partial(self._graded, key), timeout_s=timeout_s)

    def _graded(self, key: int, graded: Graded | None, error: Exception | None) -> None:
        message = None if graded else f"not scored: {headline(str(error))}\n{error}"
        row = Score(key, *graded, None) if graded else Score(key, None, None, None, None, message)
        self._store.scores.rows.append(row)
        kept = graded and self._remember(key, graded._replace(filtered=None))
        for tally, index in self._grading.pop(key):
            self.changed[tally] = None
            if kept:
                tally.graded[index] = kept
            else:
                self._spoil(tally, index, str(message))

    def _remember(self, key: int, graded: Graded) -> Graded:
        # Most documents get one of a few results, and share one object.
        self._grades[key] = kept = self._kinds.setdefault(graded, graded)
        return kept
