"""An accelerator that is really the CPU, and refuses what a GPU refuses.

Its tensors are those whose storage is marked. They may not meet the CPU's in one operation, draw from a CPU's
generator, or go to NumPy.
"""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

DEVICE = torch.device("cpu", 1)
PROPERTIES = {Tensor.device.__get__: DEVICE, Tensor.is_cpu.__get__: False}
MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as", "__set__"}
INDEXING = {"__getitem__", "__setitem__"}


class DeviceError(BaseException):
    """No `Exception`, so that no fallback in the product can hide it."""


def tensors_in(value):
    """Several times as fast as `tree_leaves`, and every operation comes through here."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        return tensors_in(list(value.values()))
    return [each for item in value for each in tensors_in(item)] if isinstance(value, tuple | list) else []


def has_storage(value):
    return type(value) in (Tensor, torch.nn.Parameter) and torch._C._has_storage(value)


def is_marked(value):
    with torch._C.DisableTorchFunction():
        return has_storage(value) and getattr(value.untyped_storage(), "pretends", False)


def mark(result, marked=True):
    with torch._C.DisableTorchFunction():
        for each in filter(has_storage, tensors_in(result)):
            each.untyped_storage().pretends = marked
    return result


class Move(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, marked):
        context.was_marked = is_marked(tensor)
        return mark(tensor.clone(), marked)

    @staticmethod
    def backward(context, gradient):
        return mark(gradient.clone(), context.was_marked), None


class Marking(TorchDispatchMode):
    """Marks what an operation on the accelerator makes inside, such as gradients."""

    on_device = False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if self.on_device and all(each.alias_info is None for each in function._schema.returns):
            mark(result)
        return result


class Checking(TorchFunctionMode):
    def __init__(self, marking):
        super().__init__()
        self.marking, self.paused, self.operations = marking, False, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if self.paused:
            return function(*args, **kwargs)
        if name == "__get__":
            is_pretended = function in PROPERTIES and is_marked(args[0])
            return PROPERTIES[function] if is_pretended else function(*args, **kwargs)
        if name == "register_hook":
            return function(args[0], partial(self.in_backward, args[1]))
        if name == "_parse_to" and any(map(is_marked, args)):
            return DEVICE, *function(*args, **kwargs)[1:]
        if name in ("to", "cpu", "type_as"):
            return self.moved(function, args, kwargs)
        tensors = tensors_in((args, kwargs))
        on_device = any(map(is_marked, tensors))
        if kwargs.get("device") is not None:
            on_device = torch.device(kwargs["device"]) == DEVICE
        elif on_device:
            self.check(name, args, tensors)
        if on_device and kwargs.get("generator") is not None and kwargs["generator"].device != DEVICE:
            raise DeviceError(f"{name} draws on the accelerator from a CPU's generator")
        self.operations += on_device
        self.marking.on_device = on_device and name != "copy_"
        try:
            result = function(*args, **kwargs)
        finally:
            self.marking.on_device = False
        if name in ("tensor", "as_tensor", "new_tensor") and on_device != is_marked(result):
            return Move.apply(result, on_device)
        return mark(result) if on_device and name == "__deepcopy__" else result

    def in_backward(self, hook, gradient):
        """PyTorch switches a mode off inside the functions that it handles, `backward` among them."""
        with mock.patch.object(self.marking, "on_device", False), self:
            return hook(gradient)

    def check(self, name, args, tensors):
        if name in ("numpy", "__array__"):
            raise DeviceError("a tensor of the accelerator goes to NumPy")
        if name in INDEXING and is_marked(args[0]):
            # Indices may be the CPU's, and so may the value of a slice.
            is_slice = not tensors_in(args[1])
            tensors = [] if is_slice else [each for each in args[2:] if isinstance(each, Tensor)]
        elif name == "__setitem__" and not tensors_in(args[1]):
            tensors = []
        is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        for each in tensors:
            is_scalar = each.ndim == 0 and not (is_in_place and each is args[0])
            if name not in MAY_MIX and has_storage(each) and not (is_marked(each) or is_scalar):
                raise DeviceError(f"{name} mixes the accelerator with a CPU's tensor of shape {tuple(each.shape)}")

    def moved(self, function, args, kwargs):
        marked = function is not Tensor.cpu and is_marked(args[0])
        for each in (*args[1:], *kwargs.values()):
            if isinstance(each, Tensor):
                marked = is_marked(each)
            elif isinstance(each, str | torch.device):
                marked = torch.device(each) == DEVICE
        real = tree_map_only(torch.device, lambda each: torch.device(each.type), (args, kwargs))
        result = function(*real[0], **real[1])
        return result if marked == is_marked(result) or not has_storage(result) else Move.apply(result, marked)


@contextmanager
def pretend_accelerator():
    """Gives an object whose `operations` counts those that ran on `DEVICE`."""
    marking = Marking()
    checking = Checking(marking)
    export, load = torch.export.export, torch.load

    def exported(model, args=(), kwargs=None, **settings):
        """A traced graph names the device on which it makes its own tensors."""
        tensors = [*model.parameters(), *tensors_in((args, kwargs))]
        places = set(map(is_marked, tensors))
        if len(places) > 1:
            raise DeviceError("a model is traced with inputs on another device")
        with mock.patch.object(checking, "paused", True):
            program = export(model, args, kwargs, **settings)
        for node in program.graph.nodes if places == {True} else ():
            if node.target is torch.ops.aten._assert_tensor_metadata.default:
                continue
            node.args, node.kwargs = tree_map_only(torch.device, lambda _: DEVICE, (node.args, dict(node.kwargs)))
        return program

    def loaded(*args, map_location=None, **settings):
        content = load(*args, **settings)
        return tree_map_only(Tensor, lambda each: each.to(map_location or "cpu"), content)

    with mock.patch("torch.export.export", exported), mock.patch("torch.load", loaded), marking, checking:
        yield checking
