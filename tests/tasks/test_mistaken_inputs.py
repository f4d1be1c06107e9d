"""Batches, labels and outputs that could pass for something else."""

from collections import UserDict

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import prunelab
from prunelab import PrunelabError
from prunelab.data import Batch
from prunelab.data.batch_stores import one_size
from tests.any_models import TwoByTwo, encoder, reviews, smooth_images, token_batch, tokenizer
from tests.networks import Net, fitted

CUT = {"method": "magnitude", "keep": "params=80%"}
A, B = torch.randn(2, 120, 3, generator=torch.Generator().manual_seed(0))
TOKENS, CLASSES = token_batch(40, 10), torch.arange(40) % 2


def mlp(outputs, *more):
    return nn.Sequential(nn.Linear(3, 16), *more, nn.ReLU(), nn.Linear(16, outputs)).eval()


def bert(**settings):
    return encoder("BertForSequenceClassification", num_hidden_layers=1, **settings)


@pytest.mark.parametrize("task", [None, "match"])
def test_a_regression_head_has_an_error_and_no_accuracy(task):
    model, ratings = bert(num_labels=1), 1 + 4 * CLASSES
    found = prunelab.evaluate(model, TOKENS | {"labels": ratings}, task=task)
    assert found.accuracy is None
    expected = (model(**TOKENS).logits[:, 0] - ratings).square().mean()
    relative = (expected / ratings.float().var()).sqrt()
    assert found.figures == pytest.approx({"squared_error": expected.item(), "relative_error": relative.item()}, 1e-4)


def test_several_labels_get_no_softmax(tmp_path):
    bert(num_labels=3, problem_type="multi_label_classification").save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    opened = prunelab.load_model(f"hf:{tmp_path}")
    assert prunelab.evaluate(opened, reviews(20)[0], against=opened).pruned.accuracy is None
    with pytest.raises(PrunelabError, match="gives several labels"):
        list(prunelab.predict(opened, ("good", "bad")))


def test_a_collate_function_that_sorts_keeps_its_labels():
    def collate(rows):
        rows = sorted(rows, key=lambda row: -len(row[0]))
        return pad_sequence([ids for ids, _ in rows], batch_first=True), torch.tensor([label for _, label in rows])

    # Token 1 stands for class 0, and token 2 for class 1.
    model = Net(lambda m, x: m.table(x).sum(1), table=nn.Embedding.from_pretrained(torch.eye(3)[:, 1:]))
    rows = [(torch.full((3 + number * 7 % 11,), 1 + number % 2), number % 2) for number in range(100)]
    assert prunelab.evaluate(model, DataLoader(rows, 16, shuffle=True, collate_fn=collate)).accuracy == 1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TensorDataset(*TOKENS.values(), CLASSES), "place of the labels is a padding mask"),
        ({"input_ids": TOKENS["input_ids"], "mask": TOKENS["attention_mask"]}, "would ignore mask"),
        ({"label": CLASSES} | TOKENS, "would ignore label"),
        (TOKENS | {"text": ["private"] * 40}, "would ignore text"),
        ([TOKENS, {"input_ids": TOKENS["input_ids"]}], "differ in more than their sizes"),
    ],
)
def test_what_a_model_would_silently_pass_over_is_refused(data, message):
    with pytest.raises(PrunelabError, match=message):
        prunelab.prune(bert(), data, **CUT)


def test_targets_among_the_arguments_are_refused():
    with pytest.raises(PrunelabError, match="return its loss"):
        prunelab.inspect(
            encoder("ElectraForQuestionAnswering"), TOKENS | {"start_positions": CLASSES, "end_positions": CLASSES}
        )


@pytest.mark.parametrize("test", [A, ((A, B),)])
def test_test_data_that_does_not_fit_is_refused_before_the_work(test):
    with pytest.raises(PrunelabError, match="the test data"):
        prunelab.prune(TwoByTwo(), ((A, B[:, :2]),), test=test, **CUT)


def test_labels_that_are_no_classes_never_become_agreement():
    labels = torch.arange(120) % 2
    with pytest.raises(PrunelabError, match="labels of the test data"):
        prunelab.prune(mlp(2), (A, labels), test=(A, 2 * labels - 1), **CUT)
    with pytest.raises(PrunelabError, match="120 inputs and 7 labels"):
        prunelab.evaluate(mlp(2), [A, labels[:7]])


