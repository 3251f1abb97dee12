"""`--verify`: a spot check of the shortcuts, on engines that take none."""

import dataclasses
import logging
import random
from collections.abc import Sequence

from raybench.cluster.pool import Origin
from raybench.cluster.timing import Measurement
from raybench.errors import RunError
from raybench.records import Answer, Prompt
from raybench.runner.job import Job, Work
from raybench.runner.messages import headline
from raybench.runner.session import Session
from raybench.store.results import Results

_CASES = 3
_DOCUMENTS = 4
_COMPARED = {"raw_text": "text", "output_ids": "output_ids", "nfe": "nfe", "finish_reason": "finish_reason"}
log = logging.getLogger(__name__)


class _Answers(dict[tuple[Job, int], Answer]):
    def answered(self, job: Job, prompt: Prompt, answer: Answer, origin: Origin | None) -> None:
        self[job, prompt.key] = answer

    def measured(self, job: Job, prompts: Sequence[Prompt], measurement: Measurement, origin: Origin | None) -> None:
        raise AssertionError("timed cases take no shortcuts, and are not verified")

    def gave_up(self, job: Job, prompt: Prompt, error: str) -> Work:
        return self.failed(job, error)

    def failed(self, job: Job, error: str) -> Work:
        raise RunError(f"--verify could not run case {job.case.case_id}: {headline(error)}")


def verify(session: Session, results: Results) -> None:
    """Generate a few stored samples again, each case alone on a fresh engine. Raises `RunError` on a difference."""
    luck = random.SystemRandom()
    jobs = session.jobs.of
    cases = [case for case, job in jobs.items() if job.graded and not (job.is_timed or case.settings["temperature"])]
    # Cases that borrowed another's samples rest on the most claims.
    borrowers = [case for case in cases if case.same_as]
    chosen = luck.sample(borrowers, min(_CASES - 1, len(borrowers)))
    others = [case for case in cases if case not in chosen]
    chosen += luck.sample(others, min(_CASES - len(chosen), len(others)))
    if not chosen:
        log.warning("--verify has nothing to check: it takes greedy, untimed cases that have answers.")
        return
    documents = {}
    for case in chosen:
        known = jobs[case]
        alone = dataclasses.replace(case, engine_key=f"verify {case.case_id}")
        job = Job("", "", alone, case.backend.without_sharing(case.settings), known.identity, known.documents)
        indices = luck.sample(sorted(known.graded), min(_DOCUMENTS, len(known.graded)))
        documents[job] = [known.documents.items[index] for index in indices]
    answers = _Answers()
    session.usage.stop_counting_work()
    if session.dispatcher is not None:
        session.dispatcher.close()  # the engine that gave the last answer may still hold its devices
    dispatcher = session.new_dispatcher(session.connected_pool(chosen), answers)
    dispatcher.add([(job, [document.prompts[0] for document in own]) for job, own in documents.items()])
    while dispatcher.scheduler.busy:
        dispatcher.turn(0.1)
    stored = results.samples(case_ids=[c.case_id for c in chosen], columns=["case_id", "doc_id", "repeat", *_COMPARED])
    rows = {(row["case_id"], row["doc_id"]): row for row in stored.to_pylist() if row["repeat"] == 0}
    differences = []
    for job, own in documents.items():
        for document in own:
            answer, row = answers[job, document.prompts[0].key], rows[job.case.case_id, document.doc_id]
            if names := [name for name, field in _COMPARED.items() if row[name] != getattr(answer, field)]:
                what = headline(answer.error) if answer.error else ", ".join(names)
                differences.append(f"{session.messages.describe(job.case)}, document {document.doc_id}: {what}")
    if differences:
        raise RunError(
            f"--verify: {len(differences)} of {len(answers)} samples differ on a fresh engine:\n  "
            + "\n  ".join(differences)
            + "\nRun with --no-shortcuts. On a GPU, rounding that depends on the batch can also cause this."
        )
    log.info(f"--verify: {len(answers)} samples of {len(chosen)} cases are the same on fresh engines.")
