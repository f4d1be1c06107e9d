"""Tell which registered architecture a bare module is, so that its artifact opens without `base=`."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from prunelab.libraries.builtin import WIDTHS, CifarResNet, IntrusionDetector
from prunelab.libraries.catalogue import MOST, Argument, ModelSpec, build, huggingface_spec
from prunelab.libraries.huggingface import head_of
from prunelab.structure.modules.building import parameters_on_meta
from prunelab.support.errors import PrunelabError


def recognise(model: nn.Module, shape: tuple[int, ...], logits: Callable[[nn.Module], Tensor]) -> ModelSpec:
    """Return the registered spec whose model, given these weights, has the same `logits`; or else a custom one."""
    expected = logits(model)
    shapes = _shapes(model)
    for spec in _candidates(model, shape, classes=expected.shape[1]):
        with suppress(PrunelabError, RuntimeError, AssertionError):
            with parameters_on_meta():
                skeleton = build(spec)
            if _shapes(skeleton) != shapes or repr(skeleton) != repr(model):
                continue
            rebuilt = build(spec).to(expected.device)
            rebuilt.load_state_dict(model.state_dict())
            if torch.equal(logits(rebuilt), expected):
                return spec
    return ModelSpec(name=type(model).__name__, custom=True)


def recognise_huggingface(model: nn.Module, spec: ModelSpec) -> ModelSpec:
    """Return the model's class and configuration, if they rebuild the same layers and sizes; or else `spec`."""
    if head_of(model) is not None:
        with suppress(PrunelabError), torch.random.fork_rng([]), parameters_on_meta():
            found = huggingface_spec(model).model_copy(update={"processors": spec.processors})
            if _layers(build(found)) == _layers(model):
                return found
    return spec


def _layers(model: nn.Module) -> list[tuple[str, str, list[torch.Size]]]:
    """List each layer's name, type and shapes. A parametrised layer, as in wav2vec 2.0, counts as a plain one."""
    layers = []
    for name, module in model.named_modules():
        if "parametrizations" not in name:
            tensors = (getattr(module, key, None) for key in ("weight", "bias"))
            shapes = [tensor.shape for tensor in tensors if isinstance(tensor, Tensor)]
            layers.append((name, type_before_parametrizations(module).__name__, shapes))
    return layers


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in model.state_dict().items()}


def _candidates(model: nn.Module, shape: tuple[int, ...], classes: int) -> Iterator[ModelSpec]:
    home = type(model).__module__
    arguments: dict[Argument, int] = {"num_classes": classes}
    if isinstance(model, CifarResNet):
        yield ModelSpec(name=f"resnet{model.depth}", arguments=arguments | {"in_chans": shape[0]})
    elif isinstance(model, IntrusionDetector):
        yield from (ModelSpec(name=name, arguments=arguments | {"in_features": shape[0]}) for name in WIDTHS)
    elif type(model) is nn.Sequential:
        if len(layers := [layer for layer in model if isinstance(layer, nn.Linear)]) > 1:
            name = "mlp:" + ",".join(str(layer.out_features) for layer in layers[:-1])
            yield ModelSpec(name=name, arguments=arguments | {"in_features": layers[0].in_features})
    elif home.startswith("timm.") and (architecture := getattr(model, "pretrained_cfg", {}).get("architecture")):
        arguments["in_chans"] = shape[0]
        yield ModelSpec(name=f"timm:{architecture}", arguments=arguments)
        if shape[-1] <= MOST["img_size"]:
            yield ModelSpec(name=f"timm:{architecture}", arguments=arguments | {"img_size": shape[-1]})
    elif home.startswith("torchvision."):
        from torchvision import models

        flags: tuple[Argument, ...] = ("aux_logits", "transform_input")
        arguments |= {flag: int(getattr(model, flag)) for flag in flags if hasattr(model, flag)}
        for name in models.list_models(models):
            if models.get_model_builder(name).__module__ == home:
                yield ModelSpec(name=f"torchvision:{name}", arguments=arguments)
