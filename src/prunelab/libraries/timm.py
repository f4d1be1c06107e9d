"""timm's image classifiers: `timm:ARCHITECTURE`, or `timm:ARCHITECTURE.WEIGHTS`."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from prunelab.libraries.classifiers import IMAGENET_CLASSES, PublishedClassifiers, channels_of
from prunelab.libraries.library import LARGEST_ARGUMENTS, Argument, ModelSpec
from prunelab.support.errors import unknown


class Timm(PublishedClassifiers):
    prefix = "timm:"
    reads_colour = True

    def check_name(self, name: str) -> None:
        """Take only the names in timm's own lists. timm would also follow `hf-hub:` names and paths."""
        import timm

        own_name = name.partition(":")[2]
        architecture, dot, _ = own_name.partition(".")
        if architecture not in timm.list_models():
            raise unknown("timm model", architecture, timm.list_models())
        if dot and own_name not in timm.list_pretrained():
            raise unknown("timm weights", own_name, timm.list_pretrained(f"{architecture}.*"))

    def hint(self, name: str) -> str:
        import timm

        is_timms = name.partition(".")[0] in timm.list_models()
        return f"For timm's model, write timm:{name}." if is_timms else ""

    def create(self, name: str, arguments: dict[str, Any]) -> nn.Module:
        import timm

        return timm.create_model(name.removeprefix(self.prefix), pretrained=False, **arguments)

    def download(self, name: str, classes: int | None) -> tuple[nn.Module, ModelSpec, bool]:
        import timm

        model: Any = timm.create_model(name.removeprefix(self.prefix), pretrained=True, num_classes=classes)
        spec = ModelSpec(name=name, arguments={"num_classes": model.num_classes})
        return model, spec, model.num_classes != model.pretrained_cfg["num_classes"]

    def usual_inputs(self, name: str) -> dict[str, Any]:
        from timm.models import PretrainedCfg, get_pretrained_cfg

        config = get_pretrained_cfg(name.removeprefix(self.prefix)) or PretrainedCfg()
        return {
            "shape": config.input_size,
            "mean": config.mean,
            "std": config.std,
            "crop": config.crop_pct,
            "crop_mode": config.crop_mode if config.crop_mode in ("squash", "border") else "center",
            "interpolation": "bicubic" if config.interpolation == "bicubic" else "bilinear",
        }

    def arguments_for(self, name: str, shape: tuple[int, ...], classes: int | None) -> dict[Argument, int]:
        return {"num_classes": classes or IMAGENET_CLASSES, "in_chans": channels_of(shape)}

    def made(self, model: nn.Module) -> bool:
        return type(model).__module__.startswith("timm.")

    def candidates(self, model: nn.Module, shape: tuple[int, ...], classes: int) -> Iterator[ModelSpec]:
        architecture = getattr(model, "pretrained_cfg", {}).get("architecture")
        if not architecture:
            return
        arguments: dict[Argument, int] = {"num_classes": classes, "in_chans": shape[0]}
        yield ModelSpec(name=self.prefix + architecture, arguments=arguments)
        if shape[-1] <= LARGEST_ARGUMENTS["img_size"]:
            yield ModelSpec(name=self.prefix + architecture, arguments=arguments | {"img_size": shape[-1]})

    def heads(self, model: Any) -> Iterable[nn.Module | None]:
        found = model.get_classifier() if hasattr(model, "get_classifier") else None
        # A distilled model has two heads.
        return found if isinstance(found, tuple) else [found]
