"""A model's accuracy and size on a test split, and the difference between two models."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, fields
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from prunelab import distributed
from prunelab.artifact.detector import Detector
from prunelab.console import progress
from prunelab.data import Feed
from prunelab.data.batch import called
from prunelab.evaluation.classes import benign_among, class_scores
from prunelab.evaluation.detection import detection_figures
from prunelab.evaluation.energy import energy_estimate
from prunelab.evaluation.figures import labelled_figures
from prunelab.structure.cost.counting import count_nonzero_params, measure_cost
from prunelab.structure.modules.last_bias import as_logits
from prunelab.structure.modules.running import channels_last, evaluating, logits_of
from prunelab.tasks import Classify, Task

NO_PREDICTION = -1
WHEN_ASKED = (
    "figures",
    "robustness",
    "mean_robust_accuracy",
    "by_corruption",
    "latency_ms",
    "latency_p95_ms",
    "latency_settings",
    "detection",
    "unfamiliar_rate",
    "baselines",
)


@dataclass(frozen=True)
class Measurement:
    """`collapsed` is set where scores are not finite, or one class is predicted for a test set of several.

    The confusion matrix has a row for each true class, in the order of `per_class`. A figure that does not apply is
    None. `metric` is the user's own, and `figures` are the task's, such as `psnr`. `detection_rate` is the share of
    attacks that are called any attack, and `detection` has its curve and its parts.
    """

    accuracy: float | None
    macro_f1: float | None
    flops: int
    params: int
    nonzero_params: int
    samples: int
    collapsed: bool = False
    false_alarm_rate: float | None = None
    per_class: dict[str, dict[str, float]] = field(default_factory=dict, repr=False)
    confusion_matrix: list[list[int]] | None = field(default=None, repr=False)
    robustness: dict[str, float] | None = None
    mean_robust_accuracy: float | None = None
    by_corruption: dict[str, dict[str, float]] | None = field(default=None, repr=False)
    latency_ms: float | None = None
    latency_p95_ms: float | None = None
    latency_settings: dict[str, Any] | None = field(default=None, repr=False)
    metric: float | None = None
    figures: dict[str, float | None] | None = None
    detection_rate: float | None = None
    detection: dict[str, Any] | None = field(default=None, repr=False)
    unfamiliar_rate: float | None = None
    baselines: dict[str, dict[str, Any]] | None = field(default=None, repr=False)

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None or key not in WHEN_ASKED}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Measurement":
        return cls(**{each.name: values[each.name] for each in fields(cls) if each.name in values})

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]


@dataclass(frozen=True)
class Comparison:
    """`fidelity` has the relative error of each output, and `likeness` the task's own figures for the pair."""

    original: Measurement
    pruned: Measurement
    fidelity: dict[str, float | None] | None = field(default=None, kw_only=True)
    likeness: dict[str, float | None] | None = field(default=None, kw_only=True)

    @property
    def delta_accuracy_pp(self) -> float | None:
        before, after = self.original.accuracy, self.pruned.accuracy
        return None if before is None or after is None else 100 * (after - before)

    @property
    def flops_reduction_pct(self) -> float:
        return 100 * (self.original.flops - self.pruned.flops) / max(self.original.flops, 1)

    @property
    def delta_robustness_pp(self) -> dict[str, float]:
        before, after = self.original.robustness or {}, self.pruned.robustness or {}
        return {name: 100 * (after[name] - before[name]) for name in after if name in before}

    @property
    def speedup(self) -> float | None:
        before, after = self.original.latency_ms, self.pruned.latency_ms
        return before / after if before and after else None

    def to_dict(self) -> dict[str, Any]:
        asked: dict[str, Any] = {}
        before, after, settings = self.original.latency_ms, self.pruned.latency_ms, self.pruned.latency_settings
        if before and after and settings:
            asked |= {"speedup": self.speedup, "energy_estimate": energy_estimate(before, after, settings)}
        if deltas := self.delta_robustness_pp:
            asked |= {"delta_robustness_pp": deltas, "delta_mean_robust_accuracy_pp": fmean(deltas.values())}
        return {
            "original": self.original.to_dict(),
            "pruned": self.pruned.to_dict(),
            "delta_accuracy_pp": self.delta_accuracy_pp,
            "flops_reduction_pct": self.flops_reduction_pct,
            "fidelity": self.fidelity,
            "likeness": self.likeness,
        } | asked

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]


def predictions(model: nn.Module, feed: Feed) -> Tensor:
    """Each input's class, in the feed's order."""
    return _map_logits(model, feed, _top_class) if len(feed) else torch.empty(0, dtype=torch.long)


def class_logits(model: nn.Module, feed: Feed) -> Tensor:
    return as_logits(_map_logits(model, feed, Tensor.float))


def _top_class(logits: Tensor) -> Tensor:
    return logits.argmax(1).where(logits.amax(1).isfinite(), NO_PREDICTION)


def _map_logits(model: nn.Module, feed: Feed, kept: Callable[[Tensor], Tensor]) -> Tensor:
    with evaluating(model), channels_last(model, feed.example()):
        own = distributed.share_of(parts := feed.parts())
        batches = progress(feed.stream(own), "Evaluating", len(own))
        found = [kept(logits_of(called(model, inputs)).reshape(len(inputs), -1)) for inputs, _ in batches]
    distributed.broadcast_generators()
    return torch.cat(distributed.in_order(found)).cpu()[torch.cat(parts).argsort()]


def measure(
    model: nn.Module,
    feed: Feed,
    classes: Sequence[str] | None,
    shipped: nn.Module | None = None,
    task: Task | None = None,
    detector: Detector | None = None,
) -> Measurement:
    """The sizes are those of `model`. The scores come from `shipped`, its export, if that is given.

    With `classes`, each sample's label is one of them.
    """
    scored, fields = model if shipped is None else shipped, dict[str, Any](accuracy=None, macro_f1=None)
    if classes is None:
        fields |= labelled_figures(scored, feed, task or Classify())
    else:
        labels, benign = feed.samples.labels, benign_among(classes, detector.benign if detector else ())
        logits = class_logits(scored, feed) if benign else None
        predicted = predictions(scored, feed) if logits is None else _top_class(logits)
        constant = len(predicted.unique()) == 1 < len(labels.unique())
        fields = class_scores(labels.numpy(), predicted.numpy(), classes, benign)
        if logits is not None and 0 < sum(number < logits.shape[1] for number in benign) < logits.shape[1]:
            fields["detection"] = detection_figures(logits.numpy(), feed.samples, classes, benign)
        if familiar := detector and detector.familiar:
            counts = familiar.new_values_in(feed, predicted.numpy())
            fields["unfamiliar_rate"] = float((counts > familiar.most_new).mean())
        fields["collapsed"] = constant or bool((predicted == NO_PREDICTION).any())
    cost = measure_cost(model, feed.example())
    return Measurement(
        **fields, flops=cost.flops, params=cost.params, nonzero_params=count_nonzero_params(model), samples=len(feed)
    )
