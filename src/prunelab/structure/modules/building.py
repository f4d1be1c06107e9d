"""Building a model without allocating its parameters, and giving one fresh weights."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from prunelab.support.errors import PrunelabError

MOST_PARAMETERS, LARGEST_DECODER = 2**31, 2**40


def require_within_limit(parameters: int, most: int = MOST_PARAMETERS) -> None:
    if parameters > most:
        raise PrunelabError(f"The model has more than {most:,} parameters, which is the limit.")


@contextmanager
def parameters_on_meta(most: int = MOST_PARAMETERS) -> Iterator[None]:
    """Put new parameters on the meta device. Buffers stay real, since many models compute and never store them."""
    total = 0
    # One meta parameter for each real one, so that tied weights stay tied.
    on_meta = WeakIdKeyDictionary()

    def to_meta(module: nn.Module, name: str, parameter: Tensor | None) -> nn.Parameter | None:
        nonlocal total
        if parameter is None or parameter.is_meta:
            return None
        if parameter not in on_meta:
            total += parameter.numel()
            on_meta[parameter] = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
        require_within_limit(total, most)
        replacement: nn.Parameter = on_meta[parameter]
        return replacement

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


@torch.no_grad()
def reinitialise(model: nn.Module, spared: Collection[nn.Module] = ()) -> None:
    """Reset all weights outside the `spared` modules, children first, so that a model's own scheme has the last word.

    Linear layers and convolutions that feed a rectifier get He's scale: with PyTorch's default the signal dies
    in a deep plain network. A bare parameter, such as a position embedding, keeps only its mean and deviation.
    """
    kept = {module: {k: v.clone() for k, v in module.state_dict().items()} for module in spared}
    rectified = not any(isinstance(module, nn.LayerNorm) for module in model.modules())
    for module in reversed(list(model.modules())):
        reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
        if reset:
            reset()
        else:
            for parameter in module.parameters(recurse=False):
                parameter.normal_(float(parameter.mean()), float(parameter.std(correction=0)))
        if rectified and isinstance(module, nn.Linear | nn.modules.conv._ConvNd):
            nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
    for module, state in kept.items():
        module.load_state_dict(state)
