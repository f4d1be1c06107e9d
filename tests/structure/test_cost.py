import pytest
import torch
from torch import nn

from prunelab import PrunelabError
from prunelab.libraries.builtin import CifarResNet
from prunelab.structure.cost import Cost, measure_cost
from tests.networks import Net, conv


def test_resnet56():
    assert measure_cost(CifarResNet(56), torch.randn(2, 3, 32, 32)) == Cost(125_485_696, 853_018)


@pytest.mark.parametrize(
    ("model", "shape", "flops"),
    [
        (nn.TransformerEncoderLayer(8, 2, 20, batch_first=True), (5, 8), 5 * (4 * 8 * 8 + 2 * 8 * 20) + 2 * 5 * 5 * 8),
        (nn.LSTM(8, 6, batch_first=True), (5, 8), 5 * 4 * 6 * (8 + 6)),
        (conv(4, 6, groups=2), (4, 5, 5), 25 * 6 * 2 * 9),
        (Net(lambda m, x: m.f(x, x), f=nn.Bilinear(4, 4, 3)), (4,), 3 * 4 * 4),
        (Net(lambda m, x: m.f(x.mean(2).squeeze()).softmax(1), f=nn.Linear(4, 3)), (4, 5), 12),
    ],
)
def test_flops_follow_the_closed_form(model, shape, flops):
    assert measure_cost(model, torch.randn(2, *shape)).flops == flops
    assert torch.backends.mkldnn.enabled
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_layer_that_counts_nothing_is_an_error():
    class Hidden(nn.Linear):
        def forward(self, x):
            return (x[:, None] * self.weight).sum(2)

    with pytest.raises(PrunelabError, match="cannot be counted"):
        measure_cost(nn.Sequential(Hidden(4, 3)), torch.randn(2, 4))
