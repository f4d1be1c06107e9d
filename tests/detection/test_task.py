"""The task detect: its divergence, its filtering and its mAP, against closed forms."""

import math

import pytest
import torch
from torch import nn

import prunelab
from prunelab import Batch, PrunelabError
from prunelab.data.boxes import Boxes
from prunelab.tasks import Detect
from prunelab.tasks.average_precision import MeanAveragePrecision, average_precisions
from tests.boxes import photos, write_yolo

BATCH = Batch((torch.zeros(1, 3, 100, 200),))


def dense(*anchors):
    """One image in YOLO's form, from rows of a centre, a size and two probabilities."""
    return {"output0": torch.tensor(anchors).T[None]}


def random_outputs(form):
    logits, boxes = 0.7 * torch.randn(1, 6, 3), 0.2 + 0.3 * torch.rand(1, 6, 4)
    if form == "queries":
        return {"logits": logits, "pred_boxes": boxes}
    if form == "corners":
        return {
            "scores": logits.softmax(2),
            "boxes": 100 * torch.cat([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], 2),
        }
    return {"output0": torch.cat([100 * boxes, logits.sigmoid()], 2).mT}


FORMS = {"dense": Detect(), "corners": Detect(first=1, exclusive=True), "queries": Detect(exclusive=True)}


def test_scores_count_as_probabilities_and_boxes_by_their_size_and_confidence():
    small, large, unsure = [50, 50, 10, 10, 0.8, 0.0], [50, 50, 100, 100, 0.8, 0.0], [9, 9, 10, 10, 0.008, 0.0]

    def loss(before, after):
        return float(Detect().divergence(dense(after), dense(before), BATCH))

    kl = 0.8 * math.log(0.8 / 0.5) + 0.2 * math.log(0.2 / 0.5)
    assert loss(small, [*small[:4], 0.5, 0.0]) == pytest.approx(kl, rel=1e-3)
    moved = loss(small, [50.1, *small[1:]])
    assert moved == pytest.approx(0.8 * 10 * 0.01**2, rel=1e-2)
    assert loss(large, [51, *large[1:]]) == pytest.approx(moved, rel=1e-2)
    assert loss(unsure, [9.1, *unsure[1:]]) == pytest.approx(moved / 100, rel=2e-2)


@pytest.mark.parametrize("form", FORMS)
def test_the_probes_covariance_is_the_hessian(form):
    task, outputs = FORMS[form], random_outputs(form)
    change = {name: 0.02 * torch.randn_like(each) * each.abs().clamp(max=3) for name, each in outputs.items()}
    many = {name: each.expand(4000, -1, -1) for name, each in outputs.items()}
    along = sum((vector * change[name]).sum((1, 2)) for name, vector in task.probe(many, BATCH).items())
    changed = {name: each + change[name] for name, each in outputs.items()}
    assert float(along.square().mean()) / 2 == pytest.approx(float(task.divergence(changed, outputs, BATCH)), rel=0.1)


def test_queries_may_change_places_but_an_object_must_not_get_two():
    outputs, task = random_outputs("queries"), FORMS["queries"]

    def loss(order):
        return float(task.divergence({name: each[:, order] for name, each in outputs.items()}, outputs, BATCH))

    assert loss([3, 1, 0, 5, 4, 2]) == pytest.approx(0, abs=1e-5)
    assert loss([0, 0, 2, 2, 4, 4]) > 0.1


def test_at_another_size_only_what_is_found_counts():
    cat, dog, nothing = [40, 40, 20, 20, 0.9, 0.0], [140, 60, 40, 30, 0.0, 0.7], [90, 9, 8, 8, 0.0, 0.0]
    task = Detect().across_sizes()
    teacher = task.rescaled(dense(cat, cat, nothing, dog, nothing), (100, 200), (50, 100))

    def loss(*anchors):
        halved = [[*(value / 2 for value in each[:4]), *each[4:]] for each in anchors]
        return float(task.divergence(dense(*halved), teacher, BATCH))

    assert loss(dog, cat, nothing) == pytest.approx(0, abs=1e-5)
    assert loss(nothing, cat, nothing) > 0.5
    assert loss(dog, cat, [*nothing[:4], 0.9, 0.0]) > 0.5


def test_a_box_suppresses_only_those_of_its_class_that_overlap_it():
    outputs = dense([50, 50, 20, 20, 0.6, 0.5], [51, 50, 20, 20, 0.9, 0.0], [60, 50, 20, 20, 0.3, 0.0])
    (found,) = Detect().filtered(outputs, BATCH)
    assert (found.classes.tolist(), found.scores.tolist()) == ([0, 1, 0], pytest.approx([0.9, 0.5, 0.3]))
    assert found.corners[0].tolist() == [41, 40, 61, 60]


