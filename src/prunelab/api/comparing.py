"""A pruned model beside its original: on the test samples, and in a fresh timing of both exports."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from torch import nn

from prunelab.api.options import Options
from prunelab.api.robustness import Benchmarks
from prunelab.api.subject import Subject
from prunelab.api.user_metric import bound_metric
from prunelab.artifact import Baseline, Manifest
from prunelab.artifact.quantization import NumberFormat
from prunelab.data import ArrayPreprocessing, Samples, Splits
from prunelab.data.batch_stores import LoaderStore
from prunelab.evaluation import Comparison, Measurement
from prunelab.evaluation.examples import picture_examples
from prunelab.evaluation.fidelity import nearness
from prunelab.evaluation.measurement import OPTIONAL_FIELDS
from prunelab.intrusion.calibration import DetectorPlan
from prunelab.methods import Budget, Limit
from prunelab.structure.cost import count_params
from prunelab.structure.edits.resizing import resizing_inputs
from prunelab.support.console import warn
from prunelab.targets.deployed import Deployed
from prunelab.targets.registry import as_shipped
from prunelab.targets.target import TimedTarget
from prunelab.targets.timing import Timing, interleaved
from prunelab.tasks.metrics import finite
from prunelab.tasks.ranking import RankAgreement

NOT_AT_HAND = "The unpruned model is not at hand, so only accuracy has a change. `evaluate --against` gives the rest."
# Outputs are compared on the inputs that so many FLOPs pay for: the first beside an accuracy, the second without one.
COMPARED_FLOPS, FEWEST_COMPARED, MOST_COMPARED = (5e10, 5e11), 16, 1024
# A speed-up below this is within what two timings of one model can differ by.
LEAST_SPEEDUP = 1.05
# A timing that misses its budget, or that a busy machine spoilt, is replaced by one that is this much longer.
LONGER = 3


@dataclass(frozen=True)
class PairedTiming:
    """Two timings that were taken in turns, and the latency `limits` that the second is to meet."""

    given: Timing
    pruned: Timing
    limits: Sequence[Limit] = ()

    @classmethod
    def run(cls, target: TimedTarget, given: Deployed, pruned: Deployed, limits: Sequence[Limit]) -> "PairedTiming":
        def timed_for(seconds: float) -> PairedTiming:
            before, after = interleaved([target.timed(given), target.timed(pruned)], seconds)
            return cls(before, after, limits)

        timing = timed_for(target.timing.seconds)
        return timed_for(LONGER * target.timing.seconds) if limits and not timing.met() else timing

    @property
    def speedup(self) -> float:
        return self.given.median / self.pruned.median

    def ceiling(self) -> float:
        """Return the tightest limit, as a share of the given model's time."""
        return min(float(each.shares[0]) if each.shares else each.count / self.given.median for each in self.limits)

    def met(self) -> bool | None:
        """Say whether the limits are met. That is None if the timing says yes on a machine too busy to trust."""
        if 1 / self.speedup > self.ceiling():
            return False
        return None if self.given.busy or self.pruned.busy else True

    def sizes(self) -> dict[str, tuple[float, float, float]]:
        """Return the time, its ceiling and the time at the start: as shares, and in milliseconds if a limit is."""
        shares = 1 / self.speedup, self.ceiling(), 1.0
        counts = [each.count for each in self.limits if not each.shares]
        if not counts:
            return {"latency": shares}
        return {"latency": shares, "latency_ms": (self.pruned.median, min(counts), self.given.median)}


def warn_if_busy(*timings: Timing) -> None:
    if any(timing.busy for timing in timings):
        spread = max(each.spread for each in timings)
        share = min(1.0, *(each.cpu_share for each in timings))
        warn(
            f"The machine is busy: the times have a spread of {spread:.0%}, and this process had {share:.0%} of a "
            "core. Time the model again when it is idle, with `evaluate --latency`."
        )


