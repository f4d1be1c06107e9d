"""The groups of flags that several commands take."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Argument, Option

from prunelab.support.errors import PrunelabError, validated

if TYPE_CHECKING:
    from prunelab.artifact import Artifact
    from prunelab.data import Data

Number = TypeVar("Number", int, float)

Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="An artifact folder, resnet20 to resnet110, mlp:256,128, ids-small, ids-big, "
        "timm:NAME, torchvision:NAME, hf:NAME, hf:FOLDER or file.py:factory.",
    ),
]
DATA_HELP = "A path, or digits, mnist, fashion-mnist, cifar10 or cifar100."
TEXT_HELP = "Tables and JSON Lines: the column with the texts, or two for pairs."
TargetName = Annotated[
    str | None,
    Option(help="onnxruntime, executorch, openvino, litert, tflite-micro, c, or the timings file of a probe."),
]
TaskName = Annotated[
    str | None, Option(help="classify, embed or match. Default: by the labels or the model's library, or else match.")
]
WithBaselines = Annotated[
    bool, Option("--baselines", help="Also measure a decision tree of the same flash, and gradient boosting.")
]
DataSource = Annotated[str, Option(help=DATA_HELP)]


@dataclass(frozen=True)
class Common:
    seed: Annotated[int, Option(help="Seeds the split, the samples and training.")] = 0
    threads: Annotated[int | None, Option(help="CPU threads. Default: all cores.")] = None
    device: Annotated[str | None, Option(help="cpu, cuda or mps. Default: the best present.")] = None
    json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False
    quiet: Annotated[bool, Option("--quiet", help="No progress bars or notes.")] = False

    def settings(self) -> dict[str, Any]:
        return {"seed": self.seed, "threads": self.threads, "device": self.device}


@dataclass(frozen=True)
class ModelFlags:
    weights: Annotated[Path | None, Option(help="A safetensors file or a PyTorch checkpoint.")] = None
    base: Annotated[str | None, Option(help="file.py:factory, for an artifact of your own class.")] = None
    mean: Annotated[str | None, Option(help="Each channel's mean, for pixels in 0..1.")] = None
    std: Annotated[str | None, Option(help="Each channel's deviation.")] = None
    input_shape: Annotated[str | None, Option(help="As in 3,32,32, 224 for square images, or a text's tokens.")] = None
    normalise: Annotated[bool, Option(help="--no-normalise trains on raw values.")] = True
    pretrained: Annotated[bool, Option(help="Download published weights if none are given.")] = True

    @property
    def files(self) -> list[object]:
        return [self.weights, self.base]

    def open(
        self, name: str, data: "Data | None", seed: int, new_head: bool = False, task: str | None = None
    ) -> "Artifact":
        from prunelab.api.load_model import load_model

        options: dict[str, Any] = asdict(self)
        options |= {"mean": _numbers("--mean", self.mean, float), "std": _numbers("--std", self.std, float)}
        options["input_shape"] = _numbers("--input-shape", self.input_shape, int)
        return load_model(name, data, new_head=new_head, task=task, seed=seed, **options)


@dataclass(frozen=True)
class TableFormatFlags:
    decimal_comma: Annotated[bool, Option("--decimal-comma", help="Tables: 1,5 means one and a half.")] = False
    thousands_comma: Annotated[bool, Option("--thousands-comma", help="Tables: 1,500 means 1500.")] = False
    encoding: Annotated[str | None, Option(help="Tables: any that Python has, such as cp1252. Default: utf-8.")] = None
    no_header: Annotated[
        bool, Option("--no-header", help="Tables: the columns are column1, column2 and so on; the last is the label.")
    ] = False
    columns: Annotated[str | None, Option(help="Tables without a header: the names, as in ttl,port,label.")] = None
    text: Annotated[str | None, Option(help=TEXT_HELP)] = None

    def given(self) -> dict[str, Any]:
        given = {name: value for name, value in asdict(self).items() if value}
        return given | ({"header": False} if given.pop("no_header", False) else {})


@dataclass(frozen=True)
class DataFlags(TableFormatFlags):
    val: Annotated[str | None, Option(help="Separate validation data.")] = None
    test: Annotated[str | None, Option(help="Separate test data.")] = None
    limit: Annotated[int | None, Option(help="Evaluate on a seeded sample of this size.")] = None
    label: Annotated[str | None, Option(help="Tables: the column with the classes. Default: label.")] = None
    drop: Annotated[list[str] | None, Option(help="Columns to leave out; for packets also addresses, ports.")] = None
    use: Annotated[
        list[str] | None, Option(help="Keep a column that is left out by default; or times, addresses, ids, all.")
    ] = None
    categorical: Annotated[list[str] | None, Option(help="Columns of numbers that are categories.")] = None
    group: Annotated[list[str] | None, Option(help="Merge labels, as in 'Flood=*Flood'; 'Normal=' if empty.")] = None
    undersample: Annotated[str | None, Option(help="The most rows for a class: 5800, or 10x the smallest.")] = None
    split: Annotated[str | None, Option(help="distinct keeps identical rows on one side; rows does not.")] = None

    @property
    def files(self) -> list[object]:
        return [self.val, self.test]

    def read(self, source: str, seed: int, *models: str, labels_optional: bool = False) -> "Data":
        from prunelab.api.reading import gather
        from prunelab.data import TableOptions

        given = {name: value for name, value in self.given().items() if name in TableOptions.model_fields}
        options = validated(TableOptions, given | {"seed": seed}, "data option")
        return gather(models, source, self.val, self.test, options, labels_optional)


@dataclass(frozen=True)
class TrainingFlags:
    steps: Annotated[int | None, Option(help="Gradient steps, in all.")] = None
    epochs: Annotated[int | None, Option(help="The same, in passes over the training split.")] = None
    train_limit: Annotated[int | None, Option(help="Train and score on a seeded sample of this size.")] = None
    batch_size: Annotated[int | None, Option(help="Samples in a step.")] = None
    lr: Annotated[float | None, Option(help="The peak learning rate.")] = None
    optimizer: Annotated[str | None, Option(help="sgd, adam, adamw or soap.")] = None
    schedule: Annotated[str | None, Option(help="cosine, onecycle, step or constant.")] = None
    weight_decay: Annotated[float | None, Option(help="The optimiser's weight decay.")] = None
    augment: Annotated[str | None, Option(help="crop,flip, crop, flip or none.")] = None
    keep_best: Annotated[
        bool | None, Option(help="End with the best weights on validation data, as by default, or with the last.")
    ] = None

    def settings(self) -> dict[str, Any]:
        given = asdict(self)
        return {name: given.pop(name) for name in ("steps", "epochs", "train_limit")} | {"training": given}


@dataclass(frozen=True)
class DetectorFlags:
    benign: Annotated[list[str] | None, Option(help="A class that is no attack. Default: benign or normal.")] = None
    false_alarms: Annotated[str | None, Option(help="Set a threshold for this rate, as in 0.1%; or none.")] = None
    unfamiliar: Annotated[str | None, Option(help="Flag unfamiliar rows, and this share of ordinary ones.")] = None
    baselines: WithBaselines = False

    def settings(self) -> dict[str, Any]:
        return asdict(self) | {"benign": self.benign or ()}


@dataclass(frozen=True)
class RobustnessFlags:
    robustness: Annotated[
        list[str] | None,
        Option(help="Also measure shift=PATH, cifar-c=PATH, imagenet-c=PATH, corruptions, fgsm or pgd."),
    ] = None
    epsilon: Annotated[str | None, Option(help="The attacks' reach, as a share of the range. Default: 8/255.")] = None
    pgd_steps: Annotated[int | None, Option(help="Default: 10.")] = None
    severity: Annotated[int | None, Option(help="1 to 5. Default: cifar-c 4, imagenet-c 5, corruptions 3.")] = None
    corruption_limit: Annotated[int | None, Option(help="Images for each corruption. Default: all tested.")] = None

    def settings(self) -> dict[str, Any]:
        given = {name: value for name, value in asdict(self).items() if value is not None}
        if given and not self.robustness:
            raise PrunelabError(f"--{min(given).replace('_', '-')} has no effect without --robustness.")
        return {"robustness": given.pop("robustness", ()), "robustness_options": given}


@dataclass(frozen=True)
class LatencyFlags:
    latency: Annotated[bool | None, Option(help="Measure the time. prune does by default, where it can.")] = None
    latency_batch: Annotated[int | None, Option(help="Default: 1.")] = None
    latency_threads: Annotated[int | None, Option(help="Default: --threads if given, else 1.")] = None
    watts: Annotated[float | None, Option(help="The device's power, for the estimate. Default: 15.")] = None
    grid_intensity: Annotated[float | None, Option(help="Grams of CO2 for a kWh. Default: 480.")] = None

    def settings(self, threads: int | None, unasked: bool | str = False) -> dict[str, Any]:
        given = {name.removeprefix("latency_"): value for name, value in asdict(self).items() if value is not None}
        return {"latency": given.pop("latency", unasked), "latency_options": {"threads": threads or 1} | given}


def assignments(texts: list[str]) -> dict[str, str]:
    """Parse the OPTION=VALUE texts of `--set`."""
    for text in texts:
        if "=" not in text:
            raise PrunelabError(f"--set {text} has no value. Write --set {text}=VALUE.")
    pairs = (text.split("=", 1) for text in texts)
    return {name.strip().lower().replace("-", "_"): value.strip() for name, value in pairs}


def _numbers(flag: str, text: str | None, kind: Callable[[str], Number]) -> list[Number] | None:
    if text is None:
        return None
    try:
        return [kind(part) for part in text.strip("[]() ").lower().replace("x", ",").split(",")]
    except ValueError:
        raise PrunelabError(f"Cannot read {flag} {text}. Give numbers with commas between them.") from None
