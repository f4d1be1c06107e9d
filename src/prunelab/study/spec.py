"""The keys of a study file."""

from typing import Annotated, Any, Literal, Self, TypeAlias, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from prunelab.artifact.quantization import Precision
from prunelab.data import TableOptions
from prunelab.evaluation.robustness.request import RobustnessOptions
from prunelab.methods.problem import Recovery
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
Metric: TypeAlias = Literal["accuracy", "macro_f1", "detection_rate", "mean_iou", "psnr", "spearman", "fidelity"]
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
    precision: Several[Precision] = ()
    training: TrainingOptions = TrainingOptions()


class BaselineSection(Length):
    """The unpruned model's training. `from_scratch` makes it the control of methods that start untrained."""

    from_scratch: bool = False
    training: TrainingOptions = TrainingOptions()


class SearchSection(Length):
    """A grid search on validation data. `grid` has values for training settings, and for `model`."""

    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(min_length=1)
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1)] | None = None


class Spec(Length):
    title: str | None = None
    description: str = ""
    models: Several[ModelEntry] = Field(min_length=1)
    data: Several[DataEntry] = Field(min_length=1)
    methods: Several[MethodEntry] = Field(min_length=1)
    budgets: Several[Several[str]] = ()
    seeds: tuple[Seed, ...] = Field((0, 1, 2), min_length=1)
    compute: Literal["equal", "published"] = "equal"
    training: TrainingOptions = TrainingOptions()
    recovery: Recovery | None = None
    repair: Several[bool] = Field((False,), min_length=1)
    task: str | None = None
    target: str | None = None
    precision: Several[Precision] = Field(("float32",), min_length=1)
    protect: Several[str] = ()
    baseline: BaselineSection = BaselineSection()
    search: SearchSection | None = None
    limit: Positive | None = None
    train_limit: Positive | None = None
    robustness: Several[str] = ()
    robustness_options: RobustnessOptions = RobustnessOptions()
    latency: bool = False
    latency_options: LatencyOptions = LatencyOptions()
    benign: Several[str] = ()
    false_alarms: str | float | None = None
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
