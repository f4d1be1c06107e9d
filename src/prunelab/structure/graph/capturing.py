"""A model's graph from `torch.export`, tied back to the model's own modules."""

import inspect
import re
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.export.graph_signature import InputKind, TensorArgument
from torch.fx import Node
from torch.nn.functional import batch_norm
from torch.utils import _pytree as pytree

from prunelab.data.batch import Batch, Inputs
from prunelab.structure.graph.fingerprint import fingerprint
from prunelab.structure.modules.outputs import named_outputs
from prunelab.structure.modules.running import close, evaluating, exportable
from prunelab.structure.modules.tensors import named_tensors, owner_of
from prunelab.support.console import silenced
from prunelab.support.errors import PrunelabError, first_line

CONVOLUTION_OPS = {"conv1d", "conv2d", "conv3d"}
TRANSPOSED_OPS = {"conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
WEIGHT_OPS = {"linear"} | CONVOLUTION_OPS | TRANSPOSED_OPS

NORM_TENSORS = ("running_mean", "running_var", "weight", "bias")
USUAL_EPSILON = 1e-5
# A search tries many shapes, and comes back only to the original's and the latest.
MOST_TRACES = 16

# For each input tensor, the axes whose size is not fixed.
FreeAxes: TypeAlias = Sequence[Sequence[int]]
# Gives the graph of any model with the fingerprint of the one that was traced. It holds none of that one's weights.
Trace: TypeAlias = Callable[[nn.Module], "Graph"]

_traces: ContextVar[dict[Hashable, Trace] | None] = ContextVar("traces", default=None)


class ExportError(PrunelabError):
    """The model has no graph. Width pruning needs one; block removal can do without."""


@dataclass(frozen=True)
class Graph:
    """A captured model. Its shapes are those of the example, batch size included.

    `nodes` are the operations in order. `names` and `owners` locate each parameter's or buffer's node in `model`.
    """

    model: nn.Module
    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]
    named_outputs: dict[str, Node]
    names: dict[Node, str]
    owners: dict[Node, tuple[nn.Module, str]]
    constants: dict[Node, Any]

    @property
    def input(self) -> Node:
        """The first of the inputs. Its first axis is the batch."""
        return self.inputs[0]

    @property
    def logits(self) -> Node:
        """The node of a classifier's scores."""
        return self.named_outputs.get("logits", next(iter(self.named_outputs.values())))

    def bound(self, inputs: Inputs) -> dict[Node, Any]:
        """Return the input nodes' values. They are copies, which the graph may change in place."""
        return dict(zip(self.inputs, Batch.of(inputs).clone().tensors, strict=True))

    def outputs_in(self, values: Mapping[Node, Any]) -> dict[str, Tensor]:
        """Return the outputs by name from the values after a run. An output may also be a weight or a constant."""
        state = {} if all(node in values for node in self.outputs) else self.state()
        return {name: values[node] if node in values else state[node] for name, node in self.named_outputs.items()}

    @cached_property
    def fed(self) -> set[Node]:
        """The nodes that depend on the inputs' values, also by being filled in place with values that do."""
        fed, count = set(self.inputs), 0
        while count < len(fed):
            count = len(fed)
            for node in self.nodes:
                if fed.intersection(node.all_input_nodes) and operation(node) != "sym_size":
                    fed.add(node)
                    fed.update(written_by(node))
        return fed

    @cached_property
    def parameters(self) -> set[Node]:
        """The nodes of `owners` that are not buffers."""
        return {node for node, owner in self.owners.items() if isinstance(getattr(*owner), nn.Parameter)}

    @cached_property
    def learned(self) -> set[Node]:
        """The nodes that depend on a parameter. Masks do not."""
        learned = set(self.parameters)
        for node in self.nodes:
            if learned.intersection(node.all_input_nodes):
                learned.add(node)
        return learned

    def state(self) -> dict[Node, Any]:
        """Return the current values of the parameters, buffers and constants."""
        return self.constants | {node: getattr(*owner).detach() for node, owner in self.owners.items()}


def exported_program(model: nn.Module, example: Inputs, free: FreeAxes = ()) -> torch.export.ExportedProgram:
    """Export the model. Of the `free` axes, the first must stay dynamic, and any other does if the model allows it."""
    batch = Batch.of(example).clone()
    shapes = torch.export.ShapesCollection()
    for tensor, axes in zip(batch.tensors, free, strict=False):
        shapes[tensor] = {axis: torch.export.Dim.AUTO if axis else torch.export.Dim.DYNAMIC for axis in axes}
    with silenced(), exportable(), as_batch_norm(model), _free_lengths(model.modules() if free else ()):
        return torch.export.export(
            model, batch.args, dict(batch.kwargs), dynamic_shapes=shapes if free else None, strict=False
        )


