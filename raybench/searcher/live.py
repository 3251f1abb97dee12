"""A session as the source of a race: the same scheduler, warm engines and store as a run."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from raybench.config import targets
from raybench.errors import ConfigError, suggest
from raybench.planner import grid
from raybench.planner.case import Case
from raybench.runner.job import MISSING, Job
from raybench.runner.session import Session
from raybench.searcher.each_task import EachTask
from raybench.searcher.evidence import Answers
from raybench.searcher.race import OutOfTime
from raybench.searcher.settings import Search
from raybench.tasks import values
from raybench.tasks.protocol import Graded

Point = Sequence[Case]
"""The cases of one point, one for each task."""


def shuffled(documents: int, seed: int) -> np.ndarray:
    # RandomState's stream is frozen, so a search resumes under another NumPy.
    return np.random.RandomState(seed).permutation(documents)


class SessionSource:
    """The race's cases are points. Equivalent points are one, and the documents of all tasks are in one order."""

    def __init__(self, session: Session, search: Search, first: Point) -> None:
        self.points: list[Point] = []
        self.references: list[int] = []
        self.device_s_left = math.inf
        """What this command may use."""
        self._session = session
        self._search = search
        self._number_of: dict[tuple[Job, ...], int] = {}
        self._exam = self._exam_of(first)
        sizes = [len(ids) for _, ids in self._exam]
        documents = [(task, index) for task, size in enumerate(sizes) for index in range(size)]
        self._order = [documents[place] for place in shuffled(len(documents), search.options.seed)]
        options = search.options
        loaded = [session.planner.documents(case) for case in first]
        self._signs = [1 if options.mode == "max" else -1 for _ in first]
        if options.mode is None:
            self._signs = [1 if options.metric != "score" or task.higher_is_better else -1 for task in loaded if task]
        self._scales = [task.scale for task in loaded if task]
        # Each task counts the same, however many documents it has.
        self._weights = [
            100 * sign / scale * len(documents) / (size * len(sizes))
            for sign, scale, size in zip(self._signs, self._scales, sizes, strict=True)
        ]
        self.tasks = [task for task, _ in self._exam]
        shares = np.array([len(documents) / (size * len(sizes)) for size in sizes])
        self.each_task = EachTask(np.array([task for task, _ in self._order]), shares)
        self._unused: set[tuple[Job, int]] = set()
        """The documents of rounds in which the device time ran out, or their case failed."""
        self.is_shared = session.options.shortcuts and all(
            case.backend.shared_documents(case.settings) for case in first
        )
        self._whole_rows = self._whole_documents = 0
        """Of the rounds in which every case was generated."""

    @property
    def samples_unused(self) -> int:
        """Those that were answered, and never reached the race."""
        return sum(index in job.graded or index in job.errors for job, index in self._unused)

    @property
    def rows_run(self) -> int:
        """By this command."""
        return sum(cost.rows_run for cost in self._session.usage.costs.values())

    @property
    def grid_rows(self) -> int | None:
        """What a run of all the points would take, if this command has seen them share some documents."""
        return round(self._whole_rows / self._whole_documents * self.documents) if self._whole_rows else None

    @property
    def documents(self) -> int:
        return len(self._order)

    def as_score(self, points: float) -> float:
        """Back on the scale of the store's scores. The mean of unlike tasks is a share of 1."""
        sign = self._signs[0] if len(set(self._signs)) == 1 else 1
        return sign * points / 100 * (self._scales[0] if len(set(self._scales)) == 1 else 1)

    def _exam_of(self, point: Point) -> list[tuple[str, list[int]]]:
        loaded = (self._session.planner.documents(case) for case in point)
        ids = ([document.doc_id for document in task.documents] if task else [] for task in loaded)
        return list(zip((case.task for case in point), ids, strict=True))

    def enter(self, points: Sequence[Point]) -> None:
        session = self._session
        new = [point for point in points if not self._is_known(point)]
        checked = set()
        for point in new:
            if point[0].settings["timing"]:
                raise ConfigError(
                    f"{grid.place_of(session.sweep, ('timing',), None)}: a timed case runs whole and alone, so it "
                    "cannot be raced. Search with `timing: false`, then use `raybench time`."
                )
            documents = tuple(id(session.planner.documents(case)) for case in point)
            if documents not in checked and self._exam_of(point) != self._exam:
                name = session.messages.describe(point[0])
                place = grid.place_of(session.sweep, ("dataset_name", "dataset_limit", "dataset_split"), None)
                raise ConfigError(
                    f"{place}: a search compares cases on the same documents, and {name} has "
                    "others. Give all cases the same tasks, as a list in eval.dataset_name, and the same limit."
                )
            checked.add(documents)
        session.enter([case for point in new for case in point])
        for point in new:
            number = self._number_of.setdefault(self._jobs(point), len(self.points))
            if number == len(self.points):
                self.points.append(point)
                self._whole_rows = self._whole_documents = 0
            if point[0].is_reference and number not in self.references:
                self.references.append(number)
                self.points[number] = point

    def _is_known(self, point: Point) -> bool:
        return bool(self.points) and point[0] in self._session.jobs.of

    def _jobs(self, point: Point) -> tuple[Job, ...]:
        return tuple(self._session.jobs.of[case] for case in point)

    def number_of(self, point: Point) -> int:
        return self._number_of[self._jobs(point)]

    def prune(self, number: int, reason: str | None) -> None:
        for job in self._jobs(self.points[number]):
            self._session.jobs.prune(job, reason)

    @property
    def device_s(self) -> float:
        return self._session.usage.device_s

    def _is_out_of_time(self) -> bool:
        return self.device_s >= self.device_s_left

    def fetch(self, wanted: Mapping[int, range]) -> dict[int, Answers | None]:
        session = self._session
        documents = {number: self._order[places.start : places.stop] for number, places in wanted.items()}
        requests = [
            (case, [index for of_task, index in documents[number] if of_task == task])
            for number in wanted
            for task, case in enumerate(self.points[number])
        ]

        def is_open() -> bool:
            jobs = ((session.jobs.of[case], indices) for case, indices in requests)
            return any(
                not job.failure and any(i not in job.graded and i not in job.errors for i in indices)
                for job, indices in jobs
            )

        # What the store has takes no device time, so a search resumes through it with none left.
        missing = [len(session.jobs.of[case].prompts_in(MISSING, indices)) for case, indices in requests]
        if any(missing) and self._is_out_of_time():
            raise OutOfTime
        rows_before = self.rows_run
        session.request(requests)
        session.wait(lambda: any(missing) and self._is_out_of_time())
        if is_open():
            self._unused.update((session.jobs.of[case], index) for case, indices in requests for index in indices)
            raise OutOfTime
        is_all_new = all(count >= len(indices) for count, (_, indices) in zip(missing, requests, strict=True))
        if is_all_new and len(wanted) == len(self.points) and len(set(wanted.values())) == 1:
            self._whole_rows += self.rows_run - rows_before
            self._whole_documents += len(wanted[0])
        found = {number: self._answers(self.points[number], documents[number]) for number in wanted}
        for number in (number for number, answers in found.items() if answers is None):
            self._unused.update((self._jobs(self.points[number])[task], index) for task, index in documents[number])
        return found

    def _answers(self, point: Point, documents: Sequence[tuple[int, int]]) -> Answers | None:
        jobs = self._jobs(point)
        if any(job.failure for job in jobs):
            return None
        table = np.full((len(documents), 3), np.nan)
        for row, (task, index) in zip(table, documents, strict=True):
            job = jobs[task]
            if index in job.graded:
                counts = job.counts_of(index)
                score = self._metric(job.graded[index], point[task], task) * self._weights[task]
                row[:] = np.array([score, counts["output_tokens"], counts["nfe"]], float)
                if None in (counts["output_tokens"], counts["nfe"]):
                    self._check_speed_is_not_needed(point[task])
        return Answers(*table.T)

    def _metric(self, graded: Graded, case: Case, task: int) -> float:
        name, place = self._search.options.metric, self._search.section.at("metric")
        value = graded.score
        if name not in ("score", "tpf"):
            metrics = values.load(graded.metrics)
            key = next((key for key in metrics if name in (key, key.partition(",")[0])), None)
            if key is None:
                known = ["score", "tpf", *metrics]
                raise ConfigError(f"{place}: {case.task} has no metric {name!r}. {suggest(name, known)}")
            value = values.as_score(metrics[key])
        if value is None:
            raise ConfigError(
                f"{place}: the {name} of {case.task} is no number for a single document, so cases cannot be raced on "
                "it. Name another in search.metric, or use `raybench run`."
            )
        is_off_scale = (
            name == "score" and abs(value) > 1 and self._scales[task] == 1 and not case.settings["score_scale"]
        )
        if is_off_scale and math.isfinite(value) and self._search.options.within is not None:
            raise ConfigError(targets.unknown_scale(case.task, value))
        return value if math.isfinite(value) else math.nan

    def _check_speed_is_not_needed(self, case: Case) -> None:
        search, options = self._search, self._search.options
        if options.within is not None or options.front or options.metric == "tpf" or search.budget.forwards:
            raise ConfigError(
                f"{search.section.place}: the {case.backend.name} backend counts no forwards, so TPF is not known. "
                "Search for the best score, with no `within`, `front` or budget of forwards."
            )
