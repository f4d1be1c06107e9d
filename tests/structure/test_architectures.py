"""The small architectures. The large ones are in benchmarks/architectures.py."""

import pytest
import timm
import torch
import torchvision

import prunelab
from prunelab.libraries.builtin import CifarResNet
from tests import networks
from tests.masked_twin import randomised, twin_error

# How to make it, its input shape, and the factory that its artifact needs, if any.
ARCHITECTURES = {
    "CIFAR ResNet": (lambda: CifarResNet(20), (3, 16, 16), None),
    "LeNet": (networks.LeNet, (1, 32, 32), "LeNet"),
    "deep MLP": (networks.deep_mlp, (40,), "deep_mlp"),
    "Conv1d": (networks.conv1d_network, (3, 32), "conv1d_network"),
    "TransformerEncoder": (networks.EncoderClassifier, (16, 8), "EncoderClassifier"),
    "resnet18": (torchvision.models.resnet18, (3, 32, 32), None),
    "shufflenet": (networks.small_shufflenet, (3, 32, 32), "small_shufflenet"),
    "timm ViT": (lambda: timm.create_model("test_vit", img_size=32), (3, 32, 32), None),
    "timm ConvNeXt": (lambda: timm.create_model("test_convnext"), (3, 32, 32), None),
    "timm EfficientNet": (lambda: timm.create_model("test_efficientnet"), (3, 32, 32), None),
}
# The same with fewer repeats of each block, since an export takes its time for every layer.
SHALLOW = {name: (make, shape) for name, (make, shape, _) in ARCHITECTURES.items() if name != "resnet18"} | {
    "CIFAR ResNet": (lambda: CifarResNet(14), (3, 16, 16)),
    "TransformerEncoder": (lambda: networks.EncoderClassifier(layers=2), (16, 8)),
    "shufflenet": (lambda: torchvision.models.ShuffleNetV2([2, 1, 1], [24, 48, 96, 192, 256], 10), (3, 32, 32)),
    "timm ViT": (lambda: timm.create_model("test_vit", img_size=32, depth=2), (3, 32, 32)),
    "timm ConvNeXt": (lambda: timm.create_model("test_convnext", depths=(1, 1, 2, 1)), (3, 32, 32)),
}


@pytest.mark.slow
def test_each_lands_on_the_budget_is_correct_and_reloads(tmp_path, logits_in_new_process):
    cases, expected = [], []
    for name, (make, shape, factory) in ARCHITECTURES.items():
        model, data = randomised(make()), networks.noise_data(shape, count=12)
        result = prunelab.prune(model, data, method="magnitude", keep="flops=60%")
        assert 0.58 <= result.pruned.flops / result.original.flops <= 0.6, name
        assert type(result.model) is type(model)
        assert twin_error(model, result.model, result.artifact.manifest.edits[0], data[0]) < 1e-4, name
        cases.append((result.save(tmp_path / name), factory and f"{networks.__file__}:{factory}", data[0]))
        expected.append(result.model(data[0]).detach())
    for name, actual, logits in zip(ARCHITECTURES, logits_in_new_process(cases), expected, strict=True):
        torch.testing.assert_close(actual, logits, msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test_vit", "test_convnext"])
def test_a_containers_widths_stay_true(name):
    model = timm.create_model(name, **({"img_size": 32} if "vit" in name else {}))
    pruned = prunelab.prune(model, networks.noise_data((3, 32, 32), count=12), method="random", keep="width=50%").model
    width = pruned.get_classifier().in_features
    assert width == model.num_features // 2 == pruned.num_features
    pruned.reset_classifier(7)
    assert pruned(torch.randn(2, 3, 32, 32)).shape == (2, 7)
