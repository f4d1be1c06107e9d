"""Price every kind of cut in loss for each unit of cost, make the cheapest, repair in closed form, then distil."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from sklearn.metrics import f1_score
from torch import Tensor, nn

from prunelab.console import note, warn
from prunelab.data.batch import called
from prunelab.errors import OutOfReachError
from prunelab.evaluation.measurement import predictions
from prunelab.methods.auto.analysis import Analysis
from prunelab.methods.auto.candidate import Candidate
from prunelab.methods.auto.cuts import Cuts
from prunelab.methods.auto.depths import shallower
from prunelab.methods.auto.distilling import distil
from prunelab.methods.auto.fresh import Shape, fresh_network, largest_shape
from prunelab.methods.auto.options import AutoOptions
from prunelab.methods.auto.planning import Planner
from prunelab.methods.auto.resizing import best_size
from prunelab.methods.auto.validation import divergences, verdicts
from prunelab.methods.job import Job
from prunelab.methods.meters import Meters
from prunelab.methods.precision import planned_assignment, quantise
from prunelab.methods.registry import register
from prunelab.methods.width.narrowing import APPLIES_TO
from prunelab.quantization.assignment import Assignment
from prunelab.repair.calibration import FEW_SAMPLES, Calibration
from prunelab.repair.refitting import repair
from prunelab.structure.plain_chain import plain_chain

# The repair is checked on the validation inputs that so many FLOPs pay for.
CHECK_FLOPS, FEWEST_CHECKED, MOST_CHECKED = 3e10, 16, 48
# The layers after a cut are refitted, and make up for much of it: a cut at the input keeps about e to the minus this
# of its loss, but no one layer makes up for more than the given share.
DEPTH_DISCOUNT, MOST_DISCOUNT_PER_LAYER = 3.0, 0.2
MOST_TRIES = 3
# Where the scores are saturated, divergences this small are noise.
ROUNDING = 2e-6
# A repaired model that agrees with the original this often leaves a fresh one nothing to win.
FAITHFUL = 0.99
FRESH_SHARE, FEWEST_FRESH_STEPS = 0.8, 200


@dataclass(frozen=True)
class DepthVariant:
    """The original or a shallower version of it, with its further cuts."""

    candidate: Candidate
    cuts: Cuts
    assignment: Assignment | None


@register(
    "auto",
    applies_to=APPLIES_TO,
    budgets=("flops", "params", "width", "latency", "flash"),
    options=AutoOptions,
    recovery="distill",
    any_task=True,
)
def auto(job: Job, options: AutoOptions) -> None:
    """Cut blocks, channels and inputs by one measure of loss, repair in closed form, then distil. The default."""
    if not job.budget.limits:
        _finish(job, _trained(job, _at_precision(job, Candidate.of(job.original))))
        return
    chosen = job
    if options.resize and not job.budget.width:
        chosen = best_size(job, lambda tried: _best_cut(tried, _meters(tried, options)))
    _prune(chosen, options)
    if chosen is not job:
        job.take_result_of(chosen)
        job.trainer.spent += chosen.trainer.spent
        job.trainer.diverged, job.measured = chosen.trainer.diverged, chosen.measured


def _prune(job: Job, options: AutoOptions) -> None:
    meters = _meters(job, options)
    root: Cuts = job.memo["variants"][0].cuts
    best, refusal = None, None
    try:
        best = _confirmed(job, meters)
    except OutOfReachError as error:
        refusal = error
    if shape := _fresh_shape(job, options, root, meters, best):
        best = _contest(job, best, shape)
    elif best:
        best = _trained(job, best)
    if best is None:
        assert refusal is not None
        raise refusal
    if job.precision == "int8" and best.quantization is None:
        best.quantization = quantise(job, best.model, best.assignment)
    for kind, resource in meters.resources.items():
        # Flash depends on the zeros among the final weights. The final time is for the caller to measure.
        size = best.measured[kind] if resource.noisy else meters.size(best.model, kind)
        job.measured[kind] = size, meters.ceilings[kind], resource.start
    _finish(job, best)
    job.details["calibration_samples"] = len(root.calibration.feed)


def _meters(job: Job, options: AutoOptions) -> Meters:
    """Also analyses the model, the first time."""
    meters = Meters(job, options.int8 or job.precision == "int8")
    if "variants" not in job.memo:
        job.memo["variants"] = list(_variants(job, options, timed="latency" in meters.resources))
    return meters


def _finish(job: Job, best: Candidate) -> None:
    job.model, job.quantization, job.trainer.recipe = best.model, best.quantization, best.recipe or job.trainer.recipe
    job.edits += best.edits
    job.details |= best.details


def _confirmed(job: Job, meters: Meters) -> Candidate:
    """The best cut. If a fresh timing of its export misses the budget, it is made again before any step is spent."""
    best = _at_precision(job, job.memo.pop("cut", None) or _best_cut(job, meters))
    for _ in range(MOST_TRIES - 1):
        timed = not job.is_round and any(resource.noisy for resource in meters.resources.values())
        if not timed or meters.confirm(job.deployed_result(best.model, best.quantization), best.measured):
            break
        note("Timed afresh, the export misses the budget. A smaller model is tried.")
        try:
            best = _at_precision(job, _best_cut(job, meters))
        except OutOfReachError:
            break
    return best


def _at_precision(job: Job, candidate: Candidate) -> Candidate:
    if job.precision == "int8":
        candidate.quantization = quantise(job, candidate.model, candidate.assignment)
    return candidate


def _trained(job: Job, candidate: Candidate) -> Candidate:
    distil(job, candidate, job.trainer.remaining)
    return candidate


def _variants(job: Job, options: AutoOptions, timed: bool) -> Iterator[DepthVariant]:
    calibration = Calibration.of(job.original, job.train, job.budget.start.flops, job.seed, options.samples)
    if len(calibration.feed) < FEW_SAMPLES:
        warn(f"There are only {len(calibration.feed)} inputs to calibrate on, so auto can repair little. Give more.")

    def variant(candidate: Candidate, model: nn.Module) -> DepthVariant:
        """`model` is the candidate's, or the original of which that is a copy."""
        cuts = Cuts(Analysis(model, job, options), calibration)
        assignment = planned_assignment(job, model) if timed and job.precision == "int8" else None
        twins = dict(zip(model.modules(), candidate.model.modules(), strict=True))
        candidate.assignment = assignment and assignment.moved(twins)
        return DepthVariant(candidate, cuts, assignment)

    yield (root := variant(Candidate.of(job.original), job.original))
    for candidate in shallower(root.cuts, job) if options.depth and not job.budget.width else ():
        yield variant(candidate, candidate.model)


