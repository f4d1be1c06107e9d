"""DAIS: Differentiable Annealing Indicator Search (Guan et al. 2022, arXiv:2011.02166).

Three departures. A gate acts relative to the most open one in its group: σ(1) = 0.73 on every layer would leave
no signal after 27 layers without normalisation, and no gradient to search with. The ends of an identity block
are one group here, so the symmetry term concerns only blocks with a projection, whose ends it compares as shares.
And each gate step is taken at the current weights. DARTS takes it one trial step ahead, which costs three more
passes that a comparison at equal steps would hide.
"""

import math
from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from prunelab.methods import Candidate, Problem, fine_tune, register
from prunelab.methods.width.gates import Gates
from prunelab.methods.width.narrowing import APPLIES_TO, BUDGETS, Narrowing, WidthOptions
from prunelab.training import Hook, Turn

WEIGHT_SHARE = 0.7
# Folded into the weights of a unit that stays, a shut gate would leave it nothing to learn from.
LEAST_FOLDED = 0.05


class DaisOptions(WidthOptions):
    search: float = Field(0.4, gt=0, le=1, description="The share of the steps spent searching; the rest fine-tune.")
    travel: float = Field(4.0, gt=0, description="How far a gate's logit can move in the search; sets Adam's rate.")
    budget_weight: float = Field(2.0, ge=0, description="The weight of ± log E, the expected cost.")
    symmetry: float = Field(0.01, ge=0, description="The weight of the symmetry term.")
    lasso: float = Field(0.0, ge=0, description="The weight of the sum of the gates.")


@register("dais", applies_to=APPLIES_TO, budgets=BUDGETS, options=DaisOptions, must_train=True)
def dais(problem: Problem, options: DaisOptions) -> Candidate:
    """Learn a gate for each channel, annealed towards 0 or 1 under a penalty on the cost."""
    narrowing = Narrowing(problem, options, thorough=True)
    steps = problem.trainer.before_last_phase(options.search)
    indicators = Indicators(problem, narrowing, options, steps)
    order = torch.randperm(len(problem.train))
    border = min(max(round(WEIGHT_SHARE * len(order)), 1), len(order) - 1)
    train, settings = problem.train, problem.trainer.settings
    for_weights, for_gates = (train.over(train.samples.subset(part)) for part in order.tensor_split([border]))
    gate_settings = replace(settings, optimizer="adam", lr=2 * options.travel / max(steps, 40), schedule="constant")
    turns = [
        Turn(for_weights, settings),
        Turn(for_gates, gate_settings, weights=False, aux=[indicators.logits], hooks=[indicators]),
    ]
    with indicators.gates.applied(indicators.relative):
        problem.trainer.take_turns(narrowing.candidate.model, steps, problem.loss, turns, label="Searching")
    scores = indicators.gates.by_unit(indicators.logits.nan_to_num())
    indicators.gates.fold(indicators.relative().nan_to_num(1.0).clamp(min=LEAST_FOLDED))
    return fine_tune(problem, narrowing.cut_lowest(scores, across_groups=True))


class Indicators(Hook):
    """The gates σ(logit / T), as a hook that lowers T and adds their penalties to the loss."""

    remembered = ("_sharpness",)

    def __init__(self, problem: Problem, narrowing: Narrowing, options: DaisOptions, steps: int) -> None:
        self.gates = Gates(narrowing.map)
        self.logits = nn.Parameter(self.gates.filled(1.0) + 0.01 * torch.randn_like(self.gates.filled(1.0)))
        self._problem, self._map, self._options, self._steps = problem, narrowing.map, options, steps
        self._widths = self.logits.new_tensor(narrowing.counts()) if problem.budget.width else None
        self._ends = narrowing.map.projections()
        self._sharpness = 1.0

    def before_step(self, step: int) -> None:
        # 1 / T
        self._sharpness = 1 + 49 * step / max(self._steps - 1, 1)

    def relative(self) -> Tensor:
        """Return each gate over its group's most open one, which is detached, or the others would push it shut."""
        groups = logsigmoid(self.logits * self._sharpness).split(self.gates.sizes)
        return torch.cat([group - group.max().detach() for group in groups]).clamp(min=-20).exp()

    def penalty(self) -> Tensor:
        options = self._options
        sums = torch.stack([g.sum() for g in (self.logits * self._sharpness).sigmoid().split(self.gates.sizes)]) + 1e-6
        if self._widths is not None:
            budget = _towards(sums, self._widths).mean()
        else:
            costs, ceilings = self._map.expected_cost(sums), self._problem.budget.ceilings
            fullest = torch.stack([costs[kind] / ceiling for kind, ceiling in ceilings.items()]).max()
            budget = _towards(fullest, 1.0)
        shares = sums / sums.new_tensor(self.gates.sizes)
        symmetry = sum((shares[first] - shares[second]).abs() * self.gates.sizes[first] for first, second in self._ends)
        return options.budget_weight * budget + options.symmetry * symmetry + options.lasso * sums.sum()


def _towards(expected: Tensor, target: Tensor | float) -> Tensor:
    """Return the budget's penalty: log E above the target, −log E below 95% of it, and zero between."""
    excess = (expected / target).log()
    return excess.relu() + (math.log(0.95) - excess).relu()
