"""Runs that one process and two should end alike. Under torchrun, this file makes them all and saves the results."""

import os
import sys
from functools import cache, partial
from pathlib import Path

import torch
from torch import nn

import prunelab
from prunelab.targets.registry import TARGETS
from tests import savings
from tests.any_models import batches_for, encoder
from tests.networks import Residual, digit_tensors, fitted, small_resnet
from tests.simulated_runtime import SimulatedRuntime

TRAIN, TEST = digit_tensors()
# An odd size, so that the ranks' shares differ. SGD, since Adam makes whole steps of gradients that are only rounding.
TRAINING = {"batch_size": 17, "augment": "crop,flip", "optimizer": "sgd", "lr": 0.01, "keep_best": False}
# So small that calibration and evaluation have several batches to share out.
VALUES_PER_BATCH = 2**12
ONLY_SPLITS = {"low_rank": True, "depth": False, "min_width": 1}


@cache
def network(batchnorm=False):
    torch.manual_seed(0)
    model = small_resnet(blocks=3)
    for parent in [] if batchnorm else [model, *(each.branch for each in model if isinstance(each, Residual))]:
        parent[1] = nn.Identity()
    return fitted(model, TRAIN, steps=40)


def pruning(method, keep="flops=70%", batchnorm=False, **settings):
    usual = {"method": method, "keep": keep, "steps": 12, "training": TRAINING, "train_limit": 300, "test": TEST}
    return lambda **more: prunelab.prune(network(batchnorm), TRAIN, **usual | settings | more)


def text(**more):
    torch.manual_seed(0)
    model = encoder("RobertaModel")
    return prunelab.prune(model, batches_for(model, 12), keep="flops=70%", **more)


def fresh(**more):
    """No cut reaches the budget, so a fresh network is trained, and chooses its inputs."""
    torch.manual_seed(0)
    model = fitted(nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)), TRAIN)
    return prunelab.prune(model, TRAIN, test=TEST, keep="params=150", steps=200, options={"min_width": 1}, **more)


RUNS = {
    "train": lambda **more: prunelab.train(network(), TRAIN, test=TEST, steps=80, training=TRAINING, **more),
    "auto": pruning("auto"),
    # The head's two weakest ridges tie here.
    "auto with a tie": pruning("auto", "flops=40%", steps=0, options={"low_rank": True, "depth": False}),
    "auto with splits": pruning("auto", "flops=60%", steps=0, options=ONLY_SPLITS),
    "auto on text": text,
    "int8": pruning("auto", (), steps=0, precision="int8"),
    "latency": pruning("auto", "latency=70%", steps=0),
    "consensus": pruning("consensus", repair=True),
    "consensus with BatchNorm": pruning("consensus", batchnorm=True, steps=0),
    "bert-theseus": pruning("bert-theseus"),
    "thinet": pruning("thinet"),
    "dais": pruning("dais"),
    "percentile": pruning("percentile", "weights=30%", options={"timing": 4}),
}


def summary(result):
    return result.artifact.manifest.model_dump()["edits"], result.model.state_dict()


def collective(model):
    """A metric that exchanges values with the other rank, as torchmetrics does, and differs between the two."""
    torch.distributed.barrier()
    return 100 * (model(TEST[0]).argmax(1) == TEST[1])[int(os.environ["RANK"]) :: 2].float().mean()


def main(folder):
    TARGETS["onnxruntime"] = type("Runtime", (SimulatedRuntime,), {"asked": []})
    prunelab.data.feed.VALUES_PER_BATCH = VALUES_PER_BATCH
    found, rank, seen = {}, int(os.environ["RANK"]), []
    for name, run in RUNS.items():
        found[name] = summary(run(distributed=True))
    found["timed"] = len(TARGETS["onnxruntime"].asked)

    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 10))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.1, generator=torch.Generator().manual_seed(0))
    model[0].register_forward_hook(lambda layer, _, output: seen.append(len(output)) if layer.training else None)
    found["dropout"] = summary(prunelab.train(model, TRAIN, steps=80, training={"batch_size": 17}, distributed=True))
    found["batches"] = list(seen)

    found["fresh"] = summary(fresh(distributed=True))

    front = prunelab.frontier(
        network(), TRAIN, test=TEST, points=2, steps=8, out=folder / "front", val_metric=collective, distributed=True
    )
    found["frontier"] = [summary(point.result) for point in front.points]

    model[1].bias.data += rank
    try:
        prunelab.train(model, TRAIN, steps=1, distributed=True)
    except prunelab.PrunelabError as error:
        found["refusal"] = str(error)
    if not rank:
        # Without the argument, a call on one rank waits for no other.
        found["alone"] = prunelab.train(model, TRAIN, steps=1).steps
    torch.save(found, folder / f"{rank}.pt")


if __name__ == "__main__":
    savings.apply()
    savings.with_stack_room(partial(main, Path(sys.argv[1])))
