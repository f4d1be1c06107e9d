"""A smaller input for a candidate."""

from torch import nn

from prunelab.data.batch import first_tensor
from prunelab.methods.candidate import Candidate
from prunelab.methods.problem import Problem
from prunelab.repair.adapting import adapt
from prunelab.structure.edits.resizing import Shape, smaller_sizes
from prunelab.training.keep_best import Validation

ADAPTING_SAMPLES, JUDGING_SAMPLES = 1024, 256


def at_smaller_sizes(problem: Problem, model: nn.Module) -> dict[Shape, nn.Module]:
    """Return the model at each smaller size that it can take, if the problem's data and task allow any."""
    can_shrink = problem.train.preprocessing.kind == "array" and problem.teacher.storable
    return smaller_sizes(model, problem.example) if can_shrink else {}


def why_not_resized(problem: Problem) -> str:
    if first_tensor(problem.example).ndim != 4 or not problem.teacher.storable:
        return "The input is not resized: only an image classifier's or embedder's can be."
    return "The input is not resized: the model takes only its own size, or more than one image."


def judge_of(problem: Problem, candidate: Candidate) -> Validation:
    """Return a measure of nearness to the teacher, on validation inputs at the candidate's size."""
    return problem.teacher.validation(candidate.data.val).limited(JUDGING_SAMPLES, problem.seed)


def shrink(problem: Problem, candidate: Candidate, shape: Shape, samples: int | None = None) -> None:
    """Give the candidate a smaller input, and repair it for that."""
    candidate.resize(shape)
    train = candidate.data.train
    calibration = train.over(train.samples.limited(samples or ADAPTING_SAMPLES, problem.seed))
    adapt(candidate.model, calibration, problem.teacher, judge_of(problem, candidate))
