"""Removable blocks: residuals whose removal was confirmed by trial, sorted into stages."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from prunelab.data.batch import Inputs
from prunelab.structure.blocks.residuals import Residual, Span, residuals_by_zeroing, residuals_in_graph
from prunelab.structure.cost.counting import Cost, flops_by_module
from prunelab.structure.edits.kinds import How, RemoveBlock
from prunelab.structure.graph.capturing import ExportError, Graph, capture
from prunelab.structure.graph.program import Program, Step
from prunelab.structure.modules.running import Call, all_close, outputs_of, record_calls
from prunelab.structure.modules.tensors import sharing_copy


@dataclass(frozen=True, eq=False)
class Block:
    """A residual block that can be removed. `name` is the one it had when found; a deletion renumbers modules."""

    name: str
    modules: tuple[nn.Module, ...]
    how: How
    cost: Cost
    span: Span | None

    def removal(self, model: nn.Module) -> RemoveBlock:
        names = {module: name for name, module in model.named_modules()}
        return RemoveBlock(modules=tuple(names[module] for module in self.modules), how=self.how)

    @contextmanager
    def skipped(self) -> Iterator[None]:
        """Have the model compute what it would without this block."""
        last = self.modules[-1]
        if self.how == "branch":
            hook = last.register_forward_hook(lambda module, inputs, output: torch.zeros_like(output))
        else:
            hook = last.register_forward_hook(_passed_through, with_kwargs=True)
        with hook:
            yield


def _passed_through(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    """Return a block's input as its output. A transformer's layer may get it by keyword, and return a tuple."""
    first = (*args, *kwargs.values())[0]
    return (first, *output[1:]) if isinstance(output, tuple) else first


@dataclass(frozen=True)
class Stage:
    """A run of blocks with one output shape. `opener` is the block before them that changes the shape, if any."""

    blocks: list[Block]
    opener: nn.Module | None

    @property
    def fixed(self) -> int:
        return int(self.opener is not None)


@dataclass(frozen=True)
class BlockMap:
    """A model's removable blocks. `held` says why each other residual must stay; `graph` is None if export failed."""

    stages: list[Stage]
    held: dict[str, str]
    graph: Graph | None
    export_error: str | None

    @property
    def blocks(self) -> list[Block]:
        return [block for stage in self.stages for block in stage.blocks]


def find_blocks(model: nn.Module, example: Inputs) -> BlockMap:
    """Find the removable blocks. The graph is captured at the example's batch size; trials use two samples of it."""
    small = example[:2]
    calls = record_calls(model, small)
    try:
        graph, export_error = capture(model, example), None
        found = residuals_in_graph(graph)
    except ExportError as error:
        graph, export_error = None, str(error)
        found = residuals_by_zeroing(calls)
    flops = flops_by_module(model, small)
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))

    def ways(residual: Residual) -> Iterator[Block]:
        modules = tuple(model.get_submodule(name) for name in residual.modules)
        own = [p for module in modules for _, p in module.named_parameters(remove_duplicate=False)]
        inner = Counter(map(id, own))
        unshared = {id(p): p.numel() for p in own if inner[id(p)] == uses[id(p)]}
        cost = Cost(sum(flops[name] for name in residual.modules), sum(unshared.values()))
        hows: tuple[How, ...] = ("branch",) if residual.branch else ("identity", "delete")
        for how in hows:
            yield Block("+".join(residual.modules), modules, how, cost, residual.span)

    options = [[block for residual in residuals for block in ways(residual)] for residuals in found]
    # One trial settles the usual case, where the first way works for every block.
    usual = _removal_works(model, small, [blocks[0] for blocks in options])
    stages: list[Stage] = []
    held, last_shape = {}, None
    for blocks, (residual, *_) in zip(options, found, strict=True):
        block = next((b for b in blocks if usual or _removal_works(model, small, [b])), None)
        if block is None or (block.how == "branch" and not _is_skip(block, graph, example)):
            held[blocks[0].name] = "the model does not run as it should without it"
            continue
        opener = _opening_block(block, calls, [b for stage in stages[-1:] for b in stage.blocks])
        if residual.shape != last_shape or opener is not None:
            stages.append(Stage([], opener))
        stages[-1].blocks.append(block)
        last_shape = residual.shape
    return BlockMap(stages, held, graph, export_error)


def _removal_works(model: nn.Module, example: Inputs, blocks: Sequence[Block]) -> bool:
    trial = sharing_copy(model)
    try:
        with ExitStack() as skips:
            for block in blocks:
                skips.enter_context(block.skipped())
            expected = outputs_of(model, example)
        for block in reversed(blocks):
            block.removal(model).apply(trial)
        return all_close(outputs_of(trial, example), expected)
    except Exception:  # the model's own code rejects the change, in any way it likes
        return False


def _is_skip(block: Block, graph: Graph | None, example: Inputs) -> bool:
    """Tell whether a branch whose last module gives zeros adds nothing: a sigmoid after it would."""
    if graph is None or (span := block.span) is None:
        return False
    steps = [Step(n, torch.clone, (span.input,)) if n is span.output else Step.of(n) for n in graph.nodes]
    without = Program(steps, graph.outputs).run(graph.bound(example), graph.state())
    with block.skipped():
        return all_close(outputs_of(graph.model, example), graph.outputs_in(without))


def _opening_block(block: Block, calls: list[Call], earlier: list[Block]) -> nn.Module | None:
    """Return the module of the block's own class, if not a removable block, that its input comes straight from."""
    module = block.modules[0]
    position = next(i for i, call in enumerate(calls) if call.module is module)
    feeders = [c.module for c in calls[:position] if c.output is not None and c.output is calls[position].input]
    if block.how == "branch" or any(b.modules[0] in feeders for b in earlier):
        return None
    return next((feeder for feeder in feeders if type(feeder) is type(module)), None)