@contextmanager
def _free_lengths(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Have `len(x)` give `x.shape[0]` in these modules' code. The usual one makes an int, which fixes the batch."""

    def length(value: Any) -> Any:
        return value.shape[0] if isinstance(value, Tensor) and value.ndim else len(value)

    with ExitStack() as stack:
        for module in modules:
            names = getattr(inspect.unwrap(type(module).forward), "__globals__", {})
            if "len" not in names and not names.get("__name__", "torch.").startswith(("torch.", "prunelab.")):
                names["len"] = length
                stack.callback(names.pop, "len")
        yield


@contextmanager
def reusing_graphs() -> Iterator[None]:
    """Have `capture` trace each shape of a model only once for each size of its inputs.

    A fingerprint does not see global variables or the attributes of classes, so this should span one run and no more.
    """
    token = _traces.set({})
    try:
        yield
    finally:
        _traces.reset(token)


def capture(model: nn.Module, example: Inputs, free: FreeAxes = ()) -> Graph:
    """Return the model's graph in eval mode. Two graphs may have the same nodes, so never change a node."""
    traces = _traces.get()
    with evaluating(model):
        identity = None if traces is None else fingerprint(model, Batch.of(example))
        if traces is None or identity is None:
            return _trace(model, example, free)(model)
        key = identity, tuple(map(tuple, free))
        trace = traces.pop(key, None) or _trace(model, example, free)
    graph = trace(model)
    if not _has_weights_as_constants(graph):
        # The most recently used comes last.
        traces[key] = trace
    if len(traces) > MOST_TRACES:
        del traces[next(iter(traces))]
    return graph


def _has_weights_as_constants(graph: Graph) -> bool:
    """Return whether the model reads a tensor of its own through a list or an alias. No other model has that one."""
    constants = [each for each in graph.constants.values() if isinstance(each, Tensor) and each.numel()]
    own = {each.untyped_storage().data_ptr() for each in named_tensors(graph.model).values()} if constants else ()
    return any(each.untyped_storage().data_ptr() in own for each in constants)


def _trace(model: nn.Module, example: Inputs, free: FreeAxes) -> Trace:
    try:
        exported = exported_program(model, example, free)
    except Exception as error:
        raise ExportError(export_failure(error)) from error
    by_name = {node.name: node for node in exported.graph.nodes}
    nodes = [node for node in by_name.values() if node.op == "call_function"]
    constants = {n: getattr(exported.graph_module, n.target) for n in by_name.values() if n.op == "get_attr"}
    names, inputs = {}, []
    for spec in exported.graph_signature.input_specs:
        node, target = by_name[spec.arg.name], spec.target or ""
        if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            names[node] = target
        elif spec.kind != InputKind.USER_INPUT:
            constants[node] = exported.constants[target]
        elif isinstance(spec.arg, TensorArgument):
            inputs.append(node)
    leaves = list(exported.graph.output_node().args[0])
    outputs = [leaf for leaf in leaves if isinstance(leaf, Node)]
    # Send each leaf's number through the output's structure, to learn its name.
    marked = [torch.tensor(i) if isinstance(leaf, Node) else leaf for i, leaf in enumerate(leaves)]
    places = named_outputs(pytree.tree_unflatten(marked, exported.call_spec.out_spec))
    named = {name: leaves[int(place)] for name, place in places.items()}

    def graph_of(twin: nn.Module) -> Graph:
        owners = {node: owner_of(twin, name) for node, name in names.items()}
        return Graph(twin, nodes, inputs, outputs, named, names, owners, constants)

    return graph_of


@contextmanager
def as_batch_norm(model: nn.Module) -> Iterator[None]:
    """Run each frozen BatchNorm as PyTorch's own operation, which the repair and int8 can see through."""
    with ExitStack() as stack:
        for module in filter(_is_frozen_norm, model.modules()):
            vars(module)["forward"] = partial(_batch_norm_forward, module)
            stack.callback(vars(module).pop, "forward")
        yield


def _batch_norm_forward(module: nn.Module, x: Tensor) -> Tensor:
    mean, variance, weight, bias = (getattr(module, name) for name in NORM_TENSORS)
    return batch_norm(x, mean, variance, weight, bias, eps=_epsilon(module))


def _epsilon(module: nn.Module) -> float:
    return float(vars(module).get("eps", USUAL_EPSILON))


def _is_frozen_norm(module: nn.Module) -> bool:
    """Recognise a frozen BatchNorm by its buffers, and by what it computes from made-up ones."""
    if (
        module._buffers.keys() != set(NORM_TENSORS)
        or module._modules
        or "forward" in vars(module)
        or _epsilon(module) <= 0
    ):
        return False
    size = module.get_buffer("weight").numel()
    mean, variance, weight, bias = torch.linspace(0.1, 2, 4 * size).view(4, size)
    # Small enough for another epsilon to show.
    tensors = (mean, variance * 1e-4, weight, bias)
    x = torch.linspace(-3, 3, 8 * size).view(2, size, 2, 2)
    try:
        found = torch.func.functional_call(module, dict(zip(NORM_TENSORS, tensors, strict=True)), x.clone())
    except Exception:  # the model's own code rejects a shape in any way it likes
        return False
    return isinstance(found, Tensor) and close(found, batch_norm(x, *tensors, eps=_epsilon(module)), 1e-5)


def counterparts(graph: Graph, other: Graph) -> dict[Node, Node]:
    """Map a graph's inputs and operations to those of the same model, captured at other sizes.

    The two may differ in what changes nothing at one size: `mask[:n, :n]` is two slices, or one alias if it is whole.
    """
    keys, other_keys = ([(module_of(node), operation(node)) for node in each.nodes] for each in (graph, other))
    found = dict(zip(graph.inputs, other.inputs, strict=True))
    for _, start, stop, other_start, other_stop in SequenceMatcher(
        None, keys, other_keys, autojunk=False
    ).get_opcodes():
        # Stretches that differ end in the same value.
        found |= zip(reversed(graph.nodes[start:stop]), reversed(other.nodes[other_start:other_stop]), strict=False)
    for node in graph.nodes:
        source = next(iter(node.all_input_nodes), None)
        if node not in found and source in found:
            found[node] = found[source]
    return found


def operation(node: Node) -> str:
    """Return the operation's plain name: `add` for aten.add.Tensor, and for aten.add_.Tensor too."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0].strip("_")


def written_by(node: Node) -> list[Node]:
    """Return the tensor that an operation changes in place, then the one that it is a view of, and so on."""
    written: list[Node] = []
    schema = getattr(node.target, "_schema", None)
    if schema is None or not schema.is_mutable:
        return written
    while schema and schema.returns and schema.returns[0].alias_info and isinstance(node.args[0], Node):
        node = node.args[0]
        written.append(node)
        schema = getattr(node.target, "_schema", None)
    return written


def arguments(node: Node) -> dict[str, Any]:
    """Return a node's arguments by their names in the operation's schema, with the defaults filled in."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    defaults = {argument.name: argument.default_value for argument in schema}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def shape_of(node: Node) -> tuple[int, ...]:
    """Return a node's shape, with -1 for a size that depends on the data, or () if it is not a tensor."""
    value = node.meta.get("val")
    return tuple(n if isinstance(n, int) else -1 for n in value.shape) if isinstance(value, Tensor) else ()


def window_of(node: Node, kernel: Sequence[int]) -> list[tuple[int, int, int]]:
    """Return for each axis of a convolution its stride, its dilation, and the padding of both ends together."""
    given = arguments(node)

    def by_axis(key: str) -> list[int]:
        return (list(given[key]) * len(kernel))[: len(kernel)]

    if given["padding"] == "same":
        totals = [gap * (taps - 1) for gap, taps in zip(by_axis("dilation"), kernel, strict=True)]
    elif given["padding"] == "valid":
        totals = [0] * len(kernel)
    else:
        totals = [2 * side for side in by_axis("padding")]
    return list(zip(by_axis("stride"), by_axis("dilation"), totals, strict=True))


def replayed(node: Node, x: Tensor) -> Tensor:
    """Run the operation with `x` as its first argument. Its others must be constants."""
    y: Tensor = node.target(x.clone(), *node.args[1:], **node.kwargs)  # type: ignore[operator]
    return y


def module_calls(node: Node) -> dict[str, str]:
    """Return the module calls that enclose a node, outermost first, as a key for each and its module's name."""
    return {key: name for key, (name, _) in node.meta.get("nn_module_stack", {}).items()}


def module_of(node: Node) -> str:
    return next(reversed(module_calls(node).values()), "")


def place_of(error: Exception) -> str:
    """Return the line of the model's own code that an error came from, as words to follow a verb."""
    libraries = Path(torch.__file__).parent, Path(__file__).parent
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if not any(map(Path(f.filename).is_relative_to, libraries))]
    return f" at {Path(own[-1].filename).name}, line {own[-1].lineno} ({own[-1].line})" if own else ""


def export_failure(error: Exception) -> str:
    if re.search("data-dependent|DataDependent", f"{type(error).__name__} {error}"):
        cause = "its control flow depends on a tensor's values. Rewrite that with torch.where"
    else:
        cause = first_line(error)
    return f"torch.export cannot capture the model{place_of(error)}: {cause}."
