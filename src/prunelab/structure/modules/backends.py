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
    """For checks of equality. By default CUDA's convolutions round to TF32, whose 10 bits would fail them."""
    cudnn, mkldnn = torch.backends.cudnn, torch.backends.mkldnn
    with ExitStack() as stack:
        for backend in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn):  # type: ignore[attr-defined]
            if backend.fp32_precision not in ("ieee", "none"):
                stack.enter_context(setting(backend, "fp32_precision", "ieee"))
        yield


@contextmanager
def backward_in_eval_mode(model: nn.Module) -> Iterator[None]:
    """cuDNN has no backward pass for a recurrent layer in eval mode, so such a model runs without it."""
    recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    with setting(torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled and not recurrent):
        yield


@contextmanager
def exportable() -> Iterator[None]:
    """torch.export reads cuDNN's older TF32 flag, which raises while `fp32_precision` differs between operations."""
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as stack:
        try:
            _ = cudnn.allow_tf32
        except RuntimeError:
            for backend in (cudnn.conv, cudnn.rnn):
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            cudnn.allow_tf32 = True
        yield
