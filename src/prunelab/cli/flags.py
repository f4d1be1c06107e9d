"""The flags that several commands take, other than those that are made from `api/keywords.py`."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Argument, Option

from prunelab.api.keywords import DATA, MODEL, RUNNING, TABLES, PruneKeywords, declarations
from prunelab.support.errors import PrunelabError, validated

if TYPE_CHECKING:
    from prunelab.artifact import Artifact
    from prunelab.data import Data

Number = TypeVar("Number", int, float)


def declared(keyword: str, *names: str, **settings: Any) -> Any:
    """Return a flag with the help that its keyword has in Python."""
    return Option(*names, help=declarations(PruneKeywords)[keyword].help, **settings)


Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="An artifact folder, resnet20 to resnet110, mlp:256,128, ids-small, ids-big, "
        "timm:NAME, torchvision:NAME, hf:NAME, hf:FOLDER, ultralytics:FILE.pt or file.py:factory.",
    ),
]
DATA_HELP = "A path, or digits, mnist, fashion-mnist, cifar10 or cifar100."
TEXT_HELP = "Tables and JSON Lines: the column with the texts, or two for pairs."
TaskName = Annotated[str | None, declared("task", metavar="NAME", rich_help_panel=MODEL)]
DataSource = Annotated[str, Option(help=DATA_HELP, metavar="DATA")]


@dataclass(frozen=True)
class Common:
    heading = RUNNING

    seed: Annotated[int, declared("seed")] = 0
    threads: Annotated[int | None, declared("threads")] = None
    device: Annotated[str | None, declared("device", metavar="NAME")] = None
    json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False
    quiet: Annotated[bool, declared("quiet", "--quiet")] = False

    def settings(self) -> dict[str, Any]:
        return {"seed": self.seed, "threads": self.threads, "device": self.device}


@dataclass(frozen=True)
class ModelFlags:
    heading = MODEL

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
    heading = TABLES

    decimal_comma: Annotated[bool, Option("--decimal-comma", help="1,5 means one and a half.")] = False
    thousands_comma: Annotated[bool, Option("--thousands-comma", help="1,500 means 1500.")] = False
    encoding: Annotated[str | None, Option(help="Any that Python has, such as cp1252. Default: utf-8.")] = None
    no_header: Annotated[
        bool, Option("--no-header", help="The columns are column1, column2 and so on; the last is the label.")
    ] = False
    columns: Annotated[str | None, Option(help="Tables without a header: the names, as in ttl,port,label.")] = None
    text: Annotated[str | None, Option(help=TEXT_HELP)] = None

    def given(self) -> dict[str, Any]:
        given = {name: value for name, value in asdict(self).items() if value}
        return given | ({"header": False} if given.pop("no_header", False) else {})


@dataclass(frozen=True)
class DataFlags(TableFormatFlags):
    val: Annotated[str | None, declared("val", metavar="DATA", rich_help_panel=DATA)] = None
    test: Annotated[str | None, declared("test", metavar="DATA", rich_help_panel=DATA)] = None
    limit: Annotated[int | None, declared("limit", rich_help_panel=DATA)] = None
    label: Annotated[str | None, Option(help="The column with the classes. Default: label.")] = None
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

    def read(
        self, source: str, seed: int, *models: str, labels_optional: bool = False, task: str | None = None
    ) -> "Data":
        from prunelab.api.reading import gather
        from prunelab.data import TableOptions

        given = {name: value for name, value in self.given().items() if name in TableOptions.model_fields}
        options = validated(TableOptions, given | {"seed": seed}, "data option")
        return gather(models, source, self.val, self.test, options, labels_optional, task=task)


def _numbers(flag: str, text: str | None, kind: Callable[[str], Number]) -> list[Number] | None:
    if text is None:
        return None
    try:
        return [kind(part) for part in text.strip("[]() ").lower().replace("x", ",").split(",")]
    except ValueError:
        raise PrunelabError(f"Cannot read {flag} {text}. Give numbers with commas between them.") from None
