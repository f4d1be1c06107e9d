import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn.functional import interpolate

import prunelab
from prunelab.data import ArrayPreprocessing, Batch, Feed, Samples
from prunelab.data.samples import TensorStore
from prunelab.repair.adapting import refit_head
from prunelab.repair.teacher import Teacher
from prunelab.structure.cost import measure_cost
from prunelab.tasks import Classify
from tests.networks import LeNet, blobs, fitted, small_vit, tinted, two_convolutions

TRAIN, TEST = tinted(noise=0.1), tinted(120, noise=0.1, seed=1)
RESIZE = {"options": {"resize": True}}


def shrunk(images, shape):
    return interpolate(images, shape[1:], mode="bilinear", antialias=True)


def feed_of(images, labels):
    preprocessing = ArrayPreprocessing(shape=images.shape[1:])
    return Feed(Samples.of(TensorStore(images), labels), preprocessing, torch.device("cpu"))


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
    assert loaded.manifest.format_version == 2
    assert prunelab.evaluate(loaded, TEST).accuracy == result.pruned.accuracy
    prunelab.export(loaded, tmp_path / "a.onnx", format="onnx", data=TEST)
    (found,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"input": images.numpy()})
    np.testing.assert_allclose(found, scores, atol=1e-3)


def test_a_vision_transformer_reloads_with_fewer_positions(tmp_path):
    model = fitted(small_vit(), TRAIN)
    result = prunelab.prune(model, TRAIN, test=TEST, keep="flops=20%", options={"resize": True, "min_width": 1})
    loaded, shape = prunelab.load(result.save(tmp_path / "a"), base=model), result.details["input_shape"]
    assert loaded.model.pos_embed.shape[1] == 1 + (shape[1] // 4) ** 2 < 37
    assert loaded.model(shrunk(TEST[0], shape)).equal(result.model(shrunk(TEST[0], shape)))
    assert loaded.kept_channels()["head"]["outputs"] == [0, 1, 2, 3]


def test_a_model_with_a_fixed_input_is_cut_and_that_is_said(capsys):
    result = prunelab.prune(LeNet(), blobs((1, 32, 32), count=80), keep="flops=70%", **RESIZE)
    assert result.artifact.preprocessing.shape == (1, 32, 32)
    assert "not resized: the model takes only its own size" in capsys.readouterr().err


def test_a_teacher_sees_each_row_once_and_at_its_own_size():
    model, feed, seen = two_convolutions(4).eval(), feed_of(*TRAIN), []
    teacher, small = Teacher(model, feed, feed, Classify()), feed.at_shape((3, 8, 8))
    expected = Classify().divergence(
        {"output": model(shrunk(TRAIN[0], (3, 8, 8)))}, {"output": model(TRAIN[0])}, Batch.of(TRAIN[0])
    )
    student = two_convolutions(4).eval()
    student.load_state_dict(model.state_dict())
    lessons, loss = teacher.lesson(small, student, is_augmented=False)
    model.register_forward_pre_hook(lambda _, inputs: seen.extend(each.shape for each in inputs[0]))
    for _ in range(2):
        torch.testing.assert_close(loss(student, *lessons.take(torch.randperm(300))), expected)
    assert seen == [(3, 24, 24)] * 300


def test_refitting_the_head_undoes_a_change_to_it():
    model, feed = fitted(two_convolutions(4), TRAIN), feed_of(*TRAIN)
    student = two_convolutions(4).eval()
    student.load_state_dict(model.state_dict() | {"6.2.weight": torch.randn(4, 4)})
    refit_head(student, feed, Teacher(model, feed, feed, Classify()))
    torch.testing.assert_close(student(TEST[0]), model(TEST[0]), atol=0.05, rtol=0.01)
