"""How a model is called: its arguments' names, and the type and size of each tensor among them."""

import inspect
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, Self

import torch
from pydantic import BaseModel, FiniteFloat, JsonValue, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from prunelab.data.batch import Batch
from prunelab.support.errors import PrunelabError

MOST_VALUES_PER_INPUT = 2**27


class TensorSpec(BaseModel, frozen=True, extra="forbid"):
    """The dtype, shape and range of valid values of one tensor among a model's arguments."""

    dtype: Literal["float32", "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"]
    shape: tuple[PositiveInt, ...]  # one sample's, unless the tensor is `shared` by all
    low: FiniteFloat
    high: FiniteFloat
    shared: bool = False

    @classmethod
    def of(cls, tensor: Tensor, batch: Batch) -> "TensorSpec":
        shared = not batch.is_batched(tensor)
        values = tensor.cpu().double().nan_to_num(0, 0, 0)
        low, high = float(values.min()), float(values.max())
        if batch.padding and tensor is batch.padding.tensor:
            low = high = batch.padding.real
        elif not tensor.is_floating_point() and not shared:
            # Each column may index another embedding table, so only the smallest maximum is valid for all.
            high = float(values.amax(0).min())
        dtype: Any = str(tensor.dtype).removeprefix("torch.")
        shape = tensor.shape if shared else tensor.shape[1:]
        return cls(dtype=dtype, shape=tuple(shape), low=low, high=high, shared=shared)

    def random_inputs(self, count: int, generator: torch.Generator) -> Tensor:
        shape = self.shape if self.shared else (count, *self.shape)
        dtype = getattr(torch, self.dtype)
        if dtype.is_floating_point:
            return (self.low + (self.high - self.low) * torch.rand(shape, generator=generator)).to(dtype)
        return torch.randint(int(self.low), int(self.high) + 1, shape, generator=generator).to(dtype)


class Signature(BaseModel, frozen=True, extra="forbid"):
    """The form of a model's call, at the sizes at which FLOPs and time are measured."""

    arguments: dict[str, JsonValue]  # {"tensor": NAME} in them stands for one of `tensors`
    positional: NonNegativeInt  # so many arguments are given by position, and the rest as keywords
    tensors: dict[str, TensorSpec]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        named = [leaf["tensor"] for leaf in pytree.tree_leaves(self.arguments, _is_tensor) if _is_tensor(leaf)]
        if not named or named != list(self.tensors) or any(each.low > each.high for each in self.tensors.values()):
            raise ValueError("the tensors do not fit the arguments")
        if sum(math.prod(each.shape) for each in self.tensors.values()) > MOST_VALUES_PER_INPUT:
            raise ValueError(f"an input may hold at most {MOST_VALUES_PER_INPUT:,} values")
        return self

    @classmethod
    def of(cls, model: nn.Module, batch: Batch) -> "Signature":
        tensors: dict[str, TensorSpec] = {}

        def described(value: Any, name: str) -> JsonValue:
            if isinstance(value, Tensor):
                tensors[name] = TensorSpec.of(value, batch)
                return {"tensor": name}
            if isinstance(value, Mapping):
                return {key: described(each, f"{name}_{key}") for key, each in value.items()}
            if isinstance(value, tuple | list):
                if len(value) > 1 and all(isinstance(each, str) for each in value):
                    raise PrunelabError(f"The argument {name} is a list of texts. Give tensors and plain values.")
                return [described(each, f"{name}_{place}") for place, each in enumerate(value)]
            if not isinstance(value, int | float | str | None):
                raise PrunelabError(f"The argument {name} is a {type(value).__name__}. Give tensors and plain values.")
            return value

        arguments = {name: described(each, name) for name, each in named_arguments(model, batch).items()}
        return cls(arguments=arguments, positional=len(batch.args), tensors=tensors)

    def random_inputs(self, count: int) -> Batch:
        """Return seeded random inputs of these sizes, with no padding."""
        generator = torch.Generator().manual_seed(0)
        tensors = {name: spec.random_inputs(count, generator) for name, spec in self.tensors.items()}
        filled = pytree.tree_map_only(_is_tensor, lambda x: tensors[x["tensor"]], self.arguments, is_leaf=_is_tensor)
        return self._arranged(filled)

    def resized(self, axes: Collection[tuple[str, int]], size: int) -> Self:
        """Return the signature with these (tensor name, axis of one sample) pairs at another size."""
        tensors = {}
        for name, spec in self.tensors.items():
            shape = tuple(size if (name, axis) in axes else own for axis, own in enumerate(spec.shape))
            tensors[name] = spec.model_copy(update={"shape": shape})
        return self.model_copy(update={"tensors": tensors})

    def in_float32(self) -> Self:
        """Return the signature with every floating-point tensor in float32, as an export has it."""
        floats = (name for name, spec in self.tensors.items() if "float" in spec.dtype)
        single = {name: self.tensors[name].model_copy(update={"dtype": "float32"}) for name in floats}
        return self.model_copy(update={"tensors": self.tensors | single})

    def with_shape(self, shape: tuple[int, ...]) -> Self:
        """Return the signature with the first tensor's samples at another shape."""
        name, first = next(iter(self.tensors.items()))
        return self.model_copy(update={"tensors": self.tensors | {name: first.model_copy(update={"shape": shape})}})

    def arranged_for(self, model: nn.Module, batch: Batch) -> Batch:
        """Return the same call, with each argument given by position or by keyword as it is here."""
        return self._arranged(named_arguments(model, batch))

    def _arranged(self, named: Mapping[str, Any]) -> Batch:
        given = {name for name, value in named.items() if value is not None}
        if given != {name for name, value in self.arguments.items() if value is not None}:
            raise PrunelabError(
                f"The model was measured and exported with the arguments ({', '.join(self.arguments)}), "
                f"and is now called with ({', '.join(sorted(given))})."
            )
        for name, stored in self.arguments.items():
            if isinstance(stored, int | float | str) and (isinstance(named[name], Tensor) or named[name] != stored):
                raise PrunelabError(f"The model was exported with {name}={stored!r}, and is now given {named[name]!r}.")
        names = list(self.arguments)
        args = tuple(named.get(name) for name in names[: self.positional])
        return Batch(args, {name: named.get(name) for name in names[self.positional :]})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample of the first tensor."""
        return next(iter(self.tensors.values())).shape

    @property
    def dtypes(self) -> list[torch.dtype]:
        return [getattr(torch, each.dtype) for each in self.tensors.values()]

    def describe(self) -> str:
        return ", ".join(f"{name} {' x '.join(map(str, each.shape))}".strip() for name, each in self.tensors.items())


def named_arguments(model: nn.Module, batch: Batch) -> dict[str, Any]:
    """Return a batch's arguments by name. A positional one gets the name that the model's `forward` has for it."""
    parameters = inspect.signature(model.forward).parameters.values()
    names: Sequence[str] = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    places = [*names, *(f"input_{place}" for place in range(len(names), len(batch.args)))]
    return dict(zip(places, batch.args, strict=False)) | dict(batch.kwargs)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"tensor"} and isinstance(value["tensor"], str)
