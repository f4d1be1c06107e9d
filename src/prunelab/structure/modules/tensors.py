"""A model's parameters and buffers by name: all, the weights that can be zeroed, and the protected ones."""

import copy
import hashlib
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import accumulate

import torch
from torch import Tensor, nn

from prunelab.structure.modules.running import WEIGHT_LAYERS
from prunelab.support.errors import PrunelabError, listing


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def owner_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """Return the module that holds the tensor called `name`, and its attribute there."""
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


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
            setattr(*owner_of(model, name), successors[id(old)])


def prunable_weights(model: nn.Module, protected: Collection[nn.Module] = ()) -> dict[str, nn.Parameter]:
    """Return by layer name the weights that can be zeroed: those of Linear layers, convolutions and attention.

    A tied one is listed once, and not at all if any of its layers is protected.
    """
    found: dict[int, tuple[str, nn.Parameter]] = {}
    spared = {id(parameter) for module in protected for parameter in module.parameters(recurse=False)}
    for name, module in model.named_modules():
        own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        weight = own.get("weight" if isinstance(module, WEIGHT_LAYERS) else "in_proj_weight")
        if weight is not None and id(weight) not in spared:
            found.setdefault(id(weight), (name, weight))
    return dict(found.values())


def count_weights(model: nn.Module) -> int:
    return sum(weight.numel() for weight in prunable_weights(model).values())


def count_nonzero_weights(model: nn.Module) -> int:
    return sum(int(weight.count_nonzero()) for weight in prunable_weights(model).values())


def pruned_zeros(weights: Collection[Tensor]) -> list[Tensor | None]:
    """Return each weight's mask of nonzeros, or None for a weight without zeros that pruning left.

    In a model that is otherwise dense, a weight that is all zero is an initialisation, and is free to learn.
    """
    masks = [weight.detach() != 0 for weight in weights]
    sparse = any(0 < mask.float().mean() < 0.99 for mask in masks)
    return [None if mask.all() or not (sparse or mask.any()) else mask for mask in masks]


class FlatWeights:
    """Several weights, read and written as one float32 vector."""

    def __init__(self, weights: dict[str, nn.Parameter]) -> None:
        self.names, self.tensors = list(weights), list(weights.values())
        self.sizes = [weight.numel() for weight in self.tensors]
        self.ends = list(accumulate(self.sizes))

    def within_layers(self, positions: Tensor, ends: Sequence[int]) -> list[Tensor]:
        """Split rising positions in the vector into each weight's own. `ends` says where to split the list."""
        parts = positions.tensor_split(ends[:-1])
        return [part - (end - size) for part, end, size in zip(parts, self.ends, self.sizes, strict=True)]

    def read(self, places: Sequence[Tensor] | None = None) -> Tensor:
        """Return all values, or only those at the `places` that `within_layers` gave."""
        parts = [weight.detach().reshape(-1) for weight in self.tensors]
        if places is not None:
            parts = [part.index_select(0, own) for part, own in zip(parts, places, strict=True)]
        return torch.cat(parts).float()

    def write(self, values: Tensor, places: Sequence[Tensor] | None = None) -> None:
        """Set all values, or put them at `places` and zero the rest."""
        parts = values.split(self.sizes if places is None else list(map(len, places)))
        for number, (weight, part) in enumerate(zip(map(Tensor.detach, self.tensors), parts, strict=True)):
            if places is None:
                weight.copy_(part.view(weight.shape))
            elif weight.is_contiguous():
                weight.zero_().view(-1).scatter_(0, places[number], part.to(weight.dtype))
            else:
                weight.copy_(part.new_zeros(weight.numel()).scatter_(0, places[number], part).view(weight.shape))

    def by_layer(self, values: Tensor, statistic: Callable[[Tensor], Tensor]) -> Tensor:
        """Return a vector like `values`, in which each entry is the statistic of its layer."""
        return torch.cat([statistic(layer).expand_as(layer) for layer in values.split(self.sizes)])

    def deviations(self, values: Tensor) -> Tensor:
        return self.by_layer(values, lambda layer: layer.std(correction=0).clamp(min=1e-12))

    def eligible(self) -> Tensor:
        """Return a mask over the vector that is False where earlier pruning left a zero."""
        masks = zip(self.tensors, pruned_zeros(self.tensors), strict=True)
        return torch.cat([(torch.ones_like(w, dtype=torch.bool) if m is None else m).reshape(-1) for w, m in masks])

    def emptied(self) -> list[str]:
        return [name for name, weight in zip(self.names, self.tensors, strict=True) if not weight.any()]


def protected_modules(model: nn.Module, patterns: Sequence[str]) -> set[nn.Module]:
    """Return the modules whose names match a shell-style pattern, and all inside them."""
    named = [(name, module) for name, module in model.named_modules(remove_duplicate=False) if name]
    protected: set[nn.Module] = set()
    for pattern in patterns:
        matches = [module for name, module in named if fnmatchcase(name, pattern)]
        if not matches:
            raise PrunelabError(
                f"`--protect {pattern}` matches no layer. Names look like {listing((n for n, _ in named), 6)}; "
                "`prunelab inspect` lists them all."
            )
        protected.update(module for match in matches for module in match.modules())
    return protected
