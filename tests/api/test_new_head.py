import pytest
import timm
import torch
from sklearn.linear_model import LogisticRegression

import prunelab
from prunelab.api.train import STRENGTH

MODEL = "timm:test_resnet"


@pytest.fixture(autouse=True)
def nothing_is_downloaded(monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained=False, **sizes: create(name, **sizes))


def colours(classes, seed=0):
    labels = torch.arange(60) % classes
    noise = torch.randn(60, 3, 32, 32, generator=torch.Generator().manual_seed(seed))
    return noise + 2 * torch.eye(3)[labels][:, :, None, None], labels


def opened(data):
    return prunelab.load_model(MODEL, data, new_head=True)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_new_head_is_a_logistic_regression_before_the_first_step(classes):
    inputs, labels = data = colours(classes)
    result = prunelab.train(opened(data), data, val=colours(classes, 1), test=colours(classes, 2), steps=0)
    with torch.no_grad():
        features = result.model.forward_head(result.model.forward_features(inputs), pre_logits=True).double()
        ours = result.model(inputs).softmax(1)
    features = (features - features.mean(0)) / features.var(0).sum().sqrt()
    theirs = LogisticRegression(C=STRENGTH).fit(features, labels).predict_proba(features)
    assert torch.allclose(ours.double(), torch.from_numpy(theirs), atol=5e-3)
    assert result.measurement.accuracy == 1


def test_a_head_that_has_been_trained_since_is_kept():
    artifact = opened(data := colours(3))
    with torch.no_grad():
        artifact.model.fc.bias += 1
    result = prunelab.train(artifact, data, test=colours(3, 1), steps=0)
    assert torch.equal(result.model.fc.weight, artifact.model.fc.weight)


@pytest.mark.parametrize(("training", "stay"), [({}, True), ({"lr": 1e-3}, False)])
def test_a_short_run_keeps_the_statistics_that_the_head_was_fitted_to(training, stay):
    artifact = opened(data := colours(3))
    tuned = prunelab.train(artifact, data, test=colours(3, 1), steps=3, training=training | {"keep_best": False}).model
    assert tuned.bn1.running_mean.equal(artifact.model.bn1.running_mean) == stay
    assert not tuned.bn1.weight.equal(artifact.model.bn1.weight)


def test_the_rate_follows_the_size_of_the_weights(monkeypatch):
    create = timm.create_model

    def of_size(size):
        model = create("test_resnet", num_classes=3)
        for weight in model.parameters():
            weight.data = size * weight.data.sign() if weight.ndim > 1 else weight.data
        return model

    def used(size, **settings):
        monkeypatch.setattr(timm, "create_model", lambda *_, **__: of_size(size))
        result = prunelab.train(MODEL, colours(3), test=colours(3, 1), steps=1, **settings)
        return result.artifact.manifest.provenance[-1]["training"]

    small, large, fixed = used(0.1), used(0.4), used(0.4, autotune=False)
    assert large["lr"] == pytest.approx(4 * small["lr"], rel=0.1)
    assert (large["optimizer"], large["batch_size"], large["schedule"]) == ("adamw", 32, "onecycle")
    assert (fixed["lr"], fixed["batch_size"], fixed["schedule"]) == (3e-4, 64, "cosine")
