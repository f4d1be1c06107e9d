"""Running a graph's operations, or a stretch of them, with some replaced; and products of large matrices."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

GRAM_BLOCK = 192

Values = dict[Node, Any]


@dataclass(frozen=True)
class Step:
    """One operation, `node` = function(*args, **kwargs), where any Node among the arguments stands for its value."""

    node: Node
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, node: Node) -> "Step":
        # `reshape` is `view` for any memory layout.
        function: Any = torch.ops.aten.reshape.default if node.target is torch.ops.aten.view.default else node.target
        return cls(node, function, node.args, node.kwargs)

    def inputs(self) -> list[Node]:
        found: list[Node] = []
        map_arg((self.args, dict(self.kwargs)), found.append)
        return found


class Program:
    """A sequence of steps that frees each value after its last use, except those in `results`."""

    def __init__(self, steps: Iterable[Step], results: Iterable[Node]) -> None:
        self.steps = list(steps)
        self.position = {step.node: i for i, step in enumerate(self.steps)}
        last_use = self.position | {node: i for i, step in enumerate(self.steps) for node in step.inputs()}
        self._expired: list[list[Node]] = [[] for _ in self.steps]
        for node in last_use.keys() - set(results):
            self._expired[last_use[node]].append(node)

    def run(self, values: Values, state: Values, start: int = 0, stop: int | None = None, grad: bool = False) -> Values:
        """Advance `values`, the live activations before step `start`, to those before step `stop`."""

        def look_up(node: Node) -> Any:
            return values[node] if node in values else state[node]

        with torch.set_grad_enabled(grad):
            for step, expired in zip(self.steps[start:stop], self._expired[start:stop], strict=True):
                args, kwargs = map_arg(step.args, look_up), map_arg(dict(step.kwargs), look_up)
                values[step.node] = step.function(*args, **kwargs)
                for node in expired:
                    values.pop(node, None)
        return values


def forked(values: Values) -> Values:
    """Return a copy that in-place operations can change without harm to the original."""
    return {node: value.clone() if isinstance(value, torch.Tensor) else value for node, value in values.items()}


def gram_of(rows: Tensor) -> Tensor:
    """Return rowsᵀ rows, with each block below the diagonal copied from above it."""
    width = rows.shape[-1]
    gram = rows.new_empty(*rows.shape[:-2], width, width)
    step = max(GRAM_BLOCK, math.ceil(width / 10))
    for start in range(0, width, step):
        gram[..., start : start + step, start:] = part = product(rows[..., start : start + step].mT, rows[..., start:])
        gram[..., start:, start : start + step] = part.mT
    return gram


def product(left: Tensor, right: Tensor) -> Tensor:
    """Return left @ right. A batch of one goes to the plain kernel, which takes strided matrices without a copy."""
    return (left[0] @ right[0])[None] if left.ndim == 3 and len(left) == 1 else left @ right
