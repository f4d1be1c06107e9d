"""A smaller input for a candidate: after a cut, or in the place of one."""

from bisect import bisect_left

from torch import nn

from prunelab.data.batch import first_tensor
from prunelab.methods import Candidate, Problem
from prunelab.methods.auto.analysis import AutoOptions
from prunelab.methods.meters import Meters
from prunelab.repair.adapting import adapt
from prunelab.structure.edits.kinds import ResizePositions
from prunelab.structure.edits.resizing import Shape, smaller_sizes
from prunelab.structure.modules.running import channels_last
from prunelab.structure.modules.tensors import sharing_copy
from prunelab.support.console import note
from prunelab.training.keep_best import Validation

ADAPTING_SAMPLES, JUDGING_SAMPLES = 1024, 256


def at_smaller_sizes(problem: Problem, model: nn.Module) -> dict[Shape, nn.Module]:
    """Return the model at each smaller size that it can take, if the problem's data and task allow any."""
    can_shrink = problem.train.preprocessing.kind == "array" and problem.teacher.teaches_other_sizes
    return smaller_sizes(model, problem.example, any_outputs=not problem.teacher.storable) if can_shrink else {}


def why_not_resized(problem: Problem) -> str:
    if first_tensor(problem.example).ndim != 4 or not problem.teacher.teaches_other_sizes:
        return "The input is not resized: only an image classifier's, embedder's or detector's can be."
    return "The input is not resized: the model takes only its own size, or more than one image."


def _judge_of(problem: Problem, candidate: Candidate) -> Validation:
    """Return a measure of nearness to the teacher, on validation inputs at the candidate's size."""
    return problem.teacher.validation(candidate.data.val).limited(JUDGING_SAMPLES, problem.seed)


def shrink(problem: Problem, candidate: Candidate, shape: Shape, samples: int | None = None) -> None:
    """Give the candidate a smaller input, and repair it for that."""
    candidate.resize(shape)
    train = candidate.data.train
    calibration = train.over(train.samples.limited(samples or ADAPTING_SAMPLES, problem.seed))
    adapt(candidate.model, calibration, problem.teacher, _judge_of(problem, candidate))


def nearer_of_cut_and_resized(
    problem: Problem, cut: Candidate, whole: Candidate, meters: Meters, options: AutoOptions
) -> Candidate:
    """Return the cut or the whole model at a smaller input, whichever is nearer to the original on validation inputs.

    The allocation adds up estimated losses, and can prefer a few channels to a few pixels where that is worse.
    """
    is_cut = not all(isinstance(edit, ResizePositions) for edit in cut.new_edits)
    if not (options.resize and is_cut and len(problem.val)) or meters.rough or problem.budget.width:
        return cut
    resized = _largest_within_budget(problem, whole, meters, options)
    if resized is None:
        return cut

    def nearness(candidate: Candidate) -> float:
        with channels_last(candidate.model, candidate.data.example):
            return _judge_of(problem, candidate)(candidate.model).score

    best = max(cut, resized, key=nearness)
    if best is resized:
        note("On validation inputs, a smaller input alone does better than the cut.")
    return best


def _largest_within_budget(
    problem: Problem, whole: Candidate, meters: Meters, options: AutoOptions
) -> Candidate | None:
    shapes = list(at_smaller_sizes(problem, problem.original))
    tried: dict[Shape, Candidate] = {}

    def fits(shape: Shape) -> bool:
        tried[shape] = whole.copy(sharing_copy)
        tried[shape].resize(shape)
        return meters.admits(tried[shape])

    first = bisect_left(shapes, True, key=fits)
    if first == len(shapes):
        return None
    candidate = whole.copy()
    candidate.measured = tried[shapes[first]].measured
    shrink(problem, candidate, shapes[first], options.samples)
    return candidate
