"""Each task's divergence and probe, against closed forms and PyTorch's own Hessian."""

import pytest
import torch
from scipy.special import rel_entr, softmax
from torchvision.ops import box_convert

from prunelab import Batch, Task
from prunelab.tasks import Classify, Embed, Match
from prunelab.tasks.match import Detections
from tests.any_models import ON_ANY_OUTPUTS

MASK = torch.tensor([[1, 1, 1], [1, 1, 0]])
TOKENS = Batch(kwargs={"input_ids": torch.ones(2, 3, dtype=torch.long), "attention_mask": MASK})
IMAGES = Batch((torch.ones(2, 1, 2, 2),))
SHAPES = {"inputs": ((2, 5), IMAGES), "tokens": ((2, 3, 5), TOKENS), "pixels": ((2, 5, 2, 2), IMAGES)}


class FirstTwo(Task):
    def divergence(self, student, teacher, batch):
        return 3 * (student["output"] - teacher["output"])[:, :2].square().sum() / len(batch)


@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize(
    "task", [*(each.softened(1.0) for each in ON_ANY_OUTPUTS.values()), FirstTwo()], ids=lambda task: task.name
)
def test_the_probes_covariance_is_the_hessian_of_the_divergence(task, kind):
    shape, batch = SHAPES[kind]
    outputs = {"output": torch.randn(shape)}
    task = task.prepared(outputs, batch)
    hessian = torch.autograd.functional.hessian(
        lambda x: len(batch) * task.divergence({"output": x.view(shape)}, outputs, batch), outputs["output"].ravel()
    )
    vectors = torch.stack([task.probe(outputs, batch)["output"].ravel() for _ in range(1000)])
    covariance = vectors.T @ vectors / len(vectors)
    assert covariance.trace() == pytest.approx(float(hessian.trace()), rel=0.1)
    assert (covariance - hessian).abs().max() < 0.2 * hessian.abs().max()


@pytest.mark.parametrize("task", ON_ANY_OUTPUTS.values(), ids=ON_ANY_OUTPUTS)
def test_padding_does_not_count(task):
    teacher, student = torch.randn(2, 2, 3, 5)
    changed = [each.where(MASK[..., None] > 0, 99 * torch.randn(5)) for each in (student, teacher)]
    found = [
        task.prepared({"x": b}, TOKENS).divergence({"x": a}, {"x": b}, TOKENS) for a, b in ((student, teacher), changed)
    ]
    assert 0 < found[0] == pytest.approx(float(found[1]))


def test_the_divergences_in_closed_form():
    images = Batch((torch.ones(16, 1, 2, 2),))
    student, teacher = torch.randn(2, 16, 5, 2, 2)
    divergence = 16 * rel_entr(softmax(teacher.numpy() / 4, 1), softmax(student.numpy() / 4, 1)).sum(1).mean()
    assert Classify().divergence({"out": student}, {"out": teacher}, images) == pytest.approx(divergence, rel=1e-4)
    a, b = student.flatten(1), teacher.flatten(1)
    assert Embed().divergence({"x": 7 * a}, {"x": b}, images) == pytest.approx(
        1 - float(torch.cosine_similarity(a, b).mean())
    )
    match = Match().prepared({"x": teacher}, images)
    assert match.divergence({"x": student}, {"x": teacher}, images) == pytest.approx(
        float(((student - teacher).square().mean((0, 2, 3)) / teacher.var(0).mean((1, 2))).mean())
    )


def detector_outputs(background):
    """Of three queries, the first detects class 1."""
    logits = torch.full((2, 3, 4), -9.0)
    logits[:, 0, 1] = 9
    if background is not None:
        logits[:, 1:, background] = 9
    return {
        "logits": logits,
        "pred_boxes": box_convert(torch.tensor([0.2, 0.2, 0.6, 0.6]), "xyxy", "cxcywh").repeat(2, 3, 1),
    }


@pytest.mark.parametrize("background", [0, -1, None])
def test_a_detector_is_weighted_toward_what_it_detects(background):
    outputs = detector_outputs(background)
    moved = [outputs | {"pred_boxes": outputs["pred_boxes"] + (torch.arange(3) == query)[:, None]} for query in (0, 1)]
    detected, empty = (Match().divergence(each, outputs, IMAGES) for each in moved)
    assert detected == pytest.approx(51 * float(empty), rel=0.02)


def test_a_box_is_found_again_with_its_class_and_half_of_its_area():
    before, after = detector_outputs(-1), detector_outputs(-1)
    # Shifted by s, squares of side 0.4 have the IoU (0.4 − s) / (0.4 + s).
    after["pred_boxes"][:, 0, 0] += torch.tensor([0.13, 0.14])
    assert Detections.among(before).found_in(Detections.among(after)).tolist() == [True, False]
    after["logits"][0, 0, 2] = 20
    assert Detections.among(before).found_in(Detections.among(after)).tolist() == [False, False]
