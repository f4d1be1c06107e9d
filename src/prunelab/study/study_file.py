"""The keys of a study, and reading them from a recipe's name, a TOML file or a mapping."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from prunelab.artifact.quantization import NumberFormat
from prunelab.data import TableOptions
from prunelab.evaluation.robustness.options import RobustnessOptions
from prunelab.methods.problem import Recovery
from prunelab.study.objects import Objects
from prunelab.support.errors import PrunelabError, explained, unknown
from prunelab.targets.timing import LatencyOptions
from prunelab.training import TrainingOptions

Item = TypeVar("Item")
# One value stands for a list of one.
Several: TypeAlias = Annotated[
    tuple[Item, ...], BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
]
Count: TypeAlias = Annotated[int, Field(ge=0, strict=True)]
Positive: TypeAlias = Annotated[int, Field(ge=1, strict=True)]
Seed: TypeAlias = Annotated[int, Field(ge=0, lt=2**32, strict=True)]
# A model that lacks the study's metric is compared by the first of these that it has.
Metric: TypeAlias = Literal[
    "accuracy",
    "macro_f1",
    "detection_rate",
    "mean_iou",
    "psnr",
    "spearman",
    "exact_match",
    "token_accuracy",
    "map",
    "fidelity",
]
BY_CLASS = ("accuracy", "macro_f1", "detection_rate")
IntervalKind: TypeAlias = Literal["t", "normal"]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Length(Section):
    """The length of a training, in steps or in epochs."""

    steps: Count | None = None
    epochs: Count | None = None

    @model_validator(mode="after")
    def _one_unit(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("give steps or epochs, not both")
        return self

    def length(self) -> dict[str, int]:
        return self.model_dump(include={"steps", "epochs"}, exclude_none=True)


class Entry(Section):
    """An item of `models`, `data` or `methods`. A bare string is its `name`, and `label` is its name in a report."""

    name: str
    label: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class ModelEntry(Entry):
    """A model. `data` has the labels of the data sets that it goes with; by default, all."""

    weights: str | None = None
    base: str | None = None
    mean: Several[float] | None = None
    std: Several[float] | None = None
    input_shape: Several[Positive] | None = None
    normalise: bool = True
    pretrained: bool = True
    task: str | None = None
    data: Several[str] = ()
    budgets: Several[Several[str]] | None = None


class DataEntry(Entry):
    val: str | None = None
    test: str | None = None
    options: TableOptions = TableOptions()
    robustness: Several[str] = ()


class MethodEntry(Entry, Length):
    """A method. It runs with each combination of the values in `grid`, `repair` and `precision`."""

    options: dict[str, Any] = {}
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    budgets: Several[Several[str]] | None = None
    recovery: Recovery | None = None
    repair: Several[bool] = ()
    precision: Several[NumberFormat] = ()
    training: TrainingOptions = TrainingOptions()


class BaselineSection(Length):
    """The unpruned model's training. `from_scratch` makes it the control of methods that start untrained."""

    from_scratch: bool = False
    training: TrainingOptions = TrainingOptions()


class SearchSection(Length):
    """A grid search on validation data. `grid` has values for training settings, and for `model`."""

    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(min_length=1)
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1)] | None = None


class PassedOn(Section):
    """The keys that a cell hands to `prune` or `train` as they are. `api/keywords.py` says what each means."""

    limit: Positive | None = None
    train_limit: Positive | None = None
    benign: Several[str] = ()
    false_alarms: str | float | None = None
    protect: Several[str] = ()
    recovery: Recovery | None = None


class Spec(Length, PassedOn):
    title: str | None = None
    description: str = ""
    models: Several[ModelEntry] = Field(min_length=1)
    data: Several[DataEntry] = Field(min_length=1)
    methods: Several[MethodEntry] = Field(min_length=1)
    budgets: Several[Several[str]] = ()
    seeds: tuple[Seed, ...] = Field((0, 1, 2), min_length=1)
    compute: Literal["equal", "published"] = "equal"
    training: TrainingOptions = TrainingOptions()
    repair: Several[bool] = Field((False,), min_length=1)
    task: str | None = None
    target: str | None = None
    precision: Several[NumberFormat] = Field((NumberFormat.FLOAT32,), min_length=1)
    baseline: BaselineSection = BaselineSection()
    search: SearchSection | None = None
    robustness: Several[str] = ()
    robustness_options: RobustnessOptions = RobustnessOptions()
    latency: bool = False
    latency_options: LatencyOptions = LatencyOptions()
    baselines: bool = False
    metric: Metric = "accuracy"
    interval: IntervalKind = "t"
    tolerance: float = Field(1.0, ge=0)

    @field_validator("seeds", mode="before")
    @classmethod
    def _listed_once(cls, value: Any) -> Any:
        if not isinstance(value, list | tuple):
            raise ValueError("list them, as in [0, 1, 2]")
        if len(set(map(repr, value))) < len(value):
            raise ValueError("a seed is listed twice, and would count twice in the intervals")
        return value


RECIPES = Path(__file__).with_name("recipes")
MOST_BYTES = 2**20
# Finding a line takes a parse for each line before it.
MOST_LINES_SEARCHED = 1000

# The keys and indices that lead to a value, as in ("methods", 0, "name").
Place: TypeAlias = Sequence[str | int]
StudyLike: TypeAlias = str | PathLike[str] | Mapping[str, Any]


def recipe_names() -> list[str]:
    return sorted(file.stem for file in RECIPES.glob("*.toml"))


