"""A model's accuracy and size on a test split, and the difference between two models."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, fields
from statistics import fmean
from typing import Any, TypeAlias

import numpy as np
import torch
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support
from torch import Tensor, nn

from prunelab.data import Feed
from prunelab.data.batch import called
from prunelab.evaluation.figures import labelled_figures
from prunelab.structure.cost import count_nonzero_params, measure_cost
from prunelab.structure.modules.running import channels_last, evaluating, logits_of
from prunelab.structure.modules.scores import as_logits
from prunelab.support import distributed
from prunelab.support.console import progress
from prunelab.tasks import Classify, Task

MOST_CLASSES_IN_MATRIX = 100
JOULES_PER_KWH = 3.6e6
NO_PREDICTION = -1
# The fields that `to_dict` leaves out when they are None.
OPTIONAL_FIELDS = (
    *("figures", "robustness", "mean_robust_accuracy", "by_corruption"),
    *("latency_ms", "latency_p95_ms", "latency_settings", "detection", "unfamiliar_rate", "baselines", "bytes"),
    "map_by_class",
)

# From a feed, with its class logits and predicted classes, to further fields of a `Measurement`.
AddedFigures: TypeAlias = Callable[[Feed, Tensor, Tensor], dict[str, Any]]


def _class_scores(labels: np.ndarray, predicted: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    """Return the fields of a `Measurement` that come from predictions. Macro-F1 is over the classes in `labels`."""
    numbers = np.arange(len(classes))
    precision, recall, f1, support = precision_recall_fscore_support(labels, predicted, labels=numbers, zero_division=0)
    small = len(classes) <= MOST_CLASSES_IN_MATRIX and (predicted >= 0).all()
    return {
        "accuracy": float((labels == predicted).mean()),
        "macro_f1": float(f1[support > 0].mean()),
        "per_class": {
            name: {"precision": float(p), "recall": float(r), "f1": float(f), "support": int(count)}
            for name, p, r, f, count in zip(classes, precision, recall, f1, support, strict=True)
        },
        "confusion_matrix": confusion_matrix(labels, predicted, labels=numbers).tolist() if small else None,
    }


def energy_estimate(before_ms: float, after_ms: float, settings: dict[str, Any]) -> dict[str, Any]:
    """Estimate the energy saved on a million inputs, if the device draws `watts` while it computes and none otherwise.

    >>> energy_estimate(5.6, 2.0, {"batch": 1, "watts": 10, "grid_intensity": 500})["co2_saved_g_per_million"]
    5.0
    """
    joules = settings["watts"] * (before_ms - after_ms) / 1000 / settings["batch"] * 1e6
    return {
        "energy_saved_pct": 100 * (1 - after_ms / before_ms),
        "energy_saved_wh_per_million": round(1000 * joules / JOULES_PER_KWH, 9),
        "co2_saved_g_per_million": round(joules / JOULES_PER_KWH * settings["grid_intensity"], 9),
        "watts": settings["watts"],
        "grid_intensity": settings["grid_intensity"],
        "basis": "An estimate: measured time x assumed power x assumed grid intensity. No power was measured.",
    }


@dataclass(frozen=True)
class Measurement:
    """One model's accuracy and size on the test samples. A figure that does not apply, or was not asked for, is None.

    Attributes:
        accuracy: The share of samples, tokens or pixels that get the right class, from 0 to 1.
        macro_f1: The mean F1 score of the classes that occur in the test samples.
        flops: The multiply-accumulates for one input.
        params: The number of parameters.
        nonzero_params: The number of parameters that are not zero.
        samples: The number of test samples.
        collapsed: Whether scores are not finite, or one class is predicted for a test set of several.
        false_alarm_rate: The share of benign samples that are called an attack.
        per_class: The `precision`, `recall`, `f1` and `support` of each class, by its name.
        confusion_matrix: Counts with a row for each true class, in the order of `per_class`, for up to 100 classes.
        robustness: The accuracy on each robustness benchmark.
        mean_robust_accuracy: The mean of `robustness`.
        by_corruption: For each benchmark of corruptions, the accuracy under each corruption.
        latency_ms: The median time of one batch, in milliseconds.
        latency_p95_ms: The 95th percentile of that time.
        latency_settings: How it was timed, such as the `runtime`, `batch` and `threads`, and the times' `spread`.
        metric: The value of your own metric.
        figures: The task's own figures, such as `psnr` or `mean_iou`.
        detection_rate: The share of attacks that are called any attack.
        detection: The `curve` of (false-alarm rate, detection rate), and each attack's recall under `by_attack`.
        unfamiliar_rate: The share of samples that are flagged as unlike the training data.
        baselines: The figures of a decision `tree` and of gradient `boosting` on the same data.
        bytes: The size of an exported file, or of a generating model in its runtime.
        map_by_class: For a detector of boxes, each class's `map`, `map50` and `support`, by its name.

    Examples:
        >>> found = Measurement(accuracy=0.9, macro_f1=0.8, flops=400, params=50, nonzero_params=50, samples=10)
        >>> found.accuracy, found["flops"], "latency_ms" in found.to_dict()
        (0.9, 400, False)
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
    bytes: int | None = None
    map_by_class: dict[str, dict[str, float]] | None = field(default=None, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as a dict for JSON, without the optional ones that were not measured."""
        return {key: value for key, value in asdict(self).items() if value is not None or key not in OPTIONAL_FIELDS}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Measurement":
        """Make a measurement from a dict.

        Args:
            values: What `to_dict` returned. Keys that are not fields are ignored.
        """
        return cls(**{each.name: values[each.name] for each in fields(cls) if each.name in values})

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]


@dataclass(frozen=True)
class Comparison:
    """A pruned model's measurement beside the original's.

    Attributes:
        original: The measurement of the model that it is compared with.
        pruned: The measurement of the pruned model.
        fidelity: The error of each output, by its name, relative to how the original's channels vary between inputs.
        likeness: Where there is no accuracy, the task's figures for the pair, such as `agreement` or `cosine`.

    Examples:
        >>> original = Measurement(accuracy=0.75, macro_f1=0.7, flops=400, params=50, nonzero_params=50, samples=8)
        >>> pruned = Measurement(accuracy=0.5, macro_f1=0.4, flops=100, params=20, nonzero_params=20, samples=8)
        >>> comparison = Comparison(original, pruned)
        >>> comparison.delta_accuracy_pp, comparison.flops_reduction_pct, comparison.speedup
        (-25.0, 75.0, None)
    """

    original: Measurement
    pruned: Measurement
    fidelity: dict[str, float | None] | None = field(default=None, kw_only=True)
    likeness: dict[str, float | None] | None = field(default=None, kw_only=True)

    @property
    def delta_accuracy_pp(self) -> float | None:
        """The change in accuracy in percentage points, negative for a loss. None unless both have an accuracy."""
        before, after = self.original.accuracy, self.pruned.accuracy
        return None if before is None or after is None else 100 * (after - before)

    @property
    def flops_reduction_pct(self) -> float:
        """The percentage of the original's FLOPs that is gone."""
        return 100 * (self.original.flops - self.pruned.flops) / max(self.original.flops, 1)

    @property
    def delta_robustness_pp(self) -> dict[str, float]:
        """The change in accuracy on each robustness benchmark that both have, in percentage points."""
        before, after = self.original.robustness or {}, self.pruned.robustness or {}
        return {name: 100 * (after[name] - before[name]) for name in after if name in before}

    @property
    def speedup(self) -> float | None:
        """The original's latency over the pruned model's. None unless both were timed."""
        before, after = self.original.latency_ms, self.pruned.latency_ms
        return before / after if before and after else None

    def to_dict(self) -> dict[str, Any]:
        """Return both measurements and their differences as a dict for JSON, with an `energy_estimate` if timed."""
        asked: dict[str, Any] = {}
        before, after, settings = self.original.latency_ms, self.pruned.latency_ms, self.pruned.latency_settings
        if before and after and settings:
            asked |= {"speedup": self.speedup, "energy_estimate": energy_estimate(before, after, settings)}
        deltas = self.delta_robustness_pp
        if deltas:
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
    """Return each input's predicted class, in the feed's order. It is NO_PREDICTION if its top score is not finite."""
    return _map_logits(model, feed, _top_class) if len(feed) else torch.empty(0, dtype=torch.long)


def class_logits(model: nn.Module, feed: Feed) -> Tensor:
    return as_logits(_map_logits(model, feed, Tensor.float))


def _top_class(logits: Tensor) -> Tensor:
    return logits.argmax(1).where(logits.amax(1).isfinite(), NO_PREDICTION)


def _map_logits(model: nn.Module, feed: Feed, kept: Callable[[Tensor], Tensor]) -> Tensor:
    with evaluating(model), channels_last(model, feed.example()):
        parts = feed.parts()
        own = distributed.share_of(parts)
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
    added: AddedFigures | None = None,
) -> Measurement:
    """Measure the sizes of `model`, and the scores of its export `shipped` if that is given, or else its own.

    With `classes`, each sample's label is one of them. Otherwise the `task` says what the labels mean.
    """
    scored = model if shipped is None else shipped
    if classes is None:
        fields: dict[str, Any] = {"accuracy": None, "macro_f1": None} | labelled_figures(
            scored, feed, task or Classify()
        )
    else:
        fields = _class_figures(scored, feed, classes, added)
    cost = measure_cost(model, feed.example())
    return Measurement(
        **fields, flops=cost.flops, params=cost.params, nonzero_params=count_nonzero_params(model), samples=len(feed)
    )


def _class_figures(model: nn.Module, feed: Feed, classes: Sequence[str], added: AddedFigures | None) -> dict[str, Any]:
    if added:
        logits = class_logits(model, feed)
        predicted = _top_class(logits)
        fields = added(feed, logits, predicted)
    else:
        # All the logits of a large test set may not fit in memory.
        predicted = predictions(model, feed)
        fields = {}
    labels = feed.samples.labels
    is_constant = len(predicted.unique()) == 1 < len(labels.unique())
    fields["collapsed"] = is_constant or bool((predicted == NO_PREDICTION).any())
    return fields | _class_scores(labels.numpy(), predicted.numpy(), classes)
