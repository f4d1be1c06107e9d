"""Outputs of any meaning, which are to stay near the original's."""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from prunelab.data.batch import Batch
from prunelab.structure.modules.outputs import Outputs
from prunelab.tasks.detections import Detections
from prunelab.tasks.task import Task, real_entries


@dataclass(frozen=True)
class Match(Task):
    """The squared error over the output's variance, as a mean over the floating-point outputs, or over `only` some.

    A detector's outputs count most where it detects something.
    """

    name = "match"
    only: tuple[str, ...] = ()
    # Whether an output named `logits` has the scores of classes that exclude each other.
    classifies: bool = True
    variances: dict[str, float] = field(default_factory=dict, repr=False)

    def counted(self, outputs: Outputs) -> list[str]:
        return [name for name in super().counted(outputs) if name in self.only or not self.only]

    def prepared(self, outputs: Outputs, batch: Batch) -> Self:
        variances = {}
        for name, weights in self._weights(outputs, batch).items():
            values = outputs[name].float()
            # A vector for each input varies about each entry's own mean.
            axes = [0] if values.ndim == 2 and len(values) > 1 else list(range(values.ndim))
            mean = (weights * values).sum(axes) / weights.sum(axes).clamp(min=1e-30)
            variance, square = (float((weights * each.square()).sum()) for each in (values - mean, values))
            variances[name] = max(variance, 1e-6 * square) or 1.0
        return replace(self, variances=variances)

    def divergence(self, student: Outputs, teacher: Outputs, batch: Batch) -> Tensor:
        errors = [
            (weights * (student[name].float() - teacher[name].float()).square()).sum() / self.variances.get(name, 1.0)
            for name, weights in self._weights(teacher, batch).items()
        ]
        return torch.stack(errors).mean()

    def probe(self, outputs: Outputs, batch: Batch) -> Outputs:
        found = self._weights(outputs, batch)
        return {
            name: torch.randn_like(weights)
            * (2 * len(batch) * weights / (len(found) * self.variances.get(name, 1.0))).sqrt()
            for name, weights in found.items()
        }

    def scores(self, outputs: Outputs, batch: Batch) -> Tensor | None:
        """Return the class scores of a classifier that has further outputs."""
        logits = outputs.get("logits") if self.classifies else None
        return logits if logits is not None and logits.ndim == 2 and logits.shape[1] > 1 else None

    def figures(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        """Return each input's squared error, and a picture's PSNR, if the one output has a label for each value."""
        (name, *others), labels = self.counted(outputs), batch.labels
        if others or not isinstance(labels, Tensor) or labels.squeeze().shape != outputs[name].squeeze().shape:
            return {}
        output, labels = outputs[name].float(), labels.reshape(outputs[name].shape)
        # A mask, or several classes for each input. The outputs are then logits, as a rule.
        if labels.numel() > len(batch) and ((labels == 0) | (labels == 1)).all():
            return {}
        real = real_entries(output, batch).reshape(len(batch), -1)
        errors = ((output - labels.float()).square().reshape(len(batch), -1) * real).sum(1) / real.sum(1)
        is_picture = labels.ndim == 4 and labels.min() >= 0 and labels.max() <= 1
        return ({"psnr": -10 * errors.clamp(min=1e-12).log10()} if is_picture else {}) | {"squared_error": errors}

    def likeness(self, student: Outputs, teacher: Outputs, batch: Batch) -> dict[str, Tensor]:
        before, after = Detections.among(teacher), Detections.among(student)
        return {"boxes_found": before.found_in(after)} if before and after and before.has_absolute_boxes else {}

    def _weights(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        """Return for each output how much each entry counts. Each tensor adds up to 1."""
        detections, found = Detections.among(outputs), {}
        for name in self.counted(outputs):
            weights = real_entries(outputs[name], batch)
            if detections and name in detections.names:
                weights = weights * detections.query_weights()[..., None]
            found[name] = weights / weights.sum().clamp(min=1e-30)
        return found
