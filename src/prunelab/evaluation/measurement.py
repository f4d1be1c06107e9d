"""A model's accuracy and size on a test split, and the difference between two models."""

from dataclasses import asdict, dataclass, fields
from typing import Any

import torch
from sklearn.metrics import f1_score
from torch import Tensor, nn

from prunelab.console import progress
from prunelab.data import Feed
from prunelab.structure.cost import count_nonzero_params, measure_cost
from prunelab.structure.running import channels_last, evaluating, logits_of

NO_PREDICTION = -1


@dataclass(frozen=True)
class Measurement:
    """`collapsed` is set where scores are not finite, or one class is predicted for a test set of several."""

    accuracy: float
    macro_f1: float
    flops: int
    params: int
    nonzero_params: int
    samples: int
    collapsed: bool = False

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Measurement":
        return cls(**{field.name: values[field.name] for field in fields(cls) if field.name in values})

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]


@dataclass(frozen=True)
class Comparison:
    original: Measurement
    pruned: Measurement

    @property
    def delta_accuracy_pp(self) -> float:
        return 100 * (self.pruned.accuracy - self.original.accuracy)

    @property
    def flops_reduction_pct(self) -> float:
        return 100 * (self.original.flops - self.pruned.flops) / max(self.original.flops, 1)

    def to_dict(self) -> dict[str, Any]:
        return {
            "original": self.original.to_dict(),
            "pruned": self.pruned.to_dict(),
            "delta_accuracy_pp": self.delta_accuracy_pp,
            "flops_reduction_pct": self.flops_reduction_pct,
        }

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]


def predictions(model: nn.Module, feed: Feed) -> Tensor:
    size = feed.inference_batch()
    found = []
    with evaluating(model), channels_last(model, feed.example()):
        for inputs, _ in progress(feed.batches(size), "Evaluating", feed.steps_per_epoch(size)):
            logits = logits_of(model(inputs)).reshape(len(inputs), -1)
            found.append(logits.argmax(1).where(logits.amax(1).isfinite(), NO_PREDICTION))
    return torch.cat(found).cpu()


def measure(model: nn.Module, feed: Feed) -> Measurement:
    """Macro-F1 is the mean over the classes that the test samples have."""
    predicted, labels = predictions(model, feed), feed.samples.labels
    cost = measure_cost(model, feed.example())
    constant = len(predicted.unique()) == 1 < len(labels.unique())
    return Measurement(
        accuracy=int((predicted == labels).sum()) / len(labels),
        macro_f1=float(f1_score(labels, predicted, labels=labels.unique(), average="macro", zero_division=0)),
        flops=cost.flops,
        params=cost.params,
        nonzero_params=count_nonzero_params(model),
        samples=len(labels),
        collapsed=constant or bool((predicted == NO_PREDICTION).any()),
    )
