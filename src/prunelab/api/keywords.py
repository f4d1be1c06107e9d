"""Every option of `prune`, `frontier`, `train` and `evaluate`, declared once with its help.

The functions' keywords and docstrings, and the commands' flags, are made from these classes. Nothing here imports
PyTorch, so that `--help` is quick. `options.py` parses and checks the values.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypeVar

if TYPE_CHECKING:
    import torch

    from prunelab.api.preprocessing import PreprocessingLike
    from prunelab.api.reading import ModelLike
    from prunelab.api.user_metric import Metric
    from prunelab.data import DataLike
    from prunelab.evaluation import Measurement
    from prunelab.methods.problem import Recovery
    from prunelab.tasks import Task

Value = TypeVar("Value")

# The headings of `--help`, in their order.
MAIN, METHOD, TRAINING, MODEL, DATA, TABLES, INTRUSION, ROBUSTNESS, TIMING, RUNNING = HEADINGS = (
    "Main options",
    "Method",
    "Training",
    "Model",
    "Data",
    "Tables",
    "Intrusion detectors",
    "Robustness",
    "Timing",
    "Running",
)


@dataclass(frozen=True)
class Flag:
    """How the command line takes an option: under which heading, as which type, and shown with which placeholder."""

    heading: str
    type: Any
    placeholder: str | None = None
    # Set if it is not named as the keyword is.
    name: str | None = None


@dataclass(frozen=True)
class Declaration:
    """An option's help, and its flag if it has one. For a dict of settings, `keys` declares each of those."""

    help: str
    flag: Flag | None = None
    keys: Mapping[str, Declaration] = field(default_factory=dict)


def option(default: Value, help: str, flag: Flag | None = None) -> Value:
    return field(default=default, metadata={"declaration": Declaration(help, flag)})


def settings(**keys: Declaration) -> Mapping[str, Any] | None:
    """Declare an option that is a dict. On the command line, each key is a flag of its own."""
    help = " ".join(["A dict of settings.", *(f"`{name}`: {each.help}" for name, each in keys.items())])
    return field(default=None, metadata={"declaration": Declaration(help, None, keys)})


@dataclass(frozen=True, kw_only=True)
class CommonKeywords:
    val: DataLike | None = option(None, "Separate validation data. By default some is held out of the data.")
    test: DataLike | None = option(None, "Separate test data. By default the data's own test split, or some held out.")
    limit: int | None = option(None, "Test on a seeded sample of this size.")
    preprocessing: PreprocessingLike | None = option(
        None, 'How a bare module\'s inputs are prepared: an `ArrayPreprocessing`, "fit", a tokeniser or a processor.'
    )
    seed: int = option(0, "Seeds the split, the samples and training.")
    threads: int | None = option(None, "CPU threads. By default PyTorch's own number.")
    device: str | torch.device | None = option(None, "cpu, cuda or mps. By default the best that is present.")
    quiet: bool = option(False, "Show no notes or progress bars. Warnings are still shown.")


@dataclass(frozen=True, kw_only=True)
class TrainingKeywords:
    steps: int | None = option(
        None,
        "Gradient steps, in all. By default auto takes about two minutes' worth, and other methods none.",
        Flag(MAIN, int),
    )
    epochs: int | None = option(None, "The same, in passes over the training split.", Flag(TRAINING, int))
    train_limit: int | None = option(None, "Train and calibrate on a seeded sample of this size.", Flag(TRAINING, int))
    training: Mapping[str, Any] | None = settings(
        batch_size=Declaration("Samples in a step.", Flag(TRAINING, int)),
        lr=Declaration("The peak learning rate.", Flag(TRAINING, float)),
        optimizer=Declaration("sgd, adam, adamw or soap.", Flag(TRAINING, str, "NAME")),
        schedule=Declaration("cosine, onecycle, step or constant.", Flag(TRAINING, str, "NAME")),
        weight_decay=Declaration("The optimiser's weight decay.", Flag(TRAINING, float)),
        augment=Declaration("crop,flip, crop, flip or none.", Flag(TRAINING, str, "NAMES")),
        keep_best=Declaration(
            "End with the best weights on validation data, as by default, or with the last.",
            Flag(TRAINING, bool, name="--keep-best/--no-keep-best"),
        ),
        clip=Declaration("The largest gradient norm."),
        decay_epochs=Declaration("The epochs after which the step schedule divides by 10."),
        mixed_precision=Declaration(
            "Take steps in 16 bits. By default on CUDA, and in train and auto on a CPU where that is faster.",
            Flag(TRAINING, bool, name="--mixed-precision/--no-mixed-precision"),
        ),
    )
    checkpoint: str | PathLike[str] | None = option(
        None, "A folder in which the same call goes on from where an earlier one was stopped."
    )
    checkpoint_every: float | None = option(
        None,
        "The seconds between checkpoints. By default 10, or more for a model that is slow to save.",
        Flag(RUNNING, float, "SECONDS"),
    )
    distributed: bool = option(
        False, "Share the work among the processes of `torchrun`. Each must call this, and each gets the result."
    )


