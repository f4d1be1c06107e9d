import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from prunelab.report.sections.answer import answers, standings
from prunelab.study.rows import Estimate, SettingResults, by_label, change, level_at, levels
from tests.studies import random_inputs


def setting_of(*arguments, **index):
    (setting,) = SettingResults.all_of(random_inputs(*arguments, **index))
    return setting


def test_intervals_are_scipys_or_the_papers():
    values = [0.3, -1.2, 0.9, 2.0]
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    assert Estimate.of(values, "t").margin == pytest.approx((high - low) / 2)
    assert Estimate.of(values, "normal").margin == pytest.approx(1.96 * np.std(values, ddof=1) / 2)
    assert Estimate.of([3.0], "t") == Estimate(3.0, None, None, 1)


@given(st.floats(0.05, 1))
def test_a_size_is_measured_or_interpolated_and_never_extrapolated(kept):
    setting = setting_of({"a": {0.8: [-1], 0.5: [-2], 0.2: [-8]}})
    level = level_at(setting, "flops", by_label(setting.pruned), kept)
    exact = [size for size in (0.2, 0.5, 0.8) if abs(kept - size) <= 0.01 * max(size, kept)]
    if exact or 0.2 < kept < 0.8:
        (entry,) = level.entries
        expected = np.interp((exact or [kept])[0], [0.2, 0.5, 0.8], [-8, -2, -1])
        assert (entry.interpolated, entry.values(setting, change("accuracy"))) == (
            not exact,
            {0: pytest.approx(expected)},
        )
    else:
        assert (level.entries, level.absent) == ([], ["a"])


def test_a_method_that_overshoots_its_budget_is_not_compared_at_the_budget():
    setting = setting_of({"depth": {0.6: [-2], 0.4: [-4]}, "width": {0.7: [-1.5], 0.5: [-3.5]}})
    found = levels(setting, "flops", setting.pruned)
    assert [level.kept for level in found] == pytest.approx([0.6, 0.5])
    assert [[(each.name, round(each.change.mean, 6)) for each in standings(setting, level)] for level in found] == [
        [("depth", -2), ("width (interpolated)", -2.5)],
        [("depth (interpolated)", -3), ("width", -3.5)],
    ]


def test_weight_methods_are_compared_by_non_zero_parameters_only():
    axes = setting_of({"width": {0.5: [-1]}, "zeros": {0.5: [0]}}, sparse=["zeros"]).axes()
    assert {axis: [row.cell.label for row in rows] for axis, rows in axes.items()} == {
        "flops": ["width"],
        "nonzero_params": ["width", "zeros"],
    }


def test_a_difference_is_clear_when_the_paired_test_says_so():
    best, steady, noisy = [3.0, -3.0, 0.0], [2.5, -3.6, -0.5], [-3.0, 1.0, -4.0]
    assert (
        stats.ttest_rel(best, steady).pvalue
        < 0.05
        < min(stats.ttest_ind(best, steady)[1], stats.ttest_rel(best, noisy)[1])
    )
    (answer,) = answers(setting_of({"noisy": {0.5: noisy}, "best": {0.5: best}, "steady": {0.5: steady}}))
    assert answer.startswith("net on data: best at budget 0 has 50.0% fewer FLOPs")
    assert answer.endswith("is clearly ahead of steady, and shows no clear difference from noisy.")
    assert "clear" not in answers(setting_of({"best": {0.5: [0]}, "other": {0.5: [-9]}}))[0]


def test_the_answer_is_the_smallest_within_the_tolerance_of_the_better_unpruned_model():
    curves = {"a": {0.7: [1.5], 0.4: [-0.5], 0.2: [-3]}}
    assert "a at budget 1" in answers(setting_of(curves))[0]
    assert "a at budget 2" in answers(setting_of(curves, tolerance=4))[0]
    (answer,) = answers(setting_of(curves | {"control": {1: [2]}}))
    assert (
        "a at budget 0 has 30.0% fewer FLOPs, and -0.50 points of accuracy against the unpruned model given" in answer
    )
