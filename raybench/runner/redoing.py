"""Saying why a run repeats work that its store had finished."""

import logging
from collections import Counter

from raybench.runner.job import Job
from raybench.runner.jobs import Jobs
from raybench.store import case_table
from raybench.store.files import Files

_COLUMNS = ["case_id", "status", "n_docs", "generation_key", "documents_key"]
log = logging.getLogger(__name__)


def tell_of_redoing(jobs: Jobs, scored_again: Counter[str], files: Files) -> None:
    """Call once the jobs have what the store holds, and before their rows replace the stored ones."""
    for task, count in scored_again.items():
        log.info(
            f"{count:,} stored answers of {task} are scored again: its scorer, its metric or how answers are cut has "
            "changed, or their scores were not stored, or may have been taken against another shuffle of its data."
        )
    job_of = {case.case_id: job for case, job in jobs.of.items() if job not in jobs.aborted}
    lost: dict[Job, int] = {}
    changed: dict[Job, int] = {}
    table = case_table.last_published(files, _COLUMNS)
    if table is None:
        return
    for case_id, status, n_docs, key, documents_key in zip(*table.to_pydict().values(), strict=True):
        job = job_of.get(case_id)
        if job is None or job.key != key:
            continue
        documents = job.documents
        short = min(n_docs, len(documents.items)) - job.n_answered
        if short > 0 and documents_key == documents.key:
            lost[job] = short
        elif short > 0 and status == "done":
            changed[job] = short
    if lost:
        log.warning(f"{files.label} has lost the samples of {sum(lost.values()):,} documents. They are made again.")
    for task in dict.fromkeys(job.case.task for job in changed):
        count = sum(short for job, short in changed.items() if job.case.task == task)
        log.info(
            f"the prompts of {task} have changed, so the samples of {count:,} documents are generated again. If it "
            "shuffles by the clock, that happens on every run: give it a fixed seed."
        )
