"""From a method's candidate to a result: its comparison with the original, its budget and its record."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from prunelab.api.comparing import Comparer, PairedTiming, warn_if_busy, warn_of_speed
from prunelab.api.options import Options
from prunelab.api.results import PruneResult, finished, has_collapsed
from prunelab.data import Splits
from prunelab.data.tokenising import TextPreprocessing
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
        problem, budget = self.problem, final.budget or self.problem.budget
        self._calibrate(final, budget)
        comparison, manifest, compared_with = self.comparer.compare(final.model, final.shipped(), final.manifest, known)
        if self.timer:
            if timing is None:
                limits = problem.budget.of_kind("latency")
                timing = PairedTiming.run(self.timer, problem.given.deployed(), final.deployed(), limits)
                if self.options.max_drop is not None and not budget.limits:
                    # The search has said that it changed nothing.
                    warn_if_busy(timing.given, timing.pruned)
                else:
                    warn_of_speed(timing, budget, final.number_format)
            comparison = self.comparer.with_times(comparison, compared_with, timing, self.timer)
            if comparison.speedup is None:
                final.details["speedup_over_given"] = timing.speedup
        final.details |= self._described(final)
        outcome: dict[str, Any] = {
            "method": self.options.chosen_method.name,
            "task": problem.task.name,
            "target": problem.target.name,
            "precision": final.number_format.value,
            "budget": self._budget_report(final, budget, comparison.pruned, timing),
            "steps": final.steps,
            "seconds": seconds,
            "collapsed": has_collapsed(final.diverged, comparison.pruned),
            "details": final.details,
        }
        subject = replace(self.comparer.subject, manifest=manifest)
        flash = partial(flash_of, final.deployed, outcome["budget"], final.number_format)
        pruned = with_baselines(comparison.pruned, self.baselines, subject, self.splits, flash, problem.seed)
        comparison = replace(comparison, pruned=pruned)
        summary = {"speedup": None} | comparison.to_dict()
        summary |= {"compared_with": "control" if problem.untrained else compared_with}
        summary |= outcome | {"details": _abridged(final.details)}
        record = self._provenance() | {"keep": [limit.text for limit in budget.limits]}
        record["precision"] = final.number_format.value
        record |= {"steps": final.steps, "training": asdict(final.training or problem.trainer.settings)}
        artifact = finished(self.comparer.subject, replace(final, manifest=manifest), summary, record)
        return PruneResult(**vars(comparison), artifact=artifact, **outcome)

    def run_key(self) -> tuple[object, ...]:
        """Return the settings by which a run finds its checkpoints."""
        return self._provenance(), sorted(self.options.training_chosen), self.options.timing

    def _provenance(self) -> dict[str, Any]:
        """Return the settings that decide the result, as an artifact records them."""
        options, problem = self.options, self.problem
        switches = {key: True for key, is_on in (("repair", options.adds_repair), ("stock", problem.stock)) if is_on}
        own = {"task": problem.task.name, "round_to": problem.round_to, "precision": problem.precision.value}
        return options.provenance() | own | problem.target.provenance() | switches

    def _calibrate(self, final: Candidate, budget: Budget) -> None:
        """Set a detector's threshold, and measure its flash again."""
        detector = self.detection.calibrate(final.model, final.shipped, final.data.train, final.data.val)
        final.set_fields(detector=detector)
        target = provider_of("flash", self.problem.target) if detector and "flash" in budget.bounds else None
        if target:
            flash = target.resources["flash"](target, self.problem.given.deployed(), final.number_format)
            final.measured["flash"] = flash.measure(final.deployed())

    def _described(self, final: Candidate) -> dict[str, Any]:
        """Return the details that any method's result may have."""
        details: dict[str, Any] = {}
        scales = final.quantization
        if scales:
            stored, layers = len(scales.weights), len(prunable_weights(final.model))
            # The C finds its activations' scales as it runs.
            integer = len(scales.integer_layers) if self.problem.target.integer_kernels else stored
            details["int8"] = {"integer": integer, "weights_only": stored - integer, "float32": max(layers - stored, 0)}
        read = final.manifest.inputs_read()
        if read:
            details["inputs_read"] = read
        own, given = final.preprocessing, self.comparer.subject.preprocessing
        if isinstance(own, TextPreprocessing) and isinstance(given, TextPreprocessing) and own != given:
            details["vocabulary"] = {"tokens": own.token_count, "of": given.token_count}
        elif own != given:
            details["input_shape"] = list(own.shape or ())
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
