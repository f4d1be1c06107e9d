"""A smaller input for a job's model."""

from dataclasses import replace

from torch import nn

from prunelab.data.batch import first_tensor
from prunelab.methods.auto.candidate import Candidate
from prunelab.methods.job import Job
from prunelab.repair.adapting import adapt
from prunelab.repair.teacher import Teacher
from prunelab.structure.edits.resizing import Shape, resizing_edits, smaller_sizes
from prunelab.structure.modules.tensors import sharing_copy

ADAPTING_SAMPLES, JUDGING_SAMPLES = 1024, 256


def teacher_of(job: Job) -> Teacher:
    if "teacher" not in job.memo:
        job.memo["teacher"] = job.teacher or Teacher(job.original, job.train, job.val, job.task)
    teacher: Teacher = job.memo["teacher"]
    return teacher


def sizes_of(job: Job, model: nn.Module) -> dict[Shape, nn.Module]:
    """As `smaller_sizes`, where the job's inputs and its task allow any."""
    can = job.train.preprocessing.kind == "array" and teacher_of(job).storable
    return smaller_sizes(model, job.example) if can else {}


def why_not_resized(job: Job) -> str:
    if first_tensor(job.example).ndim != 4 or not teacher_of(job).storable:
        return "The input is not resized: only an image classifier's or embedder's can be."
    return "The input is not resized: the model takes only its own size, or more than one image."


def taking(job: Job, shape: Shape | None) -> Job:
    """The job itself, or a copy whose inputs and original have that shape. Its teacher keeps its own."""
    if shape is None:
        return job
    original, train = sharing_copy(job.original), job.train.at_shape(shape)
    for edit in resizing_edits(original, job.example, shape):
        original = edit.apply(original)
    return replace(
        job,
        original=original,
        example=train.example(),
        train=train,
        val=job.val.at_shape(shape),
        trainer=replace(job.trainer, feed=train),
        signature=job.signature and job.signature.with_shape(shape),
        teacher=teacher_of(job),
        memo={},
    )


def shrink(job: Job, candidate: Candidate, shape: Shape, samples: int | None = None) -> None:
    """Give the candidate a smaller input than the job's, and repair it for that."""
    for edit in resizing_edits(candidate.model, job.example, shape):
        candidate.apply(edit)
    candidate.input_shape, teacher, train = shape, teacher_of(job), job.train.at_shape(shape)
    calibration = train.over(train.samples.limited(samples or ADAPTING_SAMPLES, job.seed))
    judge = teacher.validation(job.val.at_shape(shape)).limited(JUDGING_SAMPLES, job.seed)
    adapt(candidate.model, calibration, teacher, judge)
