"""torchvision's detectors of one stage, whole: SSD, SSDlite, RetinaNet and FCOS, by name or as objects."""

import copy
import math
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from pydantic import BaseModel, Field, FiniteFloat
from torch import Tensor, nn

from prunelab.libraries.checkpoints import Checkpoint
from prunelab.libraries.classifiers import OFFLINE
from prunelab.libraries.library import Library, ModelSpec, OpenedModel, Opening
from prunelab.structure.modules.building import parameters_on_meta
from prunelab.structure.modules.tensors import sharing_copy
from prunelab.structure.modules.unfiltered import Unfiltered, put_before
from prunelab.structure.modules.unwrapping import plain_copy
from prunelab.support.errors import PrunelabError, explained, validated
from prunelab.tasks import Detect, Task

# By class, the functions that build one.
NAMES = {
    "SSD": ("ssdlite320_mobilenet_v3_large", "ssd300_vgg16"),
    "RetinaNet": ("retinanet_resnet50_fpn", "retinanet_resnet50_fpn_v2"),
    "FCOS": ("fcos_resnet50_fpn",),
}
COCO_CLASSES, PROBE_SIDE = 91, 320
# A model that gives each image a size of its own is measured at that of such a photo.
PHOTO = 480, 640


class Filtering(BaseModel, extra="forbid"):
    score_thresh: FiniteFloat
    nms_thresh: FiniteFloat
    detections_per_img: int
    topk_candidates: int


class Resizing(BaseModel, extra="forbid"):
    min_size: tuple[int, ...] = Field(min_length=1)
    max_size: int
    fixed_size: tuple[int, int] | None
    image_mean: list[FiniteFloat]
    image_std: list[FiniteFloat]


class Settings(BaseModel, extra="forbid"):
    """What an artifact stores beside the name. `frozen_epsilon` is set if the backbone's norms are frozen."""

    filtering: Filtering
    resizing: Resizing
    frozen_epsilon: FiniteFloat | None


class UnfilteredDetector(Unfiltered):
    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """From pixels in 0..1, at the model's size, to each anchor's probabilities and its box's corners."""
        from torchvision.models.detection.image_list import ImageList

        model: Any = self
        maps = list(model.backbone(model.transform.normalize(images)).values())
        found = {name: each.float() for name, each in model.head(maps).items()}
        # It keeps tensors from each call, so a copy makes the anchors.
        one_image = ImageList(images[:1], [images.shape[2:]])
        (anchors,) = copy.copy(model.anchor_generator).forward(one_image, [each[:1].float() for each in maps])
        offsets, logits = found["bbox_regression"], found["cls_logits"]
        if "bbox_ctrness" in found:
            scores = (logits.sigmoid() * found["bbox_ctrness"].sigmoid()).sqrt()
            return {"scores": scores, "boxes": model.box_coder.decode(offsets, anchors)}
        boxes = model.box_coder.decode_single(offsets.flatten(0, 1), anchors.expand_as(offsets).flatten(0, 1))
        scores = logits.softmax(2) if _kind_of(model) == "SSD" else logits.sigmoid()
        return {"scores": scores, "boxes": boxes.view(offsets.shape)}


