"""How near models are to the original, on validation inputs. Their labels are not read."""

from collections.abc import Sequence
from contextlib import ExitStack

from torch import nn

from prunelab.methods import Problem
from prunelab.structure.modules.running import channels_last
from prunelab.training.keep_best import MOST_SAMPLES, Score


def nearness_scores(problem: Problem, models: Sequence[nn.Module], most: int = MOST_SAMPLES) -> list[Score]:
    judge = problem.nearness.limited(most, problem.seed)
    with ExitStack() as stack:
        for model in (problem.original, *models):
            stack.enter_context(channels_last(model, problem.example))
        return list(map(judge, models))


def divergences(problem: Problem, models: Sequence[nn.Module], most: int = MOST_SAMPLES) -> list[float]:
    """Return each model's mean divergence from the original, or from the problem's teacher."""
    return [-verdict.score for verdict in nearness_scores(problem, models, most)]
