"""What the callbacks share."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from prunelab.errors import PrunelabError, validated
from prunelab.methods.weights.pruner import PercentileOptions, PercentilePruner, weight_limit


class PruningCallback:
    """A base that holds a `PercentilePruner`'s arguments until training starts, when the model is on its device."""

    def __init__(
        self,
        keep: str | int = "10%",
        *,
        timing: str | int = "epoch",
        update_pruned: bool = False,
        schedule: str = "constant",
        ramp: float = 0.6,
        protect: Sequence[str] = (),
    ) -> None:
        options = {"timing": timing, "update_pruned": update_pruned, "schedule": schedule, "ramp": ramp}
        weight_limit(keep)
        self._arguments: dict[str, Any] = {"keep": keep, "protect": protect}
        self._arguments |= validated(PercentileOptions, options, "percentile option").model_dump()
        self._pruner: PercentilePruner | None = None

    @property
    def pruner(self) -> PercentilePruner:
        """The pruner of the latest training, with its `events`."""
        if self._pruner is None:
            raise PrunelabError("The callback has no pruner until training starts.")
        return self._pruner

    def _start(self, model: nn.Module, total_steps: int | None, state: dict[str, Any] | None) -> None:
        self._pruner = PercentilePruner(model, total_steps=total_steps, **self._arguments)
        if state:
            self._pruner.load_state_dict(state)
