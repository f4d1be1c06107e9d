import numpy as np
import onnxruntime
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from torch import nn
from torch.nn.functional import interpolate

import prunelab
from prunelab.data import ArrayPreprocessing, Batch, Feed, Samples
from prunelab.data.dataset import TensorStore
from prunelab.methods.auto.decisions.positions import ShrinkInput
from prunelab.repair.adapting import adapt, refit_head, rescale_head
from prunelab.repair.teacher import FEATURES, RIDGE, FeatureError, Teacher
from prunelab.structure.cost import measure_cost
from prunelab.structure.modules.running import clone
from prunelab.tasks import Classify
from tests.networks import LeNet, blobs, fitted, small_vit, tinted, two_convolutions

TRAIN, TEST = tinted(noise=0.1), tinted(120, noise=0.1, seed=1)
RESIZE = {"options": {"resize": True}}


def shrunk(images, shape):
    return interpolate(images, shape[1:], mode="bilinear", antialias=True)


def feed_of(images, labels):
    preprocessing = ArrayPreprocessing(shape=images.shape[1:])
    return Feed(Samples.of(TensorStore(images), labels), preprocessing, torch.device("cpu"))


@pytest.mark.slow
def test_the_result_its_artifact_and_its_export_take_the_smaller_size(tmp_path):
    model = fitted(two_convolutions(4), TRAIN)
    # No cut of four channels gets this far.
    result = prunelab.prune(
        model, TRAIN, test=TEST, keep="flops=10%", steps=10, metric=lambda m: m(TEST[0]).square().mean(), **RESIZE
    )
    shape = result.artifact.preprocessing.shape
    scores = result.model(images := shrunk(TEST[0], shape)).detach()
    assert list(shape) == result.details["input_shape"] < [3, 24, 24]
    assert result.pruned.flops == measure_cost(result.model, images[:2]).flops <= result.original.flops / 10
    assert result.pruned.accuracy == pytest.approx(float((scores.argmax(1) == TEST[1]).float().mean()))
    assert result.pruned.accuracy > 0.9
    assert result.pruned.metric == pytest.approx(float(scores.square().mean()), rel=1e-4)
    assert result.steps == 10

    loaded = prunelab.load(result.save(tmp_path / "a"), base=model)
    assert prunelab.evaluate(loaded, TEST).accuracy == result.pruned.accuracy
    prunelab.export(loaded, tmp_path / "a.onnx", format="onnx", data=TEST)
    (found,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"input": images.numpy()})
    np.testing.assert_allclose(found, scores, atol=1e-3)


@pytest.mark.slow
def test_a_vision_transformer_reloads_with_fewer_positions(tmp_path):
    model = fitted(small_vit(), TRAIN)
    result = prunelab.prune(model, TRAIN, test=TEST, keep="flops=20%", options={"resize": True, "min_width": 1})
    loaded, shape = prunelab.load(result.save(tmp_path / "a"), base=model), result.details["input_shape"]
    assert loaded.model.pos_embed.shape[1] == 1 + (shape[1] // 4) ** 2 < 37
    assert loaded.model(shrunk(TEST[0], shape)).equal(result.model(shrunk(TEST[0], shape)))
    assert loaded.kept_channels()["head"]["outputs"] == [0, 1, 2, 3]


@pytest.mark.slow
def test_a_model_with_a_fixed_input_is_cut_and_that_is_said(capsys):
    result = prunelab.prune(LeNet(), blobs((1, 32, 32), count=80), keep="flops=70%", **RESIZE)
    assert result.artifact.preprocessing.shape == (1, 32, 32)
    assert "not resized: the model takes only its own size" in capsys.readouterr().err


def test_a_teacher_sees_each_row_once_and_at_its_own_size():
    model, feed, seen = two_convolutions(4).eval(), feed_of(*TRAIN), []
    teacher, small = Teacher(model, feed, feed, Classify()), feed.at_shape((3, 8, 8))
    # Its last layer is no Linear head, so only the outputs are compared.
    student = nn.Sequential(clone(model), nn.Tanh())
    expected = Classify().divergence(
        {"output": student(shrunk(TRAIN[0], (3, 8, 8)))}, {"output": model(TRAIN[0])}, Batch.of(TRAIN[0])
    )
    with teacher.lesson(small, student, is_augmented=False) as lesson:
        model.register_forward_pre_hook(lambda _, inputs: seen.extend(each.shape for each in inputs[0]))
        for _ in range(2):
            torch.testing.assert_close(lesson.loss(student, *lesson.feed.take(torch.randperm(300))), expected)
    assert seen == [(3, 24, 24)] * 300


def test_a_transformers_stored_features_do_not_keep_its_other_tokens():
    model, feed = small_vit().eval(), feed_of(TRAIN[0][:8], TRAIN[1][:8])
    teacher = Teacher(model, feed, feed, Classify())
    teacher.outputs_for(feed)
    stored = teacher._train._found[0][FEATURES]
    assert stored.untyped_storage().nbytes() == stored.nbytes == 4 * 16


def test_the_map_between_features_starts_as_a_ridge_regression():
    features = torch.randn(200, 5) + 2
    aims = features @ torch.randn(5, 7) + torch.randn(200, 7)
    fit = Ridge(alpha=RIDGE * 200 * float(features.var(0, correction=0).mean())).fit(features, aims)
    unexplained = 1 - r2_score(aims, fit.predict(features), multioutput="variance_weighted")
    assert FeatureError(features, aims)(features, aims).item() == pytest.approx(unexplained, rel=1e-4)


def test_a_student_learns_the_features_that_the_outputs_do_not_show():
    def network(read):
        """Its head reads only the first of the inputs."""
        layers = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 2, bias=False))
        layers[0].weight.data, layers[1].weight.data = torch.diag(read), torch.tensor([[1.0, 0, 0, 0], [-1, 0, 0, 0]])
        return layers.eval()

    feed = feed_of(torch.randn(300, 4), torch.zeros(300, dtype=torch.long))
    teacher, losses = Teacher(network(torch.ones(4)), feed, feed, Classify()), []
    for student in (network(torch.ones(4)), network(torch.tensor([1.0, 0, 0, 0]))):
        with teacher.lesson(feed, student, is_augmented=False) as lesson:
            losses.append(lesson.loss(student, *lesson.feed.take(torch.arange(300))).item())
        assert not student[1]._forward_pre_hooks
    # Three quarters of the variance are missing, against the ninth that the ridge leaves.
    assert losses[1] / losses[0] == pytest.approx(6.7, rel=0.15)


