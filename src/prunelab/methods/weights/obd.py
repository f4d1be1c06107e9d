"""Optimal Brain Damage (LeCun, Denker and Solla 1990), with the Gauss-Newton diagonal for the Hessian's."""

from collections.abc import Sequence

import torch
from pydantic import Field
from torch import Tensor, nn

from prunelab.data import Feed
from prunelab.methods import Candidate, Problem, register
from prunelab.methods.weights.sparsifying import APPLIES_TO, IterativePruning, RoundsOptions
from prunelab.structure.modules.running import backward_in_eval_mode, evaluating, logits_of

# Up to this many classes times weights, each class gets its own backward pass.
MOST_FOR_EXACT = 2**22


class ObdOptions(RoundsOptions):
    samples: int = Field(512, ge=1, description="Training samples for the curvature in each round.")


@register("obd", applies_to=APPLIES_TO, budgets=("weights",), options=ObdOptions)
def obd(problem: Problem, options: ObdOptions) -> Candidate:
    """Cut the weights whose removal raises the loss least, to second order, in rounds with retraining."""
    return SaliencyPruning(problem, options).run()


class SaliencyPruning(IterativePruning):
    def __init__(self, problem: Problem, options: ObdOptions) -> None:
        super().__init__(problem, options, options.rounds)
        self._sample = problem.balanced_sample(options.samples)

    def scores(self) -> Tensor:
        curvature = gauss_newton_diagonal(self.candidate.model, self.weights.tensors, self._sample)
        return curvature * self.weights.read().square() / 2


def gauss_newton_diagonal(model: nn.Module, weights: Sequence[nn.Parameter], feed: Feed) -> Tensor:
    """Return the mean over samples of diag(Jᵀ H J), where H = diag(p) − p pᵀ = R Rᵀ is cross-entropy's curvature.

    Each sample's gradient along each column of R is squared by itself. In a large model one random
    combination of the columns stands for them all, which has the same expectation.
    """
    generator = torch.Generator().manual_seed(0)
    total = [torch.zeros_like(weight, dtype=torch.float32) for weight in weights]
    trainable = [weight.requires_grad for weight in weights]
    with evaluating(model), torch.enable_grad(), backward_in_eval_mode(model):
        for weight in weights:
            weight.requires_grad_()
        for inputs, _ in feed.batches(1):
            logits = logits_of(model(inputs)).flatten()
            p = logits.detach().softmax(0)
            exact = len(p) * sum(map(torch.numel, weights)) <= MOST_FOR_EXACT
            signs = torch.eye(len(p)) if exact else torch.randint(2, (1, len(p)), generator=generator) * 2.0 - 1
            scaled = signs.to(p) * p.sqrt()
            for direction in scaled - scaled.sum(1, keepdim=True) * p:
                gradients = torch.autograd.grad(logits, weights, direction, retain_graph=True, materialize_grads=True)
                for squares, gradient in zip(total, gradients, strict=True):
                    squares.addcmul_(gradient, gradient)
    for weight, flag in zip(weights, trainable, strict=True):
        weight.requires_grad_(flag)
    return torch.cat([squares.reshape(-1) for squares in total]) / len(feed)