def boxes(*rows, crowds=None):
    table = torch.tensor(rows, dtype=torch.float32).reshape(-1, 6)
    return Boxes(table[:, :4], table[:, 4].long(), table[:, 5], None if crowds is None else torch.tensor(crowds))


def test_average_precision_by_hand():
    truths = [
        boxes([0, 0, 10, 10, 0, 0], [20, 0, 30, 10, 0, 0]),
        boxes([0, 0, 10, 10, 7, 0], [50, 50, 99, 99, 7, 0], crowds=[False, True]),
    ]
    # Class 0: a false box, then a right one. Class 7: one in a crowd, then one that overlaps by 0.72.
    found = [
        boxes([40, 0, 50, 10, 0, 0.9], [0, 0, 10, 10, 0, 0.8]),
        boxes([60, 60, 70, 70, 7, 0.9], [0, 0, 10, 7.2, 7, 0.5], [0, 0, 9, 9, 3, 1]),
    ]
    by_class = average_precisions(truths, found)
    half = 0.5 * 51 / 101
    assert {number: tuple(vars(each).values()) for number, each in by_class.items()} == {
        0: pytest.approx((half, half, 2)),
        7: pytest.approx((0.5, 1, 1)),
    }
    assert average_precisions(truths, [boxes(), boxes()])[0].map == 0


def test_the_margin_of_a_drop_grows_with_its_spread_over_the_images():
    def metric(missed):
        found, label = MeanAveragePrecision(Detect()), {"boxes": [[40, 40, 60, 60]], "labels": [0]}
        for number in range(24):
            found.add(dense([50, 50, 20, 20, 0.9 * (number not in missed), 0]), [label], BATCH)
        return found

    original = metric(())
    assert (original.value(), metric(range(6)).margin(original)) == (1, 0)
    assert metric(range(0, 24, 6)).margin(original) == pytest.approx(2.015 * 100 / 6)


class Halves(nn.Module):
    """Finds the rectangle in each half of an image by its colour, in YOLO's form."""

    def __init__(self):
        super().__init__()
        self.colours = nn.Conv2d(3, 2, 1, bias=False)
        self.colours.weight.data = torch.eye(2, 3)[..., None, None]

    def forward(self, images):
        masks, found = (self.colours(images) > 0.56).float(), []
        for number, half in enumerate(masks.chunk(2, 3)):
            columns, rows = half.amax((1, 2)), half.amax((1, 3))
            x, y = (
                (each * (torch.arange(each.shape[1]) + 0.5)).sum(1) / each.sum(1).clamp(min=1)
                for each in (columns, rows)
            )
            box = torch.stack([x + number * half.shape[3], y, columns.sum(1), rows.sum(1)], 1)
            found.append(torch.cat([box, 0.9 * half.amax((2, 3))], 1))
        return torch.stack(found, 2)


def test_boxes_in_the_data_make_a_model_of_your_own_a_detector(tmp_path):
    data = write_yolo(tmp_path, (4, 2, 6))
    letterbox = {"shape": (3, 192, 192), "mean": [0], "std": [1], "crop_mode": "border"}
    found = prunelab.evaluate(Halves(), data, preprocessing=letterbox)
    assert found.figures == {"map": 1, "map50": 1}
    assert sum(found.map_by_class[name]["support"] for name in ("red", "green")) == 12
    blind = Halves()
    blind.colours.weight.data[1] = 0
    compared = prunelab.evaluate(blind, data, against=Halves(), preprocessing=letterbox)
    assert (compared.pruned.figures["map"], compared.likeness) == (0.5, {"map_agreement": 0.5})


def test_labels_from_python_in_both_libraries_forms():
    images = photos(6, 64, 96)
    outputs = Halves()(images)
    places, kinds = outputs[:, :4].mT, outputs[:, 4:].argmax(1)
    corners = torch.cat([places[..., :2] - places[..., 2:] / 2, places[..., :2] + places[..., 2:] / 2], 2)
    shares = places / torch.tensor([96, 64, 96, 64])
    torchvisions = [{"boxes": each, "labels": kind} for each, kind in zip(corners, kinds, strict=True)]
    hugging_faces = [{"boxes": each, "class_labels": kind} for each, kind in zip(shares, kinds, strict=True)]
    larger = {"shape": (3, 128, 192), "resize": True}
    for labels in (torchvisions, hugging_faces):
        for preprocessing in (None, larger):
            found = prunelab.evaluate(Halves(), [(images, labels)], task="detect", preprocessing=preprocessing)
            assert found.figures["map"] == 1


def test_other_outputs_are_refused_with_the_forms_that_it_takes():
    with pytest.raises(PrunelabError, match=r"cannot read the outputs output.*pred_boxes"):
        prunelab.prune(nn.Conv2d(3, 8, 1), photos(9), task="detect", keep="flops=50%")