def warn_of_speed(timing: PairedTiming, budget: Budget, precision: NumberFormat) -> None:
    warn_if_busy(timing.given, timing.pruned)
    if timing.limits and timing.met() is False:
        asked = " ".join(limit.text for limit in timing.limits)
        warn(
            f"The budget {asked} is missed: the export measures {timing.pruned.median:.3g} ms, or "
            f"{1 / timing.speedup:.1%} of the time. Ask for a little less, on an idle machine."
        )
    elif timing.speedup < LEAST_SPEEDUP and not timing.limits and not budget.of_kind("flash"):
        remedy = _remedy(budget, precision)
        warn(f"The result is not faster: it runs at {timing.speedup:.2f}x the speed of the model given. {remedy}")


def _remedy(budget: Budget, precision: NumberFormat) -> str:
    if budget.of_kind("weights"):
        return "Zeros save time only in the C export. For other runtimes, use `--method auto` and `--keep latency=50%`."
    if precision.is_quantised:
        return "int8 saves little time for this model on this processor. To cut it too, ask for `--keep latency=70%`."
    return "To prune for time, ask `auto` for `--keep latency=50%`, and try `--precision int8`."


def with_nearness(
    comparison: Comparison,
    subject: Subject,
    model: nn.Module,
    original: nn.Module,
    tested: Samples,
    own: Subject | None = None,
) -> Comparison:
    """Add how near the model's outputs are to the original's, on a sample of the test inputs.

    `subject` prepares the inputs, or if the model has a tokeniser of its `own`, only the original's.
    """
    has_accuracy = comparison.pruned.accuracy is not None
    count = int(COMPARED_FLOPS[not has_accuracy] / max(comparison.original.flops, 1))
    feed = subject.feed(tested.limited(min(max(count, FEWEST_COMPARED), MOST_COMPARED), seed=0))
    found = nearness(model, original, feed, subject.task, own.feed(feed.samples) if own else None)
    if has_accuracy:
        # Accuracy says nothing of the order of a reranker's candidates.
        order = {name: value for name, value in found.likeness.items() if name == RankAgreement.name}
        return replace(comparison, fidelity=found.fidelity, likeness=order or None)
    pruned = replace(comparison.pruned, collapsed=comparison.pruned.collapsed or None in found.fidelity.values())
    return replace(comparison, pruned=pruned, fidelity=found.fidelity, likeness=found.likeness or None)


