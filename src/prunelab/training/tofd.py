"""Task-Oriented Feature Distillation (Zhang et al. 2020).

Teacher and student get small classifier heads at matching depths. The student's features there are drawn to the
teacher's through a learned, nearly orthogonal map. The heads are no part of either model, so nothing is left
to take out afterwards.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, layer_norm

from prunelab.structure.modules.running import WEIGHT_LAYERS, find_head, infer, logits_of, record_calls
from prunelab.tasks.classify import softened_divergence
from prunelab.training.keep_best import Validation
from prunelab.training.loop import Trainer, Turn
from prunelab.training.losses import Forward, Hook

DEPTHS = 3
HEAD_WIDTH = 64
TEACHER_SHARE = 0.1
FEATURE_WEIGHT = 0.05
ORTHOGONALITY_WEIGHT = 0.03


class Heads(nn.Module):
    """A head on each named layer, from its pooled output to a task-oriented feature and on to class scores."""

    def __init__(self, model: nn.Module, names: Sequence[str], classes: int) -> None:
        super().__init__()
        self._layers = [model.get_submodule(name) for name in names]
        widths = [getattr(layer, "out_features", None) or layer.out_channels for layer in self._layers]
        self.features = nn.ModuleList(nn.Sequential(nn.Linear(n, HEAD_WIDTH), nn.ReLU()) for n in widths)  # type: ignore[arg-type]
        self.classifiers = nn.ModuleList(nn.Linear(HEAD_WIDTH, classes) for _ in names)
        self._pooled: dict[nn.Module, Tensor] = {}

    @contextmanager
    def attached(self) -> Iterator[None]:
        def tap(layer: nn.Module, inputs: object, output: Tensor) -> None:
            channels_first = output.movedim(-1, 1) if isinstance(layer, nn.Linear) else output
            pooled = channels_first.reshape(*channels_first.shape[:2], -1).mean(2).float()
            self._pooled[layer] = layer_norm(pooled, pooled.shape[1:])

        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_hook(tap))
            yield

    def forward(self) -> list[tuple[Tensor, Tensor]]:
        """Return (feature, scores) at each depth, for the batch that the model has just seen."""
        features = [head(self._pooled[layer]) for head, layer in zip(self.features, self._layers, strict=True)]
        return [(feature, classifier(feature)) for feature, classifier in zip(features, self.classifiers, strict=True)]


def matching_depths(student: nn.Module, teacher: nn.Module, example: Tensor) -> list[str]:
    """Choose evenly spaced layers that both models have under one name, and that see one row for each input."""

    def layers(model: nn.Module) -> list[str]:
        head, calls = find_head(model, example), record_calls(model, example)
        hidden = (c for c in calls if isinstance(c.module, WEIGHT_LAYERS) and c.module is not head)
        return [call.name for call in hidden if call.output is not None and len(call.output) == len(example)]

    in_teacher = set(layers(teacher))
    shared = [name for name in dict.fromkeys(layers(student)) if name in in_teacher]
    return list(dict.fromkeys(shared[math.ceil(len(shared) * (i + 1) / DEPTHS) - 1] for i in range(DEPTHS) if shared))


def orthogonality(matrix: Tensor) -> Tensor:
    """Return ‖AAᵀ − I‖ + ‖AᵀA − I‖, for a square A."""
    identity = torch.eye(len(matrix), device=matrix.device)
    return torch.dist(matrix @ matrix.T, identity) + torch.dist(matrix.T @ matrix, identity)


def fit_with_tofd(
    trainer: Trainer,
    student: nn.Module,
    teacher: nn.Module,
    steps: int,
    hooks: Sequence[Hook],
    keep_zeros: bool,
    validation: Validation | None = None,
) -> None:
    """Train the teacher's heads and then the student, in `steps` altogether."""
    example = trainer.feed.example()
    names, classes = matching_depths(student, teacher, example), infer(teacher, example).shape[1]
    teacher_heads, student_heads = (Heads(model, names, classes).to(example.device) for model in (teacher, student))
    maps = [nn.Parameter(torch.eye(HEAD_WIDTH, device=example.device)) for _ in names]

    def teacher_loss(model: Forward, inputs: Tensor, labels: Tensor) -> Tensor:
        with torch.no_grad():
            model(inputs)
        return torch.stack([cross_entropy(scores, labels) for _, scores in teacher_heads()]).sum()

    def student_loss(model: Forward, inputs: Tensor, labels: Tensor) -> Tensor:
        with torch.no_grad():
            target, targets = logits_of(teacher(inputs.clone())), teacher_heads()
        logits = logits_of(model(inputs))
        loss = cross_entropy(logits, labels) + softened_divergence(logits, target)
        for (feature, scores), (its_feature, its_scores), matrix in zip(student_heads(), targets, maps, strict=True):
            loss = loss + cross_entropy(scores, labels) + softened_divergence(scores, its_scores)
            loss = loss + FEATURE_WEIGHT * (feature @ matrix.T - its_feature).norm(dim=1).mean()
            loss = loss + ORTHOGONALITY_WEIGHT * orthogonality(matrix)
        return loss

    first = int(TEACHER_SHARE * steps) if names else 0
    with teacher_heads.attached(), student_heads.attached():
        heads_only = Turn(trainer.feed, trainer.settings, weights=False, aux=[*teacher_heads.parameters()], aux_rate=5)
        trainer.take_turns(teacher, first, teacher_loss, [heads_only], label="Teacher's heads")
        turn = Turn(trainer.feed, trainer.settings, aux=[*student_heads.parameters(), *maps], hooks=hooks)
        rest = steps - first
        trainer.take_turns(
            student, rest, student_loss, [turn], keep_zeros=keep_zeros, label="Fine-tuning", validation=validation
        )
