"""What one scale for each Linear layer costs in TFLite Micro, against one for each output."""

import tempfile
from statistics import mean
from unittest import mock

import torch
from torch import nn

import prunelab
from benchmarks.harness import print_table
from prunelab.quantization.rounding import weight_scales

SEEDS = range(3)


def mlp(norm: bool) -> nn.Module:
    layers = [nn.Flatten()]
    for inputs, outputs in ((64, 64), (64, 32)):
        layers += [nn.Linear(inputs, outputs), *[nn.BatchNorm1d(outputs)] * norm, nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(32, 10))


def figures(artifact: "prunelab.Artifact") -> tuple[float, float, float, int]:
    result = prunelab.prune(artifact, "digits", target="tflite-micro", steps=0, quiet=True)
    with tempfile.TemporaryDirectory() as folder:
        flash = prunelab.export(result.artifact, f"{folder}/model.tflite", quiet=True).flash_bytes
    return 100 * result.original.accuracy, 100 * result.pruned.accuracy, 100 * max(result.fidelity.values()), flash


def per_channel(op, integer, fully_integer):
    return weight_scales(op, integer, fully_integer=False)


def rows():
    for name, norm in (("MLP", False), ("MLP with BatchNorm", True)):
        found = {"per-channel": [], "per-tensor": []}
        for seed in SEEDS:
            torch.manual_seed(seed)
            trained = prunelab.train(mlp(norm), "digits", preprocessing="fit", epochs=20, seed=seed, quiet=True)
            found["per-tensor"].append(figures(trained.artifact))
            with mock.patch("prunelab.quantization.quantizer.weight_scales", per_channel):
                found["per-channel"].append(figures(trained.artifact))
        for kind, runs in found.items():
            before, after, error, flash = map(mean, zip(*runs, strict=True))
            yield name, kind, f"{before:.2f}", f"{after:.2f}", f"{error:.2f}", f"{flash:,.0f}"


if __name__ == "__main__":
    print_table(["Model", "Scales", "Float accuracy, %", "int8 accuracy, %", "Output error, %", "Flash"], rows())
