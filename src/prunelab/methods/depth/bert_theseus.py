"""BERT-of-Theseus (Xu et al. 2020, arXiv:2002.02925), for chains of Linear layers and for residual blocks.

Each run of g layers gets one successor, which replaces it with a probability that rises to 1 while only the
successors learn. Then the runs go, and everything is fine-tuned.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from prunelab.methods import Candidate, MethodOptions, Problem, fine_tune, register
from prunelab.structure.blocks.chains import Link, find_chains
from prunelab.structure.blocks.finding import Block, BlockMap, find_blocks
from prunelab.structure.channels.absorbing import ridge_fit
from prunelab.structure.cost import Cost, count_params
from prunelab.structure.edits.kinds import LinearLayer, ReplaceLayers
from prunelab.structure.modules.building import reinitialise
from prunelab.structure.modules.running import clone, infer
from prunelab.structure.modules.tensors import protected_modules
from prunelab.support.errors import OutOfReachError
from prunelab.training import Hook, Turn
from prunelab.training.journal import State


class BertTheseusOptions(MethodOptions):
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
        turn = Turn(problem.train, problem.trainer.settings, weights=False, aux=learning, hooks=[replacement])
        with replacing(runs, list(successors), replacement.draw):
            problem.trainer.take_turns(cut.model, steps, problem.loss, [turn], label="Replacing")
        if problem.trainer.diverged:
            successors.load_state_dict(started)
        # Names stay true until a block is deleted, so Linear runs go first.
        pairs = zip(runs, successors, strict=True)
        for run, successor in sorted(pairs, key=lambda pair: isinstance(pair[0], BlockRun)):
            run.hand_over(cut, successor)
    return fine_tune(problem, cut)


@dataclass(frozen=True)
class BlockRun:
    """Consecutive blocks. Their successor is a copy of `first`, and the `rest` go."""

    first: nn.Module
    rest: list[Block]

    @property
    def last(self) -> nn.Module:
        return self.rest[-1].modules[0] if self.rest else self.first

    def saving(self, model: nn.Module) -> Cost:
        return Cost(sum(block.cost.flops for block in self.rest), sum(block.cost.params for block in self.rest))

    def successor(self, model: nn.Module, batches: Sequence[Tensor]) -> nn.Module:
        return clone(self.first)

    def call(self, successor: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return successor(*args, **kwargs)

    def hand_over(self, cut: Candidate, successor: nn.Module) -> None:
        self.first.load_state_dict(successor.state_dict())
        for block in self.rest:
            cut.apply(block.removal(cut.model))


@dataclass(frozen=True)
class LinearRun:
    """Consecutive Linear layers. Their successor is one such layer in the place of the last, before its activation."""

    links: list[Link]

    @property
    def first(self) -> nn.Linear:
        return self.links[0].layer

    @property
    def last(self) -> nn.Linear:
        return self.links[-1].layer

    def saving(self, model: nn.Module) -> Cost:
        weights = self.first.in_features * self.last.out_features
        flops = self.links[0].positions * (sum(link.layer.weight.numel() for link in self.links) - weights)
        params = sum(count_params(model.get_submodule(name)) for name in self._replaced()) + count_params(self.last)
        return Cost(flops, params - weights - self.last.out_features)

    @torch.no_grad()
    def successor(self, model: nn.Module, batches: Sequence[Tensor]) -> nn.Module:
        """Fit one Linear layer to the run's output before its last activation, by ridge regression."""
        inputs: list[Tensor] = []
        outputs: list[Tensor] = []
        with (
            self.first.register_forward_pre_hook(lambda _, given: inputs.append(self._prepared(given[0].clone()))),
            self.last.register_forward_hook(lambda _, __, output: outputs.append(output.clone())),
        ):
            for batch in batches:
                infer(model, batch)
        x, y = (torch.cat(rows).flatten(0, -2).cpu().double() for rows in (inputs, outputs))
        centred = x - x.mean(0)
        layer = nn.Linear(x.shape[1], y.shape[1])
        weight = ridge_fit(centred.T @ centred, centred.T @ y)
        layer.weight.copy_(weight.T)
        layer.bias.copy_(y.mean(0) - x.mean(0) @ weight)
        return layer.to(self.last.weight)

    def call(self, successor: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return successor(self._prepared(args[0]))

    def hand_over(self, cut: Candidate, successor: nn.Module) -> None:
        name = next(name for name, module in cut.model.named_modules() if module is self.last)
        layer = LinearLayer(in_features=self.first.in_features, out_features=self.last.out_features)
        cut.apply(ReplaceLayers(layers={**dict.fromkeys(self._replaced()), name: layer}))
        cut.model.get_submodule(name).load_state_dict(successor.state_dict())

    def _replaced(self) -> list[str]:
        return [name for link in self.links[:-1] for name in link.modules]

    def _prepared(self, x: Tensor) -> Tensor:
        for link in self.links[:-1]:
            x = link.through_fixed(x)
        return x


Run = BlockRun | LinearRun


class RunFinder:
    """The stretches that runs are cut from: of a stage's blocks, or of the layers between a chain's first and last."""

    def __init__(self, model: nn.Module, block_map: BlockMap, protected: Collection[nn.Module]) -> None:
        in_blocks = {inner for block in block_map.blocks for module in block.modules for inner in module.modules()}

        def free(module: nn.Module) -> bool:
            return not any(inner in protected for inner in module.modules())

        def is_usable(member: Block | Link | nn.Module) -> bool:
            if isinstance(member, Link):
                return member.layer not in in_blocks and all(free(model.get_submodule(n)) for n in member.modules)
            if isinstance(member, Block):
                return member.how != "branch" and free(member.modules[0])
            return free(member)

        rows: list[Sequence[Any]] = [
            stage.blocks if stage.opener is None else [stage.opener, *stage.blocks] for stage in block_map.stages
        ]
        rows += [chain[1:-1] for chain in find_chains(block_map.graph)] if block_map.graph else []
        self._stretches = [list(stretch) for row in rows for usable, stretch in groupby(row, is_usable) if usable]
        self.longest = max(map(len, self._stretches), default=0)

    def runs(self, length: int, singles: bool = False) -> list[Run]:
        """Cut the stretches into runs of that length. Runs of one layer are left out, unless `singles` are wanted."""
        parts = [stretch[i : i + length] for stretch in self._stretches for i in range(0, len(stretch), length)]
        runs: list[Run] = []
        for first, *rest in parts:
            if not (rest or singles):
                continue
            if isinstance(first, Link):
                runs.append(LinearRun([first, *rest]))
            else:
                runs.append(BlockRun(first.modules[0] if isinstance(first, Block) else first, rest))
        return runs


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


@contextmanager
def replacing(runs: Sequence[Run], successors: Sequence[nn.Module], draw: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Replace each run's output by its successor's wherever `draw`, given that output, returns True."""

    def attach(run: Run, successor: nn.Module, hooks: ExitStack) -> None:
        waiting: list[Tensor] = []

        def enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            waiting.append(run.call(successor, (args[0].clone(), *args[1:]), kwargs))

        def leave(module: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
            return torch.where(draw(output), waiting.pop(), output)

        hooks.enter_context(run.first.register_forward_pre_hook(enter, with_kwargs=True))
        hooks.enter_context(run.last.register_forward_hook(leave))

    with ExitStack() as hooks:
        for run, successor in zip(runs, successors, strict=True):
            attach(run, successor, hooks)
        yield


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
