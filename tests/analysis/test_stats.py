import numpy as np
import pytest
from scipy import stats as scipy_stats

from raybench.analysis import stats
from raybench.analysis.comparison import SAME, WORSE, judge


def flipped(lost, gained, n, right=1000):
    old = np.arange(n) < min(right, n - gained)
    new = old.copy()
    new[:lost], new[n - gained :] = False, True
    return old, new


def test_losing_20_and_gaining_2_of_1319_is_a_regression_that_an_unpaired_test_passes():
    old, new = flipped(20, 2, 1319)

    change = stats.paired(old, new)

    assert change.p == pytest.approx(0.00012, abs=5e-6)
    assert change.low < change.difference == -18 / 1319 < change.high < 0
    assert judge([change], [1], 0.05)[0][0] == WORSE
    assert scipy_stats.fisher_exact([[old.sum(), (~old).sum()], [new.sum(), (~new).sum()]]).pvalue > 0.4


def test_the_one_sided_bound_is_where_a_90_percent_interval_ends():
    gaps = np.random.default_rng(0).normal(-0.02, 0.1, 2000)
    for old, new in (flipped(60, 40, 2000), (np.zeros(2000), gaps)):
        change = stats.paired(old, new)
        low, high = scipy_stats.ttest_rel(new.astype(float), old.astype(float)).confidence_interval(0.9)
        assert (change.loss_bound(), change.loss_bound(-1)) == pytest.approx((-low, high), abs=2e-4)


@pytest.mark.parametrize(("lost", "gained"), [(1, 0), (0, 6), (5, 5), (5, 6), (13, 31), (400, 330)])
def test_mcnemar_is_scipys_exact_binomial_test(lost, gained):
    assert stats.mcnemar(lost, gained) == pytest.approx(scipy_stats.binomtest(lost, lost + gained).pvalue)


@pytest.mark.parametrize("steps", [16, 10**6])
def test_the_bootstrap_agrees_with_scipy_in_any_order_of_documents(steps):
    random = np.random.default_rng(1)
    old, new = random.integers(steps, size=(2, 400)) / steps + [[0], [-0.02]]

    change = stats.paired(old, new)

    interval = scipy_stats.bootstrap([new - old], np.mean, random_state=random).confidence_interval
    assert change.test == "bootstrap"
    assert (change.low, change.high) == pytest.approx(interval, abs=0.003)
    assert change.p == pytest.approx(scipy_stats.ttest_rel(old, new).pvalue, abs=0.015)
    assert stats.paired(old[::-1], new[::-1]).p == change.p


def test_a_few_documents_settle_nothing():
    assert stats.paired([1, 1, 0], [1, 1, 0]).low < -0.4
    assert stats.paired([0.5], [0.25]).p == 1
    assert stats.paired([0.5] * 3, [0.25] * 3).p == 0.25
    assert stats.paired([0.5] * 500, [0.25] * 3 + [0.5] * 497).p >= 0.25


def test_a_clear_loss_survives_the_correction_for_ten_thousand_cases():
    old = np.random.default_rng(0).integers(16, size=200) / 16
    assert stats.holm([stats.paired(old, old / 2).p] + [1.0] * 9999)[0] < 0.05


def test_holm_steps_down_and_keeps_the_order():
    assert stats.holm([0.01, 0.04, 0.03, 0.005, 0.9]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.9])


def alarms(draw, trials, cases):
    """The share of comparisons with any verdict, better or worse, where old and new have one distribution."""
    random = np.random.default_rng(7)
    comparisons = ([stats.paired(*draw(random)) for _ in range(cases)] for _ in range(trials))
    return np.mean([any(v != SAME for v, _ in judge(changes, [1] * cases, 0.05)) for changes in comparisons])


@pytest.mark.parametrize("cases", [1, 10])
def test_false_alarms_on_right_or_wrong_scores_are_no_more_frequent_than_claimed(cases):
    ease = np.random.default_rng(0).beta(0.4, 0.15, 1319)
    assert 0.02 < alarms(lambda random: random.random((2, 1319)) < ease, 2000, cases) <= 0.05


@pytest.mark.slow
@pytest.mark.one_core
@pytest.mark.parametrize(("cases", "trials"), [(1, 2000), (4, 400)])
def test_false_alarms_on_fractional_scores_are_no_more_frequent_than_claimed(cases, trials):
    ease = np.random.default_rng(0).beta(2, 5, 48)
    rate = alarms(lambda random: random.binomial(16, ease, (2, 48)) / 16, trials, cases)
    # The bootstrap spends its whole level, so the simulation's own noise has to be allowed for.
    assert 0.02 < rate <= scipy_stats.binom.ppf(0.975, trials, 0.05) / trials


def test_the_interval_covers_the_true_difference():
    random = np.random.default_rng(3)
    counts = random.multinomial(200, [0.04, 0.01, 0.95], 2000)
    changes = [stats.paired(*flipped(lost, gained, 200, 100)) for lost, gained, _ in counts]
    assert 0.94 < np.mean([change.low <= -0.03 <= change.high for change in changes]) < 0.99