class Comparer:
    """The given model on its test samples, to compare results with.

    Making it reads the benchmarks and runs the user's `metric`, so a fault there shows at once.
    """

    def __init__(self, subject: Subject, splits: Splits, detection: DetectorPlan, options: Options) -> None:
        robustness = options.robustness, options.robustness_options
        self._benchmarks = Benchmarks(*robustness, subject, splits.test, options.limit, options.seed)
        self._metric, self._tested = bound_metric(options.metric, subject, "metric"), splits.test
        detection.require_same_site(subject, splits)
        self.subject = detection.original(subject, splits)
        self._given_metric = finite(self._metric(self._given_as_shipped())) if self._metric else None
        # The last measurement of the given model, with the subject that it was of.
        self._known: tuple[Subject, Measurement] | None = None

    def compare(
        self, model: nn.Module, shipped: nn.Module, manifest: Manifest, known: Measurement | None
    ) -> tuple[Comparison, Manifest, str]:
        """Measure a model that takes the manifest's inputs, beside its original.

        Also returns the manifest with its baseline, and which model the original is: "unpruned" or "given".
        """
        original, manifest, compared_with = self._original(manifest, known)
        subject, resizing, retokenised = self.subject.with_fields(detector=manifest.detector), None, None
        if manifest.preprocessing == subject.preprocessing:
            pruned = self._benchmarks.added_to(subject.measure(model, self._tested, shipped), shipped)
        else:
            smaller = subject.with_fields(preprocessing=manifest.preprocessing, signature=manifest.signature)
            pruned = self._benchmarks.of(smaller).added_to(smaller.measure(model, self._tested, shipped), shipped)
            if isinstance(manifest.preprocessing, ArrayPreprocessing):
                resizing = manifest.preprocessing
            else:
                retokenised = smaller
        if pruned.robustness and not original.robustness:
            warn(NOT_AT_HAND)
        if self._metric:
            original = replace(original, metric=self._given_metric)
            pruned = replace(pruned, metric=finite(self._metric(shipped, resizing)))
        with resizing_inputs(shipped, resizing, subject.task.rescaled) if resizing else nullcontext():
            tested, comparison = self._tested, Comparison(original, pruned)
            examples = (
                () if retokenised else picture_examples(shipped, subject.model, subject.feed(tested), subject.task)
            )
            comparison = with_nearness(comparison, subject, shipped, subject.model, tested, retokenised)
        return comparison, manifest.with_fields(examples=examples), compared_with

    def given(self) -> Measurement:
        """Measure the model as it was given."""
        return replace(self._measured(), metric=self._given_metric)

    def with_times(
        self, comparison: Comparison, compared_with: str, timing: PairedTiming, target: TimedTarget
    ) -> Comparison:
        """Add the times. The original gets one only if it is the model that was given, which is what was timed."""
        given, pruned = (each.to_fields(target.timing, target.runtime) for each in (timing.given, timing.pruned))
        original, subject = comparison.original, self.subject
        is_float = subject.quantization is None
        if original.params == count_params(subject.model) and (is_float or compared_with == "given"):
            original = replace(original, **given)
        return replace(comparison, original=original, pruned=replace(comparison.pruned, **pruned))

    def _given_as_shipped(self) -> nn.Module:
        subject = self.subject
        if subject.quantization is None:
            return subject.model
        return as_shipped(subject.model, subject.deployed(subject.model))

    def _measured(self) -> Measurement:
        subject = self.subject
        if self._known is None or self._known[0] is not subject:
            shipped = self._given_as_shipped()
            self._known = (
                subject,
                self._benchmarks.added_to(subject.measure(subject.model, self._tested, shipped), shipped),
            )
        return self._known[1]

    def _original(self, manifest: Manifest, known: Measurement | None) -> tuple[Measurement, Manifest, str]:
        """Return the unpruned model's measurement, which a pruned artifact carries with it."""
        fingerprint, baseline = self._tested.fingerprint(), manifest.baseline
        detector = manifest.detector
        if detector:
            fingerprint += f" {detector.benign} {detector.false_alarms}"
            fingerprint += f" {detector.site}" if detector.site and detector.false_alarms else ""
        if baseline is None:
            original = known or self._measured()
            baseline = Baseline(test_fingerprint=fingerprint, measurement=original.to_dict())
            return original, manifest.with_fields(baseline=baseline), "unpruned"
        if known:
            return known, manifest, "given"
        # A loader's fingerprint rests on its classes, so without any it cannot tell two sets apart.
        is_anonymous = isinstance(self._tested.store, LoaderStore) and not self.subject.has_classes(self._tested)
        if self._metric or is_anonymous:
            # Only a model at hand can be measured again.
            return self._measured(), manifest, "given"
        if baseline.test_fingerprint == fingerprint:
            # Its benchmarks may have had other settings than this call's.
            left_out = set(OPTIONAL_FIELDS) - {"figures", "detection", "map_by_class"}
            plain = {key: value for key, value in baseline.measurement.items() if key not in left_out}
            return Measurement.from_dict(plain), manifest, "unpruned"
        warn(
            "The unpruned model was measured on other test samples, or at another false-alarm rate or site, so the "
            "changes shown are from the pruned model that was given. `evaluate --against` compares with the unpruned "
            "one."
        )
        return self._measured(), manifest, "given"
