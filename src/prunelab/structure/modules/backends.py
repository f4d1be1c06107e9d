"""Settings of PyTorch's backends, changed for a while and then put back.

Each is set by itself. `torch.backends.cudnn.flags` would reset the others, and fails once `fp32_precision` is in use.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn


@contextmanager
def setting(backend: object, name: str, value: object) -> Iterator[None]:
    with ExitStack() as stack:
        if (before := getattr(backend, name)) != value:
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
