"""A key that is equal for two calls of models only if tracing them gives the same graph."""

import io
import pickle
from collections.abc import Hashable
from types import FunctionType, MethodType

import torch
from torch import Tensor, nn

from prunelab.data.batch import Batch
from prunelab.structure.modules.tensors import named_tensors

# A constant of at most so many values, such as a detector's strides, is part of the fingerprint.
MOST_LISTED = 8


def fingerprint(model: nn.Module, batch: Batch) -> Hashable | None:
    """Return all that a copy of the model and its inputs would hold, but for their tensors' values.

    torch.export cannot read the values of parameters, buffers and inputs. The result is None for a model that holds
    something which cannot be compared: any other tensor, a closure, or an object that cannot be pickled.
    """
    stream = io.BytesIO()
    pickler = _Pickler(stream, [*named_tensors(model).values(), *batch.tensors])
    try:
        pickler.dump((model, batch.args, dict(batch.kwargs)))
    except Exception:  # an object refuses to be pickled in any way it likes
        return None
    # These settings of PyTorch's end up in a graph's arguments and types.
    autocast = torch.is_autocast_enabled(batch.device.type)
    settings = torch.get_default_dtype(), torch.backends.cudnn.enabled, autocast
    return stream.getvalue(), tuple(pickler.code), settings


class _Pickler(pickle.Pickler):
    """Writes the layouts of `tensors` in place of their values, and sets classes and functions aside in `code`.

    Pickle would write only their names, which two of them may share.
    """

    def __init__(self, stream: io.BytesIO, tensors: list[Tensor]) -> None:
        super().__init__(stream)
        # Tied tensors get one number.
        self._numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        self.code: list[type | FunctionType] = []

    def persistent_id(self, value: object) -> object:
        if isinstance(value, Tensor):
            if id(value) not in self._numbers and value.numel() <= MOST_LISTED and not value.is_meta:
                return str((value.tolist(), value.shape, value.dtype, value.device))
            if id(value) not in self._numbers:
                raise pickle.PicklingError("The tensor would be a constant of the graph.")
            layout = value.shape, value.stride(), value.dtype, value.device, value.requires_grad
            return type(value), self._numbers[id(value)], str(layout)
        # Pickle would also tell which equal strings and containers are one object, which an export changes.
        if type(value) is str:
            return ascii(value).encode()
        if type(value) is tuple or type(value) is list:
            return [type(value), *value]
        if type(value) is dict:
            return [dict, *value.items()]
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, FunctionType) and value.__closure__:
            raise pickle.PicklingError("The variables of a closure can change unseen.")
        if isinstance(value, type | FunctionType):
            self.code.append(value)
            return len(self.code)
        return None
