"""Outputs of any meaning, which are to stay near the original's."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from prunelab.data.batch import Batch
from prunelab.structure.modules.outputs import Outputs
from prunelab.tasks.classify import LOWEST_SCORE, labelled_axis
from prunelab.tasks.metrics import Mean, Metric, PositionAccuracy, mean_iou
from prunelab.tasks.ranking import RankAgreement
from prunelab.tasks.task import Task, free_entries
from prunelab.tasks.variation import RelativeError, channel_variances, for_shape

# A query that detects nothing counts this much, so that it does not begin to.
BACKGROUND_WEIGHT = 0.02
# A box of the original with this score is found again by one of its class that has this score and overlap.
ORIGINAL_SCORE = 0.9
LEAST_SCORE = 0.5
LEAST_IOU = 0.5


@dataclass(frozen=True)
class Detections:
    """The two outputs `names` of a detector: `scores` (inputs, queries, classes) and `boxes` (inputs, queries, 4)."""

    names: tuple[str, str]
    scores: Tensor
    boxes: Tensor

    @classmethod
    def among(cls, outputs: Outputs) -> "Detections | None":
        """Take the first output with four numbers at each query as boxes, and the first other with as many queries."""
        by_query = {name: each for name, each in outputs.items() if each.ndim == 3 and each.is_floating_point()}
        for box in sorted(by_query, key=lambda name: "box" not in name):
            for name, each in by_query.items():
                if name != box and by_query[box].shape == (*each.shape[:2], 4):
                    return cls(
                        (name, box), each.detach().float().clamp(min=LOWEST_SCORE), by_query[box].detach().float()
                    )
        return None

    @property
    def has_absolute_boxes(self) -> bool:
        """Whether the boxes are centres and sizes, as Hugging Face's are, and not offsets from anchors."""
        return self.names[1] == "pred_boxes"

    def confidences(self) -> Tensor:
        """Return the probability of each object class, and 0 for a background class, in the shape of `scores`."""
        # With a sigmoid for each class, most queries have no positive score. With a softmax, one class takes those.
        if self.scores.amax(-1).median() < 0:
            return self.scores.sigmoid()
        probabilities = self.scores.softmax(-1)
        ends = probabilities[..., [0, -1]].sum((0, 1))
        probabilities[..., 0 if ends[0] > ends[1] else -1] = 0
        return probabilities

    def query_weights(self) -> Tensor:
        """Return how much each query counts in the divergence, as (inputs, queries)."""
        return self.confidences().amax(-1) + BACKGROUND_WEIGHT

    def found_in(self, other: "Detections") -> Tensor:
        """Tell for each box that this detector is sure of whether the other finds it too."""
        from torchvision.ops import box_convert, box_iou

        score, kind = self.confidences().max(-1)
        other_score, other_kind = other.confidences().max(-1)
        found = []
        for image, sure in enumerate(score > ORIGINAL_SCORE):
            corners = (box_convert(each, "cxcywh", "xyxy") for each in (self.boxes[image, sure], other.boxes[image]))
            is_alike = (kind[image, sure, None] == other_kind[image]) & (other_score[image] > LEAST_SCORE)
            found.append((is_alike & (box_iou(*corners) >= LEAST_IOU)).any(1))
        return torch.cat(found)


class SquaredError(Mean):
    """Each input's mean squared error, if the one output has a label for each value."""

    name = "squared_error"
    title = "Squared error"
    higher_is_better = False
    # It has the labels' units, and so no points.
    decides = False
    task: "Match"

    def items(self, outputs: Outputs, target: Any, batch: Batch) -> Tensor | None:
        found = self.task.with_targets(outputs, batch)
        if found is None or is_binary(found[1]):
            return None
        output, labels, real = (each.reshape(len(batch), -1) for each in found)
        errors = (output - labels).where(real, 0).square().sum(1) / real.sum(1)
        return errors[real.any(1)]


class Psnr(SquaredError):
    """Each picture's peak signal-to-noise ratio, if the labels are pictures in 0..1."""

    name = "psnr"
    title = "PSNR (dB)"
    higher_is_better = True

    def items(self, outputs: Outputs, target: Any, batch: Batch) -> Tensor | None:
        errors = super().items(outputs, target, batch)
        if errors is None:
            return None
        output = outputs[self.task.counted(outputs)[0]]
        is_picture = output.ndim == 4 and target.min() >= 0 and target.max() <= 1
        return -10 * errors.clamp(min=1e-12).log10() if is_picture else None


class LabelledAccuracy(PositionAccuracy):
    """The accuracy over tokens or pixels of an output that only its labels show to be class scores."""

    task: "Match"

    def scores(self, outputs: Outputs, batch: Batch) -> Tensor | None:
        name, *others = self.task.counted(outputs)
        if others or self.task.with_targets(outputs, batch):
            return None
        axis = labelled_axis(outputs[name], batch.labels)
        return None if axis is None else outputs[name].movedim(axis, -1)


