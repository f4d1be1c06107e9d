"""From a job to its best cut: analysed, planned and repaired, before any step or rounding."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import torch
from torch import nn

from prunelab.console import note, warn
from prunelab.errors import OutOfReachError
from prunelab.methods.auto.analysis import Analysis
from prunelab.methods.auto.candidate import Candidate
from prunelab.methods.auto.cuts import Cuts
from prunelab.methods.auto.depths import shallower
from prunelab.methods.auto.only_resized import nearer_of_cut_and_resized
from prunelab.methods.auto.options import AutoOptions
from prunelab.methods.auto.planning import Planned, Planner
from prunelab.methods.auto.resizing import shrink
from prunelab.methods.auto.validation import divergences
from prunelab.methods.job import Job
from prunelab.methods.meters import Meters
from prunelab.methods.precision import planned_assignment
from prunelab.quantization.assignment import Assignment
from prunelab.repair.calibration import FEW_SAMPLES, Calibration
from prunelab.repair.low_rank import LowRank
from prunelab.repair.refitting import repair
from prunelab.structure.edits.kinds import SplitLayer
from prunelab.structure.edits.merging import merges_tokens
from prunelab.structure.graph.plain_chain import plain_chain

# The repair is checked on the validation inputs that so many FLOPs pay for.
CHECK_FLOPS, FEWEST_CHECKED, MOST_CHECKED = 3e10, 16, 48
# The layers after a cut are refitted, and make up for much of it: a cut at the input keeps about e to the minus this
# of its loss, but no one layer makes up for more than the given share.
DEPTH_DISCOUNT, MOST_DISCOUNT_PER_LAYER = 3.0, 0.2
# Where the scores are saturated, divergences this small are noise.
ROUNDING = 2e-6


@dataclass(frozen=True)
class DepthVariant:
    """The original or a shallower version of it, with its further cuts."""

    candidate: Candidate
    cuts: Cuts
    assignment: Assignment | None


def _depth_variants(job: Job, options: AutoOptions, meters: Meters) -> Iterator[DepthVariant]:
    calibration = Calibration.of(job.original, job.train, job.budget.start.flops, job.seed, options.samples)
    if len(calibration.feed) < FEW_SAMPLES:
        warn(f"There are only {len(calibration.feed)} inputs to calibrate on, so auto can repair little. Give more.")

    if merges_tokens(job.original):
        warn("This model merges its tokens, which the repair cannot match. It is better to prune its original further.")

    def variant(candidate: Candidate, model: nn.Module) -> DepthVariant:
        """`model` is the candidate's, or the original of which that is a copy."""
        cuts = Cuts(Analysis(model, job, options), calibration)
        assignment = None
        if "latency" in meters.resources and job.precision == "int8":
            assignment = Assignment(frozenset(), frozenset()) if meters.rough else planned_assignment(job, model)
        twins = dict(zip(model.modules(), candidate.model.modules(), strict=True))
        candidate.assignment = assignment and assignment.moved(twins)
        return DepthVariant(candidate, cuts, assignment)

    yield (root := variant(Candidate.of(job.original), job.original))
    for candidate in shallower(root.cuts, job) if options.depth and not job.budget.width else ():
        yield variant(candidate, candidate.model)


def best_cut(job: Job, options: AutoOptions, meters: Meters) -> Candidate:
    """Each depth is cut to the budget and repaired, and the one nearest to the original wins."""
    if "variants" not in job.memo:
        job.memo["variants"] = list(_depth_variants(job, options, meters))
    variants: list[DepthVariant] = job.memo["variants"]
    candidates, refusal = [], None
    for variant in variants:
        try:
            planned = Planner(
                variant.cuts, job, meters, _depth_discount(variant.cuts), variant.assignment
            ).within_budget()
        except OutOfReachError as error:
            refusal = error
            continue
        candidates.append(_made(job, variant, planned, variants[0].cuts, options))
        if not candidates[-1].edits:
            break
    if refusal and not candidates:
        raise refusal
    if len(candidates) == 1:
        return nearer_of_cut_and_resized(job, candidates[0], variants[0].candidate, meters, options)
    found = divergences(job, [each.model for each in candidates])
    return candidates[found.index(min(found))]


def _depth_discount(cuts: Cuts) -> float:
    """For each layer. A plain MLP has few, and none of the residual paths by which a later layer repairs an earlier."""
    if plain_chain(cuts.analysis.graph) is not None:
        return 0.0
    return min(MOST_DISCOUNT_PER_LAYER, 1 - math.exp(-DEPTH_DISCOUNT / max(len(cuts.analysis.layers), 1)))


def _made(job: Job, variant: DepthVariant, planned: Planned, root: Cuts, options: AutoOptions) -> Candidate:
    candidate, cut = variant.candidate.copy(), planned.cut
    candidate.measured = planned.measured
    for edit in cut.edits:
        candidate.apply(edit)
    candidate.details |= variant.cuts.record(planned.plan)
    if cut.splits:
        candidate.details["ranks"] = {split.layer: split.rank for split in cut.splits}
    if cut.edits or cut.splits:
        candidate = _repaired(job, candidate, root, cut.splits)
    for edit in cut.later:
        candidate.apply(edit)
    if cut.input_shape:
        shrink(job, candidate, cut.input_shape, options.samples)
    return candidate


def _repaired(job: Job, candidate: Candidate, root: Cuts, splits: list[SplitLayer]) -> Candidate:
    unrepaired, low_ranks = candidate.copy(), {}
    root.measure()
    for split in splits:
        origin = candidate.origins[owner := (candidate.model.get_submodule(split.layer), "weight")]
        low_ranks[owner] = LowRank(split.rank, root.sensitivity[origin.owner][origin.outputs][:, origin.outputs])
    with torch.no_grad():
        journal = job.trainer.journal
        repair(candidate.model, root.graph, candidate.origins, root.importance, root.calibration, journal, low_ranks)
    for each, split in product((candidate, unrepaired), splits):
        each.apply(split)
    count = min(MOST_CHECKED, max(FEWEST_CHECKED, int(CHECK_FLOPS / max(job.budget.start.flops, 1))))
    before, after = divergences(job, [unrepaired.model, candidate.model], count)
    if after > before + ROUNDING:
        note("On validation inputs the repair did not help, so it was undone. More calibration data may.")
        return unrepaired
    return candidate
