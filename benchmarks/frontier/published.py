"""One budget, with splits among the cuts, on models whose classes leave little idle."""

from pathlib import Path

import torch

import prunelab
from benchmarks import plain_int8
from benchmarks.frontier.files import accuracy_of
from benchmarks.harness import named_model, print_table, time_files
from prunelab.api.subject import Subject
from prunelab.data import Feed
from prunelab.targets.deployed import Deployed, Unscaled
from prunelab.targets.onnx_runtime.layered import write_onnx

PLAIN_SHAPE, CALIBRATION_SAMPLES = (3, 192, 192), 64
CIFAR_STEPS, CIFAR_STEPS_AT_A_THIRD = 1200, 2400


def imagenet(folder: Path) -> None:
    """ResNet-18, in the time of plain int8 at a smaller input."""
    subject, original = _opened(folder, "resnet18")
    splits = subject.splits(0)[0]
    train, val, test = (subject.feed(part).at_shape(PLAIN_SHAPE) for part in (splits.train, splits.val, splits.test))
    write_onnx(Deployed(subject.model, train.preprocessing), floats := folder / "resnet18-192.onnx")
    inputs = (Unscaled(feed).spread(CALIBRATION_SAMPLES) for feed in (train, val))
    plain_int8.quantise(floats, rival := folder / "resnet18-192-int8.onnx", *inputs)
    # With 1,000 images for as many classes, steps do not help.
    request = {"precision": "int8", "options": {"resize": True, "low_rank": True}}
    _race(subject, original, ("Plain int8 at 192 px", rival, test), request)


def cifar(folder: Path, at_a_third: bool = False) -> None:
    """ResNet-56 in the time of ResNet-20, or in a third of its own, which is a little more."""
    (subject, original), (small, rival) = _opened(folder, "resnet56"), _opened(folder, "resnet20")
    request = {"steps": CIFAR_STEPS, "options": {"low_rank": True}}
    request |= {"steps": CIFAR_STEPS_AT_A_THIRD, "keep": "latency=33.3%"} if at_a_third else {}
    _race(subject, original, ("ResNet-20", rival, small.feed(small.splits(0)[0].test)), request)


def _opened(folder: Path, name: str) -> tuple[Subject, Path]:
    subject = Subject.of(*named_model(name), None, torch.device("cpu"), 0)
    prunelab.export(subject.given, file := folder / f"{name}.onnx", force=True)
    return subject, file


def _race(subject: Subject, original: Path, rival: tuple[str, Path, Feed], request: dict) -> None:
    whole, theirs = time_files([original, rival[1]], seconds=6)
    keep = request.pop("keep", f"latency={100 * theirs.median / whole.median:.1f}%")
    result = prunelab.prune(subject.given, subject.data, keep=keep, limit=8, **request)
    prunelab.export(result.artifact, ours := original.with_stem(f"{original.stem}-pruned"), force=True)
    test = subject.feed(subject.splits(0)[0].test).at_shape(shape := result.artifact.preprocessing.shape)
    rows = [rival, (f"prunelab, {keep}, {shape[1]} px, {result.steps} steps, {result.seconds:.0f} s", ours, test)]
    whole, *timings = time_files([original, rival[1], ours], seconds=4)
    print_table(
        ["Model", "Accuracy", "Speed-up"],
        (
            [label, f"{accuracy_of(file, feed):.1f}", f"{whole.median / timing.median:.2f}x"]
            for (label, file, feed), timing in zip(rows, timings, strict=True)
        ),
    )
