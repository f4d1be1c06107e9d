"""The Gram matrix of what each input channel contributes to a layer's outputs."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from prunelab.structure.channels.dependencies import Consumer
from prunelab.structure.graph.capturing import CONVOLUTION_OPS, arguments, operation, shape_of, window_of

OUTPUTS_PER_POSITION = 8


def contribution_gram(consumer: Consumer, inputs: Tensor, weight: Tensor, positions: int) -> Tensor:
    """Return XᵀX, where X[r, j] is channel j's term in output r; in float64 on the CPU.

    For Linear layers and 1 x 1 convolutions that is (HᵀH) ⊙ (WᵀW) over all outputs. For larger kernels it is
    estimated from outputs at `positions` random places in each sample. A transposed convolution's taps count
    as separate outputs, which is exact where they do not overlap.
    """
    groups = arguments(consumer.node).get("groups", 1)
    if operation(consumer.node) in CONVOLUTION_OPS and weight[0, 0].numel() > 1:
        return _sampled(consumer, inputs, _dense(weight.flatten(2), groups), weight.shape[2:], positions)
    rows = inputs.movedim(consumer.axis, -1).reshape(len(inputs), -1, inputs.shape[consumer.axis])
    weighting = rows.shape[1] / min(rows.shape[1], positions)
    if rows.shape[1] > positions:
        rows = rows[:, torch.randperm(rows.shape[1])[:positions]]
    rows = rows.reshape(-1, rows.shape[-1]).cpu().double()
    parts = weight.chunk(groups)
    matrix = torch.block_diag(*(part.movedim(consumer.weight_axis, -1).flatten(0, -2) for part in parts)).cpu().double()
    return torch.mul(rows.T @ rows, matrix.T @ matrix).mul_(weighting)


def _dense(weight: Tensor, groups: int) -> Tensor:
    """Expand a grouped kernel to (outputs, inputs, taps), with zeros between the groups."""
    return torch.stack([torch.block_diag(*tap.chunk(groups)) for tap in weight.unbind(2)], 2)


def _sampled(consumer: Consumer, inputs: Tensor, weight: Tensor, kernel: torch.Size, positions: int) -> Tensor:
    """Estimate the Gram matrix from random outputs. The input patches are (samples · positions, inputs, taps)."""
    sides = shape_of(consumer.node)[-len(kernel) :]
    windows = inputs if inputs.ndim == len(kernel) + 2 else inputs[None]
    for axis, (stride, dilation, total) in enumerate(window_of(consumer.node, kernel)):
        span = dilation * (kernel[axis] - 1) + 1
        amounts = [0, 0] * (windows.ndim - axis - 3) + [total // 2, total - total // 2]
        windows = pad(windows, amounts).unfold(2 + axis, span, stride)[..., ::dilation]
    count = len(windows) * positions
    places = [torch.randint(side, (count,)) for side in sides]
    patches = windows.movedim(1, 1 + len(kernel))[(torch.arange(count) % len(windows), *places)].flatten(2)
    outputs = torch.randint(len(weight), (OUTPUTS_PER_POSITION, count))
    terms = torch.cat([(patches * weight[chosen]).sum(2) for chosen in outputs]).cpu().double()
    return terms.T @ terms * (len(windows) * torch.Size(sides).numel() * len(weight) / len(terms))
