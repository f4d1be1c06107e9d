"""torchvision's image classifiers: `torchvision:NAME`."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from prunelab.libraries.classifiers import IMAGENET_CLASSES, PublishedClassifiers
from prunelab.libraries.library import Argument, ModelSpec
from prunelab.support.errors import unknown

HEADS = ("fc", "classifier", "head", "heads")
# Loading weights switches these on or off in the Inception family.
SWITCHES: tuple[Argument, ...] = ("aux_logits", "transform_input")


class Torchvision(PublishedClassifiers):
    prefix = "torchvision:"

    def check_name(self, name: str) -> None:
        from torchvision import models

        own_name = name.partition(":")[2]
        if own_name not in models.list_models(models):
            raise unknown("torchvision classifier", own_name, models.list_models(models))

    def create(self, name: str, arguments: dict[str, Any]) -> nn.Module:
        from torchvision.models import get_model

        model: nn.Module = get_model(name.removeprefix(self.prefix), weights=None, **arguments)
        return model

    def download(self, name: str, classes: int | None) -> tuple[nn.Module, ModelSpec, bool]:
        from torchvision.models import get_model

        published = get_model(name.removeprefix(self.prefix), weights="DEFAULT")
        spec = ModelSpec(name=name, arguments=_arguments_of(published, classes or IMAGENET_CLASSES))
        model = self.build(spec)
        state = model.state_dict()
        fitting = {key: value for key, value in published.state_dict().items() if value.shape == state[key].shape}
        model.load_state_dict(state | fitting)
        return model, spec, len(fitting) < len(state)

    def usual_inputs(self, name: str) -> dict[str, Any]:
        from torchvision.models import get_model_weights

        preset = get_model_weights(name.removeprefix(self.prefix)).DEFAULT.transforms()
        side = preset.crop_size[0]
        return {
            "shape": (3, side, side),
            "mean": preset.mean,
            "std": preset.std,
            "crop": side / preset.resize_size[0],
            "interpolation": preset.interpolation.value,
        }

    def arguments_for(self, name: str, shape: tuple[int, ...], classes: int | None) -> dict[Argument, int]:
        return {"num_classes": classes or IMAGENET_CLASSES}

    def made(self, model: nn.Module) -> bool:
        return type(model).__module__.startswith("torchvision.")

    def candidates(self, model: nn.Module, shape: tuple[int, ...], classes: int) -> Iterator[ModelSpec]:
        from torchvision import models

        for name in models.list_models(models):
            if models.get_model_builder(name).__module__ == type(model).__module__:
                yield ModelSpec(name=self.prefix + name, arguments=_arguments_of(model, classes))

    def heads(self, model: nn.Module) -> Iterable[nn.Module]:
        return [child for name, child in model.named_children() if name in HEADS]


def _arguments_of(model: nn.Module, classes: int) -> dict[Argument, int]:
    switches = {switch: int(getattr(model, switch)) for switch in SWITCHES if hasattr(model, switch)}
    return {"num_classes": classes, **switches}
