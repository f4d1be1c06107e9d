"""Class scores, for each input, token or pixel."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import kl_div

from prunelab.data.batch import Batch
from prunelab.structure.modules.outputs import Outputs
from prunelab.support.errors import PrunelabError, listing
from prunelab.tasks.metrics import Mean, PositionAccuracy, scored_positions
from prunelab.tasks.ranking import RankAgreement
from prunelab.tasks.task import Task

TEMPERATURE = 4.0
# Hugging Face's name for the scores, and that of torchvision's segmenters.
SCORE_NAMES = ("logits", "out")
# A masked class has this score at the least. Its probability is 0 all the same, and 0 times -inf would be NaN.
LOWEST_SCORE = -1e9


def softened_divergence(logits: Tensor, target: Tensor, temperature: float = TEMPERATURE) -> Tensor:
    """Return T² KL(target ‖ logits) at temperature T (Hinton et al. 2015)."""
    student, teacher = (_softened(scores, temperature).log_softmax(1) for scores in (logits, target))
    return temperature**2 * kl_div(student, teacher, reduction="batchmean", log_target=True)


def _softened(scores: Tensor, temperature: float) -> Tensor:
    return scores.float().clamp(min=LOWEST_SCORE) / temperature


class Agreement(Mean):
    """The share of inputs, tokens or pixels that get the original's class."""

    name = "agreement"
    title = "Agreement with the original"
    is_likeness = True

    def items(self, outputs: Outputs, target: Outputs, batch: Batch) -> Tensor:
        after, before = _compared(self.task, outputs, target, batch)
        return after.argmax(1) == before.argmax(1)


@dataclass(frozen=True)
class Classify(Task):
    """The KL divergence of softened class probabilities."""

    name = "classify"
    tolerance = 0.02
    hint_ratio = 300.0
    invariant = True
    metrics = (PositionAccuracy, Agreement, RankAgreement)

    temperature: float = TEMPERATURE
    # The classes' axis, where the model's last layer shows it.
    axis: int | None = None

    def counted(self, outputs: Outputs) -> list[str]:
        """Name the output that holds the scores, by default the first: in training, auxiliary heads add theirs."""
        return [next((name for name in SCORE_NAMES if name in outputs), next(iter(outputs)))]

    def prepared(self, outputs: Outputs, batch: Batch) -> Self:
        if len(outputs) > 1 and not set(SCORE_NAMES) & outputs.keys():
            raise PrunelabError(
                f"The model has {len(outputs)} outputs ({listing(outputs)}), and prunelab does not guess which holds "
                "the class scores. Return those under the key `logits`, or keep all outputs with the task match."
            )
        scores = outputs[self.counted(outputs)[0]]
        if scores.ndim < 2 or len(scores) != len(batch) or self.scores(outputs, batch).shape[-1] < 2:
            raise PrunelabError(
                f"For {len(batch)} inputs of shape {tuple(batch.tensors[0].shape[1:])} the model returns shape "
                f"{tuple(scores.shape)}. A classifier returns one row for each input, with a score for each class."
            )
        return self

    def divergence(self, student: Outputs, teacher: Outputs, batch: Batch) -> Tensor:
        after, before = _compared(self, student, teacher, batch)
        return softened_divergence(after, before, self.temperature) if len(before) else after.sum()

    def probe(self, outputs: Outputs, batch: Batch) -> Outputs:
        """Draw vectors whose covariance is the Fisher information diag(p) − p pᵀ, over the number of positions."""
        (name,) = self.counted(outputs)
        scores = self.scores(outputs, batch)
        p = _softened(scores, self.temperature).softmax(-1)
        vector = p.sqrt() * (2 * torch.randint_like(p, 2) - 1)
        vector = vector - p * vector.sum(-1, keepdim=True)
        real = scored_positions(scores, batch)
        vector = (vector * (len(p) / real.sum().clamp(min=1)).sqrt()).where(real[..., None], 0)
        return {name: vector.movedim(-1, self.axis or _class_axis(outputs[name], batch))}

    def softened(self, temperature: float) -> Self:
        return replace(self, temperature=temperature)

    def scores(self, outputs: Outputs, batch: Batch) -> Tensor:
        scores = outputs[self.counted(outputs)[0]]
        # A bare squeeze() takes a batch of one away.
        return scores[None] if scores.ndim == 1 else scores.movedim(self.axis or _class_axis(scores, batch), -1)


def _compared(task: Task, student: Outputs, teacher: Outputs, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return both models' scores at the positions that count, as (positions, classes)."""
    after, before = task.scores(student, batch), task.scores(teacher, batch)
    assert after is not None
    assert before is not None
    real = scored_positions(before, batch)
    return (after.flatten(0, -2), before.flatten(0, -2)) if real.all() else (after[real], before[real])


def labelled_axis(output: Tensor, labels: Tensor) -> int | None:
    """Return the classes' axis if the labels give one class for each of the output's tokens or pixels, or else None."""
    if output.ndim < 3 or labels.is_floating_point() or labels.shape == output.shape:
        return None
    labels = labels.squeeze(1) if labels.ndim == output.ndim else labels
    for axis in (-1, 1) if output.ndim == 3 else (1, -1):
        *positions, classes = output.movedim(axis, -1).shape
        # A label of -100 or 255 marks a position that is left out.
        if classes > 1 and tuple(positions) == labels.shape and ((labels < classes) | (labels == 255)).all():
            return axis
    return None


def _class_axis(scores: Tensor, batch: Batch) -> int:
    """Guess the classes' axis. Three axes are (inputs, tokens, classes), unless they end in a 1-D signal's length."""
    signal = batch.tensors[0]
    channels_first = signal.ndim == 3 and scores.shape[-1] == signal.shape[2] and scores.shape[1] != signal.shape[1]
    return -1 if scores.ndim == 3 and not channels_first else 1
