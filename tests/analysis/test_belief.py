"""The statistical model of `best` and `search`, on plain numbers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

from benchmarks import picks
from benchmarks.search.halves import halves
from benchmarks.search.tables import SHAPES
from raybench.analysis import stats
from raybench.analysis.belief import believe
from raybench.analysis.differences import Differences, differences
from raybench.analysis.outlook import outlook
from raybench.analysis.trend import trend


def flipped(reference, lost, gained, random):
    """Another case, which loses and gains this many documents."""
    scores = reference.copy()
    for value, count in ((100, lost), (0, gained)):
        scores[random.choice(np.flatnonzero(reference == value), count, replace=False)] = 100 - value
    return scores


def outlook_of(scores, case=-1, within=1.0):
    belief = believe(scores, np.linspace(0, 1, len(scores)), 0, is_reference=True)
    return outlook(belief.of([case]), within)


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def reference():
    return 100.0 * (np.arange(1319) < 1000)


def test_one_case_chosen_beforehand_gets_about_its_paired_interval(reference, random):
    other = flipped(reference, 120, 60, random)
    paired = stats.paired(reference, other, scale=100)

    found = outlook_of([reference, other])

    assert (-found.high, -found.loss, -found.low) == pytest.approx(
        (paired.low, paired.difference, paired.high), abs=0.4
    )


def test_the_luckiest_of_many_is_expected_to_fall_back(reference, random):
    others = [flipped(reference, random.binomial(1000, 0.105), random.binomial(319, 0.25), random) for _ in range(99)]
    lucky = int(np.argmax(np.mean(others, axis=1)))
    assert others[lucky].mean() > reference.mean()

    found = outlook_of([reference, *others], 1 + lucky)

    true_loss = 100 * (105 - 319 / 4) / 1319
    assert found.low < true_loss < found.high
    assert not found.is_likely


def test_copies_of_one_case_are_no_more_evidence_than_the_case(reference, random):
    other = flipped(reference, 80, 80, random)

    alone, among_copies = outlook_of([reference, other]), outlook_of([reference, *[other] * 60])

    assert among_copies.high - among_copies.low > 0.7 * (alone.high - alone.low)
    assert not among_copies.is_likely


def test_a_case_that_answers_as_the_reference_does_is_safe_among_bad_ones(reference, random):
    bad = [flipped(reference, 200, 40, random) for _ in range(40)]

    found = outlook_of([reference, *bad[:20], reference, *bad[20:]], 21)

    assert found.is_likely
    assert abs(found.loss) < 0.3


def test_a_reference_that_is_far_better_than_all_others_is_not_taken_for_lucky(reference, random):
    found = outlook_of([reference, *(flipped(reference, 130, 50, random) for _ in range(60))])

    assert found.loss == pytest.approx(100 * 80 / 1319, abs=1)


def test_a_case_that_truly_beats_the_reference_is_believed(reference, random):
    others = [flipped(reference, 90, 70, random) for _ in range(40)]

    found = outlook_of([reference, *others, flipped(reference, 30, 130, random)])

    assert found.is_likely
    assert found.loss == pytest.approx(-100 * 100 / 1319, abs=1)


def test_cases_that_collapse_at_high_speeds_change_nothing_for_the_others(reference, random):
    standing = [flipped(reference, random.binomial(1000, 0.09), random.binomial(319, 0.25), random) for _ in range(40)]
    collapsed = [flipped(reference, random.integers(400, 900), 20, random) for _ in range(40)]
    speed = np.append(np.linspace(0, 0.5, 41), np.linspace(0.8, 1, 40))

    alone = believe([reference, *standing], speed[:41], 0, is_reference=True)
    together = believe([reference, *standing, *collapsed], speed, 0, is_reference=True)

    assert together.reaches(-1)[:41] == pytest.approx(alone.reaches(-1), abs=0.01)
    assert together.reaches(-20)[41:].max() < 0.01


def test_the_documents_that_would_settle_it_do_so_about_half_the_time(reference, random):
    found = outlook_of([reference, flipped(reference, 84, 80, random)])
    losses = random.normal(found.loss, (found.high - found.low) / 2 / stats.Z, 400) / 100
    flips, settled = 164 / 1319, []

    for loss in losses:
        lost, gained, same = random.multinomial(found.documents, [(flips + loss) / 2, (flips - loss) / 2, 1 - flips])
        paired = stats.paired(np.zeros(found.documents), np.repeat([-100, 100, 0], [lost, gained, same]), scale=100)
        settled.append(paired.low >= -1 or paired.high < -1)

    assert found.documents > 1319
    assert 0.4 < np.mean(settled) < 0.65


def test_cases_that_went_further_correct_the_mean_of_one_that_stopped(reference, random):
    reference = random.permutation(reference)
    twin = np.concatenate([reference[:200], flipped(reference[200:], 100, 0, random)])
    twin[:200] = flipped(reference[:200], 30, 30, random)

    found = differences([reference, twin, twin[:200]], 0, 100)

    assert found.mean[0] == pytest.approx(twin.mean() - reference.mean())
    assert found.mean[1] == pytest.approx(found.mean[0], rel=0.2)
    assert found.error[1, 1] < found.per_document[1, 1] / 200 / 2


@pytest.mark.parametrize("documents", [2, 3, 4])
def test_a_few_documents_give_a_covariance_without_negative_variances(documents, random):
    for _ in range(30):
        families = 100.0 * (random.random((3, documents)) < 0.5)

        found = differences(list(families[random.integers(3, size=200)]), 0, 100)

        assert np.linalg.eigvalsh(found.error)[0] > 0


@settings(max_examples=25)
@given(st.lists(st.integers(1, 40), min_size=2, max_size=9), st.integers(0, 99), st.booleans())
def test_any_prefixes_give_a_distribution_that_is_exact_where_all_was_seen(seen, seed, is_reference):
    random = np.random.default_rng(seed)
    scores = [100.0 * (random.random(count) < random.choice([0, 0.5, 1])) for count in seen]
    base, total = seed % len(seen), max(seen)

    belief = believe(scores, random.integers(3, size=len(seen)) * 1.0, base, is_reference=is_reference, documents=total)

    mean, variance = belief.summary()
    assert belief.weight.sum(axis=1) == pytest.approx(1)
    assert np.isfinite([mean, variance]).all()
    for case in (case for case in range(len(seen)) if seen[case] == seen[base] == total):
        assert (mean[case], variance[case]) == pytest.approx((scores[case].mean() - scores[base].mean(), 0), abs=1e-8)


def test_more_cases_than_are_fitted_together_all_get_a_belief(random):
    truth = np.linspace(0.9, 0.3, 600)
    scores = list(100.0 * (random.random((600, 300)) < truth[:, None]))

    mean, _ = believe(scores, 1 - truth, 0, is_reference=True).summary()

    seen = np.mean(scores, axis=1) - scores[0].mean()
    for cases in np.split(np.arange(600), 3):
        errors = [np.std((estimate + 100 * (0.9 - truth))[cases][1:-1]) for estimate in (mean, seen)]
        assert errors[0] < errors[1] / 2


@pytest.mark.parametrize(
    "fall", [lambda speed: 3 * speed, lambda speed: 30 * speed**5, lambda speed: 40 / (1 + np.exp(20 - 30 * speed))]
)
def test_the_trend_follows_a_gentle_slope_a_steep_one_and_a_cliff(fall):
    speed = np.linspace(0, 1, 200)
    truth = fall(0) - fall(speed[1:])
    luck = np.eye(199) / 2

    prior = trend(speed, Differences(truth, luck, 1000 * luck))

    fitted = prior.mean + prior.covariance @ np.linalg.solve(prior.covariance + luck, truth - prior.mean)
    assert fitted[:100] == pytest.approx(truth[:100], abs=0.1)
    assert fitted == pytest.approx(truth, abs=1)
    assert abs(prior.offset) < 0.3


def test_a_run_of_lucky_cases_does_not_level_the_trend():
    speed, luck = np.linspace(0, 1, 200), np.eye(199) / 2
    seen = np.where(speed[1:] < 0.35, -0.5, -3 * speed[1:])

    prior = trend(speed, Differences(seen, luck, 1000 * luck))

    fitted = prior.mean + prior.covariance @ np.linalg.solve(prior.covariance + luck, seen - prior.mean)
    assert fitted[0] - fitted[68] > 0.7


def test_the_fit_takes_one_thread_however_many_the_process_has(reference, random, monkeypatch):
    threads = []

    def counting(*arguments):
        threads.extend(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")
        return trend(*arguments)

    monkeypatch.setattr("raybench.analysis.belief.trend", counting)
    with threadpool_limits(2):
        outlook_of([reference, flipped(reference, 80, 80, random)])

    assert set(threads) == {1}


@pytest.mark.slow
@pytest.mark.one_core
def test_on_unseen_documents_the_safe_pick_holds_and_the_interval_covers():
    rows = [picks.measure(halves(shape, seed), shape) for shape in SHAPES for seed in range(500, 520)]

    def mean(name):
        return np.mean([row[name] for row in rows if name in row])

    assert mean("as_measured_holds") < 0.5
    assert mean("safe_holds") >= 0.9
    assert mean("safe_speed") > 0.55
    assert mean("covers") >= 0.9
    assert abs(mean("expected_loss") - mean("unseen_loss")) < 0.3 < mean("unseen_loss") - mean("seen_loss")
