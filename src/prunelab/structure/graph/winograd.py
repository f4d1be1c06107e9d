"""3 x 3 convolution by Winograd's F(4 x 4, 3 x 3) (Lavin and Gray 2016, arXiv:1509.09308).

It needs a quarter of the multiplications and pays for that with transforms of the input and the output, so it
wins where maps are small and channels many. With memory laid out as (height, width, batch, channel), every
transform is a plain matrix product.
"""

import math

import torch
from torch import Tensor

# The paper's Bᵀ, 24 G and Aᵀ.
INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
KERNEL_IN_24THS = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]


def is_faster(weight: Tensor, shape: tuple[int, ...]) -> bool:
    """Tell whether it wins at stride 1 and padding 1. Small batches would spend their time reading kernels."""
    batch, _, height, width = shape
    tiles = batch * math.ceil(width / 4)
    return weight.shape[2:] == (3, 3) and 7 <= height == width <= min(weight.shape[:2]) // 8 and tiles >= 16


class WinogradConvolution:
    def __init__(self, weight: Tensor, side: int) -> None:
        transform = torch.tensor(KERNEL_IN_24THS, dtype=weight.dtype) / 24
        self._kernel = torch.einsum("pi,qj,ocij->pqco", transform, transform, weight).flatten(0, 1).contiguous()
        # All tiles along one side at once, with the zero padding built in: (tile, point, pixel).
        tiles = math.ceil(side / 4)
        into, back = weight.new_zeros(tiles, 6, 4 * tiles + 2), weight.new_zeros(tiles, 6, 4 * tiles)
        for tile in range(tiles):
            into[tile, :, 4 * tile : 4 * tile + 6] = torch.tensor(INPUT)
            back[tile, :, 4 * tile : 4 * tile + 4] = torch.tensor(OUTPUT).T
        into, back = into[..., 1 : side + 1], back[..., :side]
        self._tiles = tiles
        self._rows_in, self._rows_out = into.flatten(0, 1).contiguous(), back.flatten(0, 1).T.contiguous()
        self._columns_in = into.transpose(0, 1).flatten(0, 1).repeat(6, 1, 1)
        self._columns_out = back.transpose(0, 1).flatten(0, 1).T.repeat(6, 1, 1)

    def __call__(self, x: Tensor) -> Tensor:
        """Convolve `x`. It and the result are (batch, channel, height, width); only the strides are unusual."""
        batch, channels, side, _ = x.shape
        rows = (self._rows_in @ x.permute(2, 3, 0, 1).reshape(side, -1)).view(self._tiles, 6, side, -1)
        mixed = x.new_empty(self._tiles, 6, side, batch * self._kernel.shape[2])
        # One row of tiles at a time stays in the cache.
        for row, out in zip(rows, mixed, strict=True):
            points = torch.bmm(self._columns_in, row).view(36, -1, channels)
            torch.bmm(self._columns_out, torch.bmm(points, self._kernel).view(6, 6 * self._tiles, -1), out=out)
        return (self._rows_out @ mixed.view(6 * self._tiles, -1)).view(side, side, batch, -1).permute(2, 3, 0, 1)
