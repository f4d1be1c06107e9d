"""Removable blocks: residuals whose removal was confirmed by trial, sorted into stages.

A residual is the sum of a value and a branch that is fed by that value alone. The branch may also read masks, which
come from the inputs without passing a layer.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from prunelab.data.batch import Inputs
from prunelab.structure.cost import Cost, flops_by_module
from prunelab.structure.edits.kinds import How, RemoveBlock
from prunelab.structure.graph.capturing import (
    WEIGHT_OPS,
    ExportError,
    Graph,
    arguments,
    capture,
    module_calls,
    operation,
    shape_of,
)
from prunelab.structure.graph.program import Program, Step
from prunelab.structure.modules.running import Call, all_close, clone, evaluating, inside, outputs_of, record_calls
from prunelab.structure.modules.tensors import sharing_copy

PASS_THROUGH = {"clone", "contiguous", "alias", "dropout", "to"}


@dataclass(frozen=True)
class Span:
    """The part of a graph that goes when a block does: without `nodes`, `output` is `input`."""

    input: Node
    output: Node
    nodes: frozenset[Node]


@dataclass(frozen=True)
class Residual:
    """One module that is a whole block, or with `branch`, the modules in the branch of a sum."""

    modules: tuple[str, ...]
    shape: tuple[int, ...]
    branch: bool = False
    span: Span | None = None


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
    usual = bool(options) and _removal_works(model, small, [blocks[0] for blocks in options])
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
    span = block.span
    if graph is None or span is None:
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


def _passed_through(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    """Return a block's input as its output. A transformer's layer may get it by keyword, and return a tuple."""
    first = (*args, *kwargs.values())[0]
    return (first, *output[1:]) if isinstance(output, tuple) else first


def residuals_in_graph(graph: Graph) -> list[list[Residual]]:
    """Return for each block, in order, the ways to take it out, the most complete first."""
    members: dict[str, list[Node]] = defaultdict(list)
    names: dict[str, str] = {}
    features = _features(graph)
    for node in graph.nodes:
        names |= module_calls(node)
        for key in module_calls(node):
            members[key].append(node)
    order = {node: i for i, node in enumerate([*graph.inputs, *graph.nodes])}
    once = {name for name, count in Counter(names.values()).items() if count == 1 and name}

    def whole_module(add: Node, skip: Node, branch: set[Node]) -> Residual | None:
        keys = [key for key in reversed(module_calls(add)) if branch <= set(members[key])]
        # Where a normalisation follows each sum, as in BERT, a layer's halves are modules too. The layer is the block.
        if any(operation(user) in ("layer_norm", "rms_norm") for user in add.users if len(add.users) == 1):
            listed = next((key for key in keys if names[key].rpartition(".")[2].isdigit()), None)
            layer = module_called(listed, skip)
            if layer:
                return layer
        return module_called(next(iter(keys), None), skip)

    def module_called(key: str | None, skip: Node) -> Residual | None:
        if key is None or names[key] not in once:
            return None
        nodes = frozenset(members[key])
        sources = {source for node in nodes for source in node.all_input_nodes} - nodes
        inputs = {source for source in sources if source in features or source is skip}
        outputs = [node for node in nodes if not nodes.issuperset(node.users)]
        if inputs != {skip} or len(outputs) != 1 or shape_of(outputs[0]) != shape_of(skip):
            return None
        return Residual((names[key],), shape_of(skip), span=Span(skip, outputs[0], nodes))

    def branch_modules(add: Node, skip: Node, branch: set[Node]) -> Residual | None:
        if any(not branch.issuperset(node.users.keys() - {add}) for node in branch):
            return None
        outermost = (
            next((names[k] for k in module_calls(node) if branch.issuperset(members[k])), "")
            for node in sorted(branch, key=order.__getitem__)
        )
        modules = [name for name in dict.fromkeys(outermost) if name in once]
        weighted = [name for name in modules if list(graph.model.get_submodule(name).parameters())]
        if not weighted:
            return None
        # What has no weights can stay, unless it changes a shape, as pooling does.
        return Residual(tuple(weighted), shape_of(skip), True, Span(skip, add, frozenset(branch | {add})))

    found: list[list[Residual]] = []
    for add in graph.nodes:
        parts = _skip_and_branch(add, order, graph, features) if operation(add) == "add" else None
        if parts is None:
            continue
        ways = [way for way in (whole_module(add, *parts), branch_modules(add, *parts)) if way]
        # A transformer layer's second sum belongs to the block that its first one found.
        last_span = found[-1][0].span if found else None
        if ways and not (last_span and add in last_span.nodes):
            found.append(ways)
    return _innermost(found)


def _features(graph: Graph) -> set[Node]:
    """Return the nodes that depend on the inputs, other than masks and positions, which no layer has touched."""
    features = {node for node in graph.inputs[:1] if node.meta["val"].is_floating_point()}
    for node in graph.nodes:
        is_layer = operation(node) in (*WEIGHT_OPS, "embedding")
        if node in graph.fed and (is_layer or features.intersection(node.all_input_nodes)):
            features.add(node)
    return features if len(graph.inputs) > 1 or graph.input not in features else graph.fed


def _skip_and_branch(
    add: Node, order: dict[Node, int], graph: Graph, features: set[Node]
) -> tuple[Node, set[Node]] | None:
    """Split a sum into its skip connection and the nodes of its branch, or return None if it is no residual."""
    fed = graph.fed
    terms = [term for term in add.args[:2] if isinstance(term, Node) and term in fed]
    if len(terms) != 2 or arguments(add).get("alpha", 1) != 1:
        return None
    for skip, end in (terms, terms[::-1]):
        branch, waiting = set(), [end]
        while operation(skip) in PASS_THROUGH and len(skip.users) == 1:
            branch.add(skip)
            skip = skip.all_input_nodes[0]
        while waiting and order[waiting[-1]] >= order[skip]:
            node = waiting.pop()
            if node is not skip and node not in branch:
                branch.add(node)
                waiting += [source for source in node.all_input_nodes if source in features or source is skip]
        weighted = any(source in graph.owners for node in branch for source in node.all_input_nodes)
        is_fed_by_skip = any(skip in node.all_input_nodes for node in branch)
        if not waiting and weighted and is_fed_by_skip and shape_of(skip) == shape_of(add):
            return skip, branch
    return None


def _innermost(found: list[list[Residual]]) -> list[list[Residual]]:
    spans = [ways[0].span for ways in found]
    return [
        ways
        for ways, span in zip(found, spans, strict=True)
        if not any(span and other and other is not span and other.output in span.nodes for other in spans)
    ]


def residuals_by_zeroing(calls: list[Call]) -> list[list[Residual]]:
    """Find blocks without a graph, as the innermost modules that return their input once their weights are zero."""
    times = Counter(call.name for call in calls)
    found = [
        Residual((call.name,), tuple(call.input.shape))
        for call in calls
        if call.name and times[call.name] == 1 and call.input is not None and _passes_input(call.module, call.input)
    ]
    names = [residual.modules[0] for residual in found]
    return [[r] for r, name in zip(found, names, strict=True) if sum(inside(n, name) for n in names) == 1]


def _passes_input(module: nn.Module, inputs: Tensor) -> bool:
    if not list(module.parameters()) or not inputs.is_floating_point():
        return False
    zeroed, noise = clone(module), torch.rand_like(inputs)
    with evaluating(zeroed):
        for parameter in zeroed.parameters():
            parameter.zero_()
        try:
            output = zeroed(noise.clone())
        except Exception:  # it needs more arguments than the one
            return False
    return isinstance(output, Tensor) and output.shape == noise.shape and torch.allclose(output, noise)
