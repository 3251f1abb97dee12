"""Keeping the cases table current while jobs change and lm-eval aggregates them."""

import itertools
import logging
import time
from collections import Counter
from datetime import UTC, datetime
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raybench.config import targets
from raybench.errors import headline
from raybench.planner.case import Case
from raybench.planner.planner import GroupCase, Planner
from raybench.runner.identity import identity_columns, origin_columns
from raybench.runner.job import Documents, Job
from raybench.runner.messages import Messages
from raybench.store import case_table, rows
from raybench.tasks.pool import TaskPool

_LISTED_FROM_THE_START = 10_000
"""In a larger sweep a case gets its row with its first sample."""
_CHUNK = 4096
_THE_FILTER = "Look at `raybench show --samples`; if the filter is at fault, correct it and run `raybench rescore`."
_CUT_SHORT = (
    "Most answers were cut short by a limit, such as max_tokens: `raybench show --samples` has each finish_reason. "
    "If the filter is at fault all the same, correct it and run `raybench rescore`."
)


class CaseRows:
    def __init__(
        self, planner: Planner, changed: dict[Job, None], scorers: TaskPool, messages: Messages, sweep_id: str
    ) -> None:
        self.swept = messages.swept
        self._messages = messages
        self.statuses: Counter[str] = Counter()
        self._planner = planner
        self._changed = changed
        self._scorers = scorers
        self._sweep_id = sweep_id
        self._table = case_table.from_rows([], self.swept)
        self._updates: list[pa.Table] = []
        self._rows: dict[str, dict[str, Any]] = {}
        self._status: dict[str, str] = {}
        self._turns = itertools.count()
        self._turn_of: dict[Job, int] = {}
        self._members: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}
        self._groups_of: dict[str, list[GroupCase]] = {}
        self._blank_rows: dict[Documents, dict[str, Any]] = {}
        self._known_groups = 0
        self._stale_groups: dict[str, GroupCase] = {}
        self._began_at = time.time_ns() // 10**6

    @property
    def has_news(self) -> bool:
        return bool(self._rows or self._updates)

    def refresh(self, *, settled_only: bool = False) -> None:
        """Have the changed jobs aggregated. Their rows follow as the scorers are collected."""
        for group in itertools.islice(self._planner.groups.values(), self._known_groups, None):
            for member in group.members:
                self._groups_of.setdefault(member.case_id, []).append(group)
        self._known_groups = len(self._planner.groups)
        changed = self._changed
        is_huge = len(self._planner.cases) > _LISTED_FROM_THE_START
        for job in [job for job in changed if job.is_settled] if settled_only else list(changed):
            del changed[job]
            if not job.cases:
                continue  # a timed job that has started over
            if is_huge and not (job.graded or job.errors or job.failure or job.pruned):
                continue
            turn = self._turn_of[job] = next(self._turns)
            progress = origin_columns(job) | self._progress(job)
            done = partial(self._post, job, turn, progress)
            if job.graded:
                metrics = [job.graded[index].metrics for index in sorted(job.graded)]
                is_final = job.is_settled or job.pruned is not None
                self._scorers.submit("aggregate", job.documents.ref, metrics, is_final, done=done)
            else:
                done({}, None)
            if job.is_settled:
                self._warn_of_blind_reuse(job)
                if progress["n_unextracted"]:
                    self._warn_of_extraction(job, progress["truncated"])
        stale, self._stale_groups = self._stale_groups, {}
        for group in stale.values():
            self._refresh_group(group)

    def _progress(self, job: Job) -> dict[str, Any]:
        """A large sweep begins with many jobs that have nothing yet, and their rows are all alike."""
        if job.places or job.errors or job.timing or job.failure is not None or job.pruned is not None:
            return rows.case_row(job.tally())
        if job.documents not in self._blank_rows:
            self._blank_rows[job.documents] = rows.case_row(job.tally())
        return self._blank_rows[job.documents]

    @property
    def is_current(self) -> bool:
        return not (self._changed or self._stale_groups or self._scorers.pending)

    def _post(self, job: Job, turn: int, progress: dict[str, Any], results: Any, error: Exception | None) -> None:
        if self._turn_of.get(job) != turn:
            return
        del self._turn_of[job]
        if error is not None:
            progress |= {
                "status": "failed",
                **rows.failure_columns(f"not aggregated: {headline(str(error))}\n{error}"),
            }
            self._tell_of_no_score(job.case.task, error)
        shared = progress | rows.score_columns(results or {})
        self._warn_of_unknown_scale(job.case.task, shared)
        for case in job.cases:
            row = identity_columns(case, self.swept) | shared
            if job.is_settled:
                row |= self._verdict(case, shared)
                self.statuses[self._status.get(case.case_id, "")] -= 1
                self.statuses[shared["status"]] += 1
                self._status[case.case_id] = shared["status"]
            self._put(row)
            for group in self._groups_of.get(case.case_id, ()):
                self._members[case.case_id] = shared, results or {}
                self._stale_groups[group.case_id] = group

    def _refresh_group(self, group: GroupCase) -> None:
        if not all(member.case_id in self._members for member in group.members):
            return
        known = {member.task: self._members[member.case_id] for member in group.members}
        row = identity_columns(group.case, self.swept) | rows.group_row([shared for shared, _ in known.values()])
        row["members"] = [member.case_id for member in group.members]
        results = {task: found | {"sample_len": shared["n_docs"]} for task, (shared, found) in known.items() if found}

        def done(scores: Any, error: Exception | None) -> None:
            whole = row | ({"status": "failed", "error": str(error)} if error else rows.score_columns(scores))
            if error is not None:
                self._tell_of_no_score(group.ref.task, error)
            self._warn_of_unknown_scale(group.ref.task, whole)
            if all(member.case_id in self._status for member in group.members):
                whole |= self._verdict(group.case, whole)
            self._put(whole)

        if len(results) == len(known):
            self._scorers.submit("aggregate_group", group.ref, results, done=done)
        else:
            done({}, None)

    def _verdict(self, case: Case, row: dict[str, Any]) -> dict[str, Any]:
        if not (case.is_judged and targets.is_judged(case.settings)):
            return {}
        verdict = rows.verdict_columns(case.settings, row)
        if (row["first_sample_at"] or self._began_at) < self._began_at:
            date = f"{datetime.fromtimestamp(row['first_sample_at'] / 1000, UTC):%Y-%m-%d %H:%M} UTC"
            verdict["verdict_note"] += f"; it rests on older samples, from {date} (--fresh measures again)"
        return verdict

    def _put(self, row: dict[str, Any]) -> None:
        row["sweep"] = self._sweep_id
        self._rows[row["case_id"]] = row
        if len(self._rows) >= _CHUNK:
            self._pack()

    def _pack(self) -> None:
        if self._rows:
            self._updates.append(case_table.from_rows(list(self._rows.values()), self.swept))
            self._rows = {}

    def table(self) -> pa.Table:
        """The newest row of each case, in the order of the plan."""
        self._pack()
        if self._updates:
            whole = case_table.concat([*reversed(self._updates), self._table])
            order = pa.array([*self._planner.cases, *self._planner.groups], pa.string())
            self._table = whole.take(pc.index_in(order, whole["case_id"].combine_chunks()).drop_null())
            self._updates = []
        return self._table

    def _tell_of_no_score(self, task: str, error: Exception) -> None:
        message = f"the scores of {task} cannot be aggregated: {headline(str(error))}"
        self._messages.once(message, message, logging.ERROR)

    def _warn_of_unknown_scale(self, task: str, row: dict[str, Any]) -> None:
        if row.get("score") is not None and row["score_scale"] is None:
            self._messages.once(("scale", task), targets.unknown_scale(task, row["score"]))

    def _warn_of_blind_reuse(self, job: Job) -> None:
        if job.identity.is_blind and (job.first_at or self._began_at) < self._began_at:
            server = job.case.backend.service_address(job.settings) or job.settings["model_path"]
            self._messages.once(
                ("unseen", server),
                f"stored samples of {server} are reused, though its weights cannot be seen from here. If the server "
                "has changed, run with --fresh.",
            )

    def _warn_of_extraction(self, job: Job, truncated: float | None) -> None:
        task = job.case.task
        failures = Counter(name for graded in job.graded.values() for name in graded.unextracted.split(",") if name)
        cause = job.case.backend.hazard(job.settings)
        advice = _CUT_SHORT if (truncated or 0) > 1 / 2 else _THE_FILTER
        if cause:
            advice = f"The filter may not be at fault: {cause}"
        for name, count in failures.items():
            if 2 * count > len(job.graded):
                self._messages.once(
                    ("filter", task, name, advice),
                    f"{task}: the filter {name!r} extracted nothing {count} of {len(job.graded)} times in case "
                    f"{job.case.case_id}, and those score as wrong. {advice}",
                )
