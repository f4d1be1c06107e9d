"""What the callbacks share."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from prunelab.methods.weights.pruner import PercentileOptions, PercentilePruner, weight_limit
from prunelab.support.errors import PrunelabError, validated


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
        """Check the arguments, and hold them until training starts.

        Args:
            keep: The weights that remain, as a share such as "10%" or as a count.
            timing: When to prune: "step", "epoch", "end", or a number of optimiser steps.
            update_pruned: Whether cut weights go on learning, by a straight-through gradient.
            schedule: "constant", or "cubic" to ramp up the share that is cut.
            ramp: The share of the steps over which "cubic" ramps.
            protect: Patterns for the names of layers to leave alone.
        """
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
