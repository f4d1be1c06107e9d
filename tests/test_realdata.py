import pytest

import prunelab

pytestmark = pytest.mark.realdata


def resnet(real, depth):
    return (
        f"resnet{depth}",
        "--weights",
        real / f"resnets/resnet{depth}.safetensors",
        "--data",
        real / "cifar-10-batches-bin",
    )


@pytest.mark.parametrize(("depth", "accuracy"), [(20, 0.9173), (32, 0.9263), (44, 0.9310), (56, 0.9339)])
def test_published_accuracies(cli, real, depth, accuracy):
    assert cli.json("evaluate", *resnet(real, depth))["accuracy"] == accuracy


def test_consensus_on_resnet56(cli, real, tmp_path):
    result = cli.json(
        "prune", *resnet(real, 56), "--method", "consensus", "--keep", "flops=74%", "--out", tmp_path / "a"
    )
    assert (result["original"]["flops"], len(result["details"]["rounds"])) == (125_485_696, 7)
    assert round(result["flops_reduction_pct"], 2) == 26.32
    assert result["pruned"]["accuracy"] >= 0.865


def test_mnist(real):
    result = prunelab.train("mlp:300", real / "mnist", epochs=2)
    assert (result.measurement.samples, result.measurement.accuracy > 0.96) == (10_000, True)


def test_the_imagenet_sample_keeps_imagenets_indices(real):
    data = prunelab.load_data(real / "imagenet-sample")
    assert (data.class_count, len(data.test), len(data.test.labels.unique())) == (1000, 1000, 430)
