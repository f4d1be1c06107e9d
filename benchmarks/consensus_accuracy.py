"""Consensus against its controls: ResNet-56 on CIFAR-10 at 74% of its FLOPs, without training."""

from statistics import mean

import prunelab
from benchmarks.harness import cifar_resnet, print_table


def main() -> None:
    model, data = cifar_resnet("resnet56")
    rows = []
    for method, seeds in (("consensus", 1), ("random-blocks", 5), ("first-blocks", 1)):
        runs = [prunelab.prune(model, data, method=method, keep="flops=74%", seed=s, quiet=True) for s in range(seeds)]
        scores = [100 * run.pruned.accuracy for run in runs]
        each = ", ".join(f"{score:.2f}" for score in scores)
        rows.append([method, f"{runs[0].flops_reduction_pct:.2f}%", f"{mean(scores):.2f}", each])
    print_table(["Method", "FLOPs reduction", "Accuracy", "By seed"], rows)


if __name__ == "__main__":
    main()
