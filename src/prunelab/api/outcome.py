"""From a method's candidate to a result: its comparison with the original, its budget and its record."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from prunelab.api.comparing import Comparer, PairedTiming, warn_if_busy, warn_of_speed
from prunelab.api.options import Options
from prunelab.api.results import PruneResult, finished, has_collapsed
from prunelab.artifact import Manifest
from prunelab.artifact.detector import Detector
from prunelab.data import Splits
from prunelab.evaluation import Measurement
from prunelab.intrusion.baselines import flash_of, with_baselines
from prunelab.intrusion.calibration import DetectorPlan
from prunelab.methods import Budget, Candidate, Problem
from prunelab.structure.cost import Cost
from prunelab.structure.modules.tensors import count_nonzero_weights, prunable_weights
from prunelab.support.console import warn
from prunelab.targets.registry import provider_of
from prunelab.targets.target import TimedTarget

MOST_STORED_EVENTS = 50


@dataclass(frozen=True)
class ResultBuilder:
    """One model's problem, with all that is needed to turn a candidate into a result."""

    options: Options
    problem: Problem
    # The manifest that a result starts from.
    manifest: Manifest
    comparer: Comparer
    detection: DetectorPlan
    timer: TimedTarget | None
    # The names of the baselines to measure beside a result, and the samples that they use.
    baselines: Sequence[str]
    splits: Splits

    def build(
        self, final: Candidate, known: Measurement | None, seconds: float, timing: PairedTiming | None = None
    ) -> PruneResult:
        """Calibrate, measure and record a candidate. `known` and `timing` are the original's, if they were made."""
        problem, budget, data = self.problem, final.budget or self.problem.budget, final.data
        inputs = {"preprocessing": data.manifest.preprocessing, "signature": data.manifest.signature}
        manifest = self.manifest.model_copy(update={"detector": self._calibrated(final, budget), **inputs})
        comparison, manifest, compared_with = self.comparer.compare(final.model, final.shipped(), manifest, known)
        if self.timer:
            if timing is None:
                limits = problem.budget.of_kind("latency")
                timing = PairedTiming.run(self.timer, problem.given.deployed(), final.deployed(), limits)
                if self.options.max_drop is not None and not budget.limits:
                    # The search has said that it changed nothing.
                    warn_if_busy(timing.given, timing.pruned)
                else:
                    warn_of_speed(timing, budget, final.precision)
            comparison = self.comparer.with_times(comparison, compared_with, timing, self.timer)
            if comparison.speedup is None:
                final.details["speedup_over_given"] = timing.speedup
        manifest = manifest.model_copy(update={"edits": (*manifest.edits, *final.edits)})
        final.details |= self._described(final, manifest)
        outcome: dict[str, Any] = {
            "method": self.options.chosen_method.name,
            "task": problem.task.name,
            "target": problem.target.name,
            "precision": final.precision.value,
            "budget": self._budget_report(final, budget, comparison.pruned, timing),
            "steps": final.steps,
            "seconds": seconds,
            "collapsed": has_collapsed(final.diverged, comparison.pruned),
            "details": final.details,
        }
        subject = self.comparer.subject.with_inputs(manifest.preprocessing, manifest.signature)
        subject = subject.with_detector(manifest.detector)
        flash = partial(flash_of, final.deployed, outcome["budget"], final.precision)
        pruned = with_baselines(comparison.pruned, self.baselines, subject, self.splits, flash, problem.seed)
        comparison = replace(comparison, pruned=pruned)
        summary = {"speedup": None} | comparison.to_dict()
        summary |= {"compared_with": "control" if problem.untrained else compared_with}
        summary |= outcome | {"details": _abridged(final.details)}
        record = self._provenance() | {"keep": [limit.text for limit in budget.limits]}
        record["precision"] = final.precision.value
        record |= {"steps": final.steps, "training": asdict(final.training or problem.trainer.settings)}
        artifact = finished(subject, final.model, manifest, summary, record, final.quantization)
        return PruneResult(**vars(comparison), artifact=artifact, **outcome)

    def run_key(self) -> tuple[object, ...]:
        """Return the settings by which a run finds its checkpoints."""
        return self._provenance(), sorted(self.options.training_chosen), self.options.timing

    def _provenance(self) -> dict[str, Any]:
        """Return the settings that decide the result, as an artifact records them."""
        options, problem = self.options, self.problem
        return {
            "command": "prune",
            "method": options.chosen_method.name,
            "task": problem.task.name,
            "options": options.method_options.model_dump(mode="json"),
            "keep": [limit.text for limit in options.limits],
            "max_drop": options.max_drop,
            "protect": problem.protect,
            "round_to": problem.round_to,
            **problem.target.provenance(),
            "precision": problem.precision.value,
            "recovery": problem.recovery,
            "seed": problem.seed,
        } | ({"repair": True} if options.adds_repair else {})

    def _calibrated(self, final: Candidate, budget: Budget) -> Detector | None:
        """Set a detector's threshold, and measure its flash again."""
        detector = self.detection.calibrate(final.model, final.shipped, final.data.train, final.data.val)
        if detector is None:
            return None
        final.data = replace(final.data, manifest=final.data.manifest.model_copy(update={"detector": detector}))
        target = provider_of("flash", self.problem.target) if "flash" in budget.bounds else None
        if target:
            flash = target.resources["flash"](target, self.problem.given.deployed(), final.precision)
            final.measured["flash"] = flash.measure(final.deployed())
        return detector

    def _described(self, final: Candidate, manifest: Manifest) -> dict[str, Any]:
        """Return the details that any method's result may have."""
        details: dict[str, Any] = {}
        scales = final.quantization
        if scales:
            stored, layers = len(scales.weights), len(prunable_weights(final.model))
            # The C finds its activations' scales as it runs.
            integer = len(scales.integer_layers) if self.problem.target.integer_kernels else stored
            details["int8"] = {"integer": integer, "weights_only": stored - integer, "float32": max(layers - stored, 0)}
        read = manifest.inputs_read()
        if read:
            details["inputs_read"] = read
        if manifest.preprocessing != self.comparer.subject.given.preprocessing:
            details["input_shape"] = list(manifest.preprocessing.shape or ())
        return details

    def _budget_report(
        self, final: Candidate, budget: Budget, pruned: Measurement, timing: PairedTiming | None
    ) -> dict[str, Any]:
        measured = {kind: (final.measured[kind], *bounds) for kind, bounds in budget.bounds.items()}
        measured |= timing.sizes() if timing and timing.limits else {}
        report = budget.report(Cost(pruned.flops, pruned.params), count_nonzero_weights(final.model), measured)
        for kind, ceiling in report["ceilings"].items():
            if report["achieved"][kind] > ceiling and not kind.startswith("latency"):
                if kind not in budget.bounds:
                    raise RuntimeError(f"{self.options.chosen_method.name} ended over its budget: {report}")
                warn(f"The final model takes {report['achieved'][kind]:,.0f} bytes of {kind}. Ask for a little less.")
        if report["met"] and timing and timing.limits:
            report["met"] = timing.met()
        return report


def _abridged(details: dict[str, Any]) -> dict[str, Any]:
    """Thin out the events for the artifact, which one for every step would make larger than the dense model."""
    events = details.get("events", ())
    if len(events) <= MOST_STORED_EVENTS:
        return details
    return details | {
        "events": events[:: -math.ceil(len(events) / MOST_STORED_EVENTS)][::-1],
        "event_count": len(events),
        "recovered_total": sum(event["recovered"] for event in events),
    }
