"""Training returns nothing worse than what it passed through, in the model's own type."""

import pytest
import timm
import torch
from torch import nn

import prunelab
from prunelab.training.keep_best import KeepBest, Score
from tests.networks import blobs, fitted, small_resnet

TRAIN, VAL = (
    (x[part], y[part]) for x, y in [blobs((10,), count=500, noise=2.5)] for part in (slice(300), slice(300, None))
)
IMAGES = blobs((1, 8, 8), classes=10)


def mlp():
    return nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 4))


def accuracy(model, data):
    return float((model(data[0]).argmax(1) == data[1]).float().mean())


def trained(model, **training):
    settings = {"lr": 0.3, "schedule": "constant"} | training
    return prunelab.train(model, TRAIN, val=VAL, test=VAL, epochs=12, history=True, training=settings)


def test_the_best_epoch_is_returned_unless_the_last_is_asked_for(capsys):
    best, last = trained(model := mlp()), trained(model, keep_best=False)
    history = [each["val_accuracy"] for each in last.to_dict()["history"]]
    assert best.to_dict()["history"] == last.to_dict()["history"]
    assert accuracy(last.model, VAL) == pytest.approx(history[-1])
    assert history[-1] < accuracy(best.model, VAL) == pytest.approx(max(history))
    assert "were the best, and are kept" in capsys.readouterr().err


@pytest.mark.parametrize(("margin", "kept"), [(0.01, 1), (0.03, 2)])
def test_earlier_weights_have_to_win_by_the_margin(margin, kept):
    model, scores = nn.Linear(1, 1), iter([0.5, 0.9, 0.88])
    keeper = KeepBest(model, lambda _: Score(*[next(scores)] * 2), steps=2, restores=True)
    for step in range(2):
        keeper.before_step(step)
        model.weight.data.fill_(step + 1)
        keeper.after_step(step)
        keeper.after_epoch(step)
    keeper.finish(margin=margin)
    assert model.weight.item() == kept


@pytest.mark.parametrize("keep_best", [True, False])
def test_a_fall_is_flagged_and_by_default_undone(keep_best, capsys):
    result = trained(model := fitted(mlp(), TRAIN), lr=30, optimizer="sgd", clip=1, keep_best=keep_best)
    assert result.model(VAL[0]).equal(model(VAL[0])) == keep_best
    assert ("Warning: The steps did not help" if keep_best else "Warning: Training made") in capsys.readouterr().err


@pytest.mark.parametrize(
    ("method", "recovery"), [("auto", None), ("thinet", "labels"), ("thinet", "distill"), ("thinet", "tofd")]
)
def test_steps_that_wreck_a_pruned_model_are_undone(method, recovery):
    model, request = fitted(mlp(), TRAIN), {"method": method, "recovery": recovery, "keep": "params=70%", "val": VAL}
    wrecking = {"lr": 30, "optimizer": "sgd", "clip": 1}
    results = (prunelab.prune(model, TRAIN, steps=steps, training=wrecking, **request) for steps in (0, 20))
    assert torch.equal(*(each.model(VAL[0]) for each in results))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_model_trains_as_its_float32_copy_does(dtype):
    half, inputs = fitted(mlp(), TRAIN, steps=10).to(dtype), TRAIN[0].to(dtype)
    request = {"steps": 20, "training": {"keep_best": False}}
    ours = prunelab.train(half, (inputs, TRAIN[1]), **request).model
    theirs = prunelab.train(half.float(), (inputs.float(), TRAIN[1]), **request).model.to(dtype)
    assert all(a.dtype == dtype and a.equal(b) for a, b in zip(ours.parameters(), theirs.parameters(), strict=True))


@pytest.fixture(scope="module")
def half_resnet():
    torch.manual_seed(0)
    return fitted(small_resnet(blocks=3), IMAGES).half()


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"method": "auto"},
        {"method": "auto", "precision": "int8"},
        {"method": "magnitude", "recovery": "tofd"},
        {"method": "dais"},
        {"method": "admm-joint"},
        {"method": "consensus", "recovery": "distill"},
        {"method": "percentile", "keep": "weights=70%"},
    ],
    ids=lambda settings: " ".join(settings.values()),
)
def test_a_half_model_is_pruned_with_steps(half_resnet, settings, simulated):
    request = {"keep": "params=75%", "steps": 20, "training": {"keep_best": False}} | settings
    result = prunelab.prune(half_resnet, (IMAGES[0].half(), IMAGES[1]), **request)
    assert result.pruned.accuracy > 0.8
    assert {each.dtype for each in result.model.state_dict().values()} == {torch.float16, torch.int64}


@pytest.mark.parametrize(
    ("training", "expected"),
    [({}, ("adamw", 3e-4)), ({"lr": 0.003}, ("sgd", 0.003)), ({"optimizer": "sgd"}, ("sgd", 0.01))],
)
def test_published_weights_get_a_gentle_optimiser_and_their_new_head_is_said(training, expected, monkeypatch, capsys):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained=False, **sizes: create(name, **sizes))
    data = blobs((3, 32, 32), count=40)
    result = prunelab.train("timm:test_resnet", data, steps=1, training=training, autotune=False)
    recipe = result.artifact.manifest.provenance[-1]["training"]
    assert (recipe["optimizer"], recipe["lr"]) == expected
    assert "its head is replaced by one for these 4" in capsys.readouterr().err
