"""Call any model, and leave it and PyTorch's settings as they were found."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.data.batch import Inputs, called
from prunelab.structure.modules.outputs import Outputs, difference, named_outputs, without_fixed
from prunelab.support.errors import PrunelabError, explained

CONVOLUTIONS = nn.modules.conv._ConvNd
WEIGHT_LAYERS = (nn.Linear, CONVOLUTIONS)


def logits_of(output: Any) -> Tensor:
    """Return the class scores in a model's output: itself, its `logits`, or its first tensor.

    The last is for training, when auxiliary heads add theirs. `require_one_output` rules it out in eval mode.
    """
    while not isinstance(output, Tensor):
        if isinstance(output, Mapping) and output:
            output = output["logits"] if "logits" in output else next(iter(output.values()))
        elif isinstance(output, tuple | list) and output:
            output = output[0]
        else:
            raise PrunelabError(f"The model returned a {type(output).__name__}, not a tensor of class scores.")
    return output


def infer(model: nn.Module, inputs: Inputs) -> Tensor:
    with evaluating(model):
        return logits_of(called(model, inputs.clone()))


def outputs_of(model: nn.Module, inputs: Inputs) -> dict[str, Tensor]:
    with evaluating(model):
        return named_outputs(called(model, inputs.clone()))


def runs(model: nn.Module, example: Inputs) -> bool:
    try:
        outputs_of(model, example)
    except Exception:  # the model's own code rejects an edit in any way it likes
        return False
    return True


def close(actual: Tensor, expected: Tensor, share: float = 1e-3) -> bool:
    """Tell whether two tensors agree to a `share` of the largest value. The default allows another summation order."""
    if actual.shape != expected.shape:
        return False
    return bool(difference(actual, expected).abs().max() <= share * without_fixed(expected).abs().max())


def all_close(actual: Outputs, expected: Outputs) -> bool:
    return actual.keys() == expected.keys() and all(close(actual[n].float(), expected[n].float()) for n in expected)


def clone(model: nn.Module) -> nn.Module:
    with explained("The model cannot be copied", "Remove the outputs that it keeps as attributes."):
        return copy.deepcopy(model)


def device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def inside(name: str, parent: str) -> bool:
    """Tell whether the module called `name` is `parent` or lies within it."""
    return parent in ("", name) or name.startswith(f"{parent}.")


@dataclass
class Call:
    """One call of a module. A value is None unless it is a tensor; `input` is the first argument."""

    name: str
    module: nn.Module
    input: Tensor | None
    output: Tensor | None = None


def record_calls(model: nn.Module, example: Inputs) -> list[Call]:
    """Return every module call of one forward pass, in the order in which they begin."""
    calls: list[Call] = []
    running: list[Call] = []
    names = {module: name for name, module in model.named_modules()}

    def begin(module: nn.Module, arguments: tuple[Any, ...]) -> None:
        first = arguments[0] if arguments and isinstance(arguments[0], Tensor) else None
        running.append(Call(names[module], module, first))
        calls.append(running[-1])

    def end(module: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        running.pop().output = output if isinstance(output, Tensor) else None

    with ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_pre_hook(begin))
            hooks.enter_context(module.register_forward_hook(end))
        outputs_of(model, example)
    return calls


def find_head(model: nn.Module, example: Inputs) -> nn.Module | None:
    """Return the last Linear layer or convolution to run that has one output for each class."""
    classes = infer(model, example).shape[1]
    for call in reversed(record_calls(model, example)):
        if isinstance(call.module, WEIGHT_LAYERS) and len(call.module.weight) == classes:
            return call.module
    return None


@contextmanager
def modes_kept(model: nn.Module) -> Iterator[None]:
    """Restore each module's train or eval mode afterwards. A new module takes its parent's."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for parent in model.modules():
            parent.training = modes[parent]
            for child in parent.children():
                modes.setdefault(child, parent.training)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    with modes_kept(model), without_nested_tensors(model), torch.no_grad():
        model.eval()
        yield


@contextmanager
def channels_last(model: nn.Module, example: Inputs) -> Iterator[None]:
    """Hold 2-D kernels channels-last, which makes their activations so too, if the model can run that way."""
    kernels = [m.weight for m in model.modules() if isinstance(m, nn.Conv2d)]
    stored = [kernel.stride() for kernel in kernels]

    def restore() -> None:
        for kernel, stride in zip(kernels, stored, strict=True):
            kernel.data = kernel.new_empty_strided(kernel.shape, stride).copy_(kernel.data)

    for kernel in kernels:
        kernel.data = kernel.data.to(memory_format=torch.channels_last)
    try:
        if kernels:
            outputs_of(model, example)
    except RuntimeError:  # a `view` that needs the usual layout
        restore()
    try:
        yield
    finally:
        restore()


@contextmanager
def setting(backend: object, name: str, value: object) -> Iterator[None]:
    """Change one setting for a while. `cudnn.flags` would reset the others, and fails once `fp32_precision` is used."""
    with ExitStack() as stack:
        before = getattr(backend, name)
        if before != value:
            stack.callback(setattr, backend, name, before)
            setattr(backend, name, value)
        yield


@contextmanager
def full_precision() -> Iterator[None]:
    """Switch off TF32, to which CUDA's convolutions round by default. Its 10 bits would fail checks of equality."""
    cudnn, mkldnn = torch.backends.cudnn, torch.backends.mkldnn
    with ExitStack() as stack:
        for backend in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn):  # type: ignore[attr-defined]
            if backend.fp32_precision not in ("ieee", "none"):
                stack.enter_context(setting(backend, "fp32_precision", "ieee"))
        yield


@contextmanager
def backward_in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Switch off cuDNN for a model with a recurrent layer, for which it has no backward pass in eval mode."""
    recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    with setting(torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled and not recurrent):
        yield


@contextmanager
def exportable() -> Iterator[None]:
    """Work around the parts of PyTorch that torch.export fails on."""
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as stack:
        # Encoders and decoders read their mask's values to see if it is causal, only to choose a faster kernel.
        stack.enter_context(setting(nn.modules.transformer, "_detect_is_causal_mask", _is_declared_causal))
        # Export reads `allow_tf32`, which raises while operations differ in `fp32_precision`.
        try:
            _ = cudnn.allow_tf32
        except RuntimeError:
            for backend in (cudnn.conv, cudnn.rnn):
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            cudnn.allow_tf32 = True
        yield


def _is_declared_causal(mask: object, is_causal: bool | None = None, size: int | None = None) -> bool:
    return is_causal is True


@contextmanager
def without_nested_tensors(model: nn.Module) -> Iterator[None]:
    """Have each nn.TransformerEncoder compute padded positions too, as it does in training and in every export."""
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, nn.TransformerEncoder):
                stack.enter_context(setting(module, "use_nested_tensor", False))
        yield
