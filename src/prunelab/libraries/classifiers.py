"""What the libraries of image and table classifiers share: a model is a name in a local list, and a few sizes."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.libraries.checkpoints import Checkpoint, require_matching
from prunelab.libraries.library import Argument, Library, ModelSpec, OpenedModel, Opening
from prunelab.structure.modules.building import parameters_on_meta
from prunelab.structure.modules.running import WEIGHT_LAYERS, infer
from prunelab.support.errors import PrunelabError, explained, validated

IMAGENET_CLASSES = 1000
OFFLINE = "Give a file with `--weights`, or start from random weights with `--no-pretrained`."


class ClassifierLibrary(Library):
    """A library whose models take their sizes from a checkpoint, or else from the data."""

    @abstractmethod
    def create(self, name: str, arguments: dict[str, Any]) -> nn.Module:
        """Make the model of a name that `check_name` has passed, with random weights."""

    @abstractmethod
    def usual_inputs(self, name: str) -> dict[str, Any]:
        """Return the fields of ArrayPreprocessing that the library gives the model, `shape` among them."""

    @abstractmethod
    def arguments_for(self, name: str, shape: tuple[int, ...], classes: int | None) -> dict[Argument, int]:
        """Return the arguments that size the model for such inputs, and for these or its usual classes."""

    @abstractmethod
    def candidates(self, model: nn.Module, shape: tuple[int, ...], classes: int) -> Iterator[ModelSpec]:
        """Yield the specs that a bare module may have been built from."""

    def refuse_if_misnamed(self, name: str) -> None:
        if f"{name}:" == self.prefix and not Path(name).is_dir():
            self.check_name(name)

    def open(self, name: str, opening: Opening) -> OpenedModel:
        inputs = self.usual_inputs(name)
        shape = opening.shape or inputs["shape"]
        spec = _spec(name, self.arguments_for(name, shape, opening.classes))
        checkpoint = opening.checkpoint
        # A dense first layer grows with the data. Nothing is allocated for a model that is too large, or that the
        # weights do not fit.
        if checkpoint or "in_features" in spec.arguments:
            skeleton = self._skeleton(spec)
        if checkpoint:
            checkpoint = checkpoint.named_like(skeleton)
            sizes = _sizes_in(checkpoint, skeleton, spec.arguments)
            if sizes != spec.arguments:
                spec = _spec(name, sizes)
                skeleton = self._skeleton(spec)
            require_matching(skeleton, checkpoint, name)

        if spec.arguments.get("in_features") == math.prod(shape):
            inputs["shape"] = shape
        elif "in_chans" in spec.arguments:
            inputs["shape"] = (spec.arguments["in_chans"], *inputs["shape"][1:])
        return OpenedModel(self.build(spec), spec, trained=False, preprocessing=inputs).with_weights(checkpoint)

    def build(self, spec: ModelSpec) -> nn.Module:
        self.check_name(spec.name)
        arguments = {str(key): value for key, value in spec.arguments.items()}
        with explained(f"Cannot build {spec.name} with {arguments}"):
            return self.create(spec.name, arguments)

    def recognise(self, model: nn.Module, known: ModelSpec, example: Tensor | None) -> ModelSpec:
        """Take the first candidate that has the model's layers and, given its weights, its logits."""
        if example is None:
            return known
        logits = infer(model, example)
        shapes = _shapes(model)
        for spec in self.candidates(model, tuple(example.shape[1:]), classes=logits.shape[1]):
            with suppress(PrunelabError, RuntimeError, AssertionError):
                with parameters_on_meta():
                    skeleton = self.build(spec)
                if _shapes(skeleton) != shapes or repr(skeleton) != repr(model):
                    continue
                rebuilt = self.build(spec).to(logits.device)
                rebuilt.load_state_dict(model.state_dict())
                if torch.equal(infer(rebuilt, example), logits):
                    return spec
        return ModelSpec.of_own_class(model)

    def _skeleton(self, spec: ModelSpec) -> nn.Module:
        """Build the layers without their values, and draw no random numbers."""
        with torch.random.fork_rng([]), parameters_on_meta():
            return self.build(spec)


class PublishedClassifiers(ClassifierLibrary):
    """A library of classifiers whose trained weights can be downloaded."""

    has_published_weights = True
    needs_gentle_training = True

    @abstractmethod
    def download(self, name: str, classes: int | None) -> tuple[nn.Module, ModelSpec, bool]:
        """Return the model with its published weights, its spec, and whether `classes` made its head a new one."""

    @abstractmethod
    def heads(self, model: nn.Module) -> Iterable[nn.Module | None]:
        """Return the submodules that give the class scores, or what has taken their place."""

    def open(self, name: str, opening: Opening) -> OpenedModel:
        if not opening.wants_published_weights:
            return super().open(name, opening)
        with explained(f"Cannot get the pretrained weights of {name}", OFFLINE):
            model, spec, has_new_head = self.download(name, opening.classes if opening.new_head else None)
            inputs = self.usual_inputs(name) | {"resize": True}
        return OpenedModel(model, spec, trained=True, preprocessing=inputs, has_new_head=has_new_head)

    def has_class_head(self, model: nn.Module) -> bool:
        heads = [head for head in self.heads(model) if head is not None]
        return any(isinstance(layer, WEIGHT_LAYERS) for head in heads for layer in head.modules())


def channels_of(shape: tuple[int, ...]) -> int:
    return shape[0] if len(shape) == 3 else 3


def _spec(name: str, arguments: dict[Argument, int]) -> ModelSpec:
    return validated(ModelSpec, {"name": name, "arguments": arguments}, "model")


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in model.state_dict().items()}


def _sizes_in(checkpoint: Checkpoint, model: nn.Module, arguments: dict[Argument, int]) -> dict[Argument, int]:
    """Read the sizes off the checkpoint's first and last layers, so that a mismatch is reported as the data's."""
    layers = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    sizes = dict(arguments)
    for argument, size in arguments.items():
        layer, axis = (layers[-1], 0) if argument == "num_classes" else (layers[0], 1)
        built = model.get_parameter(f"{layer}.weight")
        stored = checkpoint.tensors.get(f"{layer}.weight")
        if stored is not None and stored.ndim == built.ndim and built.shape[axis] == size:
            sizes[argument] = stored.shape[axis]
    return sizes