def test_refitting_the_head_undoes_a_change_to_it():
    model, feed = fitted(two_convolutions(4), TRAIN), feed_of(*TRAIN)
    student = two_convolutions(4).eval()
    student.load_state_dict(model.state_dict() | {"6.2.weight": torch.randn(4, 4)})
    refit_head(student, feed, Teacher(model, feed, feed, Classify()))
    torch.testing.assert_close(student(TEST[0]), model(TEST[0]), atol=0.05, rtol=0.01)


def test_rescaling_the_head_undoes_a_change_of_temperature():
    model, feed = fitted(two_convolutions(4), TRAIN), feed_of(*TRAIN)
    student = clone(model)
    for parameter in student[6][2].parameters():
        parameter.detach().mul_(2)
    rescale_head(student, feed, Teacher(model, feed, feed, Classify()), Classify())
    torch.testing.assert_close(student(TEST[0]), model(TEST[0]))


def test_a_refit_that_is_nearer_but_changes_answers_is_undone(monkeypatch):
    def linear(weight):
        layer = nn.Linear(2, 2)
        layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.zeros(2)})
        return nn.Sequential(layer).eval()

    def timid_and_wrong(model, feed, teacher):
        model.load_state_dict(linear([[0.0, 0.1], [0.1, 0.0]]).state_dict())

    monkeypatch.setattr("prunelab.repair.adapting.refit_head", timid_and_wrong)
    inputs = torch.randn(100, 2)
    feed, model = feed_of(inputs, torch.zeros(100, dtype=torch.long)), linear([[0.1, 0.0], [0.0, 0.1]])
    student, teacher = linear([[30.0, 0.0], [0.0, 30.0]]), Teacher(model, feed, feed, Classify())
    adapt(student, feed, teacher, teacher.validation(feed))
    assert torch.equal(student(inputs).argmax(1), model(inputs).argmax(1))


@pytest.mark.slow
def test_the_size_is_given_up_only_where_it_costs_less_than_channels():
    """Tints show at any size. Stripes of one pixel are gone at a smaller one."""
    labels = torch.arange(300) % 2
    stripes = (torch.arange(24) % 2 * 2.0 - 1).expand(24, 24)
    striped = torch.stack([stripes, stripes.T])[labels, None].expand(-1, 3, -1, -1) + 0.3 * torch.randn(300, 3, 24, 24)
    sides = []
    for data in (TRAIN, (striped, labels)):
        model = fitted(two_convolutions(16), data)
        result = prunelab.prune(model, data, keep="flops=15%", round_to=1, options={"resize": True, "samples": 128})
        assert result.pruned.accuracy > 0.95
        sides.append(result.artifact.preprocessing.shape[-1])
    assert sides[0] < sides[1] - 4


@pytest.mark.slow
def test_a_smaller_input_alone_wins_over_a_cut_that_was_priced_too_low(monkeypatch, capsys):
    model, original = fitted(two_convolutions(16), TRAIN), ShrinkInput.variants
    # The allocation does not see the sizes, and so has to cut nearly every channel.
    monkeypatch.setattr(ShrinkInput, "variants", lambda self: original(self)[:0])
    result = prunelab.prune(model, TRAIN, test=TEST, keep="flops=12%", **RESIZE)
    assert (result.pruned.params, result.pruned.accuracy > 0.9) == (result.original.params, True)
    assert result.pruned.flops <= 0.12 * result.original.flops
    assert "a smaller input alone does better" in capsys.readouterr().err
