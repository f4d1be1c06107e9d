"""The published methods on ResNet-56 and CIFAR-10, without training: as in their papers, and with `--repair`.

python -m benchmarks.consensus_accuracy [controls] [repair]
"""

import sys
from statistics import mean

import prunelab
from benchmarks.harness import named_model, print_table

REPAIRED = {"consensus": "flops=74%", **dict.fromkeys(("magnitude", "thinet", "random"), "flops=50%")}


def controls(model: prunelab.Artifact, data: prunelab.Data) -> None:
    rows = []
    for method, seeds in (("consensus", 1), ("random-blocks", 5), ("first-blocks", 1)):
        runs = [prunelab.prune(model, data, method=method, keep="flops=74%", seed=s, quiet=True) for s in range(seeds)]
        scores = [100 * run.pruned.accuracy for run in runs]
        each = ", ".join(f"{score:.2f}" for score in scores)
        rows.append([method, f"{runs[0].flops_reduction_pct:.2f}%", f"{mean(scores):.2f}", each])
    print_table(["Method", "FLOPs reduction", "Accuracy", "By seed"], rows)


def repair(model: prunelab.Artifact, data: prunelab.Data) -> None:
    """Without the repair, every method has its BatchNorm estimated again."""
    original = prunelab.evaluate(model, data, quiet=True)

    def row(method: str, keep: str) -> list[str]:
        request = {"method": method, "keep": keep, "original": original, "quiet": True}
        plain = prunelab.prune(model, data, options={"batchnorm_samples": 1024}, **request)
        repaired = prunelab.prune(model, data, repair=True, **request)
        scores = [f"{100 * each.pruned.accuracy:.2f}" for each in (plain, repaired)]
        return [
            method,
            keep,
            *scores,
            f"{repaired.delta_accuracy_pp / plain.delta_accuracy_pp:.0%}",
            f"{repaired.seconds:.0f}",
        ]

    headers = ["Method", "Budget", "Without", "With the repair", "Share of the loss left", "Seconds"]
    print_table(headers, (row(*each) for each in REPAIRED.items()))


if __name__ == "__main__":
    for name in sys.argv[1:] or ["controls", "repair"]:
        {"controls": controls, "repair": repair}[name](*named_model("resnet56"))
