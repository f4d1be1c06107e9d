"""BERT-of-Theseus (Xu et al. 2020, arXiv:2002.02925), for chains of Linear layers and for residual blocks.

Each run of g layers gets one successor, which replaces it with a probability that rises to 1 while only the
successors learn. Then the runs go, and everything is fine-tuned.
"""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from prunelab.errors import OutOfReachError
from prunelab.methods import Candidate, Options, Problem, fine_tune, register
from prunelab.methods.depth.bert_theseus.successors import BlockRun, LinearRun, Run, RunFinder, replacing
from prunelab.models.initialisation import reinitialise
from prunelab.structure.blocks.finding import find_blocks
from prunelab.structure.cost.counting import Cost
from prunelab.structure.modules.protection import protected_modules
from prunelab.training import Hook, Turn
from prunelab.training.journal import State


class BertTheseusOptions(Options):
    group: int | None = Field(None, ge=1, description="Layers in a run. By default, the fewest that meet the budget.")
    draw: Literal["batch", "sample"] = Field("batch", description="Whether to replace for a batch or for each sample.")
    start: float = Field(0.3, ge=0, le=1, description="The probability of replacement at the first step.")
    replacing: float = Field(0.4, gt=0, le=1, description="The share of the steps spent replacing; the rest fine-tune.")
    init: Literal["fit", "fresh"] = Field(
        "fit", description="fit: a successor starts from its run. fresh: from random weights, as in Broggi et al."
    )
    samples: int = Field(2048, ge=2, description="Training samples for the ridge fit that starts a Linear successor.")

    @property
    def sets_size(self) -> bool:
        return self.group is not None

    @property
    def starts_fresh(self) -> bool:
        """Whether successors get random weights. One that started from a run of one would be that layer itself."""
        return self.init == "fresh" or self.group == 1


class Replacement(Hook):
    """A hook that raises the probability of replacement, and keeps the successors in the checkpoint."""

    def __init__(self, successors: nn.Module, options: BertTheseusOptions, steps: int) -> None:
        self._successors, self._options, self._steps = successors, options, steps
        self.probability = options.start

    def state_dict(self) -> State:
        return self._successors.state_dict()

    def load_state_dict(self, state: State) -> None:
        self._successors.load_state_dict(state)

    def before_step(self, step: int) -> None:
        start = self._options.start
        self.probability = start + (1 - start) * (step + 1) / self._steps

    def draw(self, output: Tensor) -> Tensor:
        count = len(output) if self._options.draw == "sample" else 1
        return torch.rand(count, *[1] * (output.ndim - 1), device=output.device) < self.probability


@register(
    "bert-theseus",
    applies_to="deep MLPs, and models with residual blocks",
    budgets=("flops", "params"),
    options=BertTheseusOptions,
    must_train=True,
)
def bert_theseus(problem: Problem, options: BertTheseusOptions) -> Candidate:
    """Replace each run of layers by one successor, which learns its part beside the original."""
    cut = problem.given.copy()
    cut.details["group"], runs = _shortest_runs(problem, cut.model, options)
    if runs:
        fitted = any(isinstance(run, LinearRun) for run in runs)
        batches = [inputs for inputs, _ in problem.balanced_sample(options.samples).batches()] if fitted else []
        successors = nn.ModuleList(run.successor(cut.model, batches) for run in runs).requires_grad_().train()
        started = {key: value.clone() for key, value in successors.state_dict().items()}
        if options.starts_fresh:
            reinitialise(successors)
        steps = problem.trainer.before_last_phase(options.replacing)
        replacement = Replacement(successors, options, steps)
        learning = [*successors.parameters()]
        turn = Turn(problem.train, problem.trainer.recipe, weights=False, aux=learning, hooks=[replacement])
        with replacing(runs, list(successors), replacement.draw):
            problem.trainer.take_turns(cut.model, steps, problem.loss, [turn], label="Replacing")
        if problem.trainer.diverged:
            successors.load_state_dict(started)
        # Names stay true until a block is deleted, so Linear runs go first.
        pairs = zip(runs, successors, strict=True)
        for run, successor in sorted(pairs, key=lambda pair: isinstance(pair[0], BlockRun)):
            run.hand_over(cut, successor)
    return fine_tune(problem, cut)


def _shortest_runs(problem: Problem, model: nn.Module, options: BertTheseusOptions) -> tuple[int, list[Run]]:
    finder = RunFinder(model, find_blocks(model, problem.example), protected_modules(model, problem.protect))
    if finder.longest < 2:
        raise OutOfReachError(
            "bert-theseus needs two or more residual blocks of one shape, or hidden Linear layers, in a row. "
            "This model has neither; try a method that takes width."
        )

    def cost(length: int) -> Cost:
        remaining = problem.budget.start
        for run in finder.runs(length):
            remaining -= run.saving(model)
        return remaining

    costs = {g: cost(g) for g in ([options.group] if options.group else range(1, finder.longest + 1))}
    fitting = [g for g in costs if problem.budget.allows(costs[g])]
    if not fitting:
        least = min(costs, key=lambda g: max(getattr(costs[g], k) / c for k, c in problem.budget.ceilings.items()))
        reason = f"runs of {least} layers are then replaced by one (option group)."
        problem.budget.require_reachable(costs[least], reason)
    return fitting[0], finder.runs(fitting[0], singles=options.starts_fresh)
