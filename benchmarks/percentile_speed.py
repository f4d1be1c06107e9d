"""A training step with Percentile Pruning at every step, beside an unpruned one and torch.nn.utils.prune.

An ordinary loop on MNIST: one thread, batches of 128, Adam with PyTorch's defaults, 10% of the weights kept. Each run
starts afresh and takes the first 80 steps, in which the threshold moves most.
"""

import time
from statistics import median

import torch
from torch.nn.utils import prune

import prunelab
from benchmarks.harness import data_folder, print_table
from prunelab.libraries.builtin import mlp

KEEP, BATCH, STEPS = 0.1, 128, 80


def milliseconds_a_step(width: int, batches: list, way: str) -> float:
    torch.manual_seed(0)
    model = mlp(784, [width], 10)
    layers = [(model[1], "weight"), (model[3], "weight")]
    if way == "torch":
        prune.global_unstructured(layers, prune.L1Unstructured, amount=0)
    optimizer = torch.optim.Adam(model.parameters())
    pruner = prunelab.PercentilePruner(model, optimizer, f"{KEEP:.0%}", timing="step") if way == "prunelab" else None
    started = time.perf_counter()
    for inputs, labels in batches:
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
    return 1000 * (time.perf_counter() - started) / len(batches)


def main() -> None:
    torch.set_num_threads(1)
    data = prunelab.load_data(data_folder() / "mnist").main
    batches = list(zip((data.store.inputs / 255).split(BATCH), data.labels.split(BATCH), strict=True))
    rows = []
    for width, repeats in ((300, 9), (3000, 2)):
        # PyTorch's own is too slow to wait for, and its time does not change from step to step.
        steps = {"unpruned": STEPS, "prunelab": STEPS, "torch": 4}
        runs = [[milliseconds_a_step(width, batches[:n], way) for way, n in steps.items()] for _ in range(repeats)]
        plain, ours, theirs = times = list(map(median, zip(*runs, strict=True)))
        rows.append(
            [f"mlp:{width}", *(f"{each:.2f}" for each in times), f"{ours / plain:.2f}x", f"{theirs / ours:.1f}x"]
        )
    ratios = ["prunelab / unpruned", "torch prune / prunelab"]
    print_table(["Model", "Unpruned (ms)", "prunelab (ms)", "torch prune (ms)", *ratios], rows)


if __name__ == "__main__":
    main()
