"""The smaller image sizes that a model can take, and the edit that a vision transformer needs for each."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from prunelab.data import ArrayPreprocessing
from prunelab.data.batch import Batch, Inputs, first_tensor
from prunelab.structure.edits.kinds import Attributes, Edit, ResizePositions
from prunelab.structure.modules.outputs import Outputs, map_outputs, named_outputs
from prunelab.structure.modules.running import outputs_of, record_calls, runs
from prunelab.structure.modules.tensors import named_tensors, sharing_copy

Shape = tuple[int, ...]
Rescaling = Callable[[Outputs, Shape, Shape], Outputs]

# Sides fall in steps of the largest of these that the image has eight of, since networks halve them several times.
STEPS = (16, 8, 4, 2, 1)
FEWEST_STEPS, SMALLEST_SIDE = 8, 6
# Class, distillation and register tokens.
MOST_EXTRA_TOKENS = 8


def smaller_sizes(model: nn.Module, example: Inputs, any_outputs: bool = False) -> dict[Shape, nn.Module]:
    """Return the smaller shapes of one input, from the largest, at which the model's outputs keep their shapes.

    Each comes with a model that takes it, and shares the other tensors with this one. With `any_outputs`, their
    shapes may change.
    """
    image, *others = Batch.of(example).tensors
    if others or image.ndim != 4 or not image.is_floating_point():
        return {}
    channels, height, width = image.shape[1:]
    side, found = min(height, width), dict[Shape, nn.Module]()
    patches, expected = _patch_layer(model, example), output_shapes(model, example)
    step = next((each for each in STEPS if side >= FEWEST_STEPS * each), 1)
    step = math.lcm(step, *patches.stride) if patches else step
    for smaller in range((side - 1) // step * step, SMALLEST_SIDE - 1, -step):
        shape = (channels, *(round(each * smaller / side / step) * step for each in (height, width)))
        edited, inputs = sharing_copy(model), resized(example, shape)
        if patches:
            edited = _position_edit(model, patches, (height, width), shape[1:]).apply(edited)
        if runs(edited, inputs) and (any_outputs or output_shapes(edited, inputs) == expected):
            found[shape] = edited
    return found


def resizing_edits(model: nn.Module, example: Inputs, shape: Shape) -> list[Edit]:
    """Return the edits that the model needs in order to take one of its `smaller_sizes`."""
    patches = _patch_layer(model, example)
    return [_position_edit(model, patches, tuple(first_tensor(example).shape[2:]), shape[1:])] if patches else []


def resized(inputs: Inputs, shape: Shape) -> Inputs:
    return _resized(inputs, ArrayPreprocessing(shape=shape, resize=True))


@contextmanager
def resizing_inputs(model: nn.Module, preprocessing: ArrayPreprocessing, rescaled: Rescaling) -> Iterator[None]:
    """Let the model take images of any size, scaled already, by resizing them to the preprocessing's.

    `rescaled` brings its outputs back to the size that was given.
    """
    given: list[Shape] = []

    def before(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        given[:] = [tuple(Batch(args, kwargs).tensors[0].shape)]
        batch = Batch.of(_resized(Batch(args, kwargs), preprocessing))
        return batch.args, batch.kwargs

    def after(module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        own = named_outputs(output)
        moved = rescaled(own, preprocessing.shape or (), given[0])
        return output if moved is own else map_outputs(output, lambda name, _: moved[name], plain=False)

    with model.register_forward_pre_hook(before, with_kwargs=True), model.register_forward_hook(after):
        yield


def _resized(inputs: Inputs, preprocessing: ArrayPreprocessing) -> Inputs:
    images = preprocessing.resized(first_tensor(inputs))
    return inputs.with_tensors([images, *inputs.tensors[1:]]) if isinstance(inputs, Batch) else images


def output_shapes(model: nn.Module, inputs: Inputs) -> dict[str, Shape]:
    return {name: tuple(each.shape) for name, each in outputs_of(model, inputs).items()}


def _patch_layer(model: nn.Module, example: Inputs) -> nn.Conv2d | None:
    """Return the first convolution, if it cuts the image into patches that have a position embedding each."""
    first = next((call for call in record_calls(model, example) if isinstance(call.module, nn.Conv2d)), None)
    if first is None or first.output is None or not isinstance(first.module, nn.Conv2d):
        return None
    layer = first.module
    return layer if layer.kernel_size == layer.stride and _position_tables(model, first.output[0, 0].numel()) else None


def _position_tables(model: nn.Module, patches: int) -> dict[str, int]:
    """Return the names of the tensors with a vector for each patch, and how many other tokens each has."""
    tokens = {name: each.shape[1] for name, each in named_tensors(model).items() if each.ndim == 3 and len(each) == 1}
    return {name: count - patches for name, count in tokens.items() if 0 <= count - patches <= MOST_EXTRA_TOKENS}


def _position_edit(model: nn.Module, layer: nn.Conv2d, old: Shape, new: Shape) -> ResizePositions:
    before, after = ((size[0] // layer.stride[0], size[1] // layer.stride[1]) for size in (old, new))
    extras = _position_tables(model, math.prod(before))
    extra = max(extras.values())
    # A width can equal the image's side by chance, so the names count: timm's, torchvision's and Hugging Face's.
    sizes: dict[str, dict[Any, Any]] = {name: {old: new, old[0]: new[0]} for name in ("img_size", "image_size")}
    sizes["grid_size"], sizes["num_patches"] = {before: after}, {math.prod(before): math.prod(after)}
    sizes["seq_length"] = {math.prod(before) + extra: math.prod(after) + extra}
    attributes: Attributes = {}
    for path, module in model.named_modules():
        for name, lowered in sizes.items():
            held = vars(module).get(name)
            value = tuple(held) if isinstance(held, list) else held
            if isinstance(value, int | tuple) and value in lowered:
                attributes.setdefault(path, {})[name] = lowered[value]
    return ResizePositions(tensors=tuple(extras), before=before, after=after, attributes=attributes)