class TorchvisionDetectors(Library):
    prefix = "torchvision:"
    has_published_weights = True
    needs_gentle_training = True
    reads_colour = True
    only_classifiers = False
    names_ports = True

    @property
    def forms(self) -> list[str]:
        return []

    def has_name(self, name: str) -> bool:
        return any(name == self.prefix + each for names in NAMES.values() for each in names)

    def open(self, name: str, opening: Opening) -> OpenedModel:
        from torchvision.models import get_model

        if opening.wants_published_weights:
            with explained(f"Cannot get the pretrained weights of {name}", OFFLINE):
                model = get_model(name.removeprefix(self.prefix), weights="DEFAULT")
        else:
            model = self._sized_for(name, opening.checkpoint)
        spec, trained = _spec_of(model, name), opening.wants_published_weights
        return OpenedModel(model, spec, trained, _inputs_of(model, None)).with_weights(opening.checkpoint)

    def _sized_for(self, name: str, checkpoint: Checkpoint | None) -> nn.Module:
        """Build a model with as many classes as a checkpoint has, and with its kind of norms."""
        if checkpoint is None:
            return self._create(name, COCO_CLASSES)
        with torch.random.fork_rng([]), parameters_on_meta():
            skeleton: Any = self._create(name, COCO_CLASSES)
        tensors = checkpoint.named_like(skeleton).tensors
        *_, (key, built) = skeleton.head.classification_head.named_parameters("head.classification_head")
        model = self._create(name, max(COCO_CLASSES * len(tensors.get(key, built)) // len(built), 1))
        if not any(key.endswith("num_batches_tracked") for key in tensors):
            _freeze_norms(model.get_submodule("backbone"), 1e-5)
        return model

    def _create(self, name: str, classes: int) -> nn.Module:
        from torchvision.models import get_model
        from torchvision.models.detection._utils import retrieve_out_channels

        def widths(backbone: nn.Module, size: tuple[int, int]) -> Any:
            return retrieve_out_channels(copy.deepcopy(backbone).to("meta"), size)

        # SSDlite runs its backbone to learn the widths, and that may have no weights yet.
        with mock.patch("torchvision.models.detection._utils.retrieve_out_channels", widths):
            model: nn.Module = get_model(name.removeprefix(self.prefix), weights_backbone=None, num_classes=classes)
        return model

    def build(self, spec: ModelSpec) -> nn.Module:
        settings = validated(Settings, spec.config or {}, f"setting of {spec.name}:")
        with explained(f"Cannot build {spec.name}"):
            model = self._create(spec.name, spec.arguments["num_classes"])
        vars(model).update(settings.filtering)
        vars(model.transform).update(settings.resizing)
        if settings.frozen_epsilon is not None:
            _freeze_norms(model.get_submodule("backbone"), settings.frozen_epsilon)
        return model

    def made(self, model: nn.Module) -> bool:
        return _kind_of(model) is not None

    def takes_apart(self, model: nn.Module) -> bool:
        return True

    def open_object(self, model: nn.Module, shape: Sequence[int] | None) -> OpenedModel:
        if shape and len(shape) != 3:
            raise PrunelabError("Give a detector its images as one tensor of (images, 3, height, width), or as files.")
        model = plain_copy(model).eval()
        example = torch.rand(1, 3, PROBE_SIDE, PROBE_SIDE, generator=torch.Generator().manual_seed(0))
        example = example.to(next(model.parameters()))
        specs = (_spec_of(model, self.prefix + name) for name in NAMES[_kind_of(model) or ""])
        confirmed = (self.confirmed(spec, model, example) for spec in specs)
        spec = next((each for each in confirmed if not each.custom), ModelSpec.of_own_class(model))
        return OpenedModel(model, spec, True, _inputs_of(model, shape))

    def unfiltered(self, model: nn.Module) -> nn.Module:
        model = sharing_copy(model)
        put_before(UnfilteredDetector, model)
        return model

    def set_input_size(self, model: Any, shape: Sequence[int]) -> None:
        transform, (height, width) = model.transform, shape[-2:]
        if _size_for(model, (height, width)) != (height, width):
            transform.min_size, transform.max_size = (min(height, width),), max(height, width)
            transform.fixed_size = transform.fixed_size and (width, height)

    def task(self, model: Any) -> Task | None:
        filtering = {"least_score": model.score_thresh, "most_boxes": model.detections_per_img, "clips": True}
        return Detect(first=1, exclusive=_kind_of(model) == "SSD", overlap=model.nms_thresh, **filtering)


def _kind_of(model: nn.Module) -> str | None:
    own = (kind for kind in type(model).__mro__ if kind.__module__.startswith("torchvision.models.detection."))
    return next((kind.__name__ for kind in own if kind.__name__ in NAMES), None)


def _size_for(model: Any, size: Sequence[int]) -> tuple[int, int]:
    """Return the height and width at which the model runs an image of this size, with its padding."""
    transform = model.transform
    if transform.fixed_size:
        return transform.fixed_size[1], transform.fixed_size[0]
    scale = min(transform.min_size[-1] / min(size), transform.max_size / max(size))
    step = transform.size_divisible
    height, width = (math.ceil(int(scale * side) / step) * step for side in size)
    return height, width


def _inputs_of(model: Any, shape: Sequence[int] | None) -> dict[str, Any]:
    """Return the fields of the preprocessing. The model normalises its inputs itself."""
    transform = model.transform
    size = _size_for(model, shape[1:] if shape else PHOTO)
    fields = {"shape": (3, *size), "mean": (0.0,), "std": (1.0,), "resize": True, "antialias": False}
    return fields | (
        {"crop_mode": "squash"} if transform.fixed_size else {"crop_mode": "corner", "fill": transform.image_mean}
    )


def _spec_of(model: Any, name: str) -> ModelSpec:
    from torchvision.ops import FrozenBatchNorm2d

    frozen = (each.eps for each in model.backbone.modules() if isinstance(each, FrozenBatchNorm2d))
    settings = Settings(
        filtering=Filtering(**{key: getattr(model, key) for key in Filtering.model_fields}),
        resizing=Resizing(**{key: getattr(model.transform, key) for key in Resizing.model_fields}),
        frozen_epsilon=next(frozen, None),
    )
    head = model.head.classification_head
    classes = head.num_columns if _kind_of(model) == "SSD" else head.num_classes
    return ModelSpec(name=name, arguments={"num_classes": classes}, config=settings.model_dump(mode="json"))


def _freeze_norms(backbone: nn.Module, epsilon: float) -> None:
    from torchvision.ops import FrozenBatchNorm2d

    for name, module in list(backbone.named_modules()):
        if isinstance(module, nn.BatchNorm2d):
            backbone.set_submodule(name, FrozenBatchNorm2d(module.num_features, epsilon))
