"""What every kind of cut needs to know about a model: its graph, blocks, channel groups and linear operations."""

from collections.abc import Iterable

from torch import nn
from torch.fx import Node

from prunelab.methods import Problem
from prunelab.methods.auto.options import AutoOptions
from prunelab.structure.blocks.finding import find_blocks
from prunelab.structure.channels.cost_model import CostModel
from prunelab.structure.channels.engine import ChannelEngine
from prunelab.structure.edits.kinds import Edit
from prunelab.structure.graph.capturing import ExportError
from prunelab.structure.graph.linear_ops import LinearOp, find_linear_ops
from prunelab.structure.modules.protection import protected_modules
from prunelab.structure.modules.tensors import sharing_copy

# An operation with longer rows has a covariance too large to keep. It is priced without one, as grouped ones are.
MOST_COLUMNS = 8192


class Analysis:
    """The structure of `model`, which must stay as it is."""

    def __init__(self, model: nn.Module, problem: Problem, options: AutoOptions) -> None:
        self.model, self.problem, self.options = model, problem, options
        self.block_map = find_blocks(model, problem.example)
        if self.block_map.graph is None:
            raise ExportError(f"{self.block_map.export_error} auto needs that graph; consensus does not.")
        self.graph = self.block_map.graph
        self.engine = ChannelEngine(model, problem.example, problem.protect, graph=self.graph)
        self.map = self.engine.map
        self.costs = CostModel(self.map)
        self.protected = protected_modules(model, problem.protect)
        self.names = {module: name for name, module in model.named_modules()}
        self.ops: dict[Node, LinearOp] = {
            op.node: op for op in find_linear_ops(self.graph) if op.groups == 1 and op.columns <= MOST_COLUMNS
        }
        self.layers = [self.names[op.owner[0]] for op in self.ops.values()]

    def layers_after(self, is_cut: Iterable[bool]) -> int:
        """Count how many of `layers` follow the last that is marked."""
        last = max((place for place, marked in enumerate(is_cut, 1) if marked), default=len(self.layers))
        return len(self.layers) - last

    def shaped(self, edits: Iterable[Edit]) -> nn.Module:
        """Return the model after the edits, without repair. It shares tensors with `model`."""
        model = sharing_copy(self.model)
        for edit in edits:
            model = edit.apply(model)
        return model

    def names_after(self, edits: Iterable[Edit]) -> dict[str, str]:
        """Map the name of each module that the edits leave to its name after them."""
        model = sharing_copy(self.model)
        before = {module: name for name, module in model.named_modules()}
        for edit in edits:
            model = edit.apply(model)
        return {before[module]: name for name, module in model.named_modules() if module in before}
