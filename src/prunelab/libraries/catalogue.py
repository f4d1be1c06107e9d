"""Model names. `build` takes only names in a local registry; a factory runs only where the user names it."""

import re
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, SerializerFunctionWrapHandler, field_validator, model_serializer
from torch import nn

from prunelab.libraries import huggingface
from prunelab.libraries.builtin import DEPTHS, WIDTHS, CifarResNet, intrusion_detector, mlp
from prunelab.support.errors import PrunelabError, explained, unknown

RESNETS = {f"resnet{depth}": depth for depth in DEPTHS}
MLP = re.compile(r"mlp:[1-9]\d{0,6}(,[1-9]\d{0,6}){0,999}")
# A name on the hub has a publisher or a hyphen, as a rule.
HUB_NAME = re.compile(r"\w[\w.-]*[/-][\w.-]+")
EXPORT_ENDINGS = (".onnx", ".pt2", ".pte", ".tflite", ".xml", ".gguf", ".engine")
WEIGHT_ENDINGS = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")

Argument = Literal["num_classes", "in_chans", "in_features", "img_size", "aux_logits", "transform_input"]
# These also size buffers, which are allocated before the weights' shapes are compared.
MOST: dict[Argument, int] = {"num_classes": 2**20, "in_chans": 2**16, "img_size": 2048}


class ModelSpec(BaseModel, frozen=True, extra="forbid"):
    """An architecture as an artifact stores it: a registered name, or `hf:CLASS`, and its arguments."""

    name: str
    arguments: dict[Argument, Annotated[int, Field(ge=0, le=2**27)]] = {}
    custom: bool = False  # the name is only a label for the user's own class
    config: dict[str, Any] | None = None  # a Hugging Face model's; `processors` has its tokeniser's or processor's
    processors: dict[Literal["tokenizer_config.json", "preprocessor_config.json"], dict[str, Any]] = {}

    @model_serializer(mode="wrap")
    def _without_newer_defaults(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in handler(self).items() if value or key not in ("config", "processors")}

    @field_validator("arguments")
    @classmethod
    def _within_limits(cls, arguments: dict[Argument, int]) -> dict[Argument, int]:
        for name, most in MOST.items():
            if arguments.get(name, 0) > most:
                raise ValueError(f"the limit for {name} is {most:,}")
        return arguments


def has_published_weights(name: str) -> bool:
    return name.lower().startswith(("timm:", "torchvision:", huggingface.PREFIX))


def is_factory(name: str) -> bool:
    return name.rpartition(":")[0].lower().endswith(".py")


def is_registered(name: str) -> bool:
    return name in RESNETS or name in WIDTHS or name.startswith(("mlp:", "timm:", "torchvision:"))


def registered(name: str) -> str:
    """Return the name if it is in a local registry, or refuse it. timm would also follow `hf-hub:` names and paths."""
    library, _, rest = name.partition(":")
    if library == "timm":
        import timm

        architecture, dot, _ = rest.partition(".")
        if architecture not in timm.list_models():
            raise unknown("timm model", architecture, timm.list_models())
        if dot and rest not in timm.list_pretrained():
            raise unknown("timm weights", rest, timm.list_pretrained(f"{architecture}.*"))
    elif library == "torchvision":
        from torchvision import models

        if rest not in models.list_models(models):
            raise unknown("torchvision classifier", rest, models.list_models(models))
    elif library == "mlp":
        if not MLP.fullmatch(name):
            raise PrunelabError(f"{name!r} does not give the hidden widths. Write mlp:300 or mlp:256,128.")
    elif not is_registered(name):
        raise _unknown_model(name)
    return name


def require_model_name(name: str) -> None:
    """Refuse a name that is neither a folder's nor a model's, without opening anything."""
    folder = Path(name).expanduser()
    if (folder / "config.json").is_file() and not is_registered(name):
        raise PrunelabError(f"{name} is a Hugging Face model's folder, not an artifact. Write hf:{name}.")
    if not (name.startswith(huggingface.PREFIX) or is_factory(name) or folder.is_dir()):
        registered(name)


def _unknown_model(name: str) -> PrunelabError:
    import timm

    ending = Path(name).suffix.lower()
    if ending in EXPORT_ENDINGS:
        return PrunelabError(f"{name} is an exported file. Give the PyTorch model or the artifact that it came from.")
    if ending in WEIGHT_ENDINGS:
        return PrunelabError(f"{name} holds only weights. Name their model, and give the file with `--weights`.")
    forms = [*RESNETS, *WIDTHS, "mlp:WIDTHS", "timm:NAME", "torchvision:NAME", "hf:NAME", "file.py:factory"]
    if ending == ".py":
        hint = f"Name the function that builds the model, as in {name}:factory."
    elif name.partition(".")[0] in timm.list_models():
        hint = f"For timm's model, write timm:{name}."
    elif HUB_NAME.fullmatch(name):
        hint = f"For a Hugging Face model, write hf:{name}."
    else:
        hint = ""
    message = f"{unknown('model', name, forms)} There is no artifact folder of that name either. {hint}"
    return PrunelabError(message.strip())


def build(spec: ModelSpec) -> nn.Module:
    """Build the architecture with random weights. Nothing is downloaded."""
    if spec.config is not None:
        return huggingface.rebuild(spec.name, spec.config)
    library, _, rest = registered(spec.name).partition(":")
    arguments = {str(key): value for key, value in spec.arguments.items()}
    model: nn.Module
    with explained(f"Cannot build {spec.name} with {arguments}"):
        if library == "timm":
            import timm

            model = timm.create_model(rest, pretrained=False, **arguments)  # type: ignore[arg-type]
        elif library == "torchvision":
            from torchvision import models

            model = models.get_model(rest, weights=None, **arguments)
        elif library == "mlp":
            model = mlp(widths=[int(width) for width in rest.split(",")], **arguments)
        elif library in WIDTHS:
            model = intrusion_detector(WIDTHS[library], **arguments)
        else:
            model = CifarResNet(RESNETS[spec.name], **arguments)
    return model


def from_factory(name: str) -> nn.Module:
    """Run `file.py` and call its `factory` without arguments."""
    file, _, function = name.rpartition(":")
    path = Path(file).expanduser().resolve()
    spec = spec_from_file_location(f"_prunelab_factory_{path.stem}", path)
    if not is_factory(name) or not path.is_file() or spec is None or spec.loader is None:
        raise PrunelabError(f"{name!r} does not name a function in an existing file. Write file.py:factory.")
    module = sys.modules[spec.name] = module_from_spec(spec)
    # The file may import its neighbours, as it could if it were run as a script.
    sys.path.insert(0, str(path.parent))
    try:
        with explained(f"{name} failed"):
            spec.loader.exec_module(module)
            if not hasattr(module, function):
                raise unknown(f"factory in {file}:", function, (n for n in vars(module) if n[0] != "_"))
            model = getattr(module, function)()
    finally:
        sys.path.remove(str(path.parent))
    if not isinstance(model, nn.Module):
        raise PrunelabError(f"{name} returned a {type(model).__name__}. It must return an nn.Module.")
    return model


def huggingface_spec(model: nn.Module) -> ModelSpec:
    return ModelSpec(name=huggingface.PREFIX + type(model).__name__, config=huggingface.storable_config(model.config))
