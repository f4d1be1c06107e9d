"""A detector without its box filtering, which no graph can hold. Only its `forward` changes, and changes back."""

from functools import cache

from torch import nn


class Unfiltered(nn.Module):
    """A base for the `forward` that a library puts before a module's own."""


def put_before(forward: type[Unfiltered], module: nn.Module) -> None:
    """Give the module a subclass of its class, under the same name. Its layers and their names stay."""
    if not isinstance(module, Unfiltered):
        bases: tuple[type, type] = forward, type(module)
        module.__class__ = _subclass(bases)


def restore_classes(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Unfiltered):
            module.__class__ = type(module).__bases__[1]


@cache
def _subclass(bases: tuple[type, type]) -> type:
    return type(bases[1].__name__, bases, {"__module__": bases[1].__module__})
