"""The check of a cut against its masked twin.

The twin is the uncut graph with the cut channels zeroed where they are consumed, and normalised over the kept
ones. The cut model runs its own Python code. Both have random weights, since zero-initialised layers would hide
a fault. They are compared after every Linear and convolution, and each such output is then rescaled and handed
to both, so that a fault is neither diluted by depth nor confused with rounding that has grown.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.utils import _pytree as pytree

from prunelab.data.batch import Batch, Inputs, called, first_tensor
from prunelab.structure.channels.cut_to_edit import edit_for
from prunelab.structure.channels.groups import ChannelMap
from prunelab.structure.graph.capturing import WEIGHT_OPS, Graph, arguments, operation, place_of, shape_of
from prunelab.structure.graph.program import Program, Step
from prunelab.structure.modules.running import close, evaluating, full_precision, modes_kept, outputs_of
from prunelab.structure.modules.tensors import named_tensors, replace_tensors, sharing_copy
from prunelab.support.errors import first_line

STANDARD_LAYERS = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


@dataclass(frozen=True)
class Failure:
    module: str
    reason: str


class _MismatchError(Exception):
    """An output that differs from the twin's. The message names it."""


class TwinCheck:
    def __init__(self, graph: Graph, example: Inputs) -> None:
        self._graph = graph
        generator = torch.Generator().manual_seed(0)
        first = first_tensor(example)
        noise = torch.randn(first.shape, generator=generator).to(first)
        self._inputs = Batch.of(example).with_tensors([noise]) if _takes_any_numbers(graph) else example
        self._random_model = _randomised(graph.model, generator)
        tensors = named_tensors(self._random_model)
        self._state = graph.constants | {node: tensors[name].detach() for node, name in graph.names.items()}
        # Layers that the graph lacks, such as auxiliary heads, may run in training, on channels that were cut.
        used = {id(tensors[name]) for node, name in graph.names.items() if node.users}
        idle = any(id(parameter) not in used for parameter in self._random_model.parameters())
        self._trains = idle and self._attempt(self._random_model, self._train) is None

    @full_precision()
    def failure(self, channel_map: ChannelMap, cut: np.ndarray, run_first: bool = False) -> Failure | None:
        """Return why the cut fails, or None. `run_first` begins by seeing if the cut model runs, which is quicker."""
        model = edit_for(channel_map, cut).apply(sharing_copy(self._random_model))
        if run_first:
            failure = self._attempt(model, lambda cut_model: outputs_of(cut_model, self._inputs))
            if failure:
                return failure
        twin = _MaskedTwin(channel_map, cut)
        outputs = twin.run(self._inputs, self._state)
        failure = self._attempt(model, lambda cut_model: twin.compare(cut_model, self._inputs, outputs))
        return failure or (self._attempt(model, self._train) if self._trains else None)

    def _train(self, model: nn.Module) -> None:
        with modes_kept(model), torch.no_grad(), torch.random.fork_rng([]):
            called(model.train(), self._inputs.clone())

    @staticmethod
    def _attempt(model: nn.Module, run: Callable[[nn.Module], object]) -> Failure | None:
        running = [""]
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                if list(module.children()):
                    hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: running.append(name)))
                    hooks.enter_context(module.register_forward_hook(lambda *_: running.__delitem__(-1)))
            try:
                run(model)
            except _MismatchError as error:
                return Failure(running[-1], f"after a trial cut, {error} differs from the masked twin's")
            except Exception as error:  # the model's own code rejects the new sizes, in any way it likes
                return Failure(running[-1], f"a trial cut fails{place_of(error)}: {first_line(error)}")
        return None


