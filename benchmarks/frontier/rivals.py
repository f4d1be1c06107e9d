"""What users do instead. Each rival trains for as long as a whole frontier took, shared equally among its models.

All start from the tuned models that the frontiers start from. They learn from the labels with AdamW and keep their
best epoch. Short trials on validation data, which are not counted, choose the rate and Torch-Pruning's setup.
"""

import copy
import math
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median_low

import torch
from torch import nn

from benchmarks import plain_int8
from benchmarks import torch_pruning_peer as peer
from benchmarks.frontier.files import accuracy_of, keep
from benchmarks.frontier.originals import BATCH, SIDES, flowers, tuned
from prunelab.api.subject import Subject
from prunelab.data import Feed
from prunelab.structure.cost import measure_cost
from prunelab.structure.modules.running import channels_last, infer
from prunelab.support.console import quietly
from prunelab.targets.deployed import Deployed, Unscaled
from prunelab.targets.onnx_runtime.layered import write_onnx
from prunelab.training import Trainer, TrainingSettings
from prunelab.training.keep_best import Validation

RATES, TRIAL_STEPS, SECONDS_TIMED = (1e-4, 3e-4, 1e-3, 3e-3), 50, 2.5
CALIBRATION_SAMPLES = 64
SMALLER_SIDES = (160, 128, 112, 96, 80, 64)
# Torch-Pruning's input sides, each with the shares of the FLOPs at that side, which follow one another.
PRUNED = {128: (0.6, 0.35, 0.2), 96: (0.7, 0.45, 0.25)}
NETWORKS = {"mobilenetv3": (160, 144, 128, 112, 96, 80), "mobilenetv2": (112, 96, 80, 64)}


@dataclass(frozen=True)
class Sized:
    """A tuned model's data at one input size."""

    train: Feed
    val: Feed
    test: Feed

    @classmethod
    def of(cls, subject: Subject, side: int) -> "Sized":
        splits = subject.splits(0)[0]
        parts = (splits.train, splits.val, splits.test)
        return cls(*(subject.feed(part).at_shape((3, side, side)).cached() for part in parts))

    def loss(self, model: nn.Module) -> float:
        with channels_last(model, self.val.example()):
            logits = torch.cat([infer(model, inputs) for inputs, _ in self.val.batches()])
        return float(nn.functional.cross_entropy(logits, self.val.samples.labels).nan_to_num(torch.inf))

    def trained(self, model: nn.Module, rate: float, steps: int, keep_best: bool = False) -> nn.Module:
        settings, model = (
            TrainingSettings(BATCH, rate, "adamw", "cosine", 0.01, "crop,flip", False),
            copy.deepcopy(model),
        )
        torch.manual_seed(0)
        with quietly():
            Trainer(self.train, settings, steps).fit(
                model, steps, validation=Validation(self.val) if keep_best else None
            )
        return model.eval()

    def best_rate(self, model: nn.Module) -> float:
        return min(RATES, key=lambda rate: self.loss(self.trained(model, rate, TRIAL_STEPS)))

    def trained_for(self, model: nn.Module, rate: float, seconds: float) -> tuple[nn.Module, int]:
        """Decoding the images and validating are not counted."""
        for _ in self.train.batches(256):
            pass

        def seconds_for(steps: int) -> float:
            started = time.perf_counter()
            self.trained(model, rate, steps)
            return time.perf_counter() - started

        once = min(seconds_for(1), seconds_for(1))
        more = math.ceil(SECONDS_TIMED / once) + 2
        steps = round(seconds * more / (seconds_for(1 + more) - once))
        return self.trained(model, rate, steps, keep_best=True), steps

    def ship(self, model: nn.Module, stem: Path, series: str, label: str) -> None:
        """In plain int8. A mobile network may be better off in float32, and is kept that way too."""
        floats, integers = (stem.with_name(f"{stem.name}.{kind}.onnx") for kind in ("float32", "int8"))
        write_onnx(Deployed(model, self.train.preprocessing), floats)
        inputs = (Unscaled(feed).spread(CALIBRATION_SAMPLES) for feed in (self.train, self.val))
        plain_int8.quantise(floats, integers, *inputs)
        for file, kind in [(integers, "int8"), *[(floats, "float32")] * stem.name.startswith(tuple(NETWORKS))]:
            keep(file, series, f"{label}, {kind}", accuracy_of(file, self.test))


def smaller_inputs(folder: Path, seconds: float) -> None:
    subject, side = _opened(folder, "resnet18"), SIDES["resnet18"]
    Sized.of(subject, side).ship(subject.model, folder / "files/resnet18", "Smaller inputs", f"resnet18, {side} px")
    _at_sides(folder, "resnet18", SMALLER_SIDES, seconds, "Smaller inputs")


def smaller_networks(folder: Path, seconds: float) -> None:
    for name, sides in NETWORKS.items():
        _at_sides(folder, name, sides, seconds / len(NETWORKS), "Smaller networks")


def torch_pruning(folder: Path, seconds: float) -> None:
    """From the models of `smaller_inputs`, whose training stands for half of its time."""
    subject, choice, rate = _opened(folder, "resnet18"), None, None
    for side, shares in sorted(PRUNED.items()):
        data, model = Sized.of(subject, side), copy.deepcopy(subject.model)
        model.load_state_dict(torch.load(folder / "files" / f"resnet18-{side}.pt"))
        example = data.train.example()
        calibration, flops = data.train.over(data.train.samples.balanced(256, 0)), measure_cost(model, example).flops
        for share in shares:
            grads, cuts = peer.gradients(model, calibration), {}
            # The first cut chooses the setup, which stays for as long as it reaches the size.
            for each in [*filter(None, [choice]), *(replace(each, round_to=16) for each in peer.CHOICES)]:
                if choice and cuts:
                    break
                if (cut := peer.cut(model, each, "flops", share * flops, example, grads)) is not None:
                    cuts[each] = peer.with_new_statistics(cut, calibration)
            choice = min(cuts, key=lambda each: data.loss(cuts[each]))
            rate = rate or data.best_rate(cuts[choice])
            model, steps = data.trained_for(cuts[choice], rate, seconds / 2 / sum(map(len, PRUNED.values())))
            label = f"resnet18, {side} px, {share:.0%} of its FLOPs ({choice}), {steps} steps at {rate:g}"
            data.ship(model, folder / "files" / f"pruned-{side}-{round(100 * share)}", "Torch-Pruning", label)


def _at_sides(folder: Path, name: str, sides: tuple[int, ...], seconds: float, series: str) -> None:
    """Each size starts from the model of the one before, and so has had its training too."""
    subject = _opened(folder, name)
    model, rate = subject.model, Sized.of(subject, median_low(sides)).best_rate(subject.model)
    for side in sides:
        data = Sized.of(subject, side)
        model, steps = data.trained_for(model, rate, seconds / len(sides))
        torch.save(model.state_dict(), folder / "files" / f"{name}-{side}.pt")
        data.ship(model, folder / "files" / f"{name}-{side}", series, f"{name}, {side} px, {steps} steps at {rate:g}")


def _opened(folder: Path, name: str) -> Subject:
    return Subject.of(tuned(folder, name), flowers(), None, torch.device("cpu"), 0)
