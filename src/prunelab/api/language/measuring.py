"""Measuring models that generate in their target, and making a result of one."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

from prunelab.api.options import Options
from prunelab.artifact import Artifact, Baseline
from prunelab.artifact.artifact import RETURNED
from prunelab.evaluation import Comparison, Measurement
from prunelab.language.examples import Example
from prunelab.language.figures import Verdict, agreement, judged, typical_lengths
from prunelab.language.shapes import Shapes
from prunelab.structure.cost import count_nonzero_params
from prunelab.support.console import warn
from prunelab.support.version import __version__
from prunelab.targets.text import TextTarget, Tokeniser
from prunelab.tasks.metrics import finite


@dataclass(frozen=True)
class Measured:
    """A model with its verdict on the test examples."""

    model: Artifact
    verdict: Verdict
    measurement: Measurement

    def timed(self, fields: dict[str, Any]) -> "Measured":
        return replace(self, measurement=replace(self.measurement, **fields))

    def beside(self, original: "Measured") -> Comparison:
        own, its = (Tokeniser(each.model.manifest).backend.get_vocab() for each in (self, original))
        # The likeliest tokens of two vocabularies cannot be compared.
        likeness = (
            {"agreement": agreement(original.verdict, self.verdict)} if self.verdict.answers or own == its else None
        )
        measurement = replace(self.measurement, collapsed=self.verdict.has_collapsed(original.verdict))
        return Comparison(original.measurement, measurement, likeness=likeness)


class Bench:
    """Some examples and a target, in which models are measured. `original` sets the lengths that are timed."""

    def __init__(self, target: TextTarget, examples: Sequence[Example], original: Artifact, options: Options) -> None:
        self.target, self.examples, self._metric = target, examples, options.metric
        self.lengths = typical_lengths(examples, Tokeniser(original.manifest))

    def judged(self, model: Artifact) -> Verdict:
        with self.target.running(model) as runner:
            return judged(runner, Tokeniser(model.manifest), self.examples)

    def measured(self, model: Artifact) -> Measured:
        verdict, shapes = self.judged(model), Shapes(model)
        cost = shapes.cost(shapes.sizes, shapes.depth)
        measurement = replace(
            self.measurement_of(verdict),
            flops=cost.flops,
            params=cost.params,
            nonzero_params=count_nonzero_params(model.model),
            metric=finite(float(self._metric(model.model))) if self._metric else None,
        )
        return Measured(model, verdict, measurement)

    def measurement_of(self, verdict: Verdict) -> Measurement:
        """Return what running a model shows, which is none of its sizes but that of its file."""
        unknown: dict[str, Any] = dict.fromkeys(("accuracy", "macro_f1", "flops", "params", "nonzero_params"))
        facts: dict[str, Any] = {
            "collapsed": verdict.has_collapsed(verdict),
            "figures": verdict.figures,
            "bytes": verdict.bytes,
        }
        return Measurement(**unknown, **facts, samples=len(self.examples))

    def times(self, models: Sequence[Artifact]) -> list[dict[str, Any]]:
        with ExitStack() as stack:
            return self.target.timed([stack.enter_context(self.target.running(each)) for each in models], self.lengths)

    def timed(self, measured: Sequence[Measured]) -> list[Measured]:
        times = self.times([each.model for each in measured])
        if any(each["latency_settings"]["busy"] for each in times):
            spread = max(each["latency_settings"]["spread"] for each in times)
            warn(
                f"The machine is busy: the times have a spread of {spread:.0%}. Time the model again when it is idle, "
                "with `evaluate --latency`."
            )
        return [each.timed(fields) for each, fields in zip(measured, times, strict=True)]


def stored(model: Artifact, summary: dict[str, Any], step: dict[str, Any], test_fingerprint: str) -> Artifact:
    """Return the model with its measurements, and with `step` added to its history."""
    manifest = model.manifest
    versions = {"prunelab": __version__} | {package: version(package) for package in ("torch", "transformers")}
    fields: dict[str, Any] = {
        "measurements": summary,
        "provenance": (*manifest.provenance, step | {"versions": versions}),
    }
    if "original" in summary and manifest.baseline is None:
        fields["baseline"] = Baseline(test_fingerprint=test_fingerprint, measurement=summary["original"])
    artifact = model.with_fields(**fields)
    RETURNED[artifact.model] = artifact.manifest
    return artifact
