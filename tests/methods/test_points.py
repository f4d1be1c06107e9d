from hypothesis import given
from hypothesis import strategies as st

from prunelab.methods.search.frontier import SAME_TIME, chosen
from prunelab.methods.search.rounds import Trial


def points_at(*places, margin=0.0):
    return [Trial(None, 0, time, drop, margin) for time, drop in places]


def places_of(points):
    return [(each.size, each.drop) for each in points]


@given(st.lists(st.tuples(st.floats(0.01, 1), st.floats(-2, 30)), min_size=1, max_size=12), st.integers(1, 8))
def test_no_chosen_point_is_beaten_by_a_clearly_faster_one(places, count):
    found = places_of(chosen(points_at(*places), count))
    assert 1 <= len(found) <= count
    assert found == sorted(found, reverse=True)
    assert not any(SAME_TIME * time < own[0] and drop <= own[1] for own in found for time, drop in places)


def test_the_ends_stay_and_the_most_crowded_point_goes():
    places = [(0.8, 0), (0.4, 1), (0.36, 2), (0.3, 3), (0.1, 9)]
    assert places_of(chosen(points_at(*places), 4)) == [(0.8, 0), (0.4, 1), (0.3, 3), (0.1, 9)]


def test_a_point_that_is_behind_only_by_chance_fills_a_gap():
    places = [(0.8, 5), (0.4, 1.2), (0.1, 1)]
    assert places_of(chosen(points_at(*places), 3)) == [(0.1, 1)]
    assert places_of(chosen(points_at(*places, margin=1), 3)) == [(0.4, 1.2), (0.1, 1)]
