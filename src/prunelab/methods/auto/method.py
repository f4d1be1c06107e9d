"""Price every kind of cut in loss for each unit of cost, make the cheapest, repair in closed form, then distil."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch
from sklearn.metrics import f1_score
from torch import Tensor, nn

from prunelab.console import note, warn
from prunelab.errors import OutOfReachError
from prunelab.evaluation.measurement import predictions
from prunelab.methods.auto.analysis import Analysis
from prunelab.methods.auto.candidate import Candidate
from prunelab.methods.auto.cuts import Cuts
from prunelab.methods.auto.depths import shallower
from prunelab.methods.auto.distilling import distil
from prunelab.methods.auto.fresh import Shape, fresh_network, largest_shape
from prunelab.methods.auto.meters import Meters
from prunelab.methods.auto.options import AutoOptions
from prunelab.methods.auto.planning import Planner, channel_multiple
from prunelab.methods.job import Job
from prunelab.methods.registry import register
from prunelab.methods.width.narrowing import APPLIES_TO
from prunelab.repair.calibration import FEW_SAMPLES, Calibration
from prunelab.repair.refitting import repair
from prunelab.structure.plain_chain import plain_chain
from prunelab.structure.running import infer
from prunelab.training.losses import softened_divergence

MOST_VALIDATION_SAMPLES, COMPARED_SAMPLES, CHECKED_SAMPLES = 5000, 512, 48
# Rounded widths force large cuts. In a deep ResNet, each later layer's refit makes up for about this share of one.
DEPTH_DISCOUNT = 0.05
# Where the scores are saturated, divergences this small are noise.
ROUNDING = 1e-4
# A repaired model that agrees with the original this often leaves a fresh one nothing to win.
FAITHFUL = 0.99
FRESH_SHARE, FEWEST_FRESH_STEPS = 0.8, 200


@dataclass(frozen=True)
class DepthVariant:
    """The original or a shallower version of it, with its further cuts."""

    candidate: Candidate
    cuts: Cuts


@register(
    "auto",
    applies_to=APPLIES_TO,
    budgets=("flops", "params", "width", "latency", "flash"),
    options=AutoOptions,
    recovery="distill",
)
def auto(job: Job, options: AutoOptions) -> None:
    """Cut blocks, channels and inputs by one measure of loss, repair in closed form, then distil. The default."""
    meters, candidates, refusal = Meters(job, options.int8), [], None
    if "variants" not in job.memo:
        job.memo["variants"] = list(_variants(job, options))
    root: DepthVariant = job.memo["variants"][0]
    for variant in job.memo["variants"]:
        try:
            candidates.append(_best_cut(job, variant, root.cuts, meters))
        except OutOfReachError as error:
            refusal = error
        if candidates and not candidates[0].edits:
            break
    best = _nearest(job, candidates) if candidates else None
    if shape := _fresh_shape(job, options, root.cuts, meters, best):
        best = _contest(job, best, shape)
    elif best:
        distil(job, best, job.trainer.remaining)
    if best is None:
        assert refusal is not None
        raise refusal
    if "flash" in meters.resources:
        # Its layout depends on its zeros, and a latency budget may have changed it since.
        best.measured["flash"] = meters.size(best.model, "flash")
    job.model, job.trainer.recipe = best.model, best.recipe or job.trainer.recipe
    job.edits += best.edits
    job.measured |= {
        kind: (size, meters.ceiling(kind), meters.resources[kind].start) for kind, size in best.measured.items()
    }
    job.details |= best.details | {"calibration_samples": len(root.cuts.calibration.feed)}


def _variants(job: Job, options: AutoOptions) -> Iterator[DepthVariant]:
    calibration = Calibration.of(job.original, job.train, job.budget.start.flops, job.seed, options.samples)
    if len(calibration.feed) < FEW_SAMPLES:
        warn(f"There are only {len(calibration.feed)} inputs to calibrate on, so auto can repair little. Give more.")

    def priced(model: nn.Module) -> Cuts:
        return Cuts(Analysis(model, job, options), calibration)

    yield DepthVariant(Candidate.of(job.original), root := priced(job.original))
    for candidate in shallower(root, job) if options.depth and not job.budget.width else ():
        yield DepthVariant(candidate, priced(candidate.model))


def _best_cut(job: Job, variant: DepthVariant, root: Cuts, meters: Meters) -> Candidate:
    """With rounded widths, a second plan counts on the later layers to heal a cut. Validation inputs decide."""
    candidates = [first := _cut(job, variant, meters, 0.0)]
    if first.edits == variant.candidate.edits:
        return first
    if channel_multiple(job, meters) > 1:
        # A time that was just met may be just missed when it is measured again.
        with suppress(OutOfReachError):
            if (second := _cut(job, variant, meters, DEPTH_DISCOUNT)).edits != first.edits:
                candidates.append(second)
    return _nearest(job, [_repaired(job, candidate, root) for candidate in candidates], COMPARED_SAMPLES)


def _cut(job: Job, variant: DepthVariant, meters: Meters, depth_discount: float) -> Candidate:
    candidate = variant.candidate.copy()
    planned = Planner(variant.cuts, job, meters, depth_discount).within_budget()
    candidate.measured = planned.measured
    for edit in planned.edits:
        candidate.apply(edit)
    candidate.details |= variant.cuts.record(planned.plan)
    return candidate


def _repaired(job: Job, candidate: Candidate, root: Cuts) -> Candidate:
    unrepaired = candidate.copy()
    with torch.no_grad():
        repair(candidate.model, root.graph, candidate.origins, root.sampled, root.calibration, job.trainer.journal)
    before, after = (_divergence(job, each.model, CHECKED_SAMPLES) for each in (unrepaired, candidate))
    if after > before + ROUNDING:
        note("On validation inputs the repair did not help, so it was undone. More calibration data may.")
        return unrepaired
    return candidate


def _nearest(job: Job, candidates: list[Candidate], most: int = MOST_VALIDATION_SAMPLES) -> Candidate:
    return (
        min(candidates, key=lambda candidate: _divergence(job, candidate.model, most))
        if len(candidates) > 1
        else candidates[0]
    )


def _validation_inputs(job: Job, most: int = MOST_VALIDATION_SAMPLES) -> Iterator[Tensor]:
    feed = job.val if len(job.val) else job.train
    return (inputs for inputs, _ in feed.over(feed.samples.limited(most, job.seed)).batches())


def _divergence(job: Job, model: nn.Module, most: int = MOST_VALIDATION_SAMPLES) -> float:
    pairs = ((infer(model, x), infer(job.original, x)) for x in _validation_inputs(job, most))
    return sum(
        len(student) * float(softened_divergence(student, teacher).nan_to_num(torch.inf)) for student, teacher in pairs
    )


def _fresh_shape(job: Job, options: AutoOptions, root: Cuts, meters: Meters, best: Candidate | None) -> Shape | None:
    allowed = options.fresh and options.depth and not job.protect and not job.budget.width
    if not allowed or job.trainer.remaining < FEWEST_FRESH_STEPS:
        return None
    chain = plain_chain(root.analysis.graph)
    with torch.no_grad():
        if chain is None or chain.layers[-1].activations or not isinstance(job.original(job.example.clone()), Tensor):
            return None
    if best:
        same = [infer(best.model, x).argmax(1) == infer(job.original, x).argmax(1) for x in _validation_inputs(job)]
        if torch.cat(same).float().mean() >= FAITHFUL:
            return None
    return largest_shape(job, meters, options.inputs)


def _contest(job: Job, repaired: Candidate | None, shape: Shape) -> Candidate:
    """Both are trained, out of the same steps, and the validation data decides."""
    fresh = fresh_network(job, shape, int(job.trainer.remaining * (FRESH_SHARE if repaired else 1)))
    if repaired is None:
        return fresh
    distil(job, repaired, job.trainer.remaining)
    feed = job.val if len(job.val) else job.train
    labels = feed.samples.labels
    scores = {
        name: float(f1_score(labels, predictions(candidate.model, feed), labels=labels.unique(), average="macro"))
        for name, candidate in (("repaired", repaired), ("fresh", fresh))
    }
    note(f"Macro-F1 on validation data: {scores['repaired']:.3f} repaired, {scores['fresh']:.3f} for a fresh network")
    winner = fresh if scores["fresh"] > scores["repaired"] else repaired
    winner.details["validation_macro_f1"] = scores
    return winner
