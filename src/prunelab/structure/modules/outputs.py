"""The tensors in whatever a model returns, each under a name."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from torch import Tensor

Outputs: TypeAlias = Mapping[str, Tensor]

LONE_OUTPUT = "output"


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
