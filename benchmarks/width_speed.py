"""The time to analyse, cut and check a model at 60% of its FLOPs, beside Torch-Pruning's bisection."""

import copy

import torch
import torch_pruning
import torchvision

import prunelab
from benchmarks.harness import print_table, race
from prunelab.libraries.builtin import CifarResNet
from tests.networks import noise_data

LOW, HIGH = 0.58, 0.60


def bisect_with_peer(model: torch.nn.Module, example: torch.Tensor, tolerance: float) -> int:
    """Search for a pruning ratio that leaves between HIGH − tolerance and HIGH. Returns the number of tries."""
    full, _ = torch_pruning.utils.count_ops_and_params(model, example)
    low, high = 0.0, 1.0
    for tries in range(1, 21):
        trial, ratio = copy.deepcopy(model), (low + high) / 2
        importance = torch_pruning.importance.GroupMagnitudeImportance()
        torch_pruning.pruner.BasePruner(
            trial, example, importance, pruning_ratio=ratio, ignored_layers=[trial.fc]
        ).step()
        kept = torch_pruning.utils.count_ops_and_params(trial, example)[0] / full
        if HIGH - tolerance <= kept <= HIGH:
            return tries
        low, high = (ratio, high) if kept > HIGH else (low, ratio)
    return tries


def seconds_to_prune(model: torch.nn.Module, shape: tuple[int, ...]) -> float:
    return prunelab.prune(model, noise_data(shape, count=4), method="magnitude", keep="flops=60%", quiet=True).seconds


def main() -> None:
    model, example = torchvision.models.resnet50().eval(), torch.randn(1, 3, 224, 224)
    own, tries = [], {}
    peers = {
        f"Torch-Pruning, to within {tolerance:.1%}": lambda t=tolerance: tries.update(
            {t: bisect_with_peer(model, example, t)}
        )
        for tolerance in (HIGH - LOW, 0.002)
    }
    seconds = race({"prunelab": lambda: own.append(seconds_to_prune(model, (3, 224, 224))), **peers}, repeats=5)
    # The race also times prunelab's final evaluation, which the peer does not do.
    ours = seconds["prunelab"] = sorted(own)[2]
    rows = zip(seconds.items(), [1, *tries.values()], strict=True)
    print_table(
        ["ResNet-50", "Cuts made", "Seconds", "Ratio to prunelab"],
        [[name, count, f"{time:.2f}", f"{time / ours:.2f}x"] for (name, time), count in rows],
    )
    print()
    by_depth = {n: sorted(seconds_to_prune(CifarResNet(n), (3, 32, 32)) for _ in range(3))[1] for n in (20, 56, 110)}
    print_table(
        ["Model", "Seconds", "Milliseconds a layer"],
        [[f"ResNet-{depth}", f"{time:.2f}", f"{1000 * time / depth:.1f}"] for depth, time in by_depth.items()],
    )


if __name__ == "__main__":
    main()