def test_another_loader_of_the_same_length_is_measured_afresh():
    def loader(scale):
        return DataLoader(list(zip(scale * A, scale * B[:, :1], strict=True)), 16)

    once = prunelab.prune(mlp(1), loader(1), test=loader(1), **CUT)
    twice = prunelab.prune(once.artifact, loader(1), test=loader(10), **CUT)
    expected = (once.model(10 * A) - 10 * B[:, :1]).square().mean()
    assert twice.original.figures["squared_error"] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize(("channels", "stride"), [(1, 2), (4, 1)])
def test_a_signals_classes_are_its_last_layers_channels(channels, stride):
    model = nn.Sequential(nn.Conv1d(channels, 8, stride, stride), nn.ReLU(), nn.Conv1d(8, 4, 1))
    signals = torch.randn(20, channels, 20)
    assert prunelab.evaluate(model, (signals, model(signals).argmax(1)), task="classify").accuracy == 1


def test_a_figure_is_that_of_all_batches_or_of_none():
    model, images = nn.Conv2d(1, 1, 1), smooth_images(20)
    labels = images.clone()
    labels[0, 0, 0, 0] = 1.5
    found = prunelab.evaluate(model, list(zip(images.split(10), labels.split(10), strict=True)))
    assert list(found.figures) == ["squared_error", "relative_error"]
    assert found.figures["squared_error"] == pytest.approx((model(images) - labels).square().mean().item())
    assert list(prunelab.evaluate(model, (images, (images > 0.5).float())).figures) == ["mean_iou"]


@pytest.mark.parametrize(
    "wrap", [lambda y: (y,), lambda y: UserDict(logits=y), lambda y: {"logits": y, "at": y.device}]
)
def test_a_classifier_compares_with_one_that_wraps_its_scores(wrap):
    model = mlp(2)
    found = prunelab.evaluate(
        Net(lambda m, x: wrap(m.inner(x)), inner=model), (A, torch.arange(120) % 2), against=model
    )
    assert (found.delta_accuracy_pp, found.fidelity) == (0, {"output": 0})


@pytest.mark.slow
def test_a_metric_can_ask_where_an_int8_model_is_and_cannot_change_a_plain_value():
    def metric(model, gain=1.0):
        return model(A.to(next(model.parameters()).device), B[:, :2], gain=gain)["large"].abs().mean()

    data = {"a": A, "b": B[:, :2], "gain": 1.0}
    result = prunelab.prune(TwoByTwo(), data, precision="int8", metric=metric)
    assert result.pruned.metric == pytest.approx(result.original.metric, rel=0.05)
    with pytest.raises(PrunelabError, match=r"exported with gain=1\.0"):
        prunelab.evaluate(result.artifact, data, metric=lambda model: metric(model, 5.0))


def test_lengths_follow_a_crop_and_side_features_keep_their_width():
    counted = one_size([Batch((torch.ones(2, n), torch.tensor([n, 3]))) for n in (6, 9, 12)])
    assert (counted.args[0].shape, counted.args[1].tolist()) == ((6, 6), [6, 3] * 3)
    sided = one_size([Batch(kwargs=token_batch(4, n) | {"side": torch.ones(4, 8)}) for n in (8, 16, 18)], length=12)
    assert [tuple(each.shape) for each in sided.tensors] == [(12, 12), (12, 12), (12, 8)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_regression_keeps_its_type(dtype):
    result = prunelab.prune(mlp(1).to(dtype), (A.to(dtype), B[:, 0]), **CUT)
    assert result.model(A.to(dtype)).dtype == dtype
    assert result.pruned.params <= 0.8 * result.original.params


def test_a_sample_left_alone_in_its_batch_is_not_trained_on():
    model = fitted(mlp(1, nn.BatchNorm1d(16)), (A, B[:, :1]), loss=nn.functional.mse_loss)
    loader = DataLoader(list(zip(A, B[:, :1], strict=True)), 3)
    assert prunelab.prune(model, loader, steps=45, recovery="distill", **CUT).steps == 45
