"""Boxes with class scores, from a dense head's anchors or from queries."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from prunelab.data.batch import Batch
from prunelab.data.boxes import Boxes, corners_of, extent
from prunelab.structure.modules.outputs import Outputs
from prunelab.support.console import note
from prunelab.support.errors import PrunelabError
from prunelab.tasks.average_precision import MapAgreement, MeanAveragePrecision, evaluator
from prunelab.tasks.match import BoxesFound
from prunelab.tasks.proposals import Proposals, assigned_divergence, nearest_divergence, noise, paired_divergence
from prunelab.tasks.task import Task

# The names of the outputs: Hugging Face's, and those of torchvision's boxes before they are filtered.
QUERIES, CORNERS = ("logits", "pred_boxes"), ("scores", "boxes")
FORMS = (
    "It takes `logits` with `pred_boxes`, as Hugging Face's detectors give; `scores` in 0..1 with `boxes` as corners "
    "in pixels; or YOLO's one tensor of (images, 4 + classes, anchors). For other outputs, name the task match."
)
# At most so many pairs of a box and a class go into the suppression.
MOST_CANDIDATES = 10_000
# A box is shown from this score on: where each class has its own, and where they exclude each other.
SHOWN_SCORES = 0.25, 0.5


@dataclass(frozen=True)
class Detect(Task):
    """The divergence of the scores, plus the boxes' errors where the original is confident. See `proposals.py`.

    A library says how its models' boxes are filtered. The defaults are those of YOLO's validation.
    """

    name = "detect"
    tolerance = 0.01
    negligible = 0.0025
    metrics = (MeanAveragePrecision, MapAgreement, BoxesFound)

    # The classes by their numbers. Those before `first` are background.
    classes: tuple[str, ...] | None = None
    first: int = 0
    exclusive: bool = False
    # Of boxes of one class that overlap by more than this, only the best stays. Queries need no such suppression.
    overlap: float = 0.7
    least_score: float = 0.001
    most_boxes: int = 300
    clips: bool = False
    # The sum of an image's confidences, which is the unit of the divergence.
    mass: float = 1.0
    # Whether anchors are compared with those in the same place, where the grids allow it.
    aligns: bool = True

    def counted(self, outputs: Outputs) -> list[str]:
        for names in (QUERIES, CORNERS):
            if all(name in outputs and outputs[name].ndim == 3 for name in names):
                return list(names)
        if all(each.ndim == 3 and each.shape[1] > 4 for each in outputs.values()):
            return list(outputs)
        raise PrunelabError(f"The task detect cannot read the outputs {', '.join(outputs)}. {FORMS}")

    def prepared(self, outputs: Outputs, batch: Batch) -> Self:
        evaluator()
        task = self
        if self._has_queries(outputs) and self.classes:
            task = replace(self, exclusive=outputs["logits"].shape[-1] == len(self.classes) + 1)
        elif self._has_queries(outputs):
            # With a sigmoid for each class, most queries have no positive logit.
            task = replace(self, exclusive=bool(outputs["logits"].amax(-1).median() > 0))
            way = "a softmax whose last class is the background" if task.exclusive else "a sigmoid for each class"
            note(f"By their values, the logits are read as {way}.")
        found = task.proposals(outputs, batch)[0]
        if found.scores.min() < 0 or found.scores.max() > 1:
            raise PrunelabError(f"The model's scores are not probabilities. The task detect needs those. {FORMS}")
        classes = self.classes or tuple(map(str, range(found.scores.shape[-1])))
        return replace(task, classes=classes, mass=max(float(found.confidences.sum(1).mean()), 1.0))

    def proposals(self, outputs: Outputs, batch: Batch) -> list[Proposals]:
        """Return those of each of the model's heads. The first is the one that is judged."""
        names = tuple(self.counted(outputs))
        tensors = [outputs[name].float() for name in names]
        if names == QUERIES:
            logits, boxes = tensors
            scores = logits.softmax(-1)[..., :-1] if self.exclusive else logits.sigmoid()
            pairs = [(scores, boxes * extent(batch.tensors[0].shape).to(boxes.device))]
        elif names == CORNERS:
            starts, ends = tensors[1].split(2, -1)
            pairs = [(tensors[0], torch.cat([(starts + ends) / 2, ends - starts], -1))]
        else:
            pairs = [(each.mT[..., 4:], each.mT[..., :4]) for each in tensors]
        is_object = torch.arange(pairs[0][0].shape[-1], device=tensors[0].device) >= self.first
        return [Proposals(scores * is_object, boxes, self.exclusive) for scores, boxes in pairs]

    def divergence(self, student: Outputs, teacher: Outputs, batch: Batch) -> Tensor:
        sums = []
        for found, expected in zip(self.proposals(student, batch), self.proposals(teacher, batch), strict=True):
            if self.aligns and found.boxes.shape == expected.boxes.shape and not self._has_queries(teacher):
                sums.append(paired_divergence(found, expected))
            else:
                matched = assigned_divergence if self._has_queries(teacher) else nearest_divergence
                sums += [matched(found[image], expected[image]) for image in range(len(found.boxes))]
        return torch.stack(sums).sum() / (len(found.boxes) * self.mass)

    def probe(self, outputs: Outputs, batch: Batch) -> Outputs:
        free = {name: outputs[name].detach().requires_grad_() for name in self.counted(outputs)}
        with torch.enable_grad():
            total = torch.stack(list(map(noise, self.proposals(free, batch)))).sum() / self.mass**0.5
            return dict(zip(free, torch.autograd.grad(total, list(free.values())), strict=True))

    def across_sizes(self) -> Self:
        return replace(self, aligns=False)

    def rescaled(self, outputs: Outputs, before: Sequence[int], after: Sequence[int]) -> Outputs:
        names, factors = tuple(self.counted(outputs)), extent(after) / extent(before)
        if names == QUERIES:
            return outputs
        if names == CORNERS:
            return {**outputs, "boxes": outputs["boxes"] * factors.to(outputs["boxes"])}
        return {
            name: torch.cat([each[:, :4] * factors.to(each)[:, None], each[:, 4:]], 1) for name, each in outputs.items()
        }

    def filtered(self, outputs: Outputs, batch: Batch) -> list[Boxes]:
        """Return each image's boxes as the model's library filters them, on the CPU, from the best."""
        from torchvision.ops import batched_nms

        proposals, found = self.proposals(outputs, batch)[0], []
        for scores, places in zip(proposals.scores.cpu(), corners_of(proposals.boxes).cpu(), strict=True):
            if self._has_queries(outputs) and self.exclusive:
                scores = scores * (scores == scores.amax(1, keepdim=True))
            if self.clips:
                places = places.clamp(min=0).minimum(extent(batch.tensors[0].shape))
            rows, classes = ((scores > self.least_score) & places.isfinite().all(1, keepdim=True)).nonzero().T
            best, order = scores[rows, classes].topk(min(MOST_CANDIDATES, len(rows)))
            boxes = Boxes(places[rows[order]], classes[order], best)
            kept = torch.arange(len(boxes))
            if not self._has_queries(outputs):
                kept = batched_nms(boxes.corners, best, boxes.classes, self.overlap)
            found.append(boxes[kept[: self.most_boxes]])
        return found

    def shown(self, outputs: Outputs, batch: Batch) -> list[Boxes]:
        """Return the boxes that a user of the model would see."""
        return replace(self, least_score=SHOWN_SCORES[self.exclusive]).filtered(outputs, batch)

    def _has_queries(self, outputs: Outputs) -> bool:
        return tuple(self.counted(outputs)) == QUERIES