@dataclass(frozen=True)
class StudyFile:
    """A study as it was written. Relative paths start from `folder`, which a recipe does not have."""

    name: str
    content: Mapping[str, Any]
    text: str = ""
    folder: Path | None = None
    objects: Objects = field(default_factory=Objects)

    @classmethod
    def open(cls, study: StudyLike) -> "StudyFile":
        if isinstance(study, Mapping):
            objects = Objects()
            return cls("study", objects.taken_from(study), folder=Path(), objects=objects)
        path = Path(study).expanduser()
        folder: Path | None = path.parent
        if not path.is_file():
            if path.suffix or len(path.parts) > 1:
                raise PrunelabError(f"There is no study file {path}.")
            if path.name.lower() not in recipe_names():
                raise unknown("recipe", path.name, recipe_names())
            path, folder = RECIPES / f"{path.name.lower()}.toml", None
        if path.stat().st_size > MOST_BYTES:
            raise PrunelabError(f"{path} is larger than {MOST_BYTES:,} bytes, so it is not a study file.")
        with explained(f"Cannot read {path}", "A study is a TOML file in UTF-8."):
            text = path.read_text(encoding="utf-8-sig")
            return cls(str(study), tomllib.loads(text), text, folder)

    @property
    def profiles(self) -> dict[str, Mapping[str, Any]]:
        profiles = self.content.get("profiles", {})
        if not isinstance(profiles, dict) or not all(isinstance(each, dict) for each in profiles.values()):
            raise PrunelabError(f"{self.describe(['profiles'], None)}: Write each profile as a table, [profiles.NAME].")
        return profiles

    def profile(self, name: str | None) -> str | None:
        """Check a profile's name and return it. The first in the file is the default."""
        if name is not None and name not in self.profiles:
            raise PrunelabError(f"{self.name}: {unknown('profile', name, self.profiles)}")
        return name or next(iter(self.profiles), None)

    def spec(self, profile: str | None) -> Spec:
        """Validate the study, with the profile's keys in the place of the file's own."""
        own = self.profiles[profile] if profile else {}
        replaced = {"profiles"} | ({"steps", "epochs"} if {"steps", "epochs"} & own.keys() else set())
        try:
            return Spec.model_validate({key: self.content[key] for key in self.content.keys() - replaced} | dict(own))
        except ValidationError as error:
            # A misspelt key also leaves one missing, and says more.
            problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
            raise PrunelabError(f"{self.describe(problem['loc'], profile)}: {_in_words(problem)}") from None

    @contextmanager
    def at(self, profile: str | None, *place: str | int) -> Iterator[None]:
        """Put the place in the file before the message of any `PrunelabError` that is raised within this."""
        try:
            yield
        except PrunelabError as error:
            raise PrunelabError(f"{self.describe(place, profile)}: {error}") from error

    def describe(self, place: Place, profile: str | None) -> str:
        if profile and place and place[0] in self.profiles[profile]:
            place = ("profiles", profile, *place)
        written, value = _follow(self.content, place)
        if not written:
            return self.name
        keys = "".join(f"[{key + 1}]" if isinstance(key, int) else f".{key}" for key in written).removeprefix(".")
        line = self._line(written, value)
        return f"{self.name}, line {line} ({keys})" if line else f"{self.name} ({keys})"

    def _line(self, place: Place, value: Any) -> int | None:
        """Find a place's line. tomllib keeps no positions, so this parses ever longer starts of the file."""
        lines, before = self.text.split("\n")[:MOST_LINES_SEARCHED], 0
        clue = value if isinstance(place[-1], int) and isinstance(value, str) else str(place[-1])
        for end in range(1, len(lines) + 1):
            with suppress(tomllib.TOMLDecodeError):
                if _follow(tomllib.loads("\n".join(lines[:end])), place)[0] == place:
                    return next((n + 1 for n in range(before, end) if clue in lines[n]), before + 1)
                before = end
        return None


def _follow(content: Any, place: Place) -> tuple[Place, Any]:
    """Return as much of a place as is written, and the value there. Shorthands leave out indices and keys."""
    written: list[str | int] = []
    for key in place:
        if key in (content if isinstance(content, Mapping) else range(len(content))):
            written.append(key)
            content = content[key]
        if not isinstance(content, Mapping | list):
            break
    return written, content


def _in_words(problem: Any) -> str:
    place = problem["loc"]
    if problem["type"] == "missing":
        return f"The key {place[-1]} is missing."
    if problem["type"] == "extra_forbidden":
        valid = list(_section(place[:-1]).model_fields) + ["profiles"] * (len(place) == 1)
        if place[-1] in TrainingOptions.model_fields and "training" in valid:
            return f"{place[-1]} belongs in the table training."
        return str(unknown("key", place[-1], valid))
    if problem["type"] == "literal_error" and isinstance(problem["input"], str):
        return str(unknown("value", problem["input"], problem["ctx"]["expected"].split("'")[1::2]))
    reason = problem["msg"].removeprefix("Value error, ")
    return f"{reason[0].upper()}{reason[1:]}."


def _section(place: Place) -> type[BaseModel]:
    def within(annotation: Any) -> Iterator[type[BaseModel]]:
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            yield annotation
        for argument in get_args(annotation):
            yield from within(argument)

    section: type[BaseModel] = Spec
    for key in place:
        if isinstance(key, str):
            section = next(within(section.model_fields[key].annotation))
    return section
