import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from prunelab.training import Journal, Turn, allowance, label_loss, loop
from prunelab.training.allowance import Clock, Nominal, Price
from tests.networks import noise_data
from tests.training.test_loop import trainer

DATA = noise_data((6,), count=4000)


def given(allowance):
    return replace(trainer(DATA, 0), allowance=allowance)


def spend(own, step=1.0, loss=label_loss, model=None):
    """Train with all that is left, at so many nominal seconds a step."""
    model = model or nn.Linear(6, 4)
    steps = own.steps_for(model, loss, Turn(own.feed, own.settings), Price(step, steps_per_epoch=100))
    own.fit(model, steps, loss)
    return steps


@pytest.fixture
def clock(monkeypatch):
    """A time that passes only when a test says so, and by a second in each call of its `loss`."""
    own = SimpleNamespace(now=0.0)

    def loss(*arguments):
        own.now += 1
        return label_loss(*arguments)

    own.loss, own.monotonic = loss, lambda: own.now
    for module in (allowance, loop):
        monkeypatch.setattr(module, "time", own)
    return own


@pytest.mark.parametrize("make", [lambda: trainer(DATA, 200), lambda: given(Nominal(200))], ids=["count", "default"])
def test_parts_are_of_what_is_left_and_count_to_the_whole(make):
    whole = make()
    assert not whole.part(0).trains
    assert spend(whole.part(0.5).part(0.5)) == 50
    assert (whole.spent, whole.share_left) == (50, 0.75)
    assert spend(whole.part(0.5)) == 75
    assert spend(whole) == 75
    assert (whole.spent, whole.share_left, whole.trains) == (200, 0, False)


def test_by_default_a_cheaper_step_is_taken_more_often_but_not_too_often_nor_too_seldom():
    def steps(step):
        return Nominal(120).spend(Price(step, steps_per_epoch=100), None, Journal())

    assert [steps(step) for step in (10, 1, 0.25, 0.001)] == [0, 120, 480, allowance.MOST_PASSES * 100]


def test_only_the_default_is_stretched(clock):
    trainers = [trainer(DATA, 50), given(Nominal(50)), given(Clock(0, 54))]
    for each in trainers:
        each.stretch(2)
    assert [spend(each, loss=clock.loss) for each in reversed(trainers)] == [50, 100, 50]


@pytest.mark.parametrize("nominal", [0.2, 1, 30])
def test_a_clock_is_used_up_whatever_the_formula_says(clock, nominal):
    whole = given(Clock(0, 400))
    clock.now = 100
    assert whole.share_left == 0.75
    spend(whole.part(1 / 3), nominal, clock.loss)
    assert 199 <= clock.now <= 200
    spend(whole, nominal, clock.loss)
    assert 399 <= clock.now <= 400


def test_measuring_the_pace_leaves_no_trace(clock):
    timed = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Dropout())
    counted = copy.deepcopy(timed)
    torch.manual_seed(1)
    steps = spend(given(Clock(0, 60)), loss=clock.loss, model=timed)
    torch.manual_seed(1)
    spend(trainer(DATA, steps), model=counted)
    torch.testing.assert_close(timed.state_dict(), counted.state_dict(), atol=0, rtol=0)


def test_a_resumed_run_reads_the_clock_as_it_did(clock, tmp_path):
    def run():
        whole = replace(given(Clock(0, 100)), journal=Journal(tmp_path))
        return whole.share_left, spend(whole, loss=clock.loss)

    clock.now = 20
    first = run()
    clock.now = 70
    assert run() == first == (0.8, 76)
