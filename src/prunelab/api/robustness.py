"""The robustness benchmarks that were asked for, bound to a model's preprocessing and classes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import nn

from prunelab.api.checks import require_classes, require_fit
from prunelab.api.reading import gather
from prunelab.api.subject import Subject
from prunelab.data import ArrayPreprocessing, Data, Feed, Samples
from prunelab.evaluation import Measurement
from prunelab.evaluation.measurement import predictions
from prunelab.evaluation.robustness.attacks import Attack, ValidRange
from prunelab.evaluation.robustness.corruptions import (
    CORRUPTIONS,
    CorruptedStore,
    read_cifar_c,
    read_imagenet_c,
    require_corruptible,
)
from prunelab.evaluation.robustness.options import ATTACKS, Request, Robustness, RobustnessOptions, parse_requests
from prunelab.support.errors import PrunelabError, validated

# From a model to its accuracy, or to its accuracy under each corruption.
Benchmark = Callable[[nn.Module], float | dict[str, float]]


class Benchmarks:
    """The robustness benchmarks of a run. All are read at once, so a missing one is refused before any long work."""

    def __init__(
        self,
        robustness: Robustness,
        options: Mapping[str, Any] | None,
        subject: Subject,
        tested: Samples,
        limit: int | None,
        seed: int,
    ) -> None:
        self._options = validated(RobustnessOptions, options or {}, "robustness setting")
        self._subject, self._tested, self._limit, self._seed = subject, tested, limit, seed
        self._benchmarks = {request.name: self._bound(request) for request in parse_requests(robustness)}
        self._asked = robustness, options

    def of(self, subject: Subject) -> "Benchmarks":
        """Return the same benchmarks with another subject's preprocessing."""
        return Benchmarks(*self._asked, subject, self._tested, self._limit, self._seed)

    def added_to(self, measurement: Measurement, model: nn.Module) -> Measurement:
        """Run the benchmarks on the model, and return the measurement with their figures."""
        if not self._benchmarks:
            return measurement
        found = {name: benchmark(model) for name, benchmark in self._benchmarks.items()}
        means = {name: fmean(each.values()) if isinstance(each, dict) else each for name, each in found.items()}
        listed = {name: each for name, each in found.items() if isinstance(each, dict)}
        return replace(
            measurement, robustness=means, mean_robust_accuracy=fmean(means.values()), by_corruption=listed or None
        )

    def _bound(self, request: Request) -> Benchmark:
        subject, options, kind = self._subject, self._options, request.kind
        if not subject.is_plain:
            raise PrunelabError("`--robustness` needs a classifier that takes one tensor and gives only its scores.")
        if kind in ATTACKS:
            are_images = subject.example.ndim == 4
            valid = ValidRange.of(subject.feed(subject.data.main), are_images)
            attack = Attack(valid, options.epsilon, options.pgd_steps if kind == "pgd" else None, self._seed)
            return partial(attack.accuracy, feed=subject.feed(self._tested))
        if kind == "shift":
            shifted = self._feed(gather([subject], request.source, options=subject.data.spelling()))
            return partial(accuracy_of, feed=shifted)
        feeds = self._generated() if kind == "corruptions" else self._published(kind, Path(request.source))
        return lambda model: {name: accuracy_of(model, feed) for name, feed in feeds.items()}

    def _feed(self, data: Data) -> Feed:
        subject = self._subject
        data = data.labelled_as(subject.manifest.classes)
        require_fit(subject, data, has_one_shape=True)
        require_classes(data, subject.class_count or 0, are_named=subject.classes is not None)
        return subject.feed((data.test or data.main).limited(self._limit, self._seed))

    def _published(self, kind: str, folder: Path) -> dict[str, Feed]:
        read = read_cifar_c if kind == "cifar-c" else read_imagenet_c
        sets = read(folder.expanduser(), self._options.severity_of(kind))
        feeds = {name: self._feed(data) for name, data in sets.items()}
        preprocessing = self._subject.preprocessing
        assert isinstance(preprocessing, ArrayPreprocessing)
        # These images were cropped before they were corrupted.
        whole = preprocessing.model_copy(update={"crop": 1.0, "processor": None})
        return {
            name: replace(feed, samples=self._subset_for(feed.samples, number), preprocessing=whole)
            for number, (name, feed) in enumerate(feeds.items())
        }

    def _generated(self) -> dict[str, Feed]:
        if self._subject.data.reading:
            raise PrunelabError("The benchmark corruptions is for images. For tables, use shift=, fgsm or pgd.")
        require_corruptible(self._subject.feed(self._tested))
        severity, feeds = self._options.severity_of("corruptions"), {}
        for number, name in enumerate(CORRUPTIONS):
            store = CorruptedStore(self._tested.store, name, severity, self._seed)
            feeds[name] = self._subject.feed(replace(self._subset_for(self._tested, number), store=store))
        return feeds

    def _subset_for(self, samples: Samples, number: int) -> Samples:
        """Draw one corruption's images. Under a limit each gets others, so that their mean rests on more."""
        return samples.limited(self._options.corruption_limit, (self._seed + number + 1) % 2**32)


def accuracy_of(model: nn.Module, feed: Feed) -> float:
    return int((predictions(model, feed) == feed.samples.labels).sum()) / len(feed)
