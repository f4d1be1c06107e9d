"""SOAP (Vyas et al. 2024, arXiv:2409.11321): Adam, in the eigenvectors of each weight's gradient covariances.

Two departures, for fine-tuning. A weight moves in proportion to its own size, as does any row that is far smaller
than the others. And the second moments are carried into each new basis.
"""

import math
from typing import Any

import torch
from torch import Tensor

BETA1, BETA2 = 0.9, 0.99
# A side gets a new basis after so many steps for each `SIDE_UNIT` of its length, since eigenvectors take its cube.
STEPS_BETWEEN_BASES, SIDE_UNIT = 10, 128
# A longer side keeps the standard basis, since its eigenvectors would take longer than the steps.
LONGEST_SIDE = 1200
# Biases and normalisations' scales learn at this share of the rate.
VECTOR_RATE = 0.3
# A row is small below this share of its weight's typical size.
SMALL_ROW = 0.5


def typical_size(weights: list[Tensor]) -> float:
    """Return the root mean square of the matrices and kernels."""
    values = [weight.detach().flatten().float() for weight in weights if weight.ndim > 1]
    return float(torch.cat(values).square().mean().sqrt()) if values else 1.0


def step_flops(weight: Tensor) -> float:
    """Return the multiply-accumulates of a step for one weight, with its share of the new bases."""
    if weight.ndim < 2:
        return 0.0
    sides = [size for size in (len(weight), weight[0].numel()) if size <= LONGEST_SIDE]
    # One product for the covariance, and two rotations. Eigenvectors take as long as about 25 products.
    return sum(3 * size * weight.numel() + 25 * size**3 / _period(size) for size in sides)


def _period(side: int) -> int:
    return STEPS_BETWEEN_BASES * math.ceil(side / SIDE_UNIT)


class Soap(torch.optim.Optimizer):
    """With `mixed_precision`, a CPU multiplies the matrices in bfloat16, in a quarter of the time."""

    def __init__(
        self, parameters: list[dict[str, Any]], lr: float, weight_decay: float, mixed_precision: bool = False
    ) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})
        self._mixed_precision = mixed_precision
        # The rate is for the first group's typical size. Later groups hold a method's aids.
        self._typical = typical_size(self.param_groups[0]["params"]) or 1.0

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    state = self.state[weight] = self.state[weight] or self._first_state(weight)
                    gradient = _as_stored(weight.grad).reshape(state["mean"].shape).float() * state["rows"]
                    direction = _direction(state, gradient) * state["rows"]
                    if group["weight_decay"]:
                        weight.mul_(1 - group["lr"] * group["weight_decay"])
                    stored = _as_stored(weight)
                    stored.sub_(direction.view(stored.shape), alpha=group["lr"] * state["rate"])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state as it is. The base class would round it to each weight's own precision."""
        super().load_state_dict(state_dict | {"state": {}})
        weights = [weight for group in self.param_groups for weight in group["params"]]
        self.state.update({weights[number]: state for number, state in state_dict["state"].items()})

    def _first_state(self, weight: Tensor) -> dict[str, Any]:
        matrix = torch.zeros(weight.shape, device=weight.device).view(len(weight) if weight.ndim > 1 else 1, -1)
        sides = [side for side, size in enumerate(matrix.shape) if weight.ndim > 1 and size <= LONGEST_SIDE]
        dtype = torch.bfloat16 if self._mixed_precision and weight.is_cpu else torch.float32
        return {
            "count": 0,
            "rate": min(max(typical_size([weight]) / self._typical, 0.1), 10) if weight.ndim > 1 else VECTOR_RATE,
            "rows": _row_rates(weight) if weight.ndim > 1 else 1.0,
            "mean": matrix,
            "square": matrix.clone(),
            "covariances": {side: matrix.new_zeros(matrix.shape[side], matrix.shape[side]) for side in sides},
            "bases": {side: torch.eye(matrix.shape[side], dtype=dtype, device=weight.device) for side in sides},
        }


def _row_rates(weight: Tensor) -> Tensor:
    """Return a factor on each row's steps, (outputs, 1). It is 1 but for the small rows.

    Weight decay leaves some rows all but zero, and the BatchNorm after one then multiplies it by hundreds. A step of
    the usual size in such a row wrecks the network.
    """
    squares = weight.detach().flatten(1).float().square().mean(1, keepdim=True)
    return ((squares / squares.mean()).sqrt() / SMALL_ROW).nan_to_num(1.0).clamp(max=1)


def _as_stored(weight: Tensor) -> Tensor:
    """Return a view with a kernel's input channels last, as training holds them, so that flattening copies nothing."""
    return weight.movedim(1, -1) if weight.ndim > 2 else weight


def _direction(state: dict[str, Any], gradient: Tensor) -> Tensor:
    """Update the state with a gradient, (outputs, inputs), and return Adam's direction in the eigenbases."""
    count = state["count"] = state["count"] + 1
    bases: dict[int, Tensor] = state["bases"]
    for side, covariance in state["covariances"].items():
        gradient = gradient.to(bases[side].dtype)
        covariance.mul_(BETA2).add_(gradient.T @ gradient if side else gradient @ gradient.T, alpha=1 - BETA2)
        if count in (1, 2, 5) or count % _period(len(covariance)) == 0:
            basis = _eigenvectors(covariance).to(gradient.dtype)
            change = bases[side].T @ basis
            state["mean"] = _rotated(state["mean"], {side: change}).float()
            state["square"] = _rotated(state["square"], {side: change.square()}).float()
            bases[side] = basis
    # Both moments are held in the eigenbases.
    rotated = _rotated(gradient, bases).float()
    mean = state["mean"].lerp_(rotated, 1 - BETA1)
    square = state["square"].mul_(BETA2).addcmul_(rotated, rotated, value=1 - BETA2)
    # Adam's corrections for the moments' start at zero, applied to one tensor.
    first, second = 1 - BETA1**count, math.sqrt(1 - BETA2**count)
    deviation = square.sqrt().add_(1e-8 * second).mul_(first / second)
    return _rotated(mean / deviation, {side: basis.T for side, basis in bases.items()})


def _rotated(matrix: Tensor, bases: dict[int, Tensor]) -> Tensor:
    for side, basis in bases.items():
        matrix = matrix.to(basis.dtype)
        matrix = matrix @ basis if side else basis.T @ matrix
    return matrix


def _eigenvectors(covariance: Tensor) -> Tensor:
    """Return the eigenvectors, found on the CPU since not every accelerator can."""
    # The training loop deals with a gradient that is not finite.
    scaled = (covariance / (covariance.trace() + 1e-30)).nan_to_num(0, 0, 0).cpu()
    scaled.diagonal().add_(1e-7)
    try:
        vectors: Tensor = torch.linalg.eigh(scaled)[1]
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        # With many equal eigenvalues, as dead channels give, single precision may not converge.
        vectors = torch.linalg.eigh(scaled.double())[1]
    return vectors.to(covariance)
