import pytest
import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import prunelab
from prunelab.structure.graph.capturing import capture, operation
from tests.networks import blobs, conv, fitted, pooled_head

DATA = blobs((3, 6, 6))


def network(norm):
    layers = [each for inputs in (3, 24) for each in (conv(inputs, 24, bias=False), norm(24), nn.ReLU())]
    return nn.Sequential(*layers, pooled_head(24))


@pytest.mark.slow
def test_a_frozen_norm_is_cut_and_repaired_as_its_batchnorm_twin_is():
    twin, frozen = fitted(network(nn.BatchNorm2d), DATA), network(FrozenBatchNorm2d)
    frozen.load_state_dict(twin.state_dict())
    expected, found = (prunelab.prune(each, DATA, keep="flops=40%", round_to=1).model for each in (twin, frozen))
    assert type(found[1]) is FrozenBatchNorm2d
    assert "forward" not in vars(found[1])
    torch.testing.assert_close(found(DATA[0]), expected(DATA[0]), atol=1e-2, rtol=1e-2)


def test_a_module_with_those_buffers_and_another_formula_stays_as_it_is():
    class Rectified(FrozenBatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    assert "batch_norm" not in map(operation, capture(network(Rectified), DATA[0][:2]).nodes)