def _best_cut(job: Job, meters: Meters) -> Candidate:
    """Each depth is cut to the budget and repaired, and the one nearest to the original wins."""
    variants: list[DepthVariant] = job.memo["variants"]
    candidates, refusal = [], None
    for variant in variants:
        try:
            candidate = _cut(job, variant, meters, _depth_discount(variant.cuts))
        except OutOfReachError as error:
            refusal = error
            continue
        is_whole = candidate.edits == variant.candidate.edits
        candidates.append(candidate if is_whole else _repaired(job, candidate, variants[0].cuts))
        if not candidate.edits:
            break
    if refusal and not candidates:
        raise refusal
    if len(candidates) == 1:
        return candidates[0]
    found = divergences(job, [each.model for each in candidates])
    return candidates[found.index(min(found))]


def _depth_discount(cuts: Cuts) -> float:
    """For each layer. A plain MLP has few, and none of the residual paths by which a later layer repairs an earlier."""
    if plain_chain(cuts.analysis.graph) is not None:
        return 0.0
    return min(MOST_DISCOUNT_PER_LAYER, 1 - math.exp(-DEPTH_DISCOUNT / max(len(cuts.analysis.layers), 1)))


def _cut(job: Job, variant: DepthVariant, meters: Meters, depth_discount: float) -> Candidate:
    candidate = variant.candidate.copy()
    planned = Planner(variant.cuts, job, meters, depth_discount, variant.assignment).within_budget()
    candidate.measured = planned.measured
    for edit in planned.edits:
        candidate.apply(edit)
    candidate.details |= variant.cuts.record(planned.plan)
    return candidate


def _repaired(job: Job, candidate: Candidate, root: Cuts) -> Candidate:
    unrepaired = candidate.copy()
    root.measure()
    with torch.no_grad():
        repair(candidate.model, root.graph, candidate.origins, root.importance, root.calibration, job.trainer.journal)
    count = min(MOST_CHECKED, max(FEWEST_CHECKED, int(CHECK_FLOPS / max(job.budget.start.flops, 1))))
    before, after = divergences(job, [unrepaired.model, candidate.model], count)
    if after > before + ROUNDING:
        note("On validation inputs the repair did not help, so it was undone. More calibration data may.")
        return unrepaired
    return candidate


def _fresh_shape(job: Job, options: AutoOptions, root: Cuts, meters: Meters, best: Candidate | None) -> Shape | None:
    allowed = options.fresh and options.depth and not job.protect and not job.budget.width
    if not allowed or job.train.signature or job.trainer.remaining < FEWEST_FRESH_STEPS:
        return None
    chain = plain_chain(root.analysis.graph)
    with torch.no_grad():
        if (
            chain is None
            or chain.layers[-1].activations
            or not isinstance(called(job.original, job.example.clone()), Tensor)
        ):
            return None
    if best and verdicts(job, [best.model])[0].accuracy >= FAITHFUL:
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
