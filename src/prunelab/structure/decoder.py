"""A model that generates, seen as a residual stream that its layers add to. It can be run a layer at a time.

No family is named here. The layers, their two branches and the head are found by running the model once.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from prunelab.structure.cost import count_params
from prunelab.structure.modules.running import Call as ModuleCall
from prunelab.structure.modules.running import close
from prunelab.structure.modules.tensors import sharing_copy
from prunelab.support.errors import PrunelabError, explained

# Two ways to the same values agree to this share of the largest, also in 16 bits.
ROUNDING = 0.03
# Logits are made for so many at a time, positions times tokens.
MOST_LOGITS = 2**23
PRODUCTS = (linear, torch.addmm, scaled_dot_product_attention)


@dataclass(frozen=True)
class Branch:
    """A layer's attention or MLP: the projections that read the stream, and the one that writes to it, by name."""

    name: str
    readers: tuple[str, ...]
    writer: str


@dataclass(frozen=True)
class LayerCall:
    """What the model passes to one layer beside the stream, such as positions and masks."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, layer: nn.Module, stream: Tensor) -> Tensor:
        output = layer(stream, *self.args, **self.kwargs)
        result: Tensor = output if isinstance(output, Tensor) else output[0]
        return result

    def input_of(self, module: nn.Module, layer: nn.Module, stream: Tensor) -> Tensor:
        """Run the layer only as far as one of its modules, and return what that receives."""
        seen: list[Tensor] = []

        def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            seen.append(inputs[0].view(*stream.shape[:2], -1))
            raise _FarEnough

        with module.register_forward_pre_hook(stop), suppress(_FarEnough):
            self(layer, stream)
        return seen[0]


class _FarEnough(Exception):
    pass


class Decoder:
    """A causal language model of `transformers`. It shares the model's tensors, and leaves the module as it is.

    Batches of ids are padded on the right, which needs no mask, since no token sees a later one.

    Attributes:
        path: The name of the list of layers.
        branches: The attention and the MLP, which are named alike in every layer.
        adds_plainly: Whether the writers' outputs reach the stream as they are, with no norm or factor between.
    """

    def __init__(self, model: nn.Module, eager_attention: bool = False) -> None:
        self.model: Any = sharing_copy(model).eval()
        config: Any = self.model.config
        if eager_attention:
            config._attn_implementation = "eager"
        self._name = type(model).__name__
        lists = {name: each for name, each in self.model.named_modules() if isinstance(each, nn.ModuleList)}
        if not lists:
            raise PrunelabError(f"{self._name} has no list of layers, so prunelab cannot prune it.")
        self.path = max(lists, key=lambda name: count_params(lists[name]))
        self.layers: list[nn.Module] = list(lists[self.path])
        self._calls: list[tuple[Tensor, LayerCall]] = []
        self._last_stream: Tensor | None = None
        with explained(f"{self._name} cannot be run a layer at a time"), torch.no_grad(), self.arithmetic():
            self._look_inside()

    @property
    def weight(self) -> Tensor:
        """One of its weights, for its type and device."""
        return next(self.layers[0].parameters())

    def arithmetic(self) -> AbstractContextManager[object]:
        """Within this, a processor that is slow in the model's 16 bits widens each product's operands."""
        weight = self.weight
        is_fast = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and has_bfloat16(weight.device))
        return nullcontext() if is_fast or not weight.is_cpu else _Widening()

    def start(self, ids: Tensor) -> tuple[Tensor, list[LayerCall]]:
        """Return the stream that enters the first layer, (texts, tokens, hidden), and each layer's call."""
        self._through_shell(self._shell.base_model, ids)
        calls, self._calls = self._calls, []
        return calls[0][0], [call for _, call in calls]

    def finish(self, ids: Tensor, stream: Tensor) -> Tensor:
        """Return the last hidden states, from the stream that leaves the layers."""
        states: Tensor = self._through_shell(self._shell.base_model, ids, stream)[0]
        return states

    def states(self, ids: Tensor, layers: Sequence[int] | None = None) -> Tensor:
        """Return the last hidden states, by default through all the layers."""
        stream, calls = self.start(ids)
        for number in range(len(self.layers)) if layers is None else layers:
            stream = calls[number](self.layers[number], stream)
        return self.finish(ids, stream)

    def logits(self, states: Tensor) -> Tensor:
        """Return the logits in float32, (positions, tokens), with whatever the model does after its head."""
        head = self._shell.get_output_embeddings()
        given = states[None].to(head.weight.dtype)
        one_token = torch.zeros(1, 1, dtype=torch.long, device=given.device)
        with head.register_forward_pre_hook(lambda *_: (given,)):
            logits: Tensor = self._through_shell(self._shell, one_token)[0]
        return logits[0].float()

    def chunks(self, positions: int) -> Iterator[slice]:
        """Split so many positions into runs whose logits take little memory."""
        size = max(1, MOST_LOGITS // len(self._shell.get_output_embeddings().weight))
        return (slice(start, start + size) for start in range(0, positions, size))

    def _through_shell(self, module: nn.Module, ids: Tensor, last_stream: Tensor | None = None) -> Any:
        self._calls, self._last_stream = [], last_stream
        try:
            return module(input_ids=ids, use_cache=False)
        finally:
            self._last_stream = None

    def _stand_in(self, returns_tuple: bool, stream: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._calls.append((stream, LayerCall(args, kwargs)))
        result = stream if self._last_stream is None else self._last_stream
        return (result, None) if returns_tuple else result

    def _look_inside(self) -> None:
        first = self.layers[0]
        ids = torch.arange(6, device=self.weight.device)[None] % len(self.model.get_input_embeddings().weight)
        seen: list[ModuleCall] = []
        returned: list[Any] = []

        def record(name: str, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            seen.append(ModuleCall(name, module, inputs[0], output.clone()))

        with ExitStack() as hooks:
            hooks.enter_context(first.register_forward_hook(lambda _, __, output: returned.append(output)))
            for name, module in first.named_modules():
                if is_projection(module):
                    hooks.enter_context(module.register_forward_hook(partial(record, name)))
            expected = self.model(input_ids=ids, use_cache=False)[0][0].float()

        # The shell is the model with stand-ins for its layers. It does all that comes before and after them.
        self._shell: Any = sharing_copy(self.model)
        for layer in self._shell.get_submodule(self.path).children():
            vars(layer)["forward"] = partial(self._stand_in, not isinstance(returned[0], Tensor))
        self.branches = self._branches_of([call.name for call in seen])
        if not close(self.logits(self.states(ids)[0]), expected, ROUNDING):
            raise ValueError("its layers, run in turn, give other logits than the whole model")

        stream, calls = self.start(ids)
        writers = {branch.writer for branch in self.branches}
        outputs = [call.output for call in seen if call.name in writers and call.output is not None]
        written = torch.stack([each.view(stream.shape).float() for each in outputs]).sum(0)
        added = calls[0](first, stream).float() - stream.float()
        self.adds_plainly = bool((added - written).norm() <= ROUNDING * (written.norm() + 0.1 * stream.norm()))

    def _branches_of(self, called: list[str]) -> tuple[Branch, Branch]:
        by_parent: dict[str, list[str]] = {}
        for name in called:
            by_parent.setdefault(name.rpartition(".")[0], []).append(name)
        found = [Branch(parent, tuple(names[:-1]), names[-1]) for parent, names in by_parent.items()]
        shapes = [{name: each.shape for name, each in layer.named_parameters()} for layer in self.layers]
        if len(found) != 2 or not all(each.readers for each in found) or any(each != shapes[0] for each in shapes):
            raise PrunelabError(
                f"The layers of {self._name} are not all one attention and one MLP of the same sizes, so prunelab "
                "cannot prune it."
            )
        return found[0], found[1]


def is_projection(module: nn.Module) -> bool:
    """Say whether this is a Linear layer, or GPT-2's `Conv1D`, which holds the same matrix transposed."""
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def input_axis(projection: nn.Module) -> int:
    return 1 if isinstance(projection, nn.Linear) else 0


def matrix_of(projection: nn.Module) -> Tensor:
    """Return a view of a projection's weight as (outputs, inputs), which may be written to."""
    weight = projection.get_parameter("weight").detach()
    return weight.movedim(input_axis(projection), 1)


def has_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16")))


class _Widening(TorchFunctionMode):
    """Multiplies in float32. Without instructions for 16 bits, PyTorch's own products are many times slower."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function not in PRODUCTS:
            return function(*args, **kwargs or {})

        def widened(value: Any) -> Any:
            return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value

        keywords = {name: widened(value) for name, value in (kwargs or {}).items()}
        return function(*map(widened, args), **keywords).to(args[0].dtype)
