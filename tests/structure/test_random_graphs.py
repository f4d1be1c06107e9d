"""Random graphs of the supported operations."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.layers import LayerNorm2d
from torch import nn

from prunelab.structure.channels.engine import ChannelEngine
from prunelab.structure.cost import measure_cost
from tests.masked_twin import randomised, twin_error
from tests.networks import Net, conv


def shuffled(m, x):
    return x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


# From the widths of two earlier maps and a free one, to a layer on those maps and its width. Widths are even.
OPERATIONS = {
    "conv": lambda a, b, c: (Net(lambda m, x: m.f(x[0]).relu(), f=conv(a, c)), c),
    "grouped": lambda a, b, c: (Net(lambda m, x: m.f(x[0]), f=conv(a, c, groups=2)), c),
    "depthwise": lambda a, b, c: (Net(lambda m, x: m.f(x[0]), f=conv(a, 2 * a, groups=a)), 2 * a),
    "transposed": lambda a, b, c: (Net(lambda m, x: m.f(x[0]), f=nn.ConvTranspose2d(a, c, 3, padding=1)), c),
    "linear": lambda a, b, c: (Net(lambda m, x: m.f(x[0].permute(0, 2, 3, 1)).movedim(3, 1), f=nn.Linear(a, c)), c),
    "batch norm": lambda a, b, c: (Net(lambda m, x: m.f(x[0]), f=nn.BatchNorm2d(a)), a),
    "group norm": lambda a, b, c: (Net(lambda m, x: m.f(x[0]), f=nn.GroupNorm(2, a)), a),
    "layer norm": lambda a, b, c: (Net(lambda m, x: m.f(x[0]), f=LayerNorm2d(a, eps=0.1)), a),
    "pool": lambda a, b, c: (Net(lambda m, x: m.f(x[0]), f=nn.MaxPool2d(3, 1, 1)), a),
    "add": lambda a, b, c: (Net(lambda m, x: x[0] + m.f(x[1]), f=conv(b, a, 1)), a),
    "gate": lambda a, b, c: (Net(lambda m, x: x[0] * m.f(x[1].mean((2, 3), True)).sigmoid(), f=conv(b, a, 1)), a),
    "cat": lambda a, b, c: (Net(lambda m, x: torch.cat(x, 1)), a + b),
    "swap halves": lambda a, b, c: (Net(lambda m, x: torch.cat(x[0].chunk(2, 1)[::-1], 1)), a),
    "slice": lambda a, b, c: (Net(lambda m, x: torch.cat(x, 1)[:, 2:]), a + b - 2),
    "pad": lambda a, b, c: (Net(lambda m, x: m.f(x[0]), f=nn.ZeroPad3d((0, 0, 0, 0, 0, 2))), a + 2),
    "shuffle": lambda a, b, c: (Net(lambda m, x: shuffled(m, x[0])), a),
}


class RandomGraph(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.stem, self.layers, self.sources, widths = conv(3, 8), nn.ModuleList(), [], [8]
        for name, other, width in recipe:
            self.sources.append(other % len(widths))
            layer, produced = OPERATIONS[name](widths[-1], widths[self.sources[-1]], width)
            self.layers.append(layer)
            widths.append(produced)
        self.hidden, self.head = nn.Linear(widths[-1] * 9, 6), nn.Linear(6, 4)

    def forward(self, x):
        maps = [self.stem(x)]
        for layer, source in zip(self.layers, self.sources, strict=True):
            maps.append(layer((maps[-1], maps[source])))
        return self.head(self.hidden(maps[-1].flatten(1)).tanh())


step = st.tuples(st.sampled_from(sorted(OPERATIONS)), st.integers(0, 6), st.sampled_from([4, 6, 8, 12]))


@settings(max_examples=100)
@given(st.lists(step, min_size=2, max_size=7), st.integers(0, 999))
@pytest.mark.slow
def test_any_cut_matches_the_twin_and_the_cost_model(recipe, seed):
    torch.manual_seed(seed)
    generator = np.random.RandomState(seed)
    model, inputs = randomised(RandomGraph(recipe)), torch.randn(2, 3, 3, 3)
    engine = ChannelEngine(model, inputs)
    counts = [generator.randint(1, len(group)) for group in engine.map.groups]
    cut = engine.map.everything()
    for group, count in zip(engine.map.groups, counts, strict=True):
        cut[generator.permutation(group.units)[count:]] = False

    def choose():
        # The rules themselves must be right here, not rescued by the check.
        assert not engine.frozen
        return cut

    _, edit = engine.checked(choose)
    pruned = edit.apply(copy.deepcopy(model))
    assert all("trial cut" not in held.cause.reason for held in engine.held())
    assert twin_error(model, pruned, edit, torch.randn(4, 3, 3, 3)) < 1e-3
    assert measure_cost(pruned, inputs) == engine.map.cost(counts)
