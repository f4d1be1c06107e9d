"""What prunelab asks of a library that models come from, and how an artifact names one of its models."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

import torch
from pydantic import BaseModel, Field, SerializerFunctionWrapHandler, field_validator, model_serializer
from torch import Tensor, nn

from prunelab.data import Batch, Preprocessing
from prunelab.data.tokenising import TextPreprocessing
from prunelab.libraries.checkpoints import Checkpoint, fill
from prunelab.structure.edits.kinds import Edit
from prunelab.structure.modules.outputs import Outputs
from prunelab.structure.modules.running import all_close, outputs_of
from prunelab.support.errors import PrunelabError
from prunelab.tasks import Task

Argument: TypeAlias = Literal["num_classes", "in_chans", "in_features", "img_size", "aux_logits", "transform_input"]
# The settings of a tokeniser or an image processor, by the name of their file.
ProcessorFiles: TypeAlias = dict[Any, dict[str, Any]]
# By tensor and axis, the positions that go with each step by which one width is lowered.
Width: TypeAlias = dict[tuple[str, int], int]

# These also size buffers, which are allocated before the weights' shapes are compared.
LARGEST_ARGUMENTS: dict[Argument, int] = {"num_classes": 2**20, "in_chans": 2**16, "img_size": 2048}
# An artifact keeps its tokeniser and processor under the names by which `transformers` finds them too.
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
PREPROCESSOR_CONFIG = "preprocessor_config.json"
GENERATION_CONFIG = "generation_config.json"


class ModelSpec(BaseModel, frozen=True, extra="forbid"):
    """An architecture as an artifact stores it: a name that one library has, and its sizes or its configuration."""

    name: str
    arguments: dict[Argument, Annotated[int, Field(ge=0, le=2**27)]] = {}
    custom: bool = False  # the name is only a label for the user's own class
    config: dict[str, Any] | None = None  # in the library's own form
    processors: dict[
        Literal["tokenizer_config.json", "preprocessor_config.json", "generation_config.json"], dict[str, Any]
    ] = {}

    @model_serializer(mode="wrap")
    def _without_newer_defaults(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in handler(self).items() if value or key not in ("config", "processors")}

    @field_validator("arguments")
    @classmethod
    def _within_limits(cls, arguments: dict[Argument, int]) -> dict[Argument, int]:
        for name, largest in LARGEST_ARGUMENTS.items():
            if arguments.get(name, 0) > largest:
                raise ValueError(f"the limit for {name} is {largest:,}")
        return arguments

    @classmethod
    def of_own_class(cls, model: nn.Module) -> "ModelSpec":
        return cls(name=type(model).__name__, custom=True)


@dataclass(frozen=True)
class Opening:
    """What the user and the data ask of a model that is opened by its name."""

    checkpoint: Checkpoint | None = None
    # One input's shape and the number of classes. They size a model that has no weights.
    shape: tuple[int, ...] | None = None
    classes: int | None = None
    pretrained: bool = True
    # Published weights for other classes get a fresh classifier.
    new_head: bool = False
    task: Task | None = None

    @property
    def wants_published_weights(self) -> bool:
        return self.pretrained and self.checkpoint is None


@dataclass(frozen=True)
class OpenedModel:
    """A model with its weights, and what they or their library say about its inputs and classes."""

    model: nn.Module
    spec: ModelSpec
    trained: bool
    preprocessing: dict[str, Any] = field(default_factory=dict)  # fields of ArrayPreprocessing
    has_new_head: bool = False
    tokeniser: TextPreprocessing | None = None
    classes: tuple[str, ...] | None = None
    # For `save`, those that were made since the model was opened.
    edits: tuple[Edit, ...] = ()

    def with_weights(self, checkpoint: Checkpoint | None) -> "OpenedModel":
        """Load the checkpoint, if there is one. The normalisation that it states replaces the library's."""
        if checkpoint is None:
            return self
        fill(self.model, checkpoint, self.spec.name)
        return replace(self, trained=True, preprocessing=self.preprocessing | checkpoint.preprocessing)


