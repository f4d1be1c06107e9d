import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import Dataset, Subset, TensorDataset

import prunelab
from prunelab.methods.auto import cuts
from prunelab.repair import refitting
from prunelab.targets import latency
from prunelab.training import Journal
from tests.networks import digit_tensors, small_resnet

TRAIN, TEST = digit_tensors()


def same_weights(first, second):
    a, b = first.model.state_dict(), second.model.state_dict()
    return a.keys() == b.keys() and all(a[key].equal(b[key]) for key in a)


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    """Calls `run` with checkpoints, and stops it once it has written that many."""

    def call(run, writes):
        write, left = Journal.write, iter(range(writes - 1))

        def write_and_stop(*arguments):
            write(*arguments)
            if next(left, None) is None:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(Journal, "write", write_and_stop)
            run(checkpoint=tmp_path, checkpoint_every=0)

    return call


def steps_of(run, **settings):
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        return run(**settings), len(steps)


class Noisy(Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, row):
        return TRAIN[0][row] + random.random() + np.random.randn() + torch.rand(()), TRAIN[1][row]


def test_dropout_and_a_datasets_own_random_transforms_go_on_as_they_would_have(stopped, tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(64, 10))

    def run(**settings):
        return prunelab.train(model, Noisy(), test=TEST, steps=12, history=True, **settings)

    stopped(run, 5)
    (resumed, steps), whole = steps_of(run, checkpoint=tmp_path), run()
    assert (steps, same_weights(resumed, whole)) == (7, True)
    assert resumed.to_dict()["history"] == whole.to_dict()["history"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "settings", "writes"),
    [
        ("mlp:32,32", {"keep": "params=600", "steps": 220}, 60),
        ("mlp:32", {"method": "magnitude", "keep": "flops=50%", "steps": 30, "recovery": "tofd"}, 11),
        ("mlp:32", {"method": "magnitude", "max_drop": 20, "steps": 35}, 15),
    ],
    ids=["a fresh network", "tofd", "max-drop"],
)
def test_runs_of_several_kinds_of_phase(stopped, tmp_path, model, settings, writes):
    trained = prunelab.train(model, "digits", epochs=8).artifact

    def run(**more):
        return prunelab.prune(trained, "digits", **settings, **more)

    stopped(run, writes)
    (resumed, steps), whole = steps_of(run, checkpoint=tmp_path), run()
    assert same_weights(resumed, whole)
    assert (resumed.details, resumed.steps) == (whole.details, whole.steps)
    assert 0 < steps < whole.steps


def test_the_control_of_an_untrained_model_goes_on_too(stopped, tmp_path):
    def run(**settings):
        return prunelab.prune("mlp:16", "digits", method="han", keep="weights=30%", steps=30, **settings)

    stopped(run, 41)
    (resumed, steps), whole = steps_of(run, checkpoint=tmp_path), run()
    assert (steps, resumed.original, resumed.details) == (20, whole.original, whole.details)


@pytest.mark.slow
def test_auto_without_steps_neither_surveys_nor_fits_a_layer_again(stopped, tmp_path, monkeypatch):
    model, fits, fit = small_resnet().eval(), [], refitting._fit
    monkeypatch.setattr(refitting, "_fit", lambda *arguments: fits.append(fit(*arguments)))

    def run(**settings):
        return prunelab.prune(model, TRAIN, test=TEST, keep="flops=60%", options={"samples": 64}, **settings)

    whole, layers = run(), len(fits)
    stopped(run, 4)
    monkeypatch.setattr(cuts, "collect_statistics", None)
    assert same_weights(run(checkpoint=tmp_path), whole)
    assert len(fits) == 2 * layers


@pytest.mark.slow
def test_a_latency_budget_keeps_the_times_that_it_measured(stopped, tmp_path, monkeypatch, simulated):
    def run(**settings):
        options = {"latency_options": {"seconds": 0.01}, "options": {"samples": 64, "depth": False}}
        return prunelab.prune("mlp:768,768", "digits", keep="latency=80%", steps=2, **options, **settings)

    first = run(checkpoint=tmp_path)
    monkeypatch.setattr(latency, "interleaved", None)
    assert same_weights(run(checkpoint=tmp_path), first)


def train(**settings):
    return prunelab.train("mlp:8", "digits", **{"steps": 10} | settings)


@pytest.mark.parametrize("change", [{"seed": 1}, {"training": {"lr": 0.1}}, {"train_limit": 50}])
def test_another_run_starts_afresh_and_leaves_the_checkpoint(stopped, tmp_path, capsys, change):
    stopped(train, 4)
    assert steps_of(train, checkpoint=tmp_path, **change)[1] == 10
    assert "starts afresh" in capsys.readouterr().err
    assert steps_of(train, checkpoint=tmp_path)[1] == 6


class Touch:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return self.marker.touch, ()


@pytest.mark.parametrize("damage", ["cut", "code"])
def test_a_damaged_checkpoint_is_named_and_runs_no_code(stopped, tmp_path, capsys, damage):
    stopped(train, 4)
    (file,) = tmp_path.glob("*/*.pt")
    if damage == "cut":
        file.write_bytes(file.read_bytes()[:-50])
    else:
        torch.save({"name": Touch(tmp_path / "ran")}, file)
    assert same_weights(train(checkpoint=tmp_path), train())
    assert file.name in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


def test_other_inputs_or_a_layers_other_setting_are_another_run(tmp_path):
    def steps(rate, shift):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Dropout(rate), nn.Linear(64, 10))
        data = Subset(TensorDataset(TRAIN[0] + shift, TRAIN[1]), range(50))
        return steps_of(partial(prunelab.train, model, data), steps=3, checkpoint=tmp_path)[1]

    assert [steps(0.1, 0), steps(0.1, 0), steps(0.2, 0), steps(0.1, 1)] == [3, 0, 3, 3]


def test_soap_goes_on_in_double_precision(stopped, tmp_path):
    model, data = small_resnet().double(), (TRAIN[0].double(), TRAIN[1])
    run = partial(prunelab.train, model, data, steps=6, training={"optimizer": "soap", "batch_size": 8})
    stopped(run, 3)
    assert same_weights(run(checkpoint=tmp_path), run())