@dataclass(frozen=True, kw_only=True)
class TaskKeywords:
    task: str | Task | None = option(
        None,
        "classify, detect, embed, generate or match. By default the labels or the model's library say, or else match.",
        Flag(MODEL, str, "NAME"),
    )
    metric: Metric | None = option(
        None, "A function from a model to a number, of which more is better. It is reported for every model."
    )
    target: str | PathLike[str] | None = option(
        None,
        "The runtime to time and quantise for: onnxruntime, executorch, openvino, litert, tflite-micro, c, or the "
        "timings file of a probe. By default the one that the model was quantised for, or ONNX Runtime. For a model "
        "that generates: llama.cpp, which is the default if it is installed, or transformers.",
        Flag(TIMING, str, "NAME"),
    )
    latency_options: Mapping[str, Any] | None = settings(
        batch=Declaration("The batch size that is timed. By default 1.", Flag(TIMING, int, name="--latency-batch")),
        threads=Declaration(
            "The runtime's threads. By default 1, or on the command line --threads.",
            Flag(TIMING, int, name="--latency-threads"),
        ),
        watts=Declaration("The device's power, for the estimate of energy. By default 15.", Flag(TIMING, float)),
        grid_intensity=Declaration("Grams of CO2 for a kWh. By default 480.", Flag(TIMING, float)),
        seconds=Declaration("How long a timing takes."),
    )


@dataclass(frozen=True, kw_only=True)
class CuttingKeywords:
    time: str | float | timedelta | None = option(
        None,
        "In the place of steps: the wall time of the whole run, as in 90s, 10m or 1h30m.",
        Flag(TRAINING, str, "SPAN"),
    )
    precision: str | None = option(
        None,
        "float32 or int8. A budget keeps float32 by default, unless it is the flash of a model of tables or packets. "
        "int8 with no budget only quantises. With neither, and in frontier, both are tried. "
        "For a model that generates: q8_0, q4_0 or q4_k_m.",
        Flag(MAIN, str, "NAME"),
    )
    options: Mapping[str, Any] | None = option(
        None,
        "The method's own options, which `prunelab methods NAME` lists.",
        Flag(METHOD, dict, "OPTION=VALUE", "--set"),
    )
    protect: str | Sequence[str] = option(
        (), "A pattern for the names of layers that stay as they are, as in layer4.*", Flag(METHOD, list, "PATTERN")
    )
    stock: bool = option(
        False,
        "Keep to shapes that the model's own library can load, for export's format transformers.",
        Flag(METHOD, bool),
    )
    val_metric: Metric | None = option(None, "As `metric`, but on validation data. Models are chosen by it.")


@dataclass(frozen=True, kw_only=True)
class BenchmarkKeywords:
    robustness: str | Sequence[str] | Mapping[str, Any] = option(
        (),
        "Also measure shift=PATH, cifar-c=PATH, imagenet-c=PATH, corruptions, fgsm or pgd.",
        Flag(ROBUSTNESS, list, "NAME"),
    )
    robustness_options: Mapping[str, Any] | None = settings(
        epsilon=Declaration(
            "The attacks' reach, as a share of the range. By default 8/255.", Flag(ROBUSTNESS, str, "SHARE")
        ),
        pgd_steps=Declaration("By default 10.", Flag(ROBUSTNESS, int)),
        severity=Declaration("1 to 5. By default cifar-c 4, imagenet-c 5, corruptions 3.", Flag(ROBUSTNESS, int)),
        corruption_limit=Declaration("Images for each corruption. By default all tested.", Flag(ROBUSTNESS, int)),
    )
    baselines: bool | str | Sequence[str] = option(
        False,
        'Also measure a decision "tree" of the same flash, and gradient "boosting".',
        Flag(INTRUSION, bool),
    )


