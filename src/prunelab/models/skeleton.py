"""Build a model without allocating its parameters."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from prunelab.errors import PrunelabError

MOST_PARAMETERS = 2**31


def require_within_limit(parameters: int) -> None:
    if parameters > MOST_PARAMETERS:
        raise PrunelabError(f"The model has more than {MOST_PARAMETERS:,} parameters, which is the limit.")


@contextmanager
def parameters_on_meta() -> Iterator[None]:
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
        require_within_limit(total)
        replacement: nn.Parameter = on_meta[parameter]
        return replacement

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield
