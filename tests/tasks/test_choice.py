"""What makes a model a classifier, and which figure decides `max_drop`."""

from functools import cache

import pytest
import timm
import torch
from sklearn.metrics import jaccard_score
from torch import nn
from torch.nn import functional as F
from torchvision import models

import prunelab
from prunelab import PrunelabError
from prunelab.libraries.registry import usual_task
from tests.any_models import UNet, encoder, reviews, smooth_images, tokenizer
from tests.networks import blobs, fitted

INPUTS, CLASSES = ROWS = blobs((10,))
IMAGES = smooth_images(120, 8, 8)
MASKS = (2.999 * IMAGES[:, 0]).long()


def mlp(outputs=4, *last):
    return nn.Sequential(nn.Linear(10, 48), nn.ReLU(), nn.Linear(48, outputs), *last)


@pytest.mark.parametrize(
    ("make", "data", "task"),
    [
        (mlp, INPUTS, "match"),
        (mlp, (INPUTS, INPUTS[:, :4]), "match"),
        (mlp, ROWS, "classify"),
        (lambda: mlp(1, nn.Sigmoid()), INPUTS, "match"),
        (lambda: mlp(1, nn.Sigmoid()), (INPUTS, CLASSES % 2), "classify"),
        (lambda: UNet(width=4), IMAGES, "match"),
        (lambda: UNet(width=4), (IMAGES, MASKS), "classify"),
        (lambda: UNet(1, width=4), (IMAGES, MASKS), "match"),
    ],
)
def test_labels_make_a_classifier_and_the_shape_does_not(make, data, task):
    assert prunelab.inspect(make(), data)["task"] == task


def test_a_librarys_classifier_is_one_for_as_long_as_it_has_its_head():
    outputs = {"output": torch.ones(2, 512)}
    with torch.device("meta"):
        whole = [timm.create_model("resnet10t"), models.resnet18(), models.squeezenet1_1()]
        headless = [timm.create_model("resnet10t", num_classes=0), models.resnet18()]
    headless[1].fc = nn.Identity()
    assert [usual_task(each, outputs).name for each in whole + headless] == 3 * ["classify"] + 2 * ["match"]


def test_a_built_in_model_is_a_classifier_without_labels():
    artifact = prunelab.load_model("mlp:8", ROWS)
    assert prunelab.inspect(artifact, INPUTS)["task"] == prunelab.inspect(artifact)["task"] == "classify"


def test_a_labelled_test_set_makes_a_classifier():
    assert prunelab.prune(fitted(mlp(), ROWS), INPUTS, test=ROWS, keep="params=50%").pruned.accuracy > 0.9


@pytest.mark.parametrize("task", ["classify", None])
def test_an_artifact_keeps_its_task_and_only_a_classifier_has_an_accuracy(task, tmp_path):
    model = fitted(mlp(), ROWS)
    result = prunelab.prune(model, INPUTS, keep="params=50%", task=task)
    loaded = prunelab.load(result.save(tmp_path / "a"), base=mlp())
    assert result.task == prunelab.inspect(loaded, INPUTS)["task"] == (task or "match")
    comparison = prunelab.evaluate(loaded, INPUTS, against=model)
    assert [each.pruned.accuracy is None for each in (result, comparison)] == [task is None] * 2


def test_one_label_for_each_input_that_is_no_class_is_refused():
    with pytest.raises(PrunelabError, match="one whole number from 0"):
        prunelab.prune(mlp(), (INPUTS, CLASSES - 1), keep="params=50%")


@cache
def regression():
    torch.manual_seed(0)
    inputs = torch.randn(500, 10)
    targets = inputs[:, :4].abs() + 0.3 * torch.randn(500, 4)
    return fitted(mlp(), (inputs, targets), loss=F.mse_loss), inputs, targets


def relative_error(model, inputs, targets):
    return ((model(inputs) - targets).square().mean(0) / targets.var(0)).mean().sqrt().item()


@pytest.mark.slow
def test_a_regressions_targets_decide_max_drop():
    model, *data = regression()
    data = tuple(data)
    result = prunelab.prune(model, data, val=data, test=data, max_drop=3)
    before, after = (relative_error(each, *data) for each in (model, result.model))
    assert result.details["max_drop"]["of"] == "relative_error"
    assert result.pruned.figures["relative_error"] == pytest.approx(after, rel=1e-4)
    assert (after <= before + 0.03, result.flops_reduction_pct > 10) == (True, True)


@pytest.mark.slow
def test_targets_in_other_units_do_not_decide():
    model, inputs, targets = regression()
    assert prunelab.prune(model, (inputs, 100 * targets), max_drop=3).details["max_drop"]["of"] == "fidelity"


def test_unknown_targets_are_left_out_and_whole_numbers_can_be_targets():
    model, inputs, targets = regression()
    holes = targets.masked_fill(torch.arange(500)[:, None] < 100, torch.nan)
    found = prunelab.evaluate(model, (inputs, holes)).figures["relative_error"]
    assert found == pytest.approx(relative_error(model, inputs[100:], targets[100:]), rel=1e-4)
    found = prunelab.evaluate(rater := mlp(1), ROWS, task="match").figures["relative_error"]
    assert found == pytest.approx(relative_error(rater, INPUTS, CLASSES[:, None].float()), rel=1e-4)


@pytest.mark.parametrize(("last", "threshold"), [(nn.Identity(), 0), (nn.Sigmoid(), 0.5)])
def test_a_binary_mask_has_a_mean_iou(last, threshold):
    model, labels = nn.Sequential(nn.Conv2d(1, 1, 1), last), (IMAGES > 0.6).float()
    nn.init.constant_(model[0].weight, 10)
    nn.init.constant_(model[0].bias, -5)
    expected = jaccard_score(labels.ravel(), (model(IMAGES) > threshold).ravel(), average="macro")
    assert prunelab.evaluate(model, (IMAGES, labels)).figures == {"mean_iou": pytest.approx(expected)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("outputs", "task", "metric"), [(3, None, "accuracy"), (3, "match", "accuracy"), (1, None, "mean_iou")]
)
def test_masks_decide_max_drop(outputs, task, metric):
    data = IMAGES, MASKS if outputs > 1 else (IMAGES > 0.6).float()
    loss = F.cross_entropy if outputs > 1 else F.binary_cross_entropy_with_logits
    model = fitted(UNet(outputs, width=4), data, loss=loss)
    result = prunelab.prune(model, data, val=data, test=data, max_drop=2, task=task, round_to=1)
    before, after = ((each.to_dict() | each.figures)[metric] for each in (result.original, result.pruned))
    assert (result.details["max_drop"]["of"], before - after <= 0.02) == (metric, True)
    assert result.flops_reduction_pct > 0


@pytest.mark.slow
def test_similarity_scores_decide_max_drop():
    model, words = encoder("BertModel", num_hidden_layers=1), tokenizer()
    texts = reviews(120)[0]
    pairs = list(zip(texts[:60], texts[60:], strict=True))
    with torch.no_grad():
        vectors = torch.cat([model(**words(text, return_tensors="pt"))[0].mean(1) for text in texts])
    data = pairs, torch.cosine_similarity(vectors[:60], vectors[60:]).tolist()
    request = {"method": "magnitude", "max_drop": 5, "preprocessing": words}
    result = prunelab.prune(model, data, val=data, test=data, **request)
    assert result.details["max_drop"]["of"] == "spearman"
    assert result.original.figures["spearman"] - result.pruned.figures["spearman"] <= 0.05