@dataclass(frozen=True, kw_only=True)
class DetectorKeywords:
    benign: str | Sequence[str] = option(
        (),
        "A class that is no attack. By default the model's own, or the one called benign or normal.",
        Flag(INTRUSION, list, "CLASS"),
    )
    false_alarms: float | str | None = option(
        None,
        "Set a threshold that keeps false alarms under this rate, as in 0.1%. none takes it out.",
        Flag(INTRUSION, str, "RATE"),
    )
    unfamiliar: float | str | None = option(
        None,
        "Add a signal for unfamiliar rows, which at most this share of ordinary ones raise.",
        Flag(INTRUSION, str, "RATE"),
    )


@dataclass(frozen=True, kw_only=True)
class LatencyKeyword:
    latency: bool | Literal["auto"] = option(
        False,
        "Measure the time, as a latency budget always does. The command prune does by default if the target can run "
        "the model, which in Python is 'auto'.",
        Flag(TIMING, bool, name="--latency/--no-latency"),
    )


@dataclass(frozen=True, kw_only=True)
class PruneKeywords(
    CuttingKeywords, TrainingKeywords, TaskKeywords, LatencyKeyword, BenchmarkKeywords, DetectorKeywords, CommonKeywords
):
    keep: str | Sequence[str] = option(
        (),
        "What may remain, as in flops=50% or latency=5ms. Of several, all hold. With no budget, the result is the "
        "fastest model within one point.",
        Flag(MAIN, list, "KIND=VALUE"),
    )
    max_drop: float | None = option(
        None,
        "In the place of a budget: find the smallest model, or with a target the fastest, that loses at most so many "
        "points on validation data.",
        Flag(MAIN, float, "POINTS"),
    )
    method: str | None = option(
        None, "One of those that `prunelab methods` lists. By default auto.", Flag(METHOD, str, "NAME")
    )
    recovery: Recovery | None = option(
        None,
        "The loss in fine-tuning: labels, distill or tofd. By default labels, and for auto distill.",
        Flag(METHOD, str, "NAME"),
    )
    repair: bool = option(
        False, "Refit the cut model in closed form before any fine-tuning, as auto always does.", Flag(METHOD, bool)
    )
    round_to: int | None = option(
        None, "Make each cut width a multiple of this. By default auto picks fast widths.", Flag(METHOD, int)
    )
    per_phase: bool = option(False, "Give each of the method's phases all the steps, as the papers do.")
    original: Measurement | None = option(
        None, "The original's measurement on the same test samples, if it was made. No control is trained then."
    )


@dataclass(frozen=True, kw_only=True)
class FrontierKeywords(CuttingKeywords, TrainingKeywords, TaskKeywords, CommonKeywords):
    points: int = option(6, "The most models to return. By default 6.", Flag(MAIN, int))
    out: str | PathLike[str] | None = option(None, "The folder in which to save the result.")
    force: bool = option(False, "Replace an earlier frontier in that folder.")


@dataclass(frozen=True, kw_only=True)
class TrainKeywords(TrainingKeywords, BenchmarkKeywords, DetectorKeywords, CommonKeywords):
    history: bool = option(False, "Record each epoch's loss and accuracy on training and validation data.")
    autotune: bool = option(
        True,
        "Without a rate, fine-tune with settings that suit the weights, and in a long run try other rates first.",
        Flag(TRAINING, bool, name="--autotune/--no-autotune"),
    )


@dataclass(frozen=True, kw_only=True)
class EvaluateKeywords(TaskKeywords, LatencyKeyword, BenchmarkKeywords, CommonKeywords):
    against: ModelLike | None = option(
        None, "The original, to compare with on the same samples. Without labels, accuracy is agreement with it."
    )


def declarations(keywords: Any) -> dict[str, Declaration]:
    """Return the options of one of these classes by name, with its own before those that it shares."""
    names = [name for owner in keywords.__mro__ for name in vars(owner).get("__annotations__", ())]
    return {name: keywords.__dataclass_fields__[name].metadata["declaration"] for name in names}


def parameters(keywords: Any) -> list[inspect.Parameter]:
    known = inspect.signature(keywords).parameters
    return [known[name] for name in declarations(keywords)]


def documented(docstring: str, keywords: Any) -> str:
    """Put each keyword's help in the place of a docstring's line `options: KEYWORDS`."""
    lines = [f"{name}: {each.help}" for name, each in declarations(keywords).items()]
    return re.sub(r"( +)options: KEYWORDS", lambda found: "\n".join(found[1] + line for line in lines), docstring)
