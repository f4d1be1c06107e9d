"""Digests of the weights and the reports that fixed seeds give, to show that moving code changed no result.

    python -m benchmarks.digests [LINE ...] > before.txt

They depend on the processor and on PyTorch's version, so compare only those of one machine. Times come from a formula.
"""

import hashlib
import json
import os
import sys
import tempfile

import torch

import prunelab
from prunelab.methods import METHODS
from prunelab.targets.registry import TARGETS
from tests.networks import EncoderClassifier, digit_tensors, fitted, noise_data, small_resnet, tinted, two_convolutions
from tests.simulated_runtime import QUICK, SimulatedRuntime


def digests(result) -> str:
    weights = hashlib.sha256()
    for name, tensor in result.model.state_dict().items():
        weights.update(name.encode() + tensor.contiguous().numpy().tobytes())
    found, manifest = result.to_dict(), result.artifact.manifest
    stated = [found[key] for key in ("steps", "precision", "details", "collapsed")]
    stated += [found["budget"]["achieved"], found["budget"]["ceilings"], manifest.provenance[-1], repr(manifest.edits)]
    report = hashlib.sha256(json.dumps(stated, sort_keys=True).encode())
    return f"{weights.hexdigest()[:16]} {report.hexdigest()[:8]}"


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    TARGETS["onnxruntime"] = SimulatedRuntime
    train, test = digit_tensors()
    resnet = prunelab.train(small_resnet(), train, test=test, steps=80, training={"lr": 0.03}).model, train
    mlp = prunelab.train("mlp:32,32,32", train, steps=100).artifact, train
    encoder = EncoderClassifier(32, 4, 48, 2).eval(), noise_data((5, 8), count=80)
    tints = fitted(two_convolutions(24), images := tinted(side=12)), images
    few = {"val": test, "train_limit": 128}
    runs = [
        (resnet, {"keep": "flops=45%"}),
        (resnet, {"keep": "flops=60%", "round_to": 4}),
        (resnet, {"keep": "width=50%", "steps": 10}),
        (resnet, {"max_drop": 5, **few}),
        (resnet, {"max_drop": 20, "method": "magnitude", "repair": True, **few}),
        (resnet, {"keep": "flops=60%", "method": "bert-theseus", "repair": True, "steps": 12, **few}),
        (resnet, {"keep": "flops=60%", "method": "first-blocks", "repair": True, "recovery": "distill", "steps": 6}),
        (mlp, {"keep": "params=600"}),
        (mlp, {"keep": "params=200", "steps": 250}),
        (mlp, {"keep": "flash=6KB"}),
        (mlp, {"keep": ["flash=4KB", "flops=40%"], "precision": "int8"}),
        (mlp, {"keep": "latency=80%", "precision": "int8", "steps": 10}),
        (mlp, {"max_drop": 5, "val": test, "method": "class-blind"}),
        (mlp, {"max_drop": 5, "steps": 72, "precision": "int8", "options": {"depth": False}, **few}),
        (("mlp:32", train), {"keep": "weights=20%", "method": "han", "steps": 30}),
        (encoder, {"keep": "flops=60%"}),
        (tints, {"keep": "flops=20%", "steps": 10, "options": {"resize": True, "low_rank": True, "samples": 64}}),
    ]
    for name, method in METHODS.items():
        keep = "weights=60%" if "weights" in method.budgets else "flops=60%"
        runs.append(
            (mlp if name == "fresh" else resnet, {"method": name, "keep": keep, "steps": 12, "train_limit": 32})
        )
    lines = list(map(int, sys.argv[1:])) or range(1, len(runs) + 2)
    for (model, data), settings in (runs[line - 1] for line in lines if line <= len(runs)):
        result = prunelab.prune(
            model, data, quiet=True, latency_options=QUICK, **{"round_to": 1, "steps": 0} | settings
        )
        print(digests(result), {key: value for key, value in settings.items() if key != "val"}, flush=True)
    if max(lines) <= len(runs):
        return
    found = prunelab.frontier(*tints, points=2, steps=40, options={"samples": 64}, latency_options=QUICK, quiet=True)
    for point in found.baselines + found.points:
        print(digests(point.result), point.name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["PRUNELAB_CACHE"]:
        main()
