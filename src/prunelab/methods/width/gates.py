"""Gates on channels while a method trains: one for each unit, applied to the weights that read it.

There a gate acts after any normalisation and activation, and a gate of zero is the masked twin of a cut.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.structure.channels.groups import ChannelMap
from prunelab.structure.modules.tensors import owner_of


class Gates:
    """The layout of the gates: one tensor over the units of all groups, group after group, which `sizes` splits."""

    def __init__(self, channel_map: ChannelMap) -> None:
        self._map, self.model = channel_map, channel_map.deps.graph.model
        self.sizes: list[int] = channel_map.sizes.tolist()
        self._units = np.concatenate([group.units for group in channel_map.groups])
        # A channel outside every group reads the constant 1 that follows the gates.
        self._gate_of_unit = np.full(channel_map.unit_count, len(self._units))
        self._gate_of_unit[self._units] = np.arange(len(self._units))
        names = channel_map.deps.graph.names
        readers = (reader for group in channel_map.groups for reader in channel_map.readers(group))
        axes = {names[reader.weight]: reader.weight_axis for reader in readers if reader.weight}
        self.read_by = {name: self.places(name, axis) for name, axis in axes.items()}

    def places(self, name: str, axis: int) -> Tensor:
        """Return the index of the gate of each position along an axis of a weight, shaped to broadcast."""
        weight = self.model.get_parameter(name)
        ids = self._map.deps.tensors[name].get(axis, np.zeros(weight.shape[axis], np.int64))
        places = torch.from_numpy(self._gate_of_unit[self._map.unit_of[ids]]).to(weight.device)
        return places.view(-1, *[1] * (weight.ndim - axis - 1))

    def filled(self, value: float) -> Tensor:
        return torch.full((len(self._units),), value, device=next(self.model.parameters()).device)

    def by_unit(self, values: Tensor) -> np.ndarray:
        scores = np.zeros(self._map.unit_count)
        scores[self._units] = values.detach().cpu().numpy()
        return scores

    @contextmanager
    def applied(self, values: Callable[[], Tensor]) -> Iterator[None]:
        """Multiply the weights, in each forward pass within this context, by the gates that `values` gives then."""
        slots = [owner_of(self.model, name) for name in self.read_by]
        weights = [module._parameters[key] for module, key in slots]

        def gate(model: nn.Module, inputs: Any) -> None:
            gates = with_constant(values())
            for (module, key), weight, places in zip(slots, weights, self.read_by.values(), strict=True):
                module._parameters[key] = weight * gates[places]  # type: ignore[assignment, operator]

        def restore(*_: Any) -> None:
            for (module, key), weight in zip(slots, weights, strict=True):
                module._parameters[key] = weight

        with self.model.register_forward_pre_hook(gate), self.model.register_forward_hook(restore, always_call=True):
            yield

    @torch.no_grad()
    def fold(self, values: Tensor) -> None:
        """Multiply the gates into the weights for good."""
        gates = with_constant(values)
        for name, places in self.read_by.items():
            self.model.get_parameter(name).mul_(gates[places])


def with_constant(values: Tensor) -> Tensor:
    return torch.cat([values, values.new_ones(1)])
