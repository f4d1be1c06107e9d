"""Ultralytics' YOLO detectors: `ultralytics:FILE.pt`, or a `YOLO` object. The package is the user's own.

An artifact stores the model's YAML. Ultralytics would run some of its entries as code, so `Architecture` admits only
those that name layers and sizes.
"""

import copy
import os
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Literal, TypeAlias
from unittest import mock

import numpy as np
import torch
from PIL import Image
from pydantic import BaseModel, Field, FiniteFloat, StrictBool, ValidationError, field_validator
from torch import Tensor, nn

from prunelab.libraries.library import Library, ModelSpec, OpenedModel, Opening
from prunelab.libraries.yolo_head import UnfilteredHead, UnfilteredYolo
from prunelab.structure.edits.kinds import Edit
from prunelab.structure.modules.running import close, evaluating, outputs_of
from prunelab.structure.modules.tensors import sharing_copy
from prunelab.structure.modules.unfiltered import put_before, restore_classes
from prunelab.support.errors import PrunelabError, explained, first_line, validated
from prunelab.tasks import Detect, Task

# Without these it looks for a network as it is imported, and later sends usage data and installs packages.
NO_CALLING_OUT = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false"}
USUAL_SIDE, GREY = 640, 114 / 255
HEADS = ("Detect", "v10Detect")
# Ultralytics' `train` builds a model afresh from its YAML. A cut one gets this in the place of a first layer's name,
# which that build then stops at and prints.
NO_REBUILDING = (
    "This model was cut, and train would build it again at its full size. Give it a trainer that keeps the model: "
    "trainer=KeepCut, where class KeepCut(DetectionTrainer) has get_model(self, cfg, weights, **_): return weights"
)

Size: TypeAlias = Annotated[int, Field(ge=-1000, le=2**14, strict=True)]
Factor: TypeAlias = Annotated[FiniteFloat, Field(ge=0, le=8)]
Argument: TypeAlias = StrictBool | Size | Factor | Literal["nc", "None", "nearest", "bilinear"] | list[Size] | None
# Where its input comes from, its repeats, its class and its arguments.
Layer: TypeAlias = tuple[Size | list[Size], Annotated[int, Field(ge=1, le=32)], str, list[Argument]]
Layers: TypeAlias = Annotated[list[Layer], Field(max_length=200)]


class Architecture(BaseModel):
    """The entries of a model's YAML that decide its layers, and what prunelab adds to build it again."""

    nc: Size
    channels: Size = 3
    scale: str | None = None
    scales: dict[str, tuple[Factor, Factor, Size]] | None = None
    depth_multiple: Factor = 1.0
    width_multiple: Factor = 1.0
    end2end: bool = False
    reg_max: Size = 16
    activation: str | None = Field(
        None, pattern=r"^(torch\.)?nn\.(SiLU|ReLU6?|LeakyReLU|Hardswish|GELU|Mish)\([\d.]*\)$"
    )
    backbone: Layers
    head: Layers

    names: list[str] = []
    strides: list[Size] = []
    fused: bool = False
    # The edits of each earlier export as a `.pt`.
    prunelab_edits: list[list[Edit]] = []

    @field_validator("backbone", "head")
    @classmethod
    def _only_layers(cls, layers: list[Layer]) -> list[Layer]:
        for _, _, name, _ in layers:
            is_plain = re.fullmatch(r"nn\.(Upsample|Identity|MaxPool2d|ZeroPad2d|BatchNorm2d|ConvTranspose2d)", name)
            kind = getattr(_imported("nn.modules"), name, None)
            # TorchVision downloads weights.
            if not (is_plain or (isinstance(kind, type) and issubclass(kind, nn.Module) and name != "TorchVision")):
                raise ValueError(f"{name} is not a layer of a YOLO")
        return layers


