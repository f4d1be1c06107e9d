"""What every kind of cut needs to know: `auto`'s options, the widths that may stay, and a model's structure."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from pydantic import Field
from torch import nn
from torch.fx import Node

from prunelab.methods import Problem
from prunelab.methods.auto.stock import Stock
from prunelab.methods.width.narrowing import WidthOptions
from prunelab.structure.blocks.finding import find_blocks
from prunelab.structure.channels.cost_model import CostModel
from prunelab.structure.channels.engine import ChannelEngine
from prunelab.structure.edits.kinds import Edit
from prunelab.structure.graph.capturing import ExportError
from prunelab.structure.graph.linear_ops import LinearOp, find_linear_ops
from prunelab.structure.modules.tensors import protected_modules, sharing_copy

# Runtimes pad a convolution's channels to a vector of floats: 16 with AVX-512, and 8 or 4 elsewhere. An odd width can
# also cost it its fast memory layout.
FAST_MULTIPLE = 16
# For a convolution of at most so many channels, a whole vector is a large step, and half of one may be worth it.
NARROW_CONVOLUTION = 128
# A Linear layer narrower than this takes too little time for padding to matter.
NARROW_LINEAR = 64
# Where each width has to be timed, a place gets the levels nearest to these shares of its units.
TIMED_SHARES = np.array([1, 15 / 16, 7 / 8, 13 / 16, 3 / 4, 5 / 8, 1 / 2, 3 / 8, 1 / 4, 1 / 8, 1 / 32, 0])

# A cut within this share of the task's tolerance is as good as the original. It takes no steps that were not asked for.
NEAR_ENOUGH = 0.25

# An operation with longer rows has a covariance too large to keep. It is priced without one, as grouped ones are.
MOST_COLUMNS = 8192


class AutoOptions(WidthOptions):
    samples: int | None = Field(
        None, ge=2, description="Calibration inputs. By default 1,024, or up to 8,192 for a cheap model."
    )
    inputs: bool = Field(True, description="Let a first Linear layer stop reading some of the inputs.")
    depth: bool = Field(True, description="Let residual blocks, and a plain MLP's layers, go.")
    fresh: bool = Field(
        True, description="For a plain MLP, try a fresh shallow network too. It learns from the labels."
    )
    resize: bool = Field(False, description="Let the input image shrink. The result then takes the smaller size.")
    # These two default to None and not to True, since a study's cells are found by the options that differ from theirs.
    low_rank: bool | None = Field(
        None, description="Let a Linear layer or convolution become two thinner ones. On unless it is false."
    )
    merge_tokens: bool | None = Field(
        None, description="Let a vision transformer of timm's merge its most similar tokens. On unless it is false."
    )
    vocabulary: bool = Field(
        False, description="Drop the tokens that texts like these do not need. The result has its own tokeniser."
    )
    plans: int | None = Field(
        None, ge=1, description="The most plans to try on validation inputs. By default 3 to 6, by the model's cost."
    )

    @property
    def trims_vocabulary(self) -> bool:
        return self.vocabulary


@dataclass(frozen=True)
class Widths:
    """The widths allowed: multiples of `exact`, and of `fast` where that makes a layer faster. Few, if `timed`.

    With `halves`, a narrow convolution may also keep a multiple of half of `fast`.
    """

    exact: int = 1
    fast: int = 1
    timed: bool = False
    halves: bool = False

    def among(self, levels: np.ndarray, channels_per_unit: int = 1, convolves: bool = False) -> np.ndarray:
        """Return the allowed ones among `levels`, which are counts of units from the largest."""
        widths = levels * channels_per_unit
        # A convolution narrower than one vector is padded whatever it keeps.
        is_narrow = widths[0] < self.fast if convolves else widths < NARROW_LINEAR
        is_halved = self.halves and convolves and widths[0] <= NARROW_CONVOLUTION
        step = self.fast // 2 if is_halved else self.fast
        allowed: np.ndarray = levels[(widths % step == 0) | is_narrow | (levels == levels[0])]
        if self.timed and len(allowed) > len(TIMED_SHARES):
            allowed = allowed[np.unique(np.abs(allowed - allowed[0] * TIMED_SHARES[:, None]).argmin(1))]
        return allowed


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
        self.stock = Stock(self) if problem.stock else None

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
