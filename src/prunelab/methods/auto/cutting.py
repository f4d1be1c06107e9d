"""Finding a problem's best cut: analysed, planned and repaired, before any training."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from prunelab.methods import Candidate, Problem
from prunelab.methods.auto.analysis import Analysis, AutoOptions
from prunelab.methods.auto.cuts import Cut, Cuts
from prunelab.methods.auto.planning import Planned, Planner
from prunelab.methods.auto.resizing import nearer_of_cut_and_resized, shrink
from prunelab.methods.auto.sparing import sparing
from prunelab.methods.auto.trials import Trials
from prunelab.methods.meters import Meters
from prunelab.methods.precision import planned_assignments
from prunelab.quantization.integer_graph import Assignment
from prunelab.repair.calibration import FEW_SAMPLES
from prunelab.structure.blocks.chains import find_chains
from prunelab.structure.edits.kinds import LinearLayer, ReplaceLayers, SplitLayer
from prunelab.structure.edits.layers import merges_tokens
from prunelab.structure.modules.running import channels_last, runs
from prunelab.support.console import note, warn
from prunelab.support.errors import OutOfReachError
from prunelab.training.keep_best import MOST_SAMPLES, Score

# Each depth tried is about this share of the one before.
DEPTH_SHARE = 0.4

# The repair is checked on the validation inputs that so many FLOPs pay for.
CHECK_FLOPS, FEWEST_CHECKED, MOST_CHECKED = 3e10, 16, 48
# A rough repair takes a small part of the time of the statistics and the full one, so any model affords a few. More
# plans are tried while their repairs stay within so many FLOPs and layers.
FEWEST_PLANS, MOST_PLANS, TRIAL_FLOPS, TRIAL_LAYERS = 3, 6, 4e11, 240
# A plan is judged on the validation inputs that so many FLOPs pay for.
JUDGING_FLOPS, FEWEST_JUDGED, MOST_JUDGED = 1e11, 48, 384
# Where the scores are saturated, divergences this small are noise.
ROUNDING = 2e-6


@dataclass(frozen=True)
class DepthVariant:
    """The original or a shallower version of it, with its further cuts. Only copies of `candidate` are cut."""

    candidate: Candidate
    cuts: Cuts
    trials: Trials
    # The choices of int8 layers that a plan may be timed at. The candidate has the first.
    assignments: list[Assignment]


def depth_variants(problem: Problem, options: AutoOptions, meters: Meters) -> list[DepthVariant]:
    """Analyse the original, and each shallower version of a plain MLP."""
    problem = sparing(problem, meters)
    calibration = problem.calibration(options.samples)
    if len(calibration.feed) < FEW_SAMPLES:
        warn(f"There are only {len(calibration.feed)} inputs to calibrate on, so auto can repair little. Give more.")
    if merges_tokens(problem.original):
        warn("This model merges its tokens, which the repair cannot match. It is better to prune its original further.")

    def variant(candidate: Candidate) -> DepthVariant:
        model = candidate.model
        cuts = Cuts(Analysis(model, problem, options), calibration)
        assignments = []
        if "latency" in meters.resources and problem.precision.is_quantised:
            all_layers = Assignment(frozenset(), frozenset())
            assignments = [all_layers] if meters.rough else planned_assignments(problem, model)
        trials = Trials(cuts, _RoughLoss(problem, candidate, cuts), _most_plans(cuts, meters))
        return DepthVariant(replace(candidate, assignment=next(iter(assignments), None)), cuts, trials, assignments)

    root = variant(problem.given)
    others = shallower(root.cuts, problem) if options.depth and not problem.budget.width else ()
    return [root, *map(variant, others)]


def shallower(cuts: Cuts, problem: Problem) -> Iterator[Candidate]:
    """Yield versions with evenly spaced hidden layers, each refitted to take over the run of layers before it."""
    graph = cuts.analysis.graph
    chains = find_chains(graph)
    if not cuts.is_chain or len(chains) != 1:
        return
    *hidden, head = chains[0]
    depth, last = len(hidden), len(hidden) - 1
    while depth > 1:
        depth = max(1, min(depth - 1, round(DEPTH_SHARE * depth) if depth > 4 else depth - 1))
        # An activation in the model's own code stays behind its layer, and the first would act on the inputs.
        evenly = np.linspace(0, last, depth) if hidden[0].fixed else np.linspace(0, last, depth + 1)[1:]
        staying = {*evenly.round().astype(int).tolist(), len(hidden)}
        layers: dict[str, LinearLayer | None] = {}
        width = hidden[0].layer.in_features
        for number, link in enumerate([*hidden, head]):
            if number not in staying:
                layers |= dict.fromkeys(link.modules)
                continue
            if number - 1 not in staying and number:
                layers[link.modules[0]] = LinearLayer(in_features=width, out_features=link.layer.out_features)
            width = link.layer.out_features
        if any(cuts.analysis.model.get_submodule(name) in cuts.analysis.protected for name in layers):
            continue
        if not runs(cuts.analysis.shaped([ReplaceLayers(layers=layers)]), problem.example):
            continue
        candidate = _fitted(cuts, problem, layers)
        candidate.details["removed_layers"] = [link.modules[0] for n, link in enumerate(hidden) if n not in staying]
        yield candidate


def _fitted(cuts: Cuts, problem: Problem, layers: dict[str, LinearLayer | None]) -> Candidate:
    cuts.measure()
    cut = problem.given.copy()
    cut.apply(ReplaceLayers(layers=layers))
    for name in filter(layers.get, layers):
        for parameter in cut.model.get_submodule(name).parameters():
            parameter.detach().zero_()
    cuts.refit(cut)
    return cut


def best_cut(problem: Problem, variants: list[DepthVariant], options: AutoOptions, meters: Meters) -> Candidate:
    """Cut each depth to the budget and repair it, and return the one that is nearest to the original."""
    candidates, refusal = [], None
    variants = [_at_best_assignment(problem, variant, meters) for variant in variants]
    for variant in variants:
        try:
            planner = Planner(variant.cuts, problem, meters, variant.trials, variant.candidate.assignment)
            planned = planner.within_budget()
        except OutOfReachError as error:
            refusal = error
            continue
        candidates.append(_cut_to(problem, variant, planned, variants[0].cuts))
        if not candidates[-1].new_edits:
            break
    if refusal and not candidates:
        raise refusal
    if len(candidates) == 1:
        return nearer_of_cut_and_resized(problem, candidates[0], variants[0].candidate, meters, options)
    found = divergences(problem, [each.model for each in candidates])
    return candidates[found.index(min(found))]


def _at_best_assignment(problem: Problem, variant: DepthVariant, meters: Meters) -> DepthVariant:
    """Choose the int8 layers whose rounding, together with the cut that the budget then needs, loses least."""

    def loss(assignment: Assignment) -> float:
        try:
            return assignment.loss + Planner(variant.cuts, problem, meters, variant.trials, assignment).estimated_loss()
        except OutOfReachError:
            return math.inf

    if len(variant.assignments) < 2:
        return variant
    # Where every choice is out of reach, the fastest gives the right refusal.
    best = min(reversed(variant.assignments), key=loss)
    return replace(variant, candidate=replace(variant.candidate, assignment=best))


def _most_plans(cuts: Cuts, meters: Meters) -> int:
    """Return how many plans are worth trying."""
    analysis, calibration = cuts.analysis, cuts.calibration
    # A plain chain's depths are compared instead.
    if cuts.is_chain:
        return 1
    if analysis.options.plans:
        return analysis.options.plans
    # A search's rounds each cut a little, on fresh statistics.
    if meters.rough:
        return 1
    flops = len(calibration.rough().feed) * calibration.flops * calibration.length_share
    affordable = min(TRIAL_FLOPS / max(flops, 1), TRIAL_LAYERS / max(len(analysis.layers), 1))
    return min(max(int(affordable), FEWEST_PLANS), MOST_PLANS)


class _RoughLoss:
    """Makes a cut with a rough repair, and measures its divergence on validation inputs."""

    def __init__(self, problem: Problem, whole: Candidate, cuts: Cuts) -> None:
        self._problem, self._whole, self._cuts = problem, whole, cuts
        self._count = int(np.clip(JUDGING_FLOPS / max(problem.budget.start.flops, 1), FEWEST_JUDGED, MOST_JUDGED))
        # One judge for all the cuts runs the original only once.
        self._judge = problem.nearness.limited(self._count, problem.seed)

    def __call__(self, cut: Cut) -> float:
        problem, judge = self._problem, self._judge
        candidate = self._whole.copy()
        candidate.apply(*cut.edits)
        if cut.edits or cut.splits:
            self._cuts.refit(candidate, cut.splits, rough=True)
        candidate.apply(*cut.splits, *cut.after_repair)
        if cut.input_shape:
            shrink(problem, candidate, cut.input_shape, len(self._cuts.calibration.rough().feed))
            judge = problem.at_size_of(candidate).nearness.limited(self._count, problem.seed)
        with channels_last(problem.original, problem.example), channels_last(candidate.model, candidate.data.example):
            return max(-judge(candidate.model).score, ROUNDING)


def _cut_to(problem: Problem, variant: DepthVariant, planned: Planned, root: Cuts) -> Candidate:
    """Cut a copy of the variant to the plan, and repair it towards the original, whose cuts are `root`."""
    candidate, cut = variant.candidate.copy(), planned.cut
    candidate.measured = planned.measured
    candidate.apply(*cut.edits)
    candidate.details |= variant.cuts.record(planned.plan)
    if variant.trials.record:
        candidate.details["plans"] = variant.trials.record
    if cut.splits:
        candidate.details["ranks"] = {split.layer: split.rank for split in cut.splits}
    if cut.edits or cut.splits:
        candidate = _repaired(problem, candidate, root, cut.splits)
    candidate.apply(*cut.after_repair)
    if cut.input_shape:
        shrink(problem, candidate, cut.input_shape, root.analysis.options.samples)
    return candidate


def _repaired(problem: Problem, candidate: Candidate, root: Cuts, splits: list[SplitLayer]) -> Candidate:
    unrepaired = candidate.copy()
    root.refit(candidate, splits)
    candidate.apply(*splits)
    unrepaired.apply(*splits)
    count = min(MOST_CHECKED, max(FEWEST_CHECKED, int(CHECK_FLOPS / max(problem.budget.start.flops, 1))))
    before, after = divergences(problem, [unrepaired.model, candidate.model], count)
    if after > before + ROUNDING:
        note("On validation inputs the repair did not help, so it was undone. More calibration data may.")
        return unrepaired
    return candidate


def nearness_scores(problem: Problem, models: Sequence[nn.Module], most: int = MOST_SAMPLES) -> list[Score]:
    """Return how near each model is to the original on validation inputs, whose labels are not read."""
    judge = problem.nearness.limited(most, problem.seed)
    with ExitStack() as stack:
        for model in (problem.original, *models):
            stack.enter_context(channels_last(model, problem.example))
        return list(map(judge, models))


def divergences(problem: Problem, models: Sequence[nn.Module], most: int = MOST_SAMPLES) -> list[float]:
    """Return each model's mean divergence from the original, or from the problem's teacher."""
    return [-verdict.score for verdict in nearness_scores(problem, models, most)]