class MaskIou(Metric):
    """The mean IoU of an output that has a label of 0 or 1 for each value."""

    name = "mean_iou"
    title = "Mean IoU"
    task: "Match"

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._are_masks: list[bool] = []
        self._lowest = 0.0
        # For each of the thresholds, how often (label, answer) is (0, 0), (0, 1), (1, 0) and (1, 1).
        self._counts = {threshold: torch.zeros(4, dtype=torch.long) for threshold in (0.0, 0.5)}

    def add(self, outputs: Outputs, target: Any, batch: Batch) -> None:
        found = self.task.with_targets(outputs, batch)
        self._are_masks.append(found is not None and _is_mask(*found[1:]))
        if found is None or not self._are_masks[-1]:
            return
        output, labels, real = found
        self._lowest = min(self._lowest, float(output.where(real, 0).min()))
        for threshold, counts in self._counts.items():
            counts += (2 * labels.long() + (output > threshold))[real].bincount(minlength=4).cpu()

    def value(self) -> float | None:
        if not all(self._are_masks):
            return None
        # Logits go far below 0, and an output that was fitted to 0 and 1 does not.
        threshold = 0.0 if self._lowest < -1 else 0.5
        counts = self._counts[threshold].view(2, 2).double()
        return mean_iou(counts.diagonal(), predicted=counts.sum(0), true=counts.sum(1))


class TargetError(Metric):
    """The relative error of an output that has a label for each value, unless all those labels are masks."""

    name = "relative_error"
    title = "Relative error to the labels"
    higher_is_better = False
    task: "Match"

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._error = RelativeError()
        self._all_fit = True
        self._are_masks = True

    def add(self, outputs: Outputs, target: Any, batch: Batch) -> None:
        found = self.task.with_targets(outputs, batch)
        if found is None:
            self._all_fit = False
            return
        self._error.add(*found)
        self._are_masks &= _is_mask(*found[1:])

    def value(self) -> float | None:
        return self._error.value() if self._all_fit and not self._are_masks else None


class BoxesFound(Mean):
    """The share of the boxes that the original is sure of which are found again."""

    name = "boxes_found"
    title = "Share of sure boxes found again"
    is_likeness = True

    def items(self, outputs: Outputs, target: Outputs, batch: Batch) -> Tensor | None:
        before, after = Detections.among(target), Detections.among(outputs)
        return before.found_in(after) if before and after and before.has_absolute_boxes else None


@dataclass(frozen=True)
class Match(Task):
    """The squared error over each channel's variance, as a mean over the floating-point outputs, or over `only` some.

    A detector's outputs count most where it detects something.
    """

    name = "match"
    metrics = (Psnr, SquaredError, LabelledAccuracy, MaskIou, TargetError, BoxesFound, RankAgreement)

    only: tuple[str, ...] = ()
    # Whether an output named `logits` has the scores of classes that exclude each other.
    classifies: bool = True
    variances: dict[str, Tensor] = field(default_factory=dict, repr=False, compare=False)

    def counted(self, outputs: Outputs) -> list[str]:
        return [name for name in super().counted(outputs) if name in self.only or not self.only]

    def prepared(self, outputs: Outputs, batch: Batch) -> Self:
        shares = self._shares(outputs, batch)
        return replace(self, variances={name: channel_variances(outputs[name], shares[name]) for name in shares})

    def divergence(self, student: Outputs, teacher: Outputs, batch: Batch) -> Tensor:
        errors = []
        for name, weights in self._weights(teacher, batch).items():
            change = (student[name].float() - teacher[name].float()).where(weights > 0, 0)
            errors.append((weights * change.square()).sum())
        return torch.stack(errors).mean()

    def probe(self, outputs: Outputs, batch: Batch) -> Outputs:
        found = self._weights(outputs, batch)
        return {
            name: torch.randn_like(weights) * (2 * len(batch) * weights / len(found)).sqrt()
            for name, weights in found.items()
        }

    def scores(self, outputs: Outputs, batch: Batch) -> Tensor | None:
        """Return the class scores of a classifier that has further outputs."""
        logits = outputs.get("logits") if self.classifies else None
        return logits if logits is not None and logits.ndim == 2 and logits.shape[1] > 1 else None

    def with_targets(self, outputs: Outputs, batch: Batch) -> tuple[Tensor, Tensor, Tensor] | None:
        """Return the one output, its labels and which entries count, all in one shape. None unless the labels fit."""
        name, *others = self.counted(outputs)
        labels = batch.labels
        if others or not isinstance(labels, Tensor) or labels.squeeze().shape != outputs[name].squeeze().shape:
            return None
        labels = labels.reshape(outputs[name].shape).float()
        # A target that is not known is NaN.
        return outputs[name].float(), labels, free_entries(outputs[name], batch) & labels.isfinite()

    def _weights(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        """Return for each output the factor of each entry's squared error."""
        found = self._shares(outputs, batch)
        for name in found.keys() & self.variances.keys():
            found[name] = found[name] / for_shape(self.variances[name], found[name].shape).to(found[name].device)
        return found

    def _shares(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        """Return for each output how much each entry counts. Each tensor adds up to 1."""
        detections = Detections.among(outputs)
        found = {}
        for name in self.counted(outputs):
            weights = free_entries(outputs[name], batch).float()
            if detections and name in detections.names:
                weights = weights * detections.query_weights()[..., None]
            found[name] = weights / weights.sum().clamp(min=1e-30)
        return found


def is_binary(labels: Tensor) -> bool:
    """Tell whether labels are a mask, or several classes for each input. The outputs are then logits, as a rule."""
    return labels.shape[1:].numel() > 1 and bool(((labels == 0) | (labels == 1)).all())


def _is_mask(labels: Tensor, real: Tensor) -> bool:
    return is_binary(labels.where(real, 0))
