"""The whole model at a smaller input, as a rival to the allocation's cut.

The allocation adds up estimated losses, and can prefer a few channels to a few pixels where that is the worse choice.
"""

from bisect import bisect_left

from prunelab.console import note
from prunelab.methods.auto.options import AutoOptions
from prunelab.methods.auto.resizing import at_smaller_sizes, judge_of, shrink
from prunelab.methods.candidate import Candidate
from prunelab.methods.meters import Meters
from prunelab.methods.problem import Problem
from prunelab.structure.edits.kinds import ResizePositions
from prunelab.structure.edits.resizing import Shape
from prunelab.structure.modules.running import channels_last
from prunelab.structure.modules.tensors import sharing_copy


def nearer_of_cut_and_resized(
    problem: Problem, cut: Candidate, whole: Candidate, meters: Meters, options: AutoOptions
) -> Candidate:
    """Return whichever has outputs nearer to the original's on validation inputs."""
    is_cut = not all(isinstance(edit, ResizePositions) for edit in cut.edits)
    if not (options.resize and is_cut and len(problem.val)) or meters.rough or problem.budget.width:
        return cut
    if (resized := _largest_within_budget(problem, whole, meters, options)) is None:
        return cut

    def nearness(candidate: Candidate) -> float:
        with channels_last(candidate.model, candidate.data.example):
            return judge_of(problem, candidate)(candidate.model).score

    if (best := max(cut, resized, key=nearness)) is resized:
        note("On validation inputs, a smaller input alone does better than the cut.")
    return best


def _largest_within_budget(
    problem: Problem, whole: Candidate, meters: Meters, options: AutoOptions
) -> Candidate | None:
    shapes, tried = list(at_smaller_sizes(problem, problem.original)), dict[Shape, Candidate]()

    def fits(shape: Shape) -> bool:
        tried[shape] = whole.copy(sharing_copy)
        tried[shape].resize(shape)
        return meters.admits(tried[shape])

    if (first := bisect_left(shapes, True, key=fits)) == len(shapes):
        return None
    candidate = whole.copy()
    candidate.measured = tried[shapes[first]].measured
    shrink(problem, candidate, shapes[first], options.samples)
    return candidate
