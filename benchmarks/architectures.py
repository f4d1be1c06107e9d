"""Many architectures pruned to 60% of their FLOPs with no configuration, beside Torch-Pruning.

Each has random weights. prunelab's result is compared with an independent masked twin and reloaded in a new
process. Torch-Pruning gets its default settings with only the head ignored, and is asked just for a model that
runs. Name architectures on the command line to run only those.
"""

import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import timm
import torch
import torch_pruning
import torchvision

import prunelab
from benchmarks.harness import print_table
from prunelab.libraries.builtin import CifarResNet
from prunelab.structure.cost import measure_cost
from prunelab.structure.modules.running import infer
from tests import networks
from tests.masked_twin import randomised, twin_error

PEER_SECONDS = 60
WRITTEN = {"LeNet": (1, 32, 32), "deep_mlp": (40,), "conv1d_network": (3, 32), "EncoderClassifier": (16, 8)}
DEVELOPED_AGAINST = [
    *(f"torchvision:{name}" for name in ("resnet18", "resnet50", "resnext50_32x4d", "mobilenet_v2", "efficientnet_b0")),
    *(f"torchvision:{name}" for name in ("densenet121", "vgg11_bn", "convnext_tiny", "shufflenet_v2_x1_0")),
    *("torchvision:vit_b_32", "torchvision:swin_t", "timm:vit_tiny_patch16_224", "resnet56", *WRITTEN),
]
OTHER_FAMILIES = [
    *(f"torchvision:{name}" for name in ("regnet_y_400mf", "squeezenet1_1", "googlenet", "mobilenet_v3_small")),
    *(f"timm:{name}" for name in ("mixer_s32_224", "ghostnet_100", "res2net50_26w_4s", "mobilevit_xxs")),
    *("timm:poolformer_s12", "timm:levit_128s"),
]


def make(name: str) -> tuple[torch.nn.Module, tuple[int, ...]]:
    torch.manual_seed(0)
    library, _, rest = name.partition(":")
    if name in WRITTEN:
        return randomised(getattr(networks, name)()), WRITTEN[name]
    if not rest:
        return randomised(CifarResNet(56)), (3, 32, 32)
    model = timm.create_model(rest) if library == "timm" else torchvision.models.get_model(rest)
    return randomised(model), (3, 224, 224)


def peer(name: str) -> str:
    model, shape = make(name)
    inputs = torch.randn(2, *shape)
    before, classes = measure_cost(model, inputs).flops, infer(model, inputs).shape[1]
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear | torch.nn.Conv2d)]
    heads = [layer for layer in layers if len(layer.weight) == classes]
    try:
        importance = torch_pruning.importance.GroupMagnitudeImportance()
        torch_pruning.pruner.BasePruner(model, inputs, importance, pruning_ratio=0.25, ignored_layers=heads).step()
    except Exception:
        return "crashes"
    try:
        after = measure_cost(model, inputs).flops
    except Exception:
        return "returns a model that cannot run"
    return "runs" if after < before else "cuts nothing"


def reloaded(folder: Path, base: str | None, inputs: Any) -> Any:
    return infer(prunelab.load(folder, base).model, torch.from_numpy(inputs)).numpy()


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return pool.apply_async(function, arguments).get(PEER_SECONDS)


def ours(name: str) -> list[str]:
    model, shape = make(name)
    inputs, labels = networks.noise_data(shape, count=4)
    started = time.perf_counter()
    try:
        result = prunelab.prune(model, (inputs, labels), method="magnitude", keep="flops=60%", quiet=True)
    except prunelab.PrunelabError as error:
        return [f"refused: {error}", "", "", f"{time.perf_counter() - started:.1f}", ""]
    error = twin_error(model, result.model, result.artifact.manifest.edits[0], inputs[:2])
    with tempfile.TemporaryDirectory() as scratch:
        base = f"{networks.__file__}:{name}" if name in WRITTEN else None
        again = in_new_process(reloaded, result.save(Path(scratch, "pruned")), base, inputs[:2].numpy())
    same = torch.equal(torch.from_numpy(again), infer(result.model, inputs[:2]))
    held = sorted({f"`{held['operation']}`" for held in result.details["held"]})
    kept = f"{result.pruned.flops / result.original.flops:.2%}"
    return [kept, f"{error:.0e}", "yes" if same else "NO", f"{result.seconds:.1f}", ", ".join(held)]


def rows(names: list[str]) -> Iterator[list[str]]:
    for name in names:
        try:
            theirs = in_new_process(peer, name)
        except multiprocessing.TimeoutError:
            theirs = f"no answer in {PEER_SECONDS} s"
        yield [name, *ours(name), theirs]


def main() -> None:
    multiprocessing.set_forkserver_preload(["timm", "torch_pruning", "prunelab.api.prune"])
    headers = ["Model", "FLOPs kept", "Twin error", "Reloads", "Seconds", "Channels held by", "Torch-Pruning"]
    for names in [sys.argv[1:]] if sys.argv[1:] else [DEVELOPED_AGAINST, OTHER_FAMILIES]:
        print_table(headers, rows(names))
        print()


if __name__ == "__main__":
    main()