class _MaskedTwin:
    """The uncut graph, run so that it computes what the cut model should."""

    def __init__(self, channel_map: ChannelMap, cut: np.ndarray) -> None:
        self._map, self._cut, self._deps = channel_map, cut, channel_map.deps
        # By layer, call after call: the kept part of its output, and the factor that rescaled it.
        self._checkpoints: dict[str, deque[tuple[Tensor, float]]] = defaultdict(deque)

    def run(self, inputs: Inputs, state: dict[Node, Any]) -> list[Tensor]:
        graph = self._deps.graph
        summed = {consumer.node: consumer for consumer in self._deps.consumers}
        names = {module: name for name, module in graph.model.named_modules()}
        steps = []
        for node in graph.nodes:
            step = self._over_kept(node) if node in self._deps.normalising else Step.of(node)
            if node in self._deps.recurrent:
                state = state | {each: self._without_columns(each, state[each]) for each in self._deps.recurrent[node]}
            elif node in summed:
                step = self._masked(step, summed[node].source, summed[node].axis)
            if operation(node) in WEIGHT_OPS and _is_standard(self._deps.module(node)):
                step = self._recorded(step, names[self._deps.module(node)])
            steps.append(step)
        values = state | Program(steps, graph.outputs).run(graph.bound(inputs), state)
        return [values[node] for node in graph.outputs]

    def compare(self, model: nn.Module, inputs: Inputs, outputs: list[Tensor]) -> None:
        def check(name: str, output: Tensor) -> Tensor:
            expected, factor = self._checkpoints[name].popleft()
            if not close(output, expected):
                raise _MismatchError(f"the output of {name}")
            return output.copy_(expected).mul_(factor)

        with ExitStack() as hooks, evaluating(model):
            for name in self._checkpoints:
                layer = model.get_submodule(name)
                hooks.enter_context(layer.register_forward_hook(lambda _, __, output, name=name: check(name, output)))
            actual = [leaf for leaf in pytree.tree_leaves(called(model, inputs.clone())) if isinstance(leaf, Tensor)]
        matches = (close(found.float(), expected.float()) for found, expected in zip(actual, outputs, strict=True))
        if len(actual) != len(outputs) or not all(matches):
            raise _MismatchError("the model's output")

    def _kept(self, node: Node) -> dict[int, Tensor]:
        """Return the positions that stay, on each axis that loses any."""
        masks = {axis: self._map.kept(ids, self._cut) for axis, ids in self._deps.of(node).items()}
        return {axis: torch.from_numpy(mask.nonzero()[0]) for axis, mask in masks.items() if not mask.all()}

    def _narrowed(self, node: Node, value: Tensor) -> Tensor:
        for axis, kept in self._kept(node).items():
            value = value.index_select(axis, kept.to(value.device))
        return value

    def _masked(self, step: Step, source: Node, axis: int) -> Step:
        kept = self._kept(source).get(axis)
        if kept is None:
            return step
        gone = torch.ones(shape_of(source)[axis], dtype=torch.bool).index_fill(0, kept, False)
        gone = gone.view(-1, *[1] * (len(shape_of(source)) - axis - 1))

        place = step.args.index(source)

        def masked(*args: Any, **named: Any) -> Any:
            zeroed = args[place].masked_fill(gone.to(args[place].device), 0)
            return step.function(*args[:place], zeroed, *args[place + 1 :], **named)

        return Step(step.node, masked, step.args, step.kwargs)

    def _without_columns(self, node: Node, weight: Tensor) -> Tensor:
        return weight * torch.from_numpy(self._map.kept(self._deps.ids(node, 1), self._cut)).to(weight)

    def _over_kept(self, node: Node) -> Step:
        def over_kept(*values: Tensor) -> Tensor:
            narrowed = {n: self._narrowed(n, value) for n, value in zip(node.all_input_nodes, values, strict=True)}
            args, kwargs = torch.fx.node.map_arg((node.args, dict(node.kwargs)), narrowed.__getitem__)
            sizes = arguments(node).get("normalized_shape")
            if sizes:
                args = (args[0], narrowed[node.all_input_nodes[0]].shape[-len(sizes) :], *args[2:])
            result: Tensor = node.target(*args, **kwargs)  # type: ignore[operator]
            for axis, kept in self._kept(node).items():
                shape = [shape_of(node)[axis] if i == axis else size for i, size in enumerate(result.shape)]
                result = result.new_zeros(shape).index_copy_(axis, kept.to(result.device), result)
            return result

        return Step(node, over_kept, tuple(node.all_input_nodes))

    def _recorded(self, step: Step, name: str) -> Step:
        def recorded(*args: Any, **kwargs: Any) -> Tensor:
            output: Tensor = step.function(*args, **kwargs)
            kept = self._narrowed(step.node, output)
            factor = math.sqrt(kept.numel()) / (float(kept.norm()) or 1.0)
            self._checkpoints[name].append((kept, factor))
            return output * factor

        return Step(step.node, recorded, step.args, step.kwargs)


def _takes_any_numbers(graph: Graph) -> bool:
    """Tell whether noise can stand in for the input.

    It cannot for whole numbers or what is cast to them, which may index an embedding, nor beside a possible mask.
    """
    casts = (node for node in graph.fed if node is graph.input or operation(node) in ("to", "to_copy", "type_as"))
    dtypes = (node.meta["val"].dtype for node in casts)
    return len(graph.inputs) == 1 and all(dtype.is_floating_point or dtype == torch.bool for dtype in dtypes)


def _is_standard(layer: nn.Module) -> bool:
    """Tell whether the layer's output is that of its operation; a subclass may do more."""
    return any(type(layer).forward is kind.forward for kind in STANDARD_LAYERS) and not layer._forward_hooks


def _randomised(model: nn.Module, generator: torch.Generator) -> nn.Module:
    copy = sharing_copy(model)
    values = {}
    statistics = {n: b for n, b in copy.named_buffers() if n.endswith(("running_mean", "running_var"))}
    for name, tensor in (dict(copy.named_parameters()) | statistics).items():
        value = torch.rand(tensor.shape, generator=generator)
        if sum(size > 1 for size in tensor.shape) > 1 or (tensor.ndim > 1 and name.endswith("weight")):
            value.sub_(0.5).mul_(math.sqrt(12 * len(tensor) / tensor.numel()))
        else:
            # Scales stay positive, and shifts small enough to leave units on both sides of a ReLU.
            value.add_(-0.5 if name.endswith(("bias", "mean")) else 0.5)
        values[name] = value.to(tensor) if tensor.is_floating_point() else tensor.detach()
    counters = {name: buffer.clone() for name, buffer in copy.named_buffers() if name not in values}
    replace_tensors(copy, values | counters)
    return copy
