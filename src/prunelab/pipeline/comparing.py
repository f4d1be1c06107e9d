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
from prunelab.structure.cost import count_params
from prunelab.targets.timing import LatencyOptions, Timed, interleaved


class Comparer:
    """Making it refuses, before the work, a benchmark that is missing or a model that cannot be timed."""

    def __init__(
        self, subject: Subject, tested: Samples, benchmarks: Benchmarks, timing: LatencyOptions | None
    ) -> None:
        self._subject, self._tested, self._benchmarks, self._timing = subject, tested, benchmarks, timing
        self._unpruned = timing and Timed(subject.deployed(subject.model), timing)

    def compare(
        self, model: nn.Module, manifest: Manifest, known: Measurement | None
    ) -> tuple[Comparison, Manifest, str]:
        """Also gives the manifest with its baseline, and what the original is: "unpruned" or "given"."""
        original, manifest, compared_with = self._original(manifest, known)
        pruned = self._measured(model)
        if self._unpruned and (timing := self._timing):
            timings = interleaved([self._unpruned, Timed(self._subject.deployed(model), timing)], timing.seconds)
            before, after = (each.to_fields(timing) for each in timings)
            # The model that was given may be a pruned one, whose time is not the original's.
            if original.params == count_params(self._subject.model):
                original = replace(original, **before)
            pruned = replace(pruned, **after)
        if (pruned.robustness and not original.robustness) or (pruned.latency_ms and not original.latency_ms):
            warn(
                "The unpruned model is not at hand, so only accuracy has a change. `evaluate --against` gives the rest."
            )
        return Comparison(original, pruned), manifest, compared_with

    def _measured(self, model: nn.Module) -> Measurement:
        return self._benchmarks.added_to(self._subject.measure(model, self._tested), model)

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
