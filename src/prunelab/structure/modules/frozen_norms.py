"""A frozen BatchNorm that is written out as a product and a sum, as in detectors' backbones."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm

from prunelab.structure.modules.running import close

TENSORS = ("running_mean", "running_var", "weight", "bias")
USUAL_EPSILON = 1e-5


@contextmanager
def as_batch_norm(model: nn.Module) -> Iterator[None]:
    """Run each frozen BatchNorm as PyTorch's own operation, which the repair and int8 can see through."""
    with ExitStack() as stack:
        for module in filter(_is_frozen_norm, model.modules()):
            vars(module)["forward"] = partial(_forward, module)
            stack.callback(vars(module).pop, "forward")
        yield


def _forward(module: nn.Module, x: Tensor) -> Tensor:
    mean, variance, weight, bias = (getattr(module, name) for name in TENSORS)
    return batch_norm(x, mean, variance, weight, bias, eps=_epsilon(module))


def _epsilon(module: nn.Module) -> float:
    return float(vars(module).get("eps", USUAL_EPSILON))


def _is_frozen_norm(module: nn.Module) -> bool:
    """Recognise a frozen BatchNorm by its buffers, and by what it computes from made-up ones."""
    if module._buffers.keys() != set(TENSORS) or module._modules or "forward" in vars(module) or _epsilon(module) <= 0:
        return False
    size = module.get_buffer("weight").numel()
    mean, variance, weight, bias = torch.linspace(0.1, 2, 4 * size).view(4, size)
    # Small enough for another epsilon to show.
    tensors, x = (mean, variance * 1e-4, weight, bias), torch.linspace(-3, 3, 8 * size).view(2, size, 2, 2)
    try:
        found = torch.func.functional_call(module, dict(zip(TENSORS, tensors, strict=True)), x.clone())
    except Exception:  # the model's own code rejects a shape in any way it likes
        return False
    return isinstance(found, Tensor) and close(found, batch_norm(x, *tensors, eps=_epsilon(module)), 1e-5)