class Ultralytics(Library):
    prefix = "ultralytics:"
    format = "ultralytics"
    ending = ".pt"
    loads_any_cut = True
    runs_code = True
    reads_colour = True
    only_classifiers = False
    names_ports = True

    @property
    def forms(self) -> list[str]:
        return [f"{self.prefix}FILE.pt"]

    def around_path(self, name: str) -> tuple[str, str, str]:
        return self.prefix, name.removeprefix(self.prefix), ""

    def require_found(self, name: str) -> None:
        path = Path(name.removeprefix(self.prefix)).expanduser()
        if not path.is_file():
            raise PrunelabError(f"There is no file {path}. Give the .pt that training wrote; nothing is downloaded.")

    def open(self, name: str, opening: Opening) -> OpenedModel:
        self.require_found(name)
        path = Path(name.removeprefix(self.prefix)).expanduser()
        _imported("nn.tasks")
        with explained(f"Cannot open {path}", "Give a .pt that Ultralytics' training wrote, such as best.pt."):
            stored = torch.load(path, map_location="cpu", weights_only=False)
            model, side = stored.get("ema") or stored["model"], (stored.get("train_args") or {}).get("imgsz")
        return self._opened(model, _input_size(side, model)).with_weights(opening.checkpoint)

    def made(self, model: nn.Module) -> bool:
        return any(kind.__module__.startswith("ultralytics.") for kind in type(model).__mro__)

    def takes_apart(self, model: nn.Module) -> bool:
        return bool(vars(model).keys() & {"overrides", "yaml"})

    def open_object(self, model: Any, shape: Sequence[int] | None) -> OpenedModel:
        network = model.model if "overrides" in vars(model) else model
        settings = dict(vars(model).get("overrides") or vars(model).get("args") or {})
        size = shape[-2:] if shape else _input_size(settings.get("imgsz"), network)
        return self._opened(copy.deepcopy(network), size)

    def _opened(self, model: Any, size: Sequence[int]) -> OpenedModel:
        _require_detector(model)
        model.float().eval()
        # Training's leftovers, and the anchors of its last batch.
        model.criterion, head = None, model.model[-1]
        head.anchors, head.strides, head.shape = torch.empty(0), torch.empty(0), None
        head.export, head.xyxy, head.end2end = False, False, False
        model.yaml["backbone"] = [layer for layer in model.yaml["backbone"] if layer[2] != NO_REBUILDING]

        is_fused = model.is_fused()
        for module in filter(_is_convolution, list(model.modules())):
            # torch.export loses track of a module whose forward is an attribute, as a fused one's is.
            if vars(module).pop("forward", None):
                module.bn = nn.Identity()

        channels, stride = model.yaml.get("channels", 3), int(model.stride.max())
        example = torch.rand(2, channels, 2 * stride, 3 * stride, generator=torch.Generator().manual_seed(0))
        example = example.to(next(model.parameters()))
        with evaluating(model):
            expected = sharing_copy(model)(example)[0]
        if not close(outputs_of(self.unfiltered(model), example)["output0"], expected):
            raise PrunelabError("This YOLO's head decodes its boxes in a way that prunelab does not know.")

        names = tuple(str(model.names[number]) for number in range(head.nc))
        added = {"names": names, "strides": model.stride.int().tolist(), "fused": is_fused}
        spec = ModelSpec.of_own_class(model)
        with suppress(ValidationError):
            config = Architecture.model_validate(model.yaml | added).model_dump(mode="json", exclude_none=True)
            spec = ModelSpec(name=f"{self.prefix}DetectionModel", config=config)
        inputs = {"shape": (channels, *size), "mean": (0.0,), "std": (1.0,)}
        letterbox = {"crop_mode": "border", "fill": (GREY,), "antialias": False}
        return OpenedModel(model, self.confirmed(spec, model, example), True, inputs | letterbox, classes=names)

    def build(self, spec: ModelSpec) -> nn.Module:
        config, tasks = validated(Architecture, spec.config or {}, "entry of the stored YOLO:"), _imported("nn.tasks")
        stored = config.model_dump(mode="json", exclude_none=True, exclude={"names", "strides", "fused"})
        with explained("Cannot build the YOLO from its stored configuration"):
            # The constructor would run the model, whose weights may not exist yet.
            model = tasks.DetectionModel.__new__(tasks.DetectionModel)
            nn.Module.__init__(model)
            model.model, model.save = tasks.parse_model(copy.deepcopy(stored), config.channels, verbose=False)
            _imported("utils.torch_utils").initialize_weights(model)
            model.yaml, model.names, model.inplace = stored, dict(enumerate(config.names)), True
            model.stride = model.model[-1].stride = torch.tensor(config.strides, dtype=torch.float32)
            if config.fused:
                _lay_out_as_fused(model)
            for edits in config.prunelab_edits:
                for edit in edits:
                    model = edit.apply(model)
                model = self.stock(model)
        _require_detector(model)
        built: nn.Module = model
        return built

    def unfiltered(self, model: Any) -> nn.Module:
        if "yaml" in vars(model):
            model = sharing_copy(model)
            put_before(UnfilteredYolo, model)
            put_before(UnfilteredHead, model.model[-1])
        own: nn.Module = model
        return own

    def task(self, model: Any) -> Task | None:
        return Detect(classes=tuple(map(str, model.names.values()))) if "yaml" in vars(model) else None

    def completed(self, model: Any, outputs: dict[str, Tensor], mask: Tensor | None) -> dict[str, Tensor]:
        """Ultralytics' own exports have only one of a model's two heads."""
        return outputs | {"one2one": outputs["output0"]} if outputs.keys() == {"output0"} else outputs

    def metadata(self, model: Any, shape: Sequence[int]) -> dict[str, str]:
        """With these, `YOLO` opens an export as it does its own."""
        if "yaml" not in vars(model):
            return {}
        entries = {"names": model.names, "imgsz": list(shape[1:]), "channels": shape[0], "batch": 1}
        entries["stride"] = int(model.stride.max())
        return {key: repr(value) for key, value in entries.items()} | {"task": "detect"}

    def stock(self, model: nn.Module) -> nn.Module:
        """Rewrite what Ultralytics could not fuse or export."""
        own: Any = sharing_copy(model)
        restore_classes(own)
        for name, module in list(own.named_modules()):
            if isinstance(module, nn.Threshold):
                # A removed branch gives zeros.
                zeros = nn.Hardtanh()
                zeros.min_val = zeros.max_val = 0.0
                own.set_submodule(name, zeros)
            elif _is_convolution(module) and isinstance(module.conv, nn.Sequential):
                # Of a split convolution, only the last factor stays with the norm and the activation.
                *factors, module.conv = (each for each in module.conv.modules() if isinstance(each, nn.Conv2d))
                chain = nn.Sequential(*factors, module).train(module.training)
                vars(chain).update({key: vars(module).pop(key) for key in ("i", "f", "type") if key in vars(module)})
                own.set_submodule(name, chain)
        for layer in own.model:
            layer.np = sum(map(Tensor.numel, layer.parameters()))
        stock: nn.Module = own
        return stock

    def save(self, opened: OpenedModel, folder: Path) -> str:
        model: Any = copy.deepcopy(opened.model).requires_grad_()
        for bins in model.model[-1].dfl.parameters():
            # A method that zeroes weights may have reached these, which the unfiltered model does not read.
            bins.requires_grad_(False).copy_(torch.arange(bins.numel()).view_as(bins))
        for module in filter(_is_convolution, list(model.modules())):
            if isinstance(module.bn, nn.Identity):
                module.forward = module.forward_fuse
                del module.bn
        with explained("Ultralytics cannot fuse this cut", "Prune with the option low_rank set to false."):
            copy.deepcopy(model).fuse(verbose=False)
        if opened.edits:
            edits = [edit.model_dump(mode="json") for edit in opened.edits]
            model.yaml["prunelab_edits"] = [*model.yaml.get("prunelab_edits", []), edits]
        if model.yaml.get("prunelab_edits"):
            model.yaml["backbone"] = [[-1, 1, NO_REBUILDING, []], *model.yaml["backbone"]]
        settings = {"task": "detect", "imgsz": max(opened.preprocessing["shape"][1:])}
        model.args, model.task = settings, "detect"
        # It would give away the user's folders.
        vars(model).pop("pt_path", None)
        stored = {"model": model, "train_args": settings, "version": _imported("").__version__}
        torch.save(stored, folder / "model.pt")
        return f"{self.prefix}{folder / 'model.pt'}"


