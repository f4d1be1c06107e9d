"""The libraries, and which of them a name or a module belongs to."""

from pathlib import Path

from torch import nn

from prunelab.libraries.builtin import Builtin
from prunelab.libraries.factory import Factory
from prunelab.libraries.library import Library, ModelSpec
from prunelab.libraries.sentence_transformers import SentenceTransformers
from prunelab.libraries.timm import Timm
from prunelab.libraries.torchvision import Torchvision
from prunelab.libraries.torchvision_detectors import TorchvisionDetectors
from prunelab.libraries.transformers import Transformers
from prunelab.libraries.ultralytics import Ultralytics
from prunelab.structure.modules.outputs import Outputs
from prunelab.support.errors import PrunelabError, unknown
from prunelab.tasks import Classify, Match, Task

# The first that has a name, or made a module, answers for it.
LIBRARIES: dict[str, Library] = {
    "builtin": Builtin(),
    "timm": Timm(),
    "torchvision-detectors": TorchvisionDetectors(),
    "torchvision": Torchvision(),
    "transformers": Transformers(),
    "sentence-transformers": SentenceTransformers(),
    "ultralytics": Ultralytics(),
    "factory": Factory(),
}
EXPORT_ENDINGS = (".onnx", ".pt2", ".pte", ".tflite", ".xml", ".gguf", ".engine")
WEIGHT_ENDINGS = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")


def library_named(name: str) -> Library | None:
    """Return the library whose form the name has. An artifact's folder has none."""
    return next((library for library in LIBRARIES.values() if library.has_name(name)), None)


def find_library(name: str) -> Library:
    """Return the library that has this model, or refuse the name. Nothing is opened."""
    library = library_named(name)
    if library is None:
        _refuse_if_misnamed(name)
        raise _unknown_model(name)
    library.check_name(name)
    return library


def opener_of(name: str) -> Library:
    """Return the library that opens this name. Its files may show that it is another's than its form says."""
    library = find_library(name)
    return next((other for other in LIBRARIES.values() if other.claims(name)), library)


def names_generator(name: str) -> bool:
    """Say whether this is the name of a model that generates. An embedder may be made of one, and does not count."""
    library = library_named(name)
    return library is not None and library.generates(name) and opener_of(name) is library


def require_model_name(name: str) -> None:
    """Refuse a name that is neither a model's nor that of a folder which may be an artifact."""
    if library_named(name) is None and Path(name).expanduser().is_dir():
        _refuse_if_misnamed(name)
    else:
        find_library(name)


def library_of(model: nn.Module) -> Library:
    """Return the library that made the module. Any other module is the user's own."""
    return next((library for library in LIBRARIES.values() if library.made(model)), LIBRARIES["factory"])


def unfiltered(model: nn.Module) -> nn.Module:
    """Return the model as prunelab runs it: a detector without its box filtering, and any other as it is."""
    return library_of(model).unfiltered(model)


def library_of_spec(spec: ModelSpec) -> Library:
    """Return the library that builds a stored architecture. A custom one is the user's own."""
    return (None if spec.custom else library_named(spec.name)) or LIBRARIES["factory"]


def needs_gentle_training(model: nn.Module) -> bool:
    """Return whether the model, or a part of it such as its backbone, comes from a library that asks for that."""
    return any(library_of(module).needs_gentle_training for module in model.modules())


def usual_task(model: nn.Module, outputs: Outputs, classifies: bool = False) -> Task:
    """Return the task that the model's library gives it. `classifies` says that labels or an artifact name classes.

    The outputs' shape can rule a classifier out, and never makes one: a regression has the same.
    """
    library = library_of(model)
    stated = library.task(model)
    if stated is not None:
        return stated
    first, *others = outputs.values()
    if others or first.ndim != 2 or first.shape[1] <= 1:
        return Match()
    return Classify() if classifies or "logits" in outputs or library.has_class_head(model) else Match()


def _refuse_if_misnamed(name: str) -> None:
    for library in LIBRARIES.values():
        library.refuse_if_misnamed(name)


def _unknown_model(name: str) -> PrunelabError:
    ending = Path(name).suffix.lower()
    if ending in EXPORT_ENDINGS:
        return PrunelabError(f"{name} is an exported file. Give the PyTorch model or the artifact that it came from.")
    if ending in WEIGHT_ENDINGS:
        yolo = f" For a YOLO that you trust, write ultralytics:{name}, which runs its code." * (ending == ".pt")
        return PrunelabError(f"{name} holds only weights. Name their model, and give the file with `--weights`.{yolo}")
    if ending == ".py":
        hint = f"Name the function that builds the model, as in {name}:factory."
    else:
        hints = (library.hint(name) for library in LIBRARIES.values())
        hint = next(filter(None, hints), "")
    forms = [form for library in LIBRARIES.values() for form in library.forms]
    message = f"{unknown('model', name, forms)} There is no artifact folder of that name either. {hint}"
    return PrunelabError(message.strip())
