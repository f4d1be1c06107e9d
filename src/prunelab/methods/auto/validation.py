"""How near models are to the original, on validation inputs. Their labels are not read."""

from collections.abc import Sequence
from contextlib import ExitStack

from torch import nn

from prunelab.methods.job import Job
from prunelab.structure.modules.running import channels_last
from prunelab.training.keep_best import MOST_SAMPLES, Validation, Verdict


def verdicts(job: Job, models: Sequence[nn.Module], most: int = MOST_SAMPLES) -> list[Verdict]:
    judge = Validation(job.val if len(job.val) else job.train, job.original, job.task)
    judge = (job.teacher.validation(job.val) if job.teacher else judge).limited(most, job.seed)
    with ExitStack() as stack:
        for model in (job.original, *models):
            stack.enter_context(channels_last(model, job.example))
        return list(map(judge, models))


def divergences(job: Job, models: Sequence[nn.Module], most: int = MOST_SAMPLES) -> list[float]:
    """Each model's mean divergence from the original, or from the job's teacher."""
    return [-verdict.score for verdict in verdicts(job, models, most)]
