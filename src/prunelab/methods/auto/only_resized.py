"""The whole model at a smaller input, as a rival to the allocation's cut.

The allocation adds up estimated losses, and can prefer a few channels to a few pixels where that is the worse choice.
"""

from bisect import bisect_left

from prunelab.console import note
from prunelab.methods.auto.candidate import Candidate
from prunelab.methods.auto.options import AutoOptions
from prunelab.methods.auto.resizing import JUDGING_SAMPLES, shrink, sizes_of, taking, teacher_of
from prunelab.methods.job import Job
from prunelab.methods.meters import Meters
from prunelab.structure.cost.counting import measure_cost
from prunelab.structure.edits.kinds import ResizePositions
from prunelab.structure.edits.resizing import Shape, resizing_edits
from prunelab.structure.modules.running import channels_last
from prunelab.structure.modules.tensors import sharing_copy


def nearer_of_cut_and_resized(
    job: Job, cut: Candidate, whole: Candidate, meters: Meters, options: AutoOptions
) -> Candidate:
    """Of the two, the one whose outputs are nearer to the original's on validation inputs."""
    is_cut = not all(isinstance(edit, ResizePositions) for edit in cut.edits)
    if not (options.resize and is_cut and len(job.val)) or meters.rough or job.budget.width:
        return cut
    if (resized := _largest_within_budget(job, whole, meters, options)) is None:
        return cut

    def nearness(candidate: Candidate) -> float:
        own = taking(job, candidate.input_shape)
        with channels_last(candidate.model, own.example):
            return teacher_of(job).validation(own.val).limited(JUDGING_SAMPLES, job.seed)(candidate.model).score

    if (best := max(cut, resized, key=nearness)) is resized:
        note("On validation inputs, a smaller input alone does better than the cut.")
    return best


def _largest_within_budget(job: Job, whole: Candidate, meters: Meters, options: AutoOptions) -> Candidate | None:
    shapes, measured = list(sizes_of(job, job.original)), dict[Shape, dict[str, float]]()

    def fits(shape: Shape) -> bool:
        shaped, own = whole.copy(sharing_copy), taking(job, shape)
        for edit in resizing_edits(shaped.model, job.example, shape):
            shaped.apply(edit)
        if not job.budget.allows(measure_cost(shaped.model, own.example)):
            return False
        measured[shape] = {kind: meters.size(shaped.model, kind, shaped.assignment, own) for kind in meters.resources}
        return all(size <= meters.aim(kind) for kind, size in measured[shape].items())

    if (first := bisect_left(shapes, True, key=fits)) == len(shapes):
        return None
    candidate = whole.copy()
    candidate.measured = measured[shapes[first]]
    shrink(job, candidate, shapes[first], options.samples)
    return candidate
