import copy

import numpy as np
import pytest
import torch
from torch import nn

import prunelab
from prunelab.repair import least_squares
from prunelab.repair.least_squares import Regression, solve
from prunelab.repair.origins import Origin
from prunelab.repair.refitting import repair
from prunelab.structure.graph.capturing import capture
from prunelab.structure.graph.linear_ops import find_linear_ops
from prunelab.training import Journal
from tests.networks import conv, noise_data


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(3, 4, (3, 2), stride=(2, 1), padding=(2, 1), dilation=(2, 1)), (3, 9, 7)),
        (nn.Conv1d(3, 4, 4, padding="same", dilation=3), (3, 11)),
        (nn.Conv3d(2, 4, 2, stride=2), (2, 4, 5, 6)),
        (nn.Linear(5, 4), (3, 5)),
        (nn.Conv2d(6, 4, 3, padding=1, groups=2), (6, 5, 5)),
        (nn.Conv2d(3, 6, 3, stride=2, groups=3), (3, 7, 7)),
        (nn.ConvTranspose2d(3, 4, 4, stride=2, padding=1), (3, 4, 5)),
        (nn.ConvTranspose1d(4, 6, 3, stride=3, padding=2, output_padding=1, dilation=2, groups=2), (4, 6)),
    ],
)
def test_a_linear_ops_rows_times_its_matrix_are_its_outputs(layer, shape):
    x = torch.randn(2, *shape)
    (op,) = find_linear_ops(capture(nn.Sequential(layer), x))
    expected = op.outputs(layer(x))
    positions = torch.randperm(len(expected))[:17]
    by_group = op.rows(x, positions) @ op.matrix.view(op.groups, -1, op.columns).mT
    torch.testing.assert_close(by_group.movedim(0, 1).flatten(1) + layer.bias, expected[positions])


@pytest.mark.parametrize("in_blocks", [False, True])
def test_a_fit_is_numpys_weighted_least_squares_for_each_group(in_blocks, monkeypatch):
    if in_blocks:
        monkeypatch.setattr(least_squares, "MOST_COLUMNS", 8)
        monkeypatch.setattr(least_squares, "BLOCK_COLUMNS", 5)
    rows, weights = torch.randn(2, 4000, 12) + 3, torch.rand(4000) + 0.1
    errors = rows @ torch.randn(2, 12, 3) + 0.1 * torch.randn(2, 4000, 3) + 5
    change, constant = solve(Regression(rows.clone(), weights, 3000, errors.clone(), torch.ones(2, 1, 3), True))
    for group in range(2):
        design, roots = torch.cat([rows[group], torch.ones(4000, 1)], 1), weights.sqrt()[:, None]
        expected = design @ torch.from_numpy(
            np.linalg.lstsq((design * roots).numpy(), (errors[group] * roots).numpy())[0]
        )
        found = rows[group] @ change[group].T + constant.view(2, 3)[group]
        assert (found - expected).std() < (0.06 if in_blocks else 0.015) * expected.std()


class Gains(nn.Module):
    def __init__(self, gains):
        super().__init__()
        self.register_buffer("gains", gains[:, None, None])

    def forward(self, x):
        return x * self.gains


def repaired(model, cut):
    batches = list(torch.randn(8, 20, 8, 6, 6))
    model, cut = (nn.Sequential(*each, nn.Flatten()) for each in (model, copy.deepcopy(cut)))
    origins = {(cut[1], "weight"): Origin.of((model[1], "weight"))}
    with torch.no_grad():
        repair(cut, capture(model, batches[0]), origins, {}, batches, Journal())
    return cut[:2]


def relative_error(pruned, model, inputs):
    with torch.no_grad():
        expected = model(inputs)
        return float((pruned.eval()(inputs) - expected).norm() / (expected - expected.mean(0)).norm())


@pytest.mark.parametrize(
    "make",
    [
        lambda: conv(8, 4, groups=2),
        lambda: conv(8, 8, groups=8),
        lambda: nn.ConvTranspose2d(8, 4, 4, stride=2, padding=1),
        lambda: nn.ConvTranspose2d(8, 4, 3, stride=2, groups=2),
    ],
    ids=["grouped", "depthwise", "transposed", "both"],
)
def test_a_convolution_of_any_kind_makes_up_for_what_went_before_it(make):
    """The cut has changed each channel's gain, which the right weights undo exactly."""
    model, inputs = nn.Sequential(Gains(torch.ones(8)), make()).eval(), torch.randn(50, 8, 6, 6)
    cut = nn.Sequential(Gains(torch.linspace(0.3, 2, 8)), copy.deepcopy(model[1])).eval()
    assert relative_error(cut, model, inputs) > 0.3
    assert relative_error(repaired(model, cut), model, inputs) < 0.01


@pytest.mark.slow
def test_a_layer_with_over_8192_inputs_is_refitted():
    first = nn.Linear(6, 9000)
    model = nn.Sequential(first, nn.ReLU(), nn.Linear(9000, 4)).eval()
    data, inputs = noise_data((6,), count=1500), torch.randn(200, 6)
    settings = {"keep": "width=50%", "options": {"inputs": False}}
    ours = prunelab.prune(model, data, **settings).model
    unfitted = prunelab.prune(model, data, keep="width=50%", method="magnitude").model
    assert relative_error(ours, model, inputs) < 0.3 * relative_error(unfitted, model, inputs)
