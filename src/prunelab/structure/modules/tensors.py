"""A model's parameters and buffers by name, where one tensor may have several names."""

import copy
import hashlib
import inspect
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor, nn


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def weights_digest(model: nn.Module) -> str:
    """Return a hash of the model's layers, their settings, their code where it can be read, and their values."""
    content = hashlib.sha256()
    for name, module in model.named_modules():
        settings = {key: value for key, value in vars(module).items() if _is_plain(value) and key != "training"}
        content.update(ascii((name, type(module).__name__, sorted(settings.items()))).encode())
    for kind in dict.fromkeys(type(module) for module in model.modules()):
        with suppress(OSError, TypeError):
            content.update(inspect.getsource(kind.forward).encode())
    for name, tensor in named_tensors(model).items():
        content.update(ascii((name, tensor.shape, tensor.dtype, tensor.requires_grad)).encode())
        content.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return content.hexdigest()


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple | list) else isinstance(value, int | float | str)


def sharing_copy(model: nn.Module) -> nn.Module:
    """Copy the modules but share their tensors. That is cheap, and safe to edit, since edits replace tensors."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in named_tensors(model).values()})


def replace_tensors(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Put new tensors, of any shape, in the place of the named ones. Tied weights stay tied."""
    current = named_tensors(model)
    successors: dict[int, Tensor] = {}
    for name, value in values.items():
        old = current[name]
        successors[id(old)] = nn.Parameter(value, old.requires_grad) if isinstance(old, nn.Parameter) else value
    for name, old in current.items():
        if id(old) in successors:
            path, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(path), attribute, successors[id(old)])
