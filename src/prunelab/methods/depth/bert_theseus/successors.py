"""Runs of layers or blocks, each with a successor that can take its place."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.methods import Candidate
from prunelab.structure.blocks.chains import Link, find_chains
from prunelab.structure.blocks.finding import Block, BlockMap
from prunelab.structure.channels.refitting import ridge_fit
from prunelab.structure.cost.counting import Cost, count_params
from prunelab.structure.edits.kinds import LinearLayer, ReplaceLayers
from prunelab.structure.modules.running import clone, infer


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
        layer.weight.copy_((weight := ridge_fit(centred.T @ centred, centred.T @ y)).T)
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
            return member.how != "branch" and free(member.modules[0]) if isinstance(member, Block) else free(member)

        rows: list[Sequence[Any]] = [
            stage.blocks if stage.opener is None else [stage.opener, *stage.blocks] for stage in block_map.stages
        ]
        rows += [chain[1:-1] for chain in find_chains(block_map.graph)] if block_map.graph else []
        self._stretches = [list(stretch) for row in rows for usable, stretch in groupby(row, is_usable) if usable]
        self.longest = max(map(len, self._stretches), default=0)

    def runs(self, length: int, singles: bool = False) -> list[Run]:
        """Cut the stretches into runs of that length. Runs of one layer are left out, unless `singles` are wanted."""
        parts = [stretch[i : i + length] for stretch in self._stretches for i in range(0, len(stretch), length)]
        return [
            LinearRun([first, *rest])
            if isinstance(first, Link)
            else BlockRun(first.modules[0] if isinstance(first, Block) else first, rest)
            for first, *rest in parts
            if rest or singles
        ]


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
