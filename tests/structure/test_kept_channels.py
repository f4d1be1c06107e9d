"""What a cut model says of its origin: the channels that it kept, and timm's list of widths."""

import pytest
import timm
import torch
from torch import nn

import prunelab
from tests.masked_twin import randomised
from tests.networks import EncoderClassifier, blobs, conv, fitted, noise_data, pooled_head, small_resnet


def grouped():
    layers = conv(3, 32), conv(32, 32, groups=32), conv(32, 32, groups=2), nn.ConvTranspose2d(32, 48, 2, groups=2)
    return nn.Sequential(*layers, conv(48, 32, 1), conv(32, 32, groups=16), pooled_head(32))


def dense(layer):
    """The weight as (outputs, inputs, ...), with zeros between groups."""
    weight = layer.weight.detach()
    if weight.ndim == 4:
        taps = weight.flatten(2).unbind(2)
        weight = torch.stack([torch.block_diag(*tap.chunk(layer.groups)) for tap in taps], 2)
    return weight.transpose(0, 1) if getattr(layer, "transposed", False) else weight


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "shape", "methods"),
    [
        (lambda: small_resnet(classes=4), (1, 8, 8), ["random", "random-blocks", "magnitude"]),
        (lambda: EncoderClassifier(layers=4), (5, 8), ["random", "first-blocks", "random"]),
        (grouped, (3, 4, 4), ["random", "magnitude", "random"]),
    ],
)
def test_the_originals_weights_at_the_kept_channels_are_the_results(make, shape, methods, tmp_path):
    original = model = randomised(make())
    for method in methods:
        model = prunelab.prune(model, noise_data(shape), method=method, keep="params=75%").artifact
    kept = prunelab.load(model.save(tmp_path / "a"), base=original).kept_channels()
    layers = {n: m for n, m in model.model.named_modules() if isinstance(getattr(m, "weight", None), torch.Tensor)}
    for name, layer in layers.items():
        weight = dense(original.get_submodule(kept[name]["original"]))[kept[name]["outputs"]]
        assert dense(layer).equal(weight[:, kept[name]["inputs"]] if weight.ndim > 1 else weight), name
    assert prunelab.inspect(model, noise_data(shape))["kept_channels"] == kept


@pytest.mark.slow
def test_pruned_inputs_are_the_first_layers():
    inputs, labels = blobs((4,))
    data = torch.cat([torch.randn(len(inputs), 60) / 100, inputs], 1), labels
    model = fitted(nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 4)), data)
    result = prunelab.prune(model, data, keep="params=15%", options={"depth": False})
    first = result.kept_channels()["0.1"]
    assert (first["original"], list(map(str, first["inputs"]))) == ("0", result.details["inputs_read"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext"])
def test_timms_feature_info_has_the_new_widths(name, tmp_path):
    data = noise_data((3, 64, 64))
    model = prunelab.load_model(f"timm:{name}", data, pretrained=False)
    result = prunelab.prune(model, data, method="magnitude", keep="width=50%")
    for pruned in (result.model, prunelab.load(result.save(tmp_path / "a")).model):
        hooks = timm.models.FeatureHooks(pruned.feature_info, pruned.named_modules())
        pruned(data[0][:2])
        widths = [each.shape[1] for each in hooks.get_output(torch.device("cpu")).values()]
        assert widths == [each["num_chs"] for each in pruned.feature_info]
        assert widths != [each["num_chs"] for each in model.model.feature_info]
