"""The tensors in whatever a model returns, each under a name, and the entries in them that a mask has fixed."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

Outputs: TypeAlias = Mapping[str, Tensor]

LONE_OUTPUT = "output"
# The sizes of what masks are filled with: round numbers, the ends of some types' ranges, and anything huge.
FILLS = (9999, 65504, 2**31, 2**32, *(digit * 10**power for digit in range(1, 10) for power in range(4, 15)))
HUGE = 1e15


def named_outputs(output: Any) -> dict[str, Tensor]:
    """Return the output's tensors by name. A key or a field names its tensor, and a place in a tuple numbers it.

    >>> import torch
    >>> list(named_outputs({"logits": torch.ones(1), "maps": [torch.ones(1), None]}))
    ['logits', 'maps_0']
    """
    found: dict[str, Tensor] = {}
    map_outputs(output, found.setdefault)
    return found


def map_outputs(output: Any, function: Callable[[str, Any], Any], plain: bool = True, name: str = "") -> Any:
    """Replace each tensor by `function(name, tensor)`. With `plain`, containers become dicts, tuples and lists."""
    if isinstance(output, Tensor):
        return function(name or LONE_OUTPUT, output)
    if isinstance(output, Mapping) or hasattr(output, "_asdict"):
        fields = output if isinstance(output, Mapping) else output._asdict()
        mapped = {
            key: map_outputs(each, function, plain, f"{name}_{key}" if name else str(key))
            for key, each in fields.items()
        }
        return mapped if plain or type(output) is dict else type(output)(**mapped)
    if isinstance(output, tuple | list):
        parts = [map_outputs(each, function, plain, f"{name or LONE_OUTPUT}_{i}") for i, each in enumerate(output)]
        return tuple(parts) if isinstance(output, tuple) else parts
    return output


def is_fixed(output: Tensor) -> Tensor:
    """Return True at the entries that hold a mask's fill, such as -1e9 or -inf, and so are no result of the model.

    >>> is_fixed(torch.tensor([-1e9, -torch.inf, -123456.0, 2.0, torch.nan])).tolist()
    [True, True, False, False, False]
    """
    size = output.detach().abs().float()
    fixed = size >= min(FILLS)
    if not (output.is_floating_point() and fixed.any()):
        return torch.zeros_like(fixed)
    # They are rounded as the output's own type rounds them.
    fills = size.new_tensor(FILLS).to(output.dtype).float()
    return (torch.isin(size, fills) | (size >= HUGE)) & (output != torch.inf)


def without_fixed(output: Tensor) -> Tensor:
    """Return the output with 0 in the place of a mask's fill."""
    return output.masked_fill(is_fixed(output), 0)


def is_sound(output: Tensor) -> bool:
    """Tell whether an output is finite, but for the -inf of a mask, which never covers all of it."""
    return bool((output < torch.inf).all()) and (not output.numel() or bool(output.isfinite().any()))


def difference(found: Tensor, expected: Tensor) -> Tensor:
    """Return `found - expected`, which is 0 where a mask has fixed both. A runtime may write -inf as a finite fill."""
    are_fixed = is_fixed(found) & is_fixed(expected) & (found.sign() == expected.sign())
    return (found.float() - expected.float()).masked_fill(are_fixed, 0)
