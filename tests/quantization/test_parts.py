import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from prunelab.methods.precision import minimum_cut
from prunelab.quantization.equalising import equalise
from prunelab.quantization.integer_graph import dummy_scales
from prunelab.quantization.rounding import ValueSample, compensated, nearest, scales_of
from prunelab.quantization.simulation import SimulatedInt8, rounded
from prunelab.structure.graph.capturing import capture
from tests import networks
from tests.masked_twin import randomised
from tests.structure.test_architectures import ARCHITECTURES


def test_equalising_evens_out_the_channels():
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))
    gains, x = torch.logspace(0, 1.4, 8), torch.randn(200, 6)
    with torch.no_grad():
        model[0].weight.mul_(gains[:, None]), model[0].bias.mul_(gains), model[2].weight.div_(gains)
        before, expected = model[:2](x).amax(0), model(x)
        equalise(capture(model, x), [x])
        after = model[:2](x).amax(0)
        torch.testing.assert_close(model(x), expected)
    assert after.max() / after.min() < 0.25 * before.max() / before.min()


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_equalising_changes_no_architectures_scores(name):
    make, shape, _ = ARCHITECTURES[name]
    model, x = randomised(make()).eval(), networks.noise_data(shape, count=4)[0]
    twin = copy.deepcopy(model)
    with torch.no_grad():
        equalise(capture(model, x), [x])
        torch.testing.assert_close(model(x), twin(x), atol=1e-4 * float(twin(x).abs().max()), rtol=0)


def test_compensated_rounding_beats_the_nearest_on_correlated_inputs_and_keeps_zeros():
    x, matrix = torch.randn(4000, 6) @ torch.randn(6, 90) + 0.1 * torch.randn(4000, 90), torch.randn(1, 20, 90)
    matrix[:, :, ::9] = 0
    scales = scales_of(matrix, 64)
    ours, plain = compensated(matrix, scales, (x.T @ x / len(x))[None], len(x), 64), nearest(matrix, scales, 64)
    errors = [(x @ (whole * scales[..., None] - matrix)[0].T).norm() for whole in (ours, plain)]
    assert errors[0] < 0.5 * errors[1]
    assert ours.equal(ours.round())
    assert ours.abs().amax(-1).eq(64).all()
    assert not ours[:, :, ::9].any()


@pytest.mark.parametrize(("slope", "clipped"), [(0.0, True), (100.0, False)])
def test_an_outlier_is_clipped_unless_the_output_depends_on_it(slope, clipped):
    values, gradient, sample = torch.rand(100, 1000), torch.ones(100, 1000), ValueSample()
    values[0, 0], gradient[0, 0] = 3, slope
    sample.observe(values, gradient, batches=1)
    scale, _ = sample.best_scale()
    assert (rounded(values, scale).max() < 2.9) == clipped
    assert rounded(values, scale).max() > 1


@settings(max_examples=30)
@given(st.integers(0, 10**6))
def test_the_minimum_cut_is_the_cheapest_of_all_sets(seed):
    generator = torch.Generator().manual_seed(seed)
    extra = dict(enumerate(torch.randn(6, generator=generator).tolist()))
    edges = {(a, b): float(torch.rand(1, generator=generator)) for a in range(6) for b in range(6) if abs(a - b) == 1}

    def cost(chosen):
        return sum(extra[v] for v in chosen) + sum(c for (a, b), c in edges.items() if a in chosen and b not in chosen)

    least = min(cost({v for v in range(6) if mask >> v & 1}) for mask in range(64))
    assert cost(minimum_cut(extra, edges)) == pytest.approx(least, abs=1e-6)


def test_a_per_tensor_layer_keeps_one_step_while_training_changes_its_norm():
    model = randomised(nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8))).eval()
    graph = capture(model, torch.zeros(2, 6))
    scales = dummy_scales(graph, ["0.weight"], "tflite-micro", fully_integer=True)
    simulated = SimulatedInt8(graph, scales)
    model[1].weight.data *= torch.linspace(-1.2, 1.3, 8)
    simulated.round_weights()
    (step,) = set(scales.weights["0.weight"].scales)
    whole = nn.utils.fuse_linear_bn_eval(*model).weight.detach() / step
    torch.testing.assert_close(whole, whole.round().clamp(-64, 64), atol=1e-3, rtol=0)
    assert whole.abs().max() > 16
