"""Joint pruning of units and single weights by ADMM (Lee and Lee 2022).

A gate v for each unit is driven to exactly k ones in each group, and each weight matrix to m non-zeros, by three
constraints. Which m weights count as largest is judged with the gates applied, so that they lie in the block
that survives.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from pydantic import Field
from torch import Tensor, nn

from prunelab.methods import Candidate, Problem, fine_tune, register
from prunelab.methods.width.gates import Gates, with_constant
from prunelab.methods.width.narrowing import APPLIES_TO, BUDGETS, Narrowing, WidthOptions
from prunelab.structure.modules.running import WEIGHT_LAYERS
from prunelab.structure.modules.tensors import named_tensors, protected_modules
from prunelab.training import Hook, Turn
from prunelab.training.journal import State


class AdmmOptions(WidthOptions):
    density: float = Field(0.5, gt=0, le=1, description="The share of the surviving weights that stay non-zero.")
    search: float = Field(0.5, gt=0, le=1, description="The share of the steps under ADMM; the rest retrain.")
    updates: int = Field(20, ge=1, description="How many times the copies Z and the duals U are updated.")
    gate_rate: float = Field(5.0, gt=0, description="The gates' learning rate, as a multiple of the weights'.")
    rho: float = Field(1.5e-3, gt=0, description="ρ at the start.")
    final_rho: float = Field(0.15, gt=0, description="ρ at the end; it rises by a constant factor.")


@register("admm-joint", applies_to=APPLIES_TO, budgets=BUDGETS, options=AdmmOptions, must_train=True)
def admm_joint(problem: Problem, options: AdmmOptions) -> Candidate:
    """Train towards a set number of units and of non-zero weights at once, then cut both."""
    narrowing = Narrowing(problem, options, thorough=True)
    model = narrowing.candidate.model
    gates = Gates(narrowing.map)
    counts = narrowing.counts().tolist()
    v = nn.Parameter(gates.filled(1.0))

    def by_group(project: Callable[[Tensor, int], Tensor]) -> Callable[[Tensor], Tensor]:
        return lambda values: torch.cat(list(map(project, values.split(gates.sizes), counts)))

    def sparse(name: str) -> Constraint:
        rows, columns = gates.places(name, 0), gates.places(name, 1)

        def project(values: Tensor) -> Tensor:
            surviving = with_constant(by_group(lambda g, k: keep_largest(torch.ones_like(g), k, g))(v))
            count = math.ceil(options.density * float((surviving[rows] * surviving[columns]).expand_as(values).sum()))
            opening = with_constant(v).abs()
            return keep_largest(values, count, values.abs() * opening[rows] * opening[columns])

        return Constraint(model.get_parameter(name), project)

    protected = protected_modules(model, problem.protect)
    layers = [layer for layer in model.modules() if isinstance(layer, WEIGHT_LAYERS) and layer not in protected]
    weights = {id(layer.weight) for layer in layers}
    traced = narrowing.map.deps.tensors
    names = [name for name, tensor in named_tensors(model).items() if id(tensor) in weights and name in traced]
    constraints = [
        Constraint(v, by_group(onto_capped_simplex)),
        Constraint(v, by_group(lambda values, count: onto_sphere(values))),
        *map(sparse, names),
    ]
    steps = problem.trainer.before_last_phase(options.search)
    admm = Admm(constraints, options, steps)
    turn = Turn(problem.train, problem.trainer.settings, aux=[v], aux_rate=options.gate_rate, hooks=[admm])
    with gates.applied(lambda: v):
        problem.trainer.take_turns(model, steps, problem.loss, [turn], label="ADMM")
    if problem.trainer.diverged:
        v.data.fill_(1)
    scores = gates.by_unit(v)
    gates.fold(v)
    narrowing.cut_lowest(scores)
    for layer in layers:
        layer.weight.data = keep_largest(layer.weight.data, math.ceil(options.density * layer.weight.numel()))
    return fine_tune(problem, narrowing.candidate)


@dataclass
class Constraint:
    """A variable that must end in the set onto which `project` maps."""

    variable: Tensor
    project: Callable[[Tensor], Tensor]

    def __post_init__(self) -> None:
        self.copy = self.variable.detach().clone()
        self.dual = torch.zeros_like(self.copy)

    @torch.no_grad()
    def update(self, growth: float) -> None:
        """Update the copy Z and the dual U. U is scaled by 1 / ρ, so it shrinks when ρ grows."""
        self.copy = self.project(self.variable + self.dual)
        self.dual = (self.dual + self.variable - self.copy) / growth


class Admm(Hook):
    def __init__(self, constraints: list[Constraint], options: AdmmOptions, steps: int) -> None:
        self._constraints, self._rho = constraints, options.rho
        self._period = max(1, steps // options.updates)
        self._growth = (options.final_rho / options.rho) ** (self._period / max(steps, 1))

    def state_dict(self) -> State:
        return {"rho": self._rho, "constraints": [(each.copy, each.dual) for each in self._constraints]}

    def load_state_dict(self, state: State) -> None:
        self._rho = state["rho"]
        for each, (copy, dual) in zip(self._constraints, state["constraints"], strict=True):
            each.copy, each.dual = copy, dual

    @torch.no_grad()
    def after_backward(self) -> None:
        # The gradient of (ρ / 2) ‖variable − Z + U‖²
        for each in self._constraints:
            if each.variable.grad is not None:
                each.variable.grad.add_(each.variable - each.copy + each.dual, alpha=self._rho)

    def after_step(self, step: int) -> None:
        if (step + 1) % self._period == 0:
            self._rho *= self._growth
            for each in self._constraints:
                each.update(self._growth)


def keep_largest(values: Tensor, count: int, magnitudes: Tensor | None = None) -> Tensor:
    largest = (values.abs() if magnitudes is None else magnitudes).flatten().topk(count, sorted=False).indices
    kept = torch.zeros(values.numel(), dtype=torch.bool, device=values.device).index_fill_(0, largest, True)
    return values * kept.view(values.shape)


def onto_capped_simplex(values: Tensor, total: int) -> Tensor:
    """Project to clip(a − τ, 0, 1), with τ found by bisection so that the sum is `total`."""
    low, high = values.min() - 1, values.max()
    for _ in range(30):
        middle = (low + high) / 2
        above = (values - middle).clamp(0, 1).sum() > total
        low, high = middle.where(above, low), high.where(above, middle)
    return (values - (low + high) / 2).clamp(0, 1)


def onto_sphere(values: Tensor) -> Tensor:
    """Project onto the sphere through the unit cube's corners, which meets the cube only in zeros and ones."""
    return 0.5 + math.sqrt(len(values)) / 2 * nn.functional.normalize(values - 0.5, dim=0)
