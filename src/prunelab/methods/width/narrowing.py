"""What width methods share: the analysis, the budget, and the checked cut."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from prunelab.data.batch import Inputs
from prunelab.methods import Candidate, MethodOptions, Problem
from prunelab.methods.width.allocation import Allocation
from prunelab.structure.channels.engine import ChannelEngine
from prunelab.structure.channels.groups import FrozenChannels
from prunelab.structure.edits.kinds import KeepChannels
from prunelab.structure.modules.running import WEIGHT_LAYERS, infer
from prunelab.support import distributed
from prunelab.support.console import note
from prunelab.support.errors import OutOfReachError
from prunelab.training.batchnorm import batch_norms, reestimate_batchnorm

# The signal counts as dead if the logits vary with the input less than this share of the original's.
DEAD = 0.01

APPLIES_TO = "any model that torch.export captures"
BUDGETS = ("flops", "params", "width")


class WidthOptions(MethodOptions):
    min_width: float = Field(0.1, ge=0, le=1, description="The share of its units that a group keeps at least.")


class OneShotOptions(WidthOptions):
    batchnorm_samples: int = Field(
        0, ge=0, description="Training samples for new BatchNorm statistics after the cut; 0 keeps the old."
    )


class Narrowing:
    """The cut of channels from a copy of the original. Making it checks the budget, before any work."""

    def __init__(self, problem: Problem, options: WidthOptions, thorough: bool = False) -> None:
        self.candidate = problem.given.copy()
        self._problem, self._options, self._round_to = problem, options, problem.round_to or 1
        self.engine = ChannelEngine(self.candidate.model, problem.example, problem.protect, thorough)
        self.map = self.engine.map
        self._allocation = Allocation(self.map, problem.budget, self._round_to, options.min_width, self.engine.frozen)
        self._require_reachable()

    def counts(self, scores: np.ndarray | None = None) -> np.ndarray:
        """Return the units left in each group: by `scores` across groups, or else the same share of each."""
        self._require_reachable()
        return self._allocation.solve(scores)

    def cut_lowest(self, scores: np.ndarray | None = None, across_groups: bool = False) -> Candidate:
        """Cut each group's units of the lowest scores, or without scores its last ones.

        Every group loses the same share, unless the scores are compared `across_groups`.
        """
        by_unit = np.zeros(self.map.unit_count) if scores is None else scores
        return self.cut(lambda: self.best(by_unit, self.counts(scores if across_groups else None)))

    def best(self, scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return the mask that keeps so many units in each group, those of the highest scores."""
        kept = self.map.everything()
        for group, count in zip(self.map.groups, counts, strict=True):
            kept[group.units[np.argsort(-scores[group.units], kind="stable")[count:]]] = False
        return kept

    def cut(self, choose: Callable[[], np.ndarray], before: Callable[[], None] | None = None) -> Candidate:
        """Make the cut that `choose` gives, once it has passed the check. `before` may refit the weights first."""
        problem, candidate = self._problem, self.candidate
        cut, edit = self.engine.checked(lambda: distributed.from_rank_zero(choose()))
        if before:
            before()
        if edit.selections:
            candidate.apply(edit)
        candidate.details |= groups_record(self.engine, (int(cut[group.units].sum()) for group in self.map.groups))
        unasked = [each for each in self.engine.held() if each.cause.operation != "protect"]
        if unasked:
            note(f"Some channels stay. {self._explain(unasked)}")
        if isinstance(self._options, OneShotOptions):
            reestimate_batchnorm(candidate.model, problem.balanced_sample(self._options.batchnorm_samples))
            # BatchNorm does the same by itself as soon as training starts.
            if problem.trainer.remaining and not batch_norms(candidate.model):
                inputs, _ = next(problem.balanced_sample(problem.train.inference_batch()).batches())
                candidate.details["revived"] = revive_signal(candidate.model, problem.original, edit, inputs)
        return candidate

    def _require_reachable(self) -> None:
        held = self._explain(self.engine.held())
        if len(self.engine.frozen) == len(self.map.groups):
            cause = held or "It has no layer between its inputs and its outputs."
            raise OutOfReachError(f"No channel of this model can be cut. {cause}")
        rounded = f" in multiples of {self._round_to}" if self._round_to > 1 else ""
        reason = f"each group keeps at least {self._options.min_width:.0%} of its units{rounded} (option min_width)."
        self._problem.budget.require_reachable(self.map.cost(self._allocation.smallest()), f"{reason} {held}".strip())

    def _explain(self, held: list[FrozenChannels], most: int = 2) -> str:
        sentences = [each.describe(self.map.full_cost.flops) for each in held[:most]]
        more = [f"`prunelab inspect` lists {len(held) - most} more."] if len(held) > most else []
        return " ".join(sentences + more)


def groups_record(engine: ChannelEngine, counts: Iterable[int]) -> dict[str, Any]:
    """Return a result's details for a cut that leaves so many units in each group."""
    groups = zip(engine.map.groups, counts, strict=True)
    sizes = [{"name": group.name, "units": len(group), "kept": count} for group, count in groups]
    return {"groups": sizes, "held": [each.to_dict() for each in engine.held()]}


@torch.no_grad()
def revive_signal(model: nn.Module, original: nn.Module, edit: KeepChannels, inputs: Inputs) -> bool:
    """Give each layer's units their original mean and deviation if the signal is dead, and return whether it was.

    Without normalisation, each cut layer passes on only a share of what it did. Over dozens of layers that leaves
    no gradient to follow, and the model would predict one class however long it trained.
    """
    before, after = (infer(each, inputs).float().std(0).mean() for each in (original, model))
    if not after < DEAD * before:
        return False
    kept = {name: selection.positions() for selection in edit.selections for name, axis in selection.axes if axis == 0}
    targets: dict[nn.Module, tuple[Tensor, Tensor]] = {}
    names = {module: name for name, module in original.named_modules()}

    def remember(layer: nn.Module, _: object, output: Tensor) -> None:
        rows = kept.get(f"{names[layer]}.weight", slice(None))
        deviation, mean = torch.std_mean(_by_unit(layer, output), 0)
        targets[model.get_submodule(names[layer])] = deviation[rows], mean[rows]

    def rescale(layer: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> Tensor:
        deviation, mean = torch.std_mean(_by_unit(layer, output), 0)
        wanted_deviation, wanted_mean = targets[layer]
        factor = (wanted_deviation / deviation).where(deviation > 1e-6 * mean.abs() + 1e-12, 1.0)
        layer.get_parameter("weight").movedim(0, -1).mul_(factor)
        bias = layer.bias
        if isinstance(bias, Tensor):
            bias.copy_((bias - mean) * factor + wanted_mean)
        rescaled: Tensor = layer.forward(*given)
        return rescaled

    for network, hook in ((original, remember), (model, rescale)):
        with ExitStack() as hooks:
            for layer in network.modules():
                if isinstance(layer, WEIGHT_LAYERS) and not getattr(layer, "transposed", False):
                    hooks.enter_context(layer.register_forward_hook(hook))
            infer(network, inputs)
    return True


def _by_unit(layer: nn.Module, output: Tensor) -> Tensor:
    return (output if isinstance(layer, nn.Linear) else output.movedim(1, -1)).flatten(0, -2)
