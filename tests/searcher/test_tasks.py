"""Searches over several tasks."""

import numpy as np
import pytest

import raybench
from raybench.searcher.each_task import EachTask
from raybench.searcher.evidence import Answers
from raybench.searcher.questions import Within
from raybench.searcher.race import Race


class Table:
    """The reference, a faster case that loses little on either task, and a fastest that trades one for the other."""

    def __init__(self, seed):
        random = np.random.default_rng(seed)
        self.tasks = random.permutation(np.arange(1000) % 2)
        rates = np.array([[0.6, 0.6], [0.595, 0.595], [0.7, 0.5]])
        self.scores = 100.0 * (random.permutation(1000) / 1000 < rates[:, self.tasks])

    def fetch(self, wanted):
        return {
            case: Answers(self.scores[case, places], np.full(len(places), 12.0), np.full(len(places), 12 / (1 + case)))
            for case, places in wanted.items()
        }


@pytest.mark.parametrize("seed", range(3))
def test_each_task_refuses_the_case_that_the_mean_would_choose(seed):
    table = Table(seed)
    for each_task, winner in ((None, 2), (EachTask(table.tasks, np.ones(2)), 1)):
        race = Race(table, Within(3, [0], each_task), 1000)
        race.run(3)
        assert race.is_decided and race.standings.leaders == [winner]
    assert race.evidence.seen[2] < 1000


def test_a_safe_search_on_each_task_refuses_a_case_that_is_only_just_within_on_one():
    table = Table(0)
    table.scores[2] = table.scores[0]
    right = np.flatnonzero((table.tasks == 1) & (table.scores[0] == 100))
    table.scores[2, right[::20][:14]] = 0  # 2.8 points of that task, and half as much in the mean
    each_task = EachTask(table.tasks, np.ones(2))

    for options, winner in (
        ({"safe": True}, 2),
        ({"each_task": each_task}, 2),
        ({"each_task": each_task, "safe": True}, 1),
    ):
        race = Race(table, Within(3, [0], **options), 1000)
        race.run(3)
        assert race.is_decided and race.standings.leaders == [winner]


def test_tasks_that_an_axis_links_to_their_lengths_are_searched_as_one_setting(bench, in_process):
    bench.task("other")
    grid = {"dataset_name, max_tokens": [["sums", 64], ["other", 32]], "accept_threshold": [0.1, 0.3, 0.5, 0.7, 1]}
    sweep = bench.sweep(eval={"dataset_limit": 12}, grid=grid, reference={"accept_threshold": 1})
    seen = []

    found = raybench.search(sweep, bench.store, within=10, each_task=True, confirm=0, on_case=seen.append)

    assert sorted(row["case_id"] for row in seen) == sorted(found.cases()["case_id"].to_pylist())
    answer = found.answer()
    assert "within 10 points on each task" in found.summary()
    (best,) = raybench.run(sweep, bench.store).best(10, each_task=True)
    assert sorted(row["case_id"] for row in answer) == sorted(best["members"])


def test_a_search_that_runs_out_of_time_counts_all_that_it_generated(bench, in_process):
    grid = {"accept_threshold": [0.1, 0.3, 0.5, 0.7, 1]}
    sweep = bench.sweep(grid=grid, backend_args={"delay_s": 0.03}, resources={"engines": 1})

    found = raybench.search(sweep, bench.store, budget={"device_s": 0.5}, confirm=0)

    assert f"It took {found.runs()[-1]['samples_generated']} of the 150 samples" in found.summary()
