from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from prunelab.methods.search.frontier import SAME_PLACE, Swept, chosen
from prunelab.methods.search.rounds import Trial


def points_at(*places, margin=0.0):
    return [Trial(None, None, time, drop, margin) for time, drop in places]


def places_of(points):
    return [(each.size, each.drop) for each in points]


@given(st.lists(st.tuples(st.floats(0.01, 1), st.floats(-2, 30)), min_size=1, max_size=12), st.integers(1, 8))
def test_no_chosen_point_is_beaten_by_a_clearly_faster_one(places, count):
    found = places_of(chosen(points_at(*places), count))
    assert 1 <= len(found) <= count
    assert all(slower[0] > SAME_PLACE * faster[0] for slower, faster in pairwise(found))
    assert not any(SAME_PLACE * time < own[0] and drop <= own[1] for own in found for time, drop in places)


def test_the_ends_stay_and_the_most_crowded_point_goes():
    places = [(0.8, 0), (0.4, 1), (0.36, 2), (0.3, 3), (0.1, 9)]
    assert places_of(chosen(points_at(*places), 4)) == [(0.8, 0), (0.4, 1), (0.3, 3), (0.1, 9)]


def test_a_point_that_is_behind_only_by_chance_fills_a_gap():
    places = [(0.8, 5), (0.4, 1.2), (0.1, 1)]
    assert places_of(chosen(points_at(*places), 3)) == [(0.1, 1)]
    assert places_of(chosen(points_at(*places, margin=1), 3)) == [(0.4, 1.2), (0.1, 1)]


def test_the_fastest_within_each_drop_outlast_the_ends():
    places = [(0.8, 0), (0.4, 0.9), (0.35, 2), (0.3, 2.9), (0.1, 9)]
    assert places_of(chosen(points_at(*places), 2, drops=(1, 3))) == [(0.4, 0.9), (0.3, 2.9)]


def test_no_point_is_behind_a_baseline_even_by_chance():
    slower, baseline, faster = points = points_at((0.4, 1.2), (0.3, 1), (0.1, 5), margin=1)
    assert chosen(points, 3) == [slower, baseline, faster]
    assert chosen(points, 3, [baseline]) == [baseline, faster]


def test_a_baseline_fills_no_gap():
    baseline, faster = points = points_at((0.5, 0), (0.3, 0), margin=1)
    assert chosen(points, 2, [baseline]) == [faster]


def test_points_that_the_last_timing_puts_at_one_place_or_behind_a_baseline_go():
    original, baseline, *points = points_at((1, 0), (0.5, 0.5), (0.4, 1), (0.2, 2), (0.15, 3))
    swept = Swept(points, {"original": original, "int8": baseline}, "accuracy", (1, 3))
    sizes = dict(zip([original, baseline, *points], [1, 0.42, 0.45, 0.18, 0.175], strict=True))
    assert swept.without_repeats(sizes) == [points[1]]
