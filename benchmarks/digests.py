"""Digests of the weights that fixed seeds give, to show that moving code changed no result.

    python -m benchmarks.digests > before.txt

They depend on the processor and on PyTorch's version, so compare only those of one machine.
"""

import hashlib

import torch

import prunelab
from prunelab.methods import METHODS
from tests.networks import EncoderClassifier, digit_tensors, noise_data, small_resnet


def digest(model: torch.nn.Module) -> str:
    content = hashlib.sha256()
    for name, tensor in model.state_dict().items():
        content.update(name.encode() + tensor.contiguous().numpy().tobytes())
    return content.hexdigest()[:16]


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    train, test = digit_tensors()
    resnet = prunelab.train(small_resnet(), train, test=test, steps=80, training={"lr": 0.03}).model, train
    mlp = prunelab.train("mlp:32,32,32", train, steps=100).artifact, train
    encoder = EncoderClassifier(32, 4, 48, 2).eval(), noise_data((5, 8), count=80)
    runs = [
        (resnet, {"keep": "flops=45%"}),
        (resnet, {"keep": "flops=60%", "round_to": 4}),
        (resnet, {"keep": "width=50%", "steps": 10}),
        (resnet, {"max_drop": 5, "val": test, "train_limit": 128}),
        (mlp, {"keep": "params=600"}),
        (mlp, {"keep": "params=200", "steps": 250}),
        (mlp, {"keep": "flash=6KB"}),
        (mlp, {"keep": ["flash=4KB", "flops=40%"], "options": {"int8": True}}),
        (mlp, {"max_drop": 5, "val": test, "method": "class-blind"}),
        (encoder, {"keep": "flops=60%"}),
    ]
    for name, method in METHODS.items():
        keep = "weights=60%" if "weights" in method.budgets else "flops=60%"
        runs.append((resnet, {"method": name, "keep": keep, "steps": 12, "train_limit": 32}))
    for (model, data), settings in runs:
        result = prunelab.prune(model, data, quiet=True, **{"round_to": 1} | settings)
        print(digest(result.model), {key: value for key, value in settings.items() if key != "val"}, flush=True)


if __name__ == "__main__":
    main()