def _imported(module: str) -> ModuleType:
    """Import a part of Ultralytics, and undo what that does to the process. Its log goes to stderr."""
    try:
        with (
            mock.patch.dict(os.environ, NO_CALLING_OUT),
            # Its own would try to install a decoder for every damaged image.
            mock.patch.object(Image, "open", Image.open),
            np.printoptions(),
            redirect_stdout(sys.stderr),
        ):
            return import_module(f"ultralytics.{module}".rstrip("."))
    except ImportError as error:
        raise PrunelabError(
            f"This needs ultralytics, which does not import ({first_line(error)}). Its licence is the AGPL, so "
            "prunelab does not install it. Run: pip install ultralytics"
        ) from error


def _require_detector(model: Any) -> None:
    layers = getattr(model, "model", None)
    head = layers[-1] if isinstance(layers, nn.Sequential) and "yaml" in vars(model) else model
    if type(head).__name__ not in HEADS:
        raise PrunelabError(
            f"This model ends in {type(head).__name__}. Of Ultralytics' models, prunelab takes the YOLOs that detect "
            "boxes, and no segmentation, pose, oriented boxes, classification or RT-DETR."
        )
    if head.cv2 is None or any("forward" in vars(each) and not _is_convolution(each) for each in model.modules()):
        raise PrunelabError("This YOLO lost some of its layers when it was fused to be run. Open its .pt again.")


def _input_size(imgsz: int | Sequence[int] | None, model: Any) -> list[int]:
    """Return the height and width that a model was trained at, which its largest stride must divide."""
    sides = list(imgsz) if isinstance(imgsz, Sequence) else [imgsz or USUAL_SIDE]
    stride = int(max(getattr(model, "stride", [1])))
    return [-(-side // stride) * stride for side in (sides[0], sides[-1])]


def _is_convolution(module: nn.Module) -> bool:
    """Recognise Ultralytics' block of a convolution, a norm and an activation."""
    return type(module).__name__ in ("Conv", "DWConv")


def _lay_out_as_fused(model: Any) -> None:
    """Give each convolution a bias in the place of its norm, as `val` and `predict` leave a model."""
    for module in filter(_is_convolution, list(model.modules())):
        module.conv.bias, module.bn = module.bn.bias, nn.Identity()
    model.model[-1].fuse()
