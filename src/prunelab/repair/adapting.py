"""Closed-form repair of a model whose input has shrunk. Positions no longer match, so whole images are compared."""

from functools import partial

import torch
from sklearn.linear_model import RidgeCV
from torch import nn

from prunelab.data import Feed
from prunelab.data.batch import Batch
from prunelab.repair.teacher import Teacher, features_of, linear_head
from prunelab.structure.modules.running import channels_last
from prunelab.tasks import Task
from prunelab.training.batchnorm import reestimate_batchnorm
from prunelab.training.keep_best import Validation

# For features whose mean squared distance from their centre is 1.
RIDGES = (0.01, 0.1, 1.0, 10.0, 100.0)
# From a half to double, and 1 first, so that it wins a tie.
FACTORS = sorted((2 ** (step / 10) for step in range(-10, 11)), key=lambda factor: abs(factor - 1))
SCALING_SAMPLES = 128


def adapt(model: nn.Module, calibration: Feed, teacher: Teacher, judge: Validation) -> None:
    """Estimate BatchNorm's statistics again, then rescale and refit the head.

    Each is undone unless it brings the outputs nearer to the teacher's, and changes no more of its answers. Nearness
    alone is not enough: it rises with a better temperature, also where the ranking gets worse.
    """
    rescale = partial(rescale_head, teacher=teacher, task=judge.task)
    of_head = (rescale, partial(refit_head, teacher=teacher)) if teacher.storable else ()
    with channels_last(model, calibration.example()):
        best = judge(model)
        for correction in (reestimate_batchnorm, *of_head):
            before = {key: value.clone() for key, value in model.state_dict().items()}
            correction(model, calibration)
            # Without classes the accuracy is NaN, which is never less.
            verdict = judge(model)
            if verdict.score > best.score and not verdict.accuracy < best.accuracy:
                best = verdict
            else:
                model.load_state_dict(before)


def rescale_head(model: nn.Module, feed: Feed, teacher: Teacher, task: Task) -> None:
    """Multiply the outputs by the factor that brings them nearest to the teacher's: temperature scaling."""
    few = feed.over(feed.samples.limited(SCALING_SAMPLES, seed=0))
    (name, targets), *others = teacher.outputs_for(few).items()
    head = None if others else linear_head(model, few.example())
    if head is None:
        return
    outputs = head(features_of(model, head, few).to(head.weight)).detach()
    batch = Batch.of(few.example())
    if outputs.shape == targets.shape:
        factor = min(FACTORS, key=lambda each: float(task.divergence({name: each * outputs}, {name: targets}, batch)))
        for parameter in head.parameters():
            parameter.detach().mul_(factor)


def refit_head(model: nn.Module, feed: Feed, teacher: Teacher) -> None:
    """Fit what the outputs lack to the head's inputs by ridge regression, if a Linear layer gives the one output."""
    targets, head = list(teacher.outputs_for(feed).values()), linear_head(model, feed.example())
    if len(targets) > 1 or head is None or head.bias is None:
        return
    features = features_of(model, head, feed)
    features, outputs = features.cpu().double(), head(features.to(head.weight)).detach().cpu().double()
    spread = features.var(0).sum().sqrt()
    if outputs.shape != targets[0].shape or not 0 < spread < torch.inf:
        return
    fit = RidgeCV(RIDGES).fit((features / spread).numpy(), (targets[0].cpu() - outputs).numpy())
    head.weight.detach().add_((torch.from_numpy(fit.coef_) / spread).view_as(head.weight).to(head.weight))
    head.bias.detach().add_(torch.as_tensor(fit.intercept_).to(head.bias))
