import math
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prunelab.methods.search.bracket import Bracket, Outcome, halving, interpolating, search


@given(st.integers(1, 10**6), st.floats(0, 1, exclude_max=True))
def test_halving_finds_the_boundary_in_logarithmic_time(size, share):
    boundary, tried = int(share * size), []

    def attempt(each):
        tried.append(each)
        return Outcome(each, each <= boundary, each)

    assert search(attempt, halving, Bracket(Outcome(0, True, 0), Outcome(size, False))).result == boundary
    assert len(tried) <= math.ceil(math.log2(size))


@pytest.mark.parametrize("measure", [lambda x: x, lambda x: 0.3 + 0.7 * x, lambda x: x**2, lambda x: x**0.5])
@pytest.mark.parametrize("ceiling", [0.4, 0.6, 0.9])
def test_interpolating_lands_just_under_a_ceiling_whatever_the_proxy_misses(measure, ceiling):
    def attempt(size):
        return Outcome(size, measure(size) <= ceiling, size, measure(size))

    start = Bracket(Outcome(0, True), Outcome(1, False, measured=1))
    found = search(attempt, partial(interpolating, ceiling=ceiling, near=0.95), start)
    assert 0.9 * ceiling <= measure(found.result) <= ceiling
