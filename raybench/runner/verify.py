"""`--verify`: a spot check of the shortcuts, on engines that take none."""

import dataclasses
import logging
import random
from collections.abc import Sequence
from typing import Any

from raybench.cluster.pool import Origin
from raybench.cluster.timing import Measurement
from raybench.engines.decoding.rounding import Acceptance, Disagreement, Run
from raybench.engines.protocol import Request
from raybench.errors import RunError
from raybench.planner.case import Case
from raybench.records import Answer, Document, Prompt
from raybench.runner.job import Job, Work
from raybench.runner.messages import headline
from raybench.runner.session import Session
from raybench.store.results import Results

_CASES = 3
_DOCUMENTS = 4
_COMPARED = ("text", "output_ids", "nfe", "finish_reason")
log = logging.getLogger(__name__)

Chosen = tuple[Case, Document]


class _AccountedJob(Job):
    def request(self, request_id: int, prompt: Prompt) -> Request:
        return dataclasses.replace(super().request(request_id, prompt), wants_account=True)


class _Answers(dict[tuple[str, int], Answer]):
    """By case id and prompt key."""

    def answered(self, job: Job, prompt: Prompt, answer: Answer, origin: Origin | None) -> None:
        self[job.case.case_id, prompt.key] = answer

    def measured(self, job: Job, prompts: Sequence[Prompt], measurement: Measurement, origin: Origin | None) -> None:
        raise AssertionError("timed cases take no shortcuts, and are not verified")

    def gave_up(self, job: Job, prompt: Prompt, error: str) -> Work:
        return self.failed(job, error)

    def failed(self, job: Job, error: str) -> Work:
        raise RunError(f"--verify could not run case {job.case.case_id}: {headline(error)}")


def verify(session: Session, results: Results) -> None:
    """Generate a few stored samples again, each case alone on a fresh engine.

    Raises `RunError` on a difference that rounding does not explain.
    """
    chosen = _choose(session)
    if not chosen:
        log.warning("--verify has nothing to check: it takes greedy, untimed cases that have answers.")
        return
    session.usage.stop_counting_work()
    pairs = zip(chosen, _stored(results, chosen), _generate(session, chosen, Job), strict=True)
    differing = [(sample, stored, fresh) for sample, stored, fresh in pairs if _differences(stored, fresh)]
    # As in an engine's audit, the scores of a walk tell whether the two parted at a close decision.
    accounted = _generate(session, [sample for sample, _, _ in differing], _AccountedJob)
    faults = [
        f"{session.messages.describe(case)}, document {document.doc_id}: {fault}"
        for ((case, document), stored, fresh), walked in zip(differing, accounted, strict=True)
        if (fault := _fault(stored, fresh, walked))
    ]
    if faults:
        raise RunError(
            f"--verify: {len(faults)} of {len(chosen)} samples differ on a fresh engine:\n  "
            + "\n  ".join(faults)
            + "\nRun with --no-shortcuts."
        )
    cases = len({case for case, _ in chosen})
    rounding = f" {len(differing)} more parted at a decision within the dtype's rounding." if differing else ""
    log.info(
        f"--verify: {len(chosen) - len(differing)} samples of {cases} cases are the same on fresh engines.{rounding}"
    )


def _choose(session: Session) -> list[Chosen]:
    luck, jobs = random.SystemRandom(), session.jobs.of
    cases = [case for case, job in jobs.items() if job.graded and not (job.is_timed or case.settings["temperature"])]
    # Cases that borrowed another's samples rest on the most claims.
    borrowers = [case for case in cases if case.same_as]
    taken = luck.sample(borrowers, min(_CASES - 1, len(borrowers)))
    others = [case for case in cases if case not in taken]
    taken += luck.sample(others, min(_CASES - len(taken), len(others)))
    return [
        (case, jobs[case].documents.items[index])
        for case in taken
        for index in luck.sample(sorted(jobs[case].graded), min(_DOCUMENTS, len(jobs[case].graded)))
    ]


def _stored(results: Results, chosen: list[Chosen]) -> list[Answer]:
    fields = ["output_ids", "nfe", "finish_reason", "accepted_at", "confidence"]
    case_ids = list({case.case_id for case, _ in chosen})
    table = results.samples(case_ids=case_ids, columns=["case_id", "doc_id", "repeat", "raw_text", *fields])
    rows: dict[Any, Any] = {(row["case_id"], row["doc_id"]): row for row in table.to_pylist() if row["repeat"] == 0}
    found = [rows[case.case_id, document.doc_id] for case, document in chosen]
    return [Answer(request_id=0, text=row["raw_text"], **{name: row[name] for name in fields}) for row in found]


def _generate(session: Session, chosen: list[Chosen], kind: type[Job]) -> list[Answer]:
    """The answer to each document's first prompt, from an engine that has only that case and shares nothing."""
    if not chosen:
        return []
    prompts: dict[Case, list[Prompt]] = {}
    for case, document in chosen:
        prompts.setdefault(case, []).append(document.prompts[0])
    if session.dispatcher is not None:
        session.dispatcher.close()  # the engine that gave the last answer may still hold its devices
    answers, work = _Answers(), []
    for case, asked in prompts.items():
        known, alone = session.jobs.of[case], dataclasses.replace(case, engine_key=f"verify {case.case_id}")
        settings = case.backend.without_sharing(case.settings).for_engines()
        work.append((kind("", "", alone, settings, known.identity, known.documents), asked))
    dispatcher = session.new_dispatcher(session.connected_pool(list(prompts)), answers)
    dispatcher.add(work)
    while dispatcher.scheduler.busy:
        dispatcher.turn(0.1)
    dispatcher.close()
    return [answers[case.case_id, document.prompts[0].key] for case, document in chosen]


def _differences(stored: Answer, fresh: Answer) -> list[str]:
    return [name for name in _COMPARED if getattr(stored, name) != getattr(fresh, name)]


def _fault(stored: Answer, fresh: Answer, walked: Answer) -> str | None:
    """None if rounding explains the difference between the stored answer and the fresh one."""
    if fresh.error:
        return headline(fresh.error)
    names = ", ".join(_differences(stored, fresh))
    if walked.account is None or stored.accepted_at is None:
        return f"{names}. Only for a case that the tree of blocks can decode is rounding told from a fault"
    try:
        partings = [walked.account.parted_by_rounding(_run(answer)) for answer in (stored, fresh)]
    except Disagreement as error:
        return f"{names}, and not by rounding: {error}"
    return None if any(partings) else names


def _run(answer: Answer) -> Run:
    ids = answer.output_ids or []
    trace = zip(answer.accepted_at or (), ids, answer.confidence or (), strict=True)
    accepted = {
        place: Acceptance(forward, token, confidence)
        for place, (forward, token, confidence) in enumerate(trace)
        if forward is not None and confidence is not None
    }
    return Run(output_ids=ids, nfe=answer.nfe or 0, finish_reason=answer.finish_reason, accepted=accepted, is_cut=True)
