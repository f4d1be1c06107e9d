import copy

import pytest
import torch
from torch import nn

import prunelab
from prunelab.methods.width.thinet import contribution_gram, least_needed_removed, scales
from prunelab.structure.channels.engine import ChannelEngine
from tests.masked_twin import randomised
from tests.networks import Net, conv, deep_mlp, noise_data, pooled_head, small_resnet


def widths(model):
    return [len(layer.weight) for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)][:-1]


def test_magnitude_ranks_across_layers_whatever_their_scale():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(1)
        model[0].weight *= 1e-3
        model[2].weight[5] *= 0.1
        model[4].weight[:, 5] *= 0.1
    pruned = prunelab.prune(model, noise_data((8,)), method="magnitude", keep="params=179").model
    assert widths(pruned) == [8, 7]
    assert (pruned[4].weight == 1).all()


@pytest.mark.parametrize("method", ["magnitude", "random", "thinet"])
@pytest.mark.parametrize("keep", ["flops=40%", "width=30%"])
def test_round_to(method, keep):
    model, data = small_resnet(width=32, blocks=2), noise_data((1, 8, 8))
    result = prunelab.prune(model, data, method=method, keep=keep, round_to=8)
    assert all(width % 8 == 0 for width in widths(result.model))
    assert result.pruned.flops <= 0.4 * result.original.flops


def test_random_shrinks_every_layer_alike():
    result = prunelab.prune(deep_mlp(), noise_data((40,)), method="random", keep="params=30%")
    shares = [after / before for after, before in zip(widths(result.model), widths(deep_mlp()), strict=True)]
    assert max(shares) - min(shares) < 0.04


def test_recreation_keeps_no_trained_weight_and_trains_a_deep_network():
    model, (x, y) = deep_mlp(), noise_data((40,), classes=2, count=600)
    for parameter in model.parameters():
        parameter.data.fill_(7)
    result = prunelab.prune(model, (x + y[:, None], y), method="recreation", keep="width=50%", steps=200)
    assert max(float(parameter.detach().abs().max()) for parameter in result.model.parameters()) < 3
    assert result.pruned.accuracy > 0.9


def test_a_pattern_that_protects_nothing_is_refused():
    with pytest.raises(prunelab.PrunelabError, match="matches no layer"):
        prunelab.prune(deep_mlp(), noise_data((40,)), method="random", keep="width=50%", protect="conv*")


def test_thinets_greedy_choice_and_scales_against_the_samples_themselves():
    terms = torch.randn(50, 4).double() @ torch.randn(4, 7).double() + 0.1 * torch.randn(50, 7)
    removed = []
    for _ in range(3):
        removed.append(min(set(range(7)) - set(removed), key=lambda j: terms[:, [*removed, j]].sum(1).norm()))
    kept = least_needed_removed(terms.T @ terms, 3)
    assert (~kept).nonzero()[:, 0].tolist() == sorted(removed)
    fitted = torch.linalg.lstsq(terms[:, kept], terms.sum(1)).solution
    torch.testing.assert_close(scales(terms.T @ terms, kept, 1e-12)[kept], fitted)


@pytest.mark.parametrize(
    ("layer", "shape", "tolerance"),
    [
        (nn.Linear(6, 5, bias=False), (6,), 1e-5),
        (nn.Conv2d(6, 4, 1, groups=2, bias=False), (6, 4, 4), 1e-5),
        (nn.ConvTranspose2d(6, 4, 2, 2, bias=False), (6, 4, 4), 1e-5),
        (nn.Conv2d(6, 4, 3, 2, 1, groups=2, bias=False), (6, 7, 5), 0.03),
        (nn.Conv1d(6, 5, 3, padding="same", dilation=2, bias=False), (6, 7), 0.03),
    ],
)
def test_the_gram_matrix_is_that_of_each_channel_run_alone(layer, shape, tolerance):
    inputs = torch.randn(8, *shape) + 1
    (consumer,) = ChannelEngine(nn.Sequential(layer), inputs).map.deps.consumers
    with torch.no_grad():
        alone = torch.stack([layer(inputs * row.view(6, *[1] * (len(shape) - 1))).flatten() for row in torch.eye(6)])
        gram = contribution_gram(consumer, inputs, layer.weight, 3000)
    assert (gram - alone @ alone.T).norm() < tolerance * (alone @ alone.T).norm()


def test_thinet_keeping_everything_changes_nothing():
    model = randomised(small_resnet())
    pruned = prunelab.prune(model, noise_data((1, 8, 8)), method="thinet", keep="width=100%").model
    assert all(tensor.equal(model.state_dict()[key]) for key, tensor in pruned.state_dict().items())


@pytest.mark.parametrize("make", [lambda i, o: conv(i, o), lambda i, o: conv(i, o, 1)])
def test_thinet_makes_up_for_a_duplicate_channel_exactly(make):
    model = Net(lambda m, x: m.head(m.b(m.a(x).relu())), a=make(3, 4), b=make(4, 5), head=pooled_head(5))
    with torch.no_grad():
        model.a.weight[3], model.a.bias[3], model.b.weight[:, 3] = (
            model.a.weight[1],
            model.a.bias[1],
            model.b.weight[:, 1] / 9,
        )
    data = noise_data((3, 6, 6))
    pruned = prunelab.prune(
        copy.deepcopy(model), data, method="thinet", keep="width=75%,100%", options={"ridge": 1e-9}
    ).model
    assert widths(pruned) == [3, 5]
    torch.testing.assert_close(pruned(data[0]), model(data[0]), atol=1e-5, rtol=1e-4)
