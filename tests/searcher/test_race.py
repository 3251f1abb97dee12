"""The race's decisions, on plain tables."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.search.halves import REAL, halves
from benchmarks.search.other_tables import make_other
from benchmarks.search.replay import Replay, search
from benchmarks.search.tables import SHAPES, Table, make_table
from raybench.analysis.belief import SAFE
from raybench.analysis.front import fastest_within, front
from raybench.searcher.evidence import Answers, rungs
from raybench.searcher.outcome import reason
from raybench.searcher.part import Part
from raybench.searcher.questions import Best, Fastest, Front, Within
from raybench.searcher.race import Race, RaceLimits


class Logged(Replay):
    """`spoil` may change what a case answers."""

    def __init__(self, table, seed=0, spoil=lambda case, places, answers: answers):
        super().__init__(table, seed)
        self.asked, self._spoil = [], spoil

    def fetch(self, wanted):
        self.asked += wanted.items()
        return {case: self._spoil(case, wanted[case], answers) for case, answers in super().fetch(wanted).items()}


def table_of(scores, speeds, documents=400):
    """Each case is right on about its share of the same easiest documents."""
    rng = np.random.default_rng(0)
    correct = rng.random(documents) + rng.normal(0, 0.02, (len(scores), documents)) < np.array(scores)[:, None]
    tokens = np.full(correct.shape, 120)
    return Table(np.zeros(len(scores)), correct, tokens, np.ceil(tokens / np.array(speeds)[:, None]))


def steady_table(correct, forwards, tokens=12):
    """Each case takes its number of `forwards` on every document."""
    nfe = np.array(forwards)[:, None].repeat(correct.shape[1], axis=1)
    return Table(np.zeros(len(correct)), correct, np.full(correct.shape, tokens), nfe)


def raced(source, question, **options):
    race = Race(source, question, source.documents, **options)
    race.run(source.cases)
    return race


@pytest.mark.full
@pytest.mark.slow
def test_the_grids_answer_is_found_for_about_a_tenth_of_its_forwards():
    replays = [Replay(make_table(shape, seed), seed) for shape in SHAPES for seed in range(500, 504)]

    hits = [replay.is_hit(search(replay).standings.leaders[0]) for replay in replays]

    assert sum(hits) >= len(hits) - 1
    assert np.mean([replay.share for replay in replays]) < 0.12


@pytest.mark.slow
def test_one_good_case_among_bad_neighbours_is_found():
    replays = [Replay(make_other("lone_winner", seed), seed) for seed in range(500, 505)]

    assert sum(replay.is_hit(search(replay).standings.leaders[0]) for replay in replays) >= 4


@pytest.mark.parametrize("shape", REAL)
def test_a_real_models_grid_gives_its_answer_for_under_a_third_of_its_shared_rows(shape):
    replays = [halves(shape, seed).seen for seed in range(500, 504)]
    # Most cases are faster than the answer, so a race that made nothing of the scores would miss it.
    assert all((replay.tpf > replay.tpf[replay.winner]).mean() > 0.5 for replay in replays)

    hits = [replay.is_hit(search(replay).standings.leaders[0]) for replay in replays]

    assert sum(hits) >= 3
    assert np.mean([replay.share for replay in replays]) < 0.3


def test_a_race_that_knows_of_sharing_runs_far_fewer_rows():
    def rows(is_shared):
        replays = [halves("sums_8", seed).seen for seed in range(500, 503)]
        for replay in replays:
            raced(replay, Within(1, [0]), is_shared=is_shared)
        return sum(replay.cost for replay in replays)

    assert rows(is_shared=True) < 0.7 * rows(is_shared=False)


def test_a_safe_race_passes_over_a_case_that_is_only_just_within():
    correct = np.ones((3, 1000), bool)
    correct[0, :60] = correct[1, :62] = correct[2, 60:128] = False
    table = steady_table(correct, [12, 6, 3])

    plain, safe = (raced(Replay(table, 0), Within(1, [0], safe=safe)) for safe in (False, True))

    assert (plain.standings.leaders, safe.standings.leaders, safe.is_decided) == ([2], [1], True)


def chances(race):
    return race.view.whole.belief(0, is_reference=True, on_new_documents=True).reaches(-1)


def test_a_safe_race_passes_over_a_likely_case_whose_own_documents_allow_a_greater_loss():
    def race_with(swapped):
        correct = np.ones((2, 1000), bool)
        correct[0, :60] = correct[1, swapped : 60 + swapped] = False
        return search(Replay(steady_table(correct, [12, 6]), 0), safe=True)

    # 1.645 standard errors of the difference are 0.96 and 1.06 points.
    bounded, loose = race_with(16), race_with(20)

    assert chances(loose)[1] >= SAFE
    assert (bounded.standings.leaders, loose.standings.leaders, loose.is_decided) == ([1], [0], True)


@pytest.fixture
def by_chance_alone(monkeypatch):
    """Else the second test of a safe case, on its own documents, would decide these close calls."""
    monkeypatch.setattr(Part, "loss_bound", lambda *_: 0)


@pytest.mark.usefixtures("by_chance_alone")
def test_a_safe_race_asks_for_the_promised_chance_and_more_if_it_stopped_cases():
    def takes_the_faster_case(swapped, hopeless):
        """It scores as the reference does. The more documents the two disagree on, the less sure that is to last."""
        correct = np.ones((2 + hopeless, 1000), bool)
        correct[0, :60] = correct[1, swapped : 60 + swapped] = correct[2:] = False
        race = search(Replay(steady_table(correct, [12, 6, *[3] * hopeless]), 0), safe=True)
        assert (~race.evidence.complete).sum() == hopeless
        return race.standings.leaders == [1], chances(race)[1] >= SAFE

    alone, among_stopped = ([takes_the_faster_case(swapped, n) for swapped in range(20, 34, 2)] for n in (0, 8))

    assert set(alone) == {(True, True), (False, False)}
    assert set(among_stopped) == {(True, True), (False, True), (False, False)}


@pytest.mark.usefixtures("by_chance_alone")
@pytest.mark.parametrize(("swapped", "forwards", "answer"), [(20, 98, 1), (20, 85, 2), (2, 98, 2)])
def test_a_safe_race_gives_up_a_little_speed_for_a_much_better_chance(swapped, forwards, answer):
    correct = np.ones((3, 1000), bool)
    correct[:2, :60] = correct[2, swapped : 60 + swapped] = False
    table = steady_table(correct, [200, 100, forwards], tokens=200)

    race = search(Replay(table, 0), safe=True)

    assert chances(race).min() >= SAFE
    assert race.standings.leaders == [answer]


def test_a_safe_race_takes_the_first_of_equal_cases():
    correct = np.ones((7, 1000), bool)
    correct[0, :60] = correct[1:, 10:70] = False
    table = steady_table(correct, [12, *[6] * 6])

    assert [search(Replay(table, seed), safe=True).standings.leaders for seed in range(5)] == [[1]] * 5


@pytest.mark.parametrize("question", [Within(1, [0]), Within(1), Best(), Front(), Fastest(), Within(3, [0], safe=True)])
@pytest.mark.parametrize("is_shared", [False, True])
def test_each_case_sees_one_order_from_its_start_and_never_the_held_out_documents(question, is_shared):
    source = Logged(make_table("cliff", 1, cases=20, documents=300))

    race = raced(source, question, held_out=60, is_shared=is_shared)

    assert race.is_decided
    for case in range(source.cases):
        places = [place for asked, some in source.asked if asked == case for place in some]
        assert places == list(range(len(places)))
        assert len(places) == 240 if case in race.finalists else len(places) <= 240
    source.asked.clear()
    race.confirm()
    assert source.asked == [(case, range(240, 300)) for case in race.finalists]


@pytest.mark.parametrize("seed", range(3))
def test_the_best_score_and_the_front_are_those_of_the_full_table(seed):
    table = make_table("slope", seed, cases=30, documents=600)
    best, fronts, fastest = Replay(table, seed), Replay(table, seed), Replay(table, seed)

    assert best.score[raced(best, Best()).standings.leaders] == best.score.max()
    on_the_front = raced(fronts, Front()).standings.leaders
    assert on_the_front == front(list(zip(fronts.tpf, fronts.score, strict=True)))
    assert raced(fastest, Fastest()).standings.leaders == [fastest.tpf.argmax()]
    assert fastest.share < best.share < 0.9
    # The cases on the front must run to the end, so only the others can save anything.
    needed = fronts.nfe[on_the_front].sum()
    assert (fronts.cost - needed) / (fronts.nfe.sum() - needed) < 0.85


def test_without_a_reference_the_best_score_stands_in():
    race = raced(Replay(table_of([0.5, 0.8, 0.78, 0.6], [1, 2, 3, 4]), 0), Within(5))

    assert (race.standings.reference, race.standings.leaders) == (1, [2])


def test_a_slow_case_stops_after_a_few_documents_unless_the_leader_is_in_doubt():
    def seen(leader_score):
        table = table_of([0.8, 0.8, leader_score, 0.3], [1, 2, 4, 8])
        return [raced(Replay(table, seed), Within(3, [0])).evidence.seen[1] for seed in range(10)]

    assert np.median(seen(0.9)) <= 32
    assert np.median(seen(0.8)) <= 48


def test_each_stop_has_its_reason():
    race = raced(Replay(table_of([0.8, 0.8, 0.8, 0.3], [1, 2, 4, 8]), 0), Within(3, [0]))

    assert race.standings.leaders == [2]
    assert "no faster than the leader (TPF about 2.00 against 4.00)" in reason(race, 1)
    assert f"points behind the reference, after {race.evidence.seen[3]} documents" in reason(race, 3)


def test_a_case_exactly_on_the_edge_qualifies():
    correct = np.arange(100) < np.array([[80], [79], [78]])
    table = steady_table(correct, [12, 6, 3])

    assert raced(Replay(table, 0), Within(1, [0])).standings.leaders == [1]


def test_a_failed_case_is_left_out_and_is_no_score_of_zero():
    table = table_of([0.8, 0.8, 0.8], [1, 2, 4])
    source = Logged(table, spoil=lambda case, places, answers: None if case == 2 and places.stop > 50 else answers)

    race = raced(source, Within(3, [0]))

    assert race.is_decided
    assert race.standings.leaders == [1]
    assert np.isnan(race.view.score[2])
    assert reason(race, 2) is None


def test_a_failed_reference_leaves_no_answer():
    source = Logged(table_of([0.8, 0.8], [1, 2]), spoil=lambda case, places, answers: answers if case else None)

    race = raced(source, Within(3, [0]))

    assert (race.is_decided, race.standings.leaders, race.confirm()) == (False, [], {})
    assert reason(race, 1).startswith("the reference failed")


def test_a_case_cannot_win_by_failing_on_the_documents_it_would_get_wrong():
    def spoil(case, places, answers):
        is_error = (np.array(places) % 5 == 0) | ((answers.score == 0) & (case == 2))
        return Answers(*(np.where(is_error, np.nan, column) for column in answers))

    race = raced(Logged(table_of([0.8, 0.8, 0.5], [1, 2, 4]), spoil=spoil), Within(3, [0]))

    assert race.evidence.failed.tolist() == [False, False, True]
    assert race.standings.leaders == [1]


@pytest.mark.parametrize("limits", [RaceLimits(samples=900), RaceLimits(forwards=60_000)], ids=repr)
def test_a_budget_covers_the_confirmation_too(limits):
    source = Logged(make_table("flat", 0, cases=30))

    race = raced(source, Within(1, [0]), held_out=200, limits=limits)
    confirmed = race.confirm()

    assert not race.is_decided
    assert confirmed
    spent = {"samples": sum(len(places) for _, places in source.asked), "forwards": source.cost}[race.ran_out]
    assert 0.8 < spent / getattr(limits, race.ran_out) < (1.0001 if race.ran_out == "samples" else 1.05)


def test_the_best_score_needs_no_count_of_forwards():
    def uncounted(case, places, answers):
        return answers._replace(nfe=answers.nfe * np.nan)

    assert raced(Logged(table_of([0.5, 0.8, 0.6], [1, 2, 3]), spoil=uncounted), Best()).standings.leaders == [1]


@given(st.integers(1, 5), st.integers(1, 15), st.integers(0, 99), st.sampled_from([0.0, 0.5, 1.0]))
def test_on_a_few_documents_the_answer_is_exactly_the_grids(cases, documents, seed, share):
    rng = np.random.default_rng(seed)
    tokens = np.full((cases, documents), 64)
    nfe = 2 ** rng.integers(0, 4, (cases, 1)).repeat(documents, axis=1)
    replay = Replay(Table(np.zeros(cases), rng.random(tokens.shape) < share, tokens, nfe), seed)
    pairs = list(zip(replay.tpf, replay.score, strict=True))

    (leader,) = raced(replay, Within(10, [0])).standings.leaders

    assert pairs[leader] == pairs[fastest_within(pairs, replay.score[0], 10)]


@given(st.integers(1, 10**6), st.sampled_from([1.4, 2.0]))
def test_rungs_rise_to_the_last_document(documents, growth):
    lengths = rungs(documents, growth)

    assert lengths[-1] == documents
    assert (np.diff(lengths) > 0).all()
    assert len(lengths) < 60