class Library(ABC):
    """A source of models. A new one needs `prefix`, `open`, `build` and `made`; the other answers have defaults.

    The library's own package is imported only inside the methods that open or build a model.
    """

    # Its models' names begin with this, such as "timm:".
    prefix: ClassVar[str]
    # A name brings trained weights, unless `--no-pretrained` says otherwise.
    has_published_weights: ClassVar[bool] = False
    # Opening a name runs code from a file, which may load weights too. A study needs `--trust-code` for it.
    runs_code: ClassVar[bool] = False
    # Its weights need the gentle training defaults of `training/settings.py`, even as a part of another model.
    needs_gentle_training: ClassVar[bool] = False
    # A table that is given to one of its models holds texts.
    reads_texts: ClassVar[bool] = False
    # Its models are normalised for colour, so grey image files are decoded as colour.
    reads_colour: ClassVar[bool] = False
    # Its models take arrays other than images as they are, with no scaling.
    reads_raw_arrays: ClassVar[bool] = False
    # Each of its models that gives one vector is a classifier.
    only_classifiers: ClassVar[bool] = True
    # Its classifiers come with classes in an order of their own, which the data's names have to be matched to.
    lists_classes: ClassVar[bool] = False
    # Its classifiers' exports keep its names for the input and the output, in the place of `input` and `scores`.
    names_ports: ClassVar[bool] = False
    # What `export` calls the folder that `save` writes. A library with one also has `stock` and `stock_widths`.
    format: ClassVar[str | None] = None
    # Set if `save` writes one file, with this ending.
    ending: ClassVar[str | None] = None
    # Its format holds any cut, so `--stock` holds none back.
    loads_any_cut: ClassVar[bool] = False

    # Names

    @property
    def forms(self) -> list[str]:
        """Its names, as the message for an unknown model lists them."""
        return [f"{self.prefix}NAME"]

    def has_name(self, name: str) -> bool:
        """Return whether the name has this library's form. `check_name` says whether the model exists."""
        return name.startswith(self.prefix)

    def claims(self, name: str) -> bool:
        """Return whether a model with another library's form of name is one of this one's. It may read its files."""
        return False

    def check_name(self, name: str) -> None:
        """Refuse a name of its form that names no model, if that shows without opening anything."""
        return

    def refuse_if_misnamed(self, name: str) -> None:
        """Refuse a name or folder that no library has, if it is clearly meant for this one."""
        return

    def hint(self, name: str) -> str:
        """Return how to write an unknown name that may be meant for this library, or else an empty string."""
        return ""

    def around_path(self, name: str) -> tuple[str, str, str] | None:
        """Split a name that may hold a file or folder into what comes before that path, the path, and the rest."""
        return None

    # Opening and building

    @abstractmethod
    def open(self, name: str, opening: Opening) -> OpenedModel:
        """Return the named model with its weights, and the spec from which `build` makes it again."""

    @abstractmethod
    def build(self, spec: ModelSpec) -> nn.Module:
        """Build a stored architecture with random weights. The spec is untrusted: download nothing, and run no file."""

    @abstractmethod
    def made(self, model: nn.Module) -> bool:
        """Return whether the module is one of this library's. The methods below are asked only about those."""

    def takes_apart(self, model: nn.Module) -> bool:
        """Return whether this object holds its preprocessing too, and so has to go through `open_object`."""
        return False

    def open_object(self, model: nn.Module, shape: Sequence[int] | None) -> OpenedModel:
        """Return a copy of such an object as `open` returns a named one. `shape` is an input's, if they are tensors."""
        raise NotImplementedError

    def confirmed(self, spec: ModelSpec, model: nn.Module, example: Tensor) -> ModelSpec:
        """Return the spec if what it builds gives the model's outputs from its weights, and else a custom one."""
        with suppress(PrunelabError, RuntimeError), torch.random.fork_rng([]):
            rebuilt = self.build(spec).to(example)
            rebuilt.load_state_dict(model.state_dict())
            if all_close(*(outputs_of(self.unfiltered(each), example) for each in (rebuilt, model))):
                return spec
        return ModelSpec.of_own_class(model)

    def recognise(self, model: nn.Module, known: ModelSpec, example: Tensor | None) -> ModelSpec:
        """Return a spec that builds a bare module again, so that its artifact opens without `base=`; else a custom one.

        `known` is the custom spec that it has so far. `example` is a batch if it is a classifier of one tensor.
        """
        return known if example is None else ModelSpec.of_own_class(model)

    # Inputs

    def is_trained(self, name: str, opened: OpenedModel, opening: Opening, seed: int) -> bool:
        """Return whether the weights expect one scaling of the inputs. Random ones can learn any."""
        return opened.trained

    def wrap_processor(self, processor: Any, model: nn.Module) -> tuple[Preprocessing, ProcessorFiles] | None:
        """Wrap a tokeniser or image processor of this library's for any model. Return None for other objects."""
        return None

    def ignored_inputs(self, model: nn.Module, batch: Batch) -> list[str]:
        """Return the batch's keywords that the model would accept and not use."""
        return []

    def usual_texts(self, model: nn.Module) -> list[str]:
        """Return texts that the library itself adds to a model's inputs, such as prompts."""
        return []

    def set_input_size(self, model: nn.Module, shape: Sequence[int]) -> None:
        """Have a model that resizes its own inputs bring them to the shape at which it was measured."""
        return

    # Outputs

    def unfiltered(self, model: nn.Module) -> nn.Module:
        """Return a detector as an `Unfiltered` copy that shares its tensors, and any other model as it is."""
        return model

    def metadata(self, model: nn.Module, shape: Sequence[int]) -> dict[str, str]:
        """Return the entries that the library itself reads in an exported file."""
        return {}

    def completed(self, model: nn.Module, outputs: dict[str, Tensor], mask: Tensor | None) -> dict[str, Tensor]:
        """Return the model's outputs from those of a file, which the library's own export may have ended sooner."""
        return outputs

    def task(self, model: nn.Module) -> Task | None:
        """Return the model's task, if the library says what it is."""
        return None

    def has_class_head(self, model: nn.Module) -> bool:
        """Return whether a model with no stated task is a classifier whose head is still on."""
        return False

    def has_softmax(self, model: nn.Module) -> bool:
        """Return False for a head that is set up for regression or for several labels at once."""
        return True

    def class_names(self, model: nn.Module) -> tuple[str, ...] | None:
        return None

    def returns_loss(self, model: nn.Module, outputs: Outputs) -> bool:
        """Return whether the model was given its targets, and so computed its own loss."""
        return False

    def require_found(self, name: str) -> None:
        """Refuse a name that has no model behind it, where only its files can show that."""
        return

    def generates(self, model: nn.Module | str) -> bool:
        """Return whether this module, or the model of this name, writes text a token at a time."""
        return False

    # Cutting

    def fragile_parts(self, model: nn.Module) -> list[str]:
        """Name the modules that lose far more by a cut, or by a repair, than `auto` would estimate."""
        return []

    # Going back

    def stock(self, model: nn.Module) -> nn.Module:
        """Return a cut model as the library builds it, with the same tensors. Refuse shapes that it cannot express."""
        raise PrunelabError("Its library cannot load a model of other sizes.")

    def stock_widths(self, model: nn.Module) -> list[Width]:
        """Return the widths that may be lowered for `stock`. All the axes of one must lose as many steps."""
        return []

    def save(self, opened: OpenedModel, folder: Path) -> str:
        """Write a `stock` model with its preprocessing into an empty folder, and return the name that opens it."""
        raise NotImplementedError
