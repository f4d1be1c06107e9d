"""A pruned model beside its original, on the test samples."""

from dataclasses import replace

from torch import nn

from prunelab.artifact import Baseline, Manifest
from prunelab.console import warn
from prunelab.data import Samples
from prunelab.evaluation import Comparison, Measurement
from prunelab.evaluation.measurement import WHEN_ASKED
from prunelab.pipeline.benchmarks import Benchmarks
from prunelab.pipeline.subject import Subject
from prunelab.pipeline.timing import Race
from prunelab.structure.cost import count_params
from prunelab.targets.registry import as_shipped
from prunelab.targets.target import TimedTarget

NOT_AT_HAND = "The unpruned model is not at hand, so only accuracy has a change. `evaluate --against` gives the rest."


class Comparer:
    def __init__(self, subject: Subject, tested: Samples, benchmarks: Benchmarks) -> None:
        self._subject, self._tested, self._benchmarks = subject, tested, benchmarks

    def compare(
        self, model: nn.Module, shipped: nn.Module, manifest: Manifest, known: Measurement | None
    ) -> tuple[Comparison, Manifest, str]:
        """Also gives the manifest with its baseline, and what the original is: "unpruned" or "given"."""
        original, manifest, compared_with = self._original(manifest, known)
        pruned = self._measured(model, shipped)
        if pruned.robustness and not original.robustness:
            warn(NOT_AT_HAND)
        return Comparison(original, pruned), manifest, compared_with

    def with_times(self, comparison: Comparison, compared_with: str, race: Race, target: TimedTarget) -> Comparison:
        """The original gets a time only if it is the model that was given, which may be a pruned or quantised one."""
        given, pruned = (each.to_fields(target.timing, target.runtime) for each in (race.given, race.pruned))
        original, subject = comparison.original, self._subject
        is_float = subject.given.precision == "float32"
        if original.params == count_params(subject.model) and (is_float or compared_with == "given"):
            original = replace(original, **given)
        return Comparison(original, replace(comparison.pruned, **pruned))

    def _measured(self, model: nn.Module, shipped: nn.Module | None = None) -> Measurement:
        subject = self._subject
        if shipped is None:
            shipped = as_shipped(model, subject.deployed(model)) if subject.given.precision == "int8" else model
        return self._benchmarks.added_to(subject.measure(model, self._tested, shipped), shipped)

    def _original(self, manifest: Manifest, known: Measurement | None) -> tuple[Measurement, Manifest, str]:
        """The unpruned model's measurement, which a pruned artifact carries with it."""
        fingerprint, baseline = self._tested.fingerprint(), manifest.baseline
        if baseline is None:
            original = known or self._measured(self._subject.model)
            baseline = Baseline(test_fingerprint=fingerprint, measurement=original.to_dict())
            return original, manifest.model_copy(update={"baseline": baseline}), "unpruned"
        if known:
            return known, manifest, "given"
        if baseline.test_fingerprint == fingerprint:
            # Its benchmarks may have had other settings than those asked for now.
            plain = {key: value for key, value in baseline.measurement.items() if key not in WHEN_ASKED}
            return Measurement.from_dict(plain), manifest, "unpruned"
        warn(
            "The unpruned model was measured on other test samples, so the changes shown are from the pruned model "
            "that was given. `evaluate --against` compares with the unpruned one."
        )
        return self._measured(self._subject.model), manifest, "given"
