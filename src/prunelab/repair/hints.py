"""Feature maps that a pruned network and its original both have, and how far apart they are."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from prunelab.data.batch import Inputs
from prunelab.repair.origins import Origin
from prunelab.structure.graph.linear_ops import Owner
from prunelab.structure.modules.running import CONVOLUTIONS, inside, record_calls


@dataclass
class Hint:
    """A module of the pruned model, and the original's whose feature map it should give.

    Once the original has run and then the pruned model, `error` and `power` are the mean squares of error and target.
    """

    student: nn.Module
    teacher: nn.Module
    kept: Tensor
    error: Tensor | None = None
    power: Tensor | None = None
    _target: Tensor | None = None

    def see_teacher(self, module: nn.Module, inputs: Any, output: Tensor) -> None:
        self._target = output.clone() if len(self.kept) == output.shape[1] else output[:, self.kept]

    def see_student(self, module: nn.Module, inputs: Any, output: Tensor) -> None:
        if self._target is not None:
            target, self._target = self._target.float(), None
            self.error, self.power = (output.float() - target).square().mean(), target.square().mean()


@contextmanager
def hints_between(
    original: nn.Module, model: nn.Module, origins: Mapping[Owner, Origin], example: Inputs
) -> Iterator[list[Hint]]:
    hints = _hints(original, model, origins, example)
    with ExitStack() as hooks:
        for hint in hints:
            hooks.enter_context(hint.teacher.register_forward_hook(hint.see_teacher))
            hooks.enter_context(hint.student.register_forward_hook(hint.see_student))
        yield hints


def _hints(original: nn.Module, model: nn.Module, origins: Mapping[Owner, Origin], example: Inputs) -> list[Hint]:
    """Match the outputs of blocks, the smallest modules with several convolutions, and each size's last map."""
    teacher, calls = {call.name: call for call in record_calls(original, example)}, record_calls(model, example)
    names = {module: name for name, module in original.named_modules()}
    matched: dict[str, Hint] = {}
    several, last = [], dict[tuple[int, ...], str]()
    # A split layer counts as one.
    splits: dict[nn.Module, nn.Module] = {each: each[0] for each, _ in origins if isinstance(each, nn.Sequential)}
    factors = {factor for split in splits for factor in split.children()}
    layers = [call for call in calls if call.module not in factors]
    convolutions = [call for call in layers if isinstance(splits.get(call.module, call.module), CONVOLUTIONS)]
    for call in calls:
        inner = [c for c in convolutions if c.name.startswith(f"{call.name}.")]
        origin = origins.get((inner[-1].module, "weight")) if inner else None
        if origin is None or call.output is None or call.output.ndim < 3:
            continue
        # Deleting a block renumbers the others, so the original's module is found through its last convolution.
        depth = inner[-1].name.count(".") - call.name.count(".")
        counterpart = teacher.get(names[origin.owner[0]].rsplit(".", depth)[0])
        _, channels, *size = call.output.shape
        if counterpart is None or counterpart.output is None or sum(other.module is call.module for other in calls) > 1:
            continue
        if counterpart.output.shape[1:] == (origin.width, *size) and channels == len(origin.outputs):
            matched[call.name] = Hint(call.module, counterpart.module, origin.outputs.to(example.device))
            several += [call.name] * (len(inner) > 1)
            if tuple(size) not in last or not inside(call.name, last[tuple(size)]):
                last[tuple(size)] = call.name
    blocks = [name for name in several if not any(other != name and inside(other, name) for other in several)]
    ends = [name for name in last.values() if not any(inside(block, name) for block in blocks)]
    return [matched[name] for name in blocks + ends]
