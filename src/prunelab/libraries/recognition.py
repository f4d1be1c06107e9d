"""Former names, until their importers use `registry.py`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from prunelab.libraries.library import ModelSpec
from prunelab.libraries.registry import library_of


def recognise(model: nn.Module, shape: tuple[int, ...], logits: Callable[[nn.Module], Tensor]) -> ModelSpec:
    seen: list[Any] = []
    with model.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0].clone())):
        logits(model)
    return library_of(model).recognise(model, ModelSpec.of_own_class(model), seen[0])


def recognise_huggingface(model: nn.Module, spec: ModelSpec) -> ModelSpec:
    return library_of(model).recognise(model, spec, None)
