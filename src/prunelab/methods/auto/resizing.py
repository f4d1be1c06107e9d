"""A smaller input for a job's model."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain

from torch import nn

from prunelab.console import note
from prunelab.data.batch import first_tensor
from prunelab.errors import OutOfReachError
from prunelab.methods.auto.candidate import Candidate
from prunelab.methods.job import Job
from prunelab.methods.meters import Meters
from prunelab.repair.adapting import adapt
from prunelab.repair.teacher import Teacher
from prunelab.structure.edits import Edit
from prunelab.structure.resizing import Shape, smaller_sizes
from prunelab.structure.running import clone

ADAPTING_SAMPLES, JUDGING_SAMPLES = 1024, 256
# The parts of a budget's saving, on a log scale, that a smaller input is tried for.
SIZE_PARTS = (1.0, 0.6, 0.3)


def teacher_of(job: Job) -> Teacher:
    if "teacher" not in job.memo:
        job.memo["teacher"] = job.teacher or Teacher(job.original, job.train, job.val, job.task)
    teacher: Teacher = job.memo["teacher"]
    return teacher


def sizes_of(job: Job) -> dict[Shape, list[Edit]]:
    """The smaller inputs that the job's original can take, from the largest."""
    if "sizes" not in job.memo:
        can = job.train.preprocessing.kind == "array" and teacher_of(job).storable
        job.memo["sizes"] = smaller_sizes(job.original, job.example) if can else {}
    sizes: dict[Shape, list[Edit]] = job.memo["sizes"]
    return sizes


def nearest_size(sizes: Iterable[Shape], values: float) -> Shape:
    return min(sizes, key=lambda shape: abs(math.log(math.prod(shape) / values)))


def why_not_resized(job: Job) -> str:
    if first_tensor(job.example).ndim != 4 or not teacher_of(job).storable:
        return "The input is not resized: only an image classifier's or embedder's can be."
    return "The input is not resized: the model takes only its own size, or more than one image."


def at_size(job: Job, shape: Shape) -> Job:
    """A job whose original is this one's at a smaller input, repaired. Its `edits` lead there."""
    model, teacher, edits = clone(job.original), teacher_of(job), sizes_of(job)[shape]
    for edit in edits:
        model = edit.apply(model)
    train, val = job.train.at_shape(shape), job.val.at_shape(shape)
    calibration = train.over(train.samples.limited(ADAPTING_SAMPLES, job.seed))
    adapt(model, calibration, teacher, teacher.validation(val).limited(JUDGING_SAMPLES, job.seed))
    return replace(
        job,
        model=model,
        original=model,
        example=train.example(),
        train=train,
        val=val,
        trainer=replace(job.trainer.another(job.trainer.remaining), feed=train),
        signature=job.signature and job.signature.with_shape(shape),
        edits=[*job.edits, *edits],
        details={},
        measured={},
        quantization=None,
        original_quantization=None,
        teacher=teacher,
        memo={},
    )


def best_size(job: Job, cut: Callable[[Job], Candidate]) -> Job:
    """The job itself, or one at a smaller input, whichever `cut` leaves nearest to the original. Its memo has that cut.

    Small inputs are cheap to try, so the sizes rise, from the one that needs no cut, for as long as they get better.
    """
    if not (sizes := sizes_of(job)):
        note(why_not_resized(job))
        return job
    flops = job.budget.ceilings.get("flops", math.inf) / job.budget.start.flops
    share, values = min(flops, Meters(job, False).ceilings.get("latency", 1.0)), first_tensor(job.example)[0].numel()
    fitting = ([shape for shape in sizes if math.prod(shape) <= values * share**part] for part in SIZE_PARTS)
    shapes = dict.fromkeys(max(each, default=min(sizes)) for each in fitting if share < 1)
    best, least, kept = job, math.inf, None
    for tried in chain((at_size(job, shape) for shape in shapes), [job]):
        tried.memo["original"] = job.deployed_original
        try:
            candidate = cut(tried)
        except OutOfReachError:
            break
        if (found := divergence(tried, candidate.model)) >= least:
            break
        best, least, kept = tried, found, candidate
    best.memo["cut"] = kept
    if best is not job:
        note(f"The input shrinks to {' x '.join(map(str, best.train.preprocessing.shape or ()))}.")
    return best


def divergence(job: Job, model: nn.Module) -> float:
    """From the teacher, on validation inputs."""
    return -teacher_of(job).validation(job.val).limited(JUDGING_SAMPLES, job.seed)(model).score
