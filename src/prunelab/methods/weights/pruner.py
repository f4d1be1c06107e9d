"""Percentile Pruning for any training loop."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, field_validator
from torch import Tensor, nn

from prunelab.methods.budget import Limit
from prunelab.methods.registry import MethodOptions
from prunelab.methods.weights.selection import WeightTarget, highest
from prunelab.support.errors import PrunelabError, validated

# Beside the kept weights, this share more of the largest cut ones is watched for a return.
RESERVE = 0.3


class NonFiniteError(PrunelabError):
    pass


class PercentileOptions(MethodOptions):
    timing: Literal["step", "epoch", "end"] | int = Field(
        "epoch", description="When to prune: step, epoch, end, or a number of steps."
    )
    update_pruned: bool = Field(False, description="Let cut weights go on learning, by a straight-through gradient.")
    schedule: Literal["constant", "cubic"] = Field("constant", description="cubic ramps the share that is cut up.")
    ramp: float = Field(0.6, gt=0, le=1, description="The share of the steps over which cubic ramps.")

    @field_validator("timing", mode="before")
    @classmethod
    def _known(cls, value: Any) -> Any:
        text = str(value).strip().lower()
        if text not in ("step", "epoch", "end") and not (text.isdecimal() and int(text) > 0):
            raise ValueError("use step, epoch, end, or a number of steps")
        return int(text) if text.isdecimal() else text


def weight_limit(keep: str | int) -> Limit:
    return Limit.parse(f"weights={str(keep).removeprefix('weights=')}")


class PercentilePruner:
    """Global magnitude pruning for your own training loop, in which cut weights can return.

    Make it once the model is on its device. Call `step()` after each optimiser step, `epoch_end()` after each epoch,
    and `finish()` after training. At each pruning event the cut weights get their old values back, and all but the
    largest are cut again. The model gains no hook, mask or key: the pruner holds the cut values and writes zeros over
    them, which undoes whatever momentum or weight decay did.

    Args:
        model: The model whose Linear and convolutional weights are pruned in place.
        optimizer: Only checked, for holding this model's weights.
        keep: The weights that stay: a share, as in "10%", or a number.
        timing: When to prune: "step", "epoch", "end", or every so many steps.
        update_pruned: Let cut weights go on learning, by a straight-through gradient.
        schedule: "constant", or "cubic", which ramps up the share that is cut.
        ramp: The share of the steps over which "cubic" ramps.
        total_steps: The length of the training, which "cubic" needs.
        protect: Shell-style patterns of the layers to leave whole.

    Examples:
        >>> model = nn.Linear(20, 5)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> pruner = PercentilePruner(model, optimizer, keep="10%", timing="step")
        >>> model(torch.ones(20)).sum().backward()
        >>> optimizer.step()
        >>> pruner.step()
        >>> int(pruner.finish().weight.count_nonzero())
        10
    """

    # For speed, only the weights that are kept or may soon return are watched. These three are flat over those:
    # their values, cut or not; which are kept; and the values at the last event.
    _values: Tensor
    _kept: Tensor
    _previous: Tensor

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        keep: str | int = "10%",
        *,
        timing: str | int = "epoch",
        update_pruned: bool = False,
        schedule: str = "constant",
        ramp: float = 0.6,
        total_steps: int | None = None,
        protect: Sequence[str] = (),
    ) -> None:
        given = {"timing": timing, "update_pruned": update_pruned, "schedule": schedule, "ramp": ramp}
        self._options = validated(PercentileOptions, given, "percentile option")
        if self._options.schedule == "cubic" and total_steps is None:
            raise PrunelabError("The cubic schedule needs total_steps, the length of the training.")
        self._model, self._total_steps = model, total_steps or 0
        self._target = WeightTarget(model, weight_limit(keep), protect)
        self._weights = self._target.weights
        trained = {id(p) for group in (optimizer.param_groups if optimizer else ()) for p in group["params"]}
        if optimizer is not None and trained.isdisjoint(map(id, self._weights.tensors)):
            raise PrunelabError("The optimiser holds none of this model's weights. Make it from model.parameters().")
        self._eligible = self._weights.eligible().nonzero()[:, 0]
        self._steps = self._epochs = 0
        self._log: list[tuple[int, int, Tensor]] = []
        self._watch_all(self._weights.read(), None, None)
        self._require_finite()

    def step(self) -> None:
        """Prune if this step is due, and put the zeros back. Call it after each optimiser step."""
        self._steps += 1
        timing = self._options.timing
        due = timing == "step" or (isinstance(timing, int) and self._steps % timing == 0)
        if due or self._log or len(self._eligible) < len(self._all_values):
            self._read_weights()
            if due:
                self._prune(self._scheduled_count())
            self._write_weights()

    def epoch_end(self) -> None:
        """Check that the weights are finite, and prune if `timing` is "epoch"."""
        self._require_finite()
        if self._options.timing == "epoch":
            self._event(self._scheduled_count())
        self._epochs += 1

    def finish(self) -> nn.Module:
        """Make the last cut, if one is due, and return the model: ordinary, with zeros where weights were cut."""
        self._require_finite()
        if not self._log or self._log[-1][0] < self._steps or int(self._kept.sum()) != self._target.count:
            self._event(self._target.count)
        self._target.report_emptied()
        return self._model

    @property
    def events(self) -> list[dict[str, Any]]:
        """A record of each pruning event: its `step`, `epoch`, `threshold`, weights `kept`, and `density` by layer.

        `cut` and `recovered` count changes at that event. `movement` is the L2 distance since the one before.
        """
        # In a row, `ends` counts the kept weights up to the end of each layer.
        rows = torch.stack([figures for _, _, figures in self._log]).tolist() if self._log else []
        layers = self._weights.names, self._weights.sizes
        return [
            {
                "step": step,
                "epoch": epoch,
                "threshold": threshold,
                "kept": round(ends[-1]),
                "cut": round(before + recovered - ends[-1]),
                "recovered": round(recovered),
                "movement": movement,
                "density": {n: (b - a) / size for n, size, a, b in zip(*layers, [0, *ends], ends, strict=False)},
            }
            for (step, epoch, _), (threshold, movement, before, recovered, *ends) in zip(self._log, rows, strict=True)
        ]

    def state_dict(self) -> dict[str, Any]:
        """Return the state as tensors and numbers. `values` has every weight, cut or not, in the layers' order."""
        values, kept, last = self._full_state()
        tensors = {"values": values, "kept": kept, "last": last, "eligible": self._eligible.clone()}
        counters = {"steps": self._steps, "epochs": self._epochs, "log": list(self._log), "count": self._target.count}
        return {**tensors, **counters}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the pruner. The model's own state is loaded separately.

        Args:
            state: What `state_dict` returned.
        """
        if state["values"].shape != self._all_values.shape:
            raise PrunelabError(f"The state is of {len(state['values']):,} weights, not {len(self._all_values):,}.")
        device = self._all_values.device
        self._eligible = state["eligible"].to(device)
        self._steps = state["steps"]
        self._epochs = state["epochs"]
        # The model may have been cut already when this pruner was made, and so have seemed to allow fewer.
        self._target.count = state.get("count", self._target.count)
        self._log = [(step, epoch, figures.to(device)) for step, epoch, figures in state["log"]]
        self._watch_all(*(state[key].to(device, copy=True) for key in ("values", "kept", "last")))

    def _scheduled_count(self) -> int:
        length = self._options.ramp * self._total_steps
        left = max(0.0, 1 - self._steps / length) if self._options.schedule == "cubic" and length else 0.0
        return self._target.count + math.floor((len(self._eligible) - self._target.count) * left**3)

    def _event(self, count: int) -> None:
        self._read_weights()
        self._prune(count)
        self._write_weights()

    def _read_weights(self) -> None:
        """Take in what the optimiser did. It moved each cut weight from zero, so that value is its step."""
        current = self._weights.read(self._by_layer)
        held = self._values + current if self._options.update_pruned else self._values
        self._values = torch.where(self._kept, current, held)

    def _write_weights(self) -> None:
        # Adding zero turns -0.0 into 0.0, as an unwatched weight is.
        self._weights.write((self._values * self._kept).add_(0.0), self._by_layer)

    def _prune(self, count: int) -> None:
        kept, threshold = highest(self._values.abs(), count)
        if self._unwatched_bound is not None and not threshold > self._unwatched_bound:
            # An unwatched weight may be large enough to return.
            self._watch_all(*self._full_state())
            kept, threshold = highest(self._values.abs(), count)
        movement = torch.dist(self._values, self._previous)
        counts = torch.stack([self._kept.count_nonzero(), (kept > self._kept).count_nonzero()])
        ends = torch.stack([kept[:end].count_nonzero() for end in self._ends])
        exact = torch.float32 if kept.is_mps else torch.float64
        figures = torch.cat([torch.stack([threshold, movement]).to(exact), counts, ends])
        self._log.append((self._steps, self._epochs, figures))
        self._kept, self._previous = kept, self._values
        # Cut weights do not move, so only the largest of them can return soon. Leaving the others out takes a
        # look at values, which a GPU would have to wait for.
        near = math.ceil((1 + RESERVE) * count) + 16
        if kept.is_cpu and not self._options.update_pruned and len(kept) > 1.25 * near:
            self._watch_largest(near)

    def _watch_all(self, values: Tensor, kept: Tensor | None, last: Tensor | None) -> None:
        self._all_values = values
        self._unwatched_bound: Tensor | None = None
        self._watch(self._eligible)
        self._values = self._watched_of(values)
        self._kept = torch.ones_like(self._watched, dtype=torch.bool) if kept is None else self._watched_of(kept)
        self._previous = self._values if last is None else self._watched_of(last)

    def _watched_of(self, values: Tensor) -> Tensor:
        # `index_select` is several times faster than indexing, and no copy at all is faster still.
        return values if self._by_layer is None else values.index_select(0, self._watched)

    def _watch_largest(self, count: int) -> None:
        if self._values is not self._all_values:
            self._all_values.index_copy_(0, self._watched, self._values)
        chosen, bound = highest(self._values.abs(), count)
        self._unwatched_bound = bound if self._unwatched_bound is None else bound.maximum(self._unwatched_bound)
        places = torch.from_numpy(np.flatnonzero(chosen.numpy()))
        held = self._values, self._kept, self._previous, self._watched
        self._values, self._kept, self._previous, positions = (each.index_select(0, places) for each in held)
        self._watch(positions)

    def _watch(self, positions: Tensor) -> None:
        self._watched = positions
        self._ends = torch.searchsorted(positions, positions.new_tensor(self._weights.ends)).tolist()
        is_all = len(positions) == len(self._all_values)
        self._by_layer = None if is_all else self._weights.within_layers(positions, self._ends)

    def _full_state(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the values, the mask and the values at the last event, for all weights."""
        values, last = (self._all_values.index_copy(0, self._watched, each) for each in (self._values, self._previous))
        return values, torch.zeros_like(values, dtype=torch.bool).index_copy_(0, self._watched, self._kept), last

    def _require_finite(self) -> None:
        for name, weight in zip(self._weights.names, self._weights.tensors, strict=True):
            if not weight.isfinite().all():
                raise NonFiniteError(
                    f"The weights of {name or 'the model'} hold NaN or infinite values. Lower the rate."
                )
