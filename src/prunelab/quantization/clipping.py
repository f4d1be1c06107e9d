"""An activation's range, chosen by the error that it causes in the model's output."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from prunelab.artifact.quantization import ActivationScale

LEVELS = 255
VALUES_PER_BATCH, MOST_VALUES = 2**14, 2**17
BINS = 1024
# The shares of the seen range that are tried, for each end.
SHARES = torch.linspace(1, 0.15, 18)
# Rounding errors cancel between positions, and clipping errors, which all have one sign, do not.
CLIPPING_WEIGHT = 4.0
# A tensor of few values is likely to exceed the range that was seen, so it gets some room.
FEW_VALUES, ROOM = 2**16, 1.15


@dataclass
class ValueSample:
    """A tensor's least and greatest value, and a sample of its values with the squared gradient at each."""

    low: float = 0.0
    high: float = 0.0
    count: int = 0
    values: list[Tensor] = field(default_factory=list)
    weights: list[Tensor] = field(default_factory=list)

    def observe(self, x: Tensor, gradient: Tensor, batches: int) -> None:
        """Add one batch, of `batches` in all."""
        order = sorted(range(x.ndim), key=x.stride, reverse=True)
        flat, slopes = (each.permute(order).reshape(-1) for each in (x, gradient))
        low, high = flat.aminmax()
        self.low, self.high, self.count = min(self.low, float(low)), max(self.high, float(high)), self.count + len(flat)
        wanted = max(VALUES_PER_BATCH, MOST_VALUES // batches)
        places = torch.randint(len(flat), (wanted,)) if len(flat) > wanted else torch.arange(len(flat))
        self.values.append(flat[places].float().cpu())
        self.weights.append(slopes[places].float().square().cpu() * (len(flat) / len(places)))

    def whole_range(self) -> ActivationScale:
        """Return the scale that clips nothing that was seen, and has some room."""
        scale = float(torch.tensor(max(ROOM * (self.high - self.low) / LEVELS, 1e-6)))
        return ActivationScale(scale=scale, zero_point=round(-ROOM * self.low / scale))

    def best_scale(self, bound: float | None = None) -> tuple[ActivationScale, float]:
        """Return the scale with the least error, and Σ (gradient x error)² at it. No range exceeds `bound`."""
        if self.high - self.low < 1e-20:
            return ActivationScale(scale=1e-6, zero_point=0), 0.0
        values, weights = torch.cat(self.values), torch.cat(self.weights)
        # Zero is stored exactly. And a value that the gradients happened to miss still counts.
        weights = (0.9 * weights + 0.1 * weights.mean()) * (values != 0)
        width = (self.high - self.low) / BINS
        mass = torch.zeros(BINS).index_add_(0, ((values - self.low) / width).long().clamp_(0, BINS - 1), weights)
        centres = self.low + width * (torch.arange(BINS) + 0.5)
        lows, highs = self.low * SHARES, self.high * SHARES
        below = (lows[:, None] - centres).clamp(min=0).square() @ mass
        above = (centres - highs[:, None]).clamp(min=0).square() @ mass
        rounding = mass.sum() * ((highs - lows[:, None]) / LEVELS).square() / 12
        errors = rounding + CLIPPING_WEIGHT * (below[:, None] + above)  # (lows, highs)
        low, high = divmod(int(errors.argmin()), len(SHARES))
        room = ROOM if self.count < FEW_VALUES else 1.0
        least, most = room * float(lows[low]), min(room * float(highs[high]), bound or torch.inf)
        scale = float(torch.tensor((most - least) / LEVELS))
        return ActivationScale(scale=scale, zero_point=round(-least / scale)), float(errors.min())
