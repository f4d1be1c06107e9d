"""A training step with Percentile Pruning at every step, beside an unpruned one and torch.nn.utils.prune.

An ordinary loop on MNIST: batches of 64, AdamW with PyTorch's defaults, 10% of the weights kept.
"""

from collections.abc import Callable
from itertools import cycle, islice

import torch
from torch.nn.utils import prune

import prunelab
from benchmarks.harness import data_folder, print_table, race
from prunelab.models.mlp import mlp

KEEP = 0.1


def loop(width: int, batches: list, steps: int, way: str) -> Callable[[], None]:
    torch.manual_seed(0)
    model = mlp(784, [width], 10)
    layers = [(model[1], "weight"), (model[3], "weight")]
    if way == "torch":
        prune.global_unstructured(layers, prune.L1Unstructured, amount=0)
    optimizer = torch.optim.AdamW(model.parameters())
    pruner = prunelab.PercentilePruner(model, optimizer, f"{KEEP:.0%}", timing="step") if way == "prunelab" else None
    stream = cycle(batches)

    def run() -> None:
        for inputs, labels in islice(stream, steps):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            if pruner:
                pruner.step()
            elif way == "torch":
                # Lifting the masks brings the cut weights back; `remove` then keeps masks from piling up.
                for layer, name in layers:
                    layer.weight_mask.fill_(1)
                    prune.remove(layer, name)
                prune.global_unstructured(layers, prune.L1Unstructured, amount=1 - KEEP)

    return run


def main() -> None:
    data = prunelab.load_data(data_folder() / "mnist").main
    batches = list(zip((data.store.inputs / 255).split(64), data.labels.split(64), strict=True))
    rows = []
    for width, steps, slow_steps in ((300, 300, 40), (3000, 60, 4)):
        counts = {"unpruned": steps, "prunelab": steps, "torch": slow_steps}
        seconds = race({way: loop(width, batches, count, way) for way, count in counts.items()}, repeats=5)
        plain, ours, theirs = (1000 * seconds[way] / count for way, count in counts.items())
        times = (f"{each:.2f}" for each in (plain, ours, theirs))
        rows.append([f"mlp:{width}", *times, f"{ours / plain:.2f}x", f"{theirs / ours:.1f}x"])
    print_table(
        [
            "Model",
            "Unpruned (ms)",
            "prunelab (ms)",
            "torch prune (ms)",
            "prunelab / unpruned",
            "torch prune / prunelab",
        ],
        rows,
    )


if __name__ == "__main__":
    main()
