"""Before a long fine-tuning, `train` tries other rates and other statistics for BatchNorm."""

import math

import pytest
import torch
from scipy.optimize import minimize_scalar
from sklearn.metrics import log_loss
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import prunelab
from prunelab.data import ArrayPreprocessing, Feed, as_data
from prunelab.training import trials
from tests.networks import blobs, fitted

INPUTS, LABELS = blobs((10,), count=500, noise=1.5)
TRAIN, VAL = ((INPUTS[part], LABELS[part]) for part in (slice(300), slice(300, None)))
STEPS = 150


@pytest.fixture(autouse=True)
def short_runs_have_trials(monkeypatch):
    monkeypatch.setattr(trials, "FEWEST_STEPS", 10)


def network():
    return nn.Sequential(nn.BatchNorm1d(10), nn.Linear(10, 4))


def scaled(size):
    """A trained linear model with weights of this size, and two classes' scores swapped."""
    model = fitted(nn.Linear(10, 4), TRAIN)
    for tensor in model.parameters():
        tensor.data = tensor.data[[1, 0, 2, 3]] * size / tensor.data.std()
    return model


def tuned(model, **settings):
    return prunelab.train(model, TRAIN, **{"val": VAL, "test": VAL, "steps": STEPS} | settings)


def used(result):
    return result.artifact.manifest.provenance[-1]["training"]


def steps_of(run):
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        return run(), len(steps)


def test_large_weights_get_a_higher_rate_and_end_better(capsys):
    model = scaled(0.1)
    result, steps = steps_of(lambda: tuned(model))
    assert [each["lr"] for each in result.to_dict()["trials"]] == pytest.approx([0.001, 0.003, 0.009, 0.027])
    assert used(result)["lr"] == pytest.approx(0.027)
    assert "4 trials of 10 steps chose a rate of 0.027 for adamw." in capsys.readouterr().err
    assert result.steps == STEPS < steps < STEPS * 4 / 3
    assert result.measurement.accuracy > tuned(model, autotune=False).measurement.accuracy + 0.05


def test_a_rate_that_wrecks_the_model_is_lowered():
    model = fitted(nn.Linear(10, 4), TRAIN)
    model.weight.data /= 10_000
    train, val = ((10_000 * inputs, labels) for inputs, labels in (TRAIN, VAL))
    assert used(prunelab.train(model, train, val=val, test=val, steps=STEPS))["lr"] < 0.001


def test_statistics_stay_frozen_where_a_batchs_own_mislead():
    model = fitted(network(), TRAIN)
    # A batch of two leaves only the signs of the two samples' difference.
    result = tuned(model, training={"batch_size": 2, "keep_best": False})
    assert used(result)["frozen_statistics"]
    assert result.model[0].running_mean.equal(model[0].running_mean)


def test_statistics_adapt_where_the_stored_ones_are_stale():
    model = fitted(network(), TRAIN)
    model[0].running_var[:7] *= 100
    result = tuned(model)
    assert not used(result)["frozen_statistics"]
    assert {each["frozen_statistics"] for each in result.to_dict()["trials"]} == {False, True}


def test_trials_leave_no_trace_but_their_choice():
    result = tuned(model := scaled(0.1))
    told = tuned(model, training={"lr": used(result)["lr"]})
    assert result.model.weight.equal(told.model.weight)


@pytest.mark.parametrize(
    "settings",
    [{"training": {"lr": 0.01}}, {"autotune": False}, {"steps": STEPS - 1}, {"val": (VAL[0][:49], VAL[1][:49])}],
    ids=["a rate", "turned off", "a short run", "few samples"],
)
def test_there_are_no_trials_with(settings):
    model = scaled(0.1)
    result, steps = steps_of(lambda: tuned(model, **settings))
    assert steps == result.steps
    assert "trials" not in result.to_dict()


def test_a_run_goes_on_after_its_last_whole_trial(tmp_path):
    model, left = scaled(0.1), iter(range(25))

    def stop(*_):
        if next(left, None) is None:
            raise KeyboardInterrupt

    with register_optimizer_step_post_hook(stop), pytest.raises(KeyboardInterrupt):
        tuned(model, checkpoint=tmp_path)
    resumed, steps = steps_of(lambda: tuned(model, checkpoint=tmp_path))
    whole = tuned(model)
    assert steps == STEPS + 20
    assert resumed.model.weight.equal(whole.model.weight)
    assert resumed.to_dict()["trials"] == whole.to_dict()["trials"]


def test_a_trials_loss_is_that_of_the_best_temperature():
    model, feed = scaled(1.0), Feed(as_data(VAL).main, ArrayPreprocessing(), torch.device("cpu"))
    logits = model(VAL[0]).detach().double()
    best = minimize_scalar(lambda scale: log_loss(VAL[1], (scale * logits).softmax(1)), bounds=(0.1, 10))
    assert trials.calibrated_loss(model, feed) == pytest.approx(best.fun, rel=0.01)
    model.weight.data[0, 0] = math.nan
    assert trials.calibrated_loss(model, feed) == math.inf
