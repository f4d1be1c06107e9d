import pytest
import torch
from torch.nn.functional import conv2d

from prunelab.structure.graph.folding import WinogradConvolution


@pytest.mark.parametrize("side", [7, 8, 9, 14])
def test_it_is_a_convolution(side):
    x, weight = torch.randn(3, 5, side, side).double(), torch.randn(6, 5, 3, 3).double()
    convolution = WinogradConvolution(weight, side)
    torch.testing.assert_close(convolution(x), conv2d(x, weight, padding=1))
