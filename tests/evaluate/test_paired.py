"""The intervals against published formulas and scipy. Their coverage is in tests/test_coverage.py."""

import numpy as np
import pytest
from scipy import optimize, stats

from workbench.evaluate.paired import auc_z, paired, share_interval


def marks(helped, hurt, count):
    number = np.arange(count)
    return 1.0 * (number >= count - hurt), 1.0 * (number < helped)


def tango(helped, hurt, count, z):
    """Tango (1998), with the constrained estimate in closed form."""

    def statistic(gain):
        b = -helped - hurt + (2 * count - helped + hurt) * gain
        lost = (np.sqrt(b**2 + 8 * count * hurt * gain * (1 - gain)) - b) / (4 * count)
        return (helped - hurt - count * gain) / np.sqrt(count * (2 * lost + gain * (1 - gain)))

    seen = (helped - hurt) / count
    return (
        optimize.brentq(lambda gain: statistic(gain) - z, -0.999, seen - 1e-6),
        optimize.brentq(lambda gain: statistic(gain) + z, seen + 1e-6, 0.999),
    )


@pytest.mark.parametrize("counts", [(1, 7, 21), (0, 0, 20), (5, 0, 100), (9, 11, 20), (90, 40, 817)])
@pytest.mark.parametrize("metric", ["mc1", "my own"])
def test_marks_get_tangos_interval_whatever_they_are_called(counts, metric):
    z = stats.norm.isf(0.025) * np.sqrt(counts[2] / (counts[2] - 1))
    assert paired(*marks(*counts), metric).interval == pytest.approx(tango(*counts, z), abs=1e-6)


def test_a_share_gets_wilsons_interval_and_a_poisson_bound_at_the_edge():
    wilson = stats.binomtest(7, 20).proportion_ci(method="wilson")
    assert share_interval(np.arange(20) < 7) == pytest.approx(tuple(wilson))
    assert share_interval(np.zeros(20)) == pytest.approx((0, 0.16113), abs=1e-5)
    assert share_interval(np.arange(20) < 1)[0] == pytest.approx(-np.log(0.95) / 20)
    assert np.isnan(share_interval([])).all()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([0, 0, 0], [1, 1, 1]),
        ([0, 0, 0], [1, 1, 0.5]),
        ([0.01, 0.02, 0.01], [0.99, 0.98, 0.98]),
        ([0, 0, 0], [100, 100, 100]),
        ([3, 8, 20], [4, 9, 21]),
        ([3, 8, 20], [3, 8, 20]),
        ([5, 5, 5], [5, 5, 5]),
        ([0.3, 0.3, 0.3], [0.3, 0.3, 0.3]),
        ([0], [1]),
    ],
)
def test_three_items_that_agree_prove_nothing(before, after):
    found = paired(before, after, "score")
    assert found.low < 0 < found.high
    assert found.low <= found.gain <= found.high


def test_five_marks_that_agree_are_clear():
    assert paired(*marks(5, 0, 5), "mc1").clear


def test_one_large_group_of_independent_items_costs_little_width():
    before, after = np.random.default_rng(0).random((2, 800)) < 0.5
    grouped, plain = (paired(before, after, "mc1", each) for each in (np.arange(800).clip(49), None))
    assert grouped.high - grouped.low < 1.5 * (plain.high - plain.low)


def test_a_gain_in_a_share_stays_in_range():
    found = paired(*marks(31, 0, 32), "mc1")
    assert 0.7 < found.low < found.gain < found.high < 1
    assert paired([0.1, 0.5], [0.5, 0.2], "mc2").interval == (-1, 1)


@pytest.mark.parametrize("scale", [1, 50])
def test_small_steady_changes_keep_students_power(scale):
    rng = np.random.default_rng(0)
    before = scale * rng.uniform(0.1, 0.8, 30)
    after = before + scale * rng.normal(0.02, 0.02, 30)
    found = paired(before, after, "mc2")
    assert found.clear
    assert found.interval == pytest.approx(tuple(stats.ttest_rel(after, before).confidence_interval()))


def test_fractions_that_jump_lose_no_width_to_student():
    before, after = np.random.default_rng(0).random((2, 200))
    student = stats.ttest_rel(after, before).confidence_interval()
    assert paired(before, after, "mc2").interval == pytest.approx(tuple(student), abs=0.003)


def test_probabilities_at_the_ends_may_flip_though_none_did():
    before = np.tile([0.001, 0.999], 10)
    assert paired(before, before + np.random.default_rng(0).normal(0, 1e-4, 20), "mc2").high > 0.1


def test_copies_in_a_group_count_once():
    before, after = marks(6, 2, 20)
    groups = np.repeat([f"subject {number}" for number in range(20)], 6)
    copied = paired(before.repeat(6), after.repeat(6), "mc1", groups)
    assert copied.interval == pytest.approx(paired(before, after, "mc1").interval)
    assert share_interval(after.repeat(6), groups) == pytest.approx(share_interval(after))
    scores = np.random.default_rng(0).normal(size=20) + after
    assert auc_z(scores.repeat(6), after.repeat(6), groups) == pytest.approx(auc_z(scores, after), rel=0.06)


def test_the_auc_test_is_mann_and_whitneys_on_independent_items():
    labels = np.arange(40) < 12
    scores = (np.random.default_rng(0).normal(size=(3, 40)) + labels).round(1)
    test = stats.mannwhitneyu(scores[:, labels], scores[:, ~labels], axis=1, alternative="greater")
    assert stats.norm.sf(auc_z(scores, labels)) == pytest.approx(test.pvalue)
    assert auc_z(np.ones(40), labels) == 0


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="between 0 and 1"):
        share_interval([0, 2])
    with pytest.raises(ValueError, match="1 groups for 2 items"):
        paired([0, 1], [1, 1], "mc1", ["a"])


def test_a_comparison_draws_its_interval():
    found = paired(*marks(9, 1, 20), "mc1")
    [point] = found.figure().data
    drawn = point.x[0] - point.error_x.arrayminus[0], point.x[0] + point.error_x.array[0]
    assert drawn == pytest.approx((100 * found.low, 100 * found.high))
