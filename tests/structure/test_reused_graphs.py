"""A graph that is reused must be the one that a fresh capture gives."""

import copy
import gc
import weakref
from types import MethodType, SimpleNamespace

import pytest
import torch
from torch import nn

from prunelab.data.batch import Batch
from prunelab.structure.graph.capturing import ExportError, capture, module_calls, reusing_graphs, shape_of
from prunelab.structure.graph.program import Program, Step
from prunelab.structure.modules.building import reinitialise
from tests.networks import Net
from tests.structure.test_patterns import CUT, HELD, IMAGE
from tests.structure.test_recurrent import MODELS, SHAPE

PATTERNS = {name: (make, IMAGE) for name, (make, _) in (CUT | HELD).items()}
PATTERNS |= {name: (make, SHAPE) for name, make in MODELS.items()}


def described(graph):
    operations = [(node.format_node(), shape_of(node), list(module_calls(node).values())) for node in graph.nodes]
    return operations, {node.name: owner for node, owner in graph.owners.items()}


def assert_runs_as_its_model(graph, x):
    values = Program(map(Step.of, graph.nodes), graph.outputs).run(graph.bound(x), graph.state())
    with torch.no_grad():
        torch.testing.assert_close(values[graph.logits], graph.model.eval()(x))


@pytest.mark.parametrize("name", PATTERNS)
def test_a_copy_with_other_weights_gets_its_own_graph_without_a_trace(name):
    make, shape = PATTERNS[name]
    model, x = make(), torch.randn(2, *shape)
    if isinstance(model, Net):
        # A model that holds a closure is always traced afresh.
        model.__class__ = type("Pattern", (Net,), {"function": staticmethod(vars(model).pop("function"))})
    other = copy.deepcopy(model)
    reinitialise(other)
    with reusing_graphs():
        first, second = capture(model, torch.randn(2, *shape)), capture(other, x)
    assert (second.nodes is first.nodes) == (name != "plain tensor")
    assert described(second) == described(capture(other, x))
    assert_runs_as_its_model(second, x)


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.act = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1), nn.ReLU()
        self.config, self.after = SimpleNamespace(scales=[2.0]), abs
        self.register_buffer("offset", torch.tensor(1.0))

    def forward(self, x, shift=0.0):
        x = self.second(self.act(self.first(x))).contiguous()
        return self.after(x * self.config.scales[0] + self.offset + shift)


def subclassed(model):
    model.act.__class__ = type("ReLU", (nn.ReLU,), {"forward": lambda _, x: x.tanh(), "__module__": nn.ReLU.__module__})


CHANGES = {
    "a layer": lambda m: setattr(m, "act", nn.Tanh()),
    "a class of the same name": subclassed,
    "a setting": lambda m: setattr(m.first, "stride", (2, 2)),
    "a value deep in an object": lambda m: m.config.scales.insert(0, 3.0),
    "a function": lambda m: setattr(m, "after", lambda x: -x),
    "a method of the instance": lambda m: setattr(m.act, "forward", MethodType(nn.Tanh.forward, m.act)),
    "a hook": lambda m: m.first.register_forward_hook(lambda _, __, y: y + 1),
    "a shape": lambda m: setattr(m, "offset", torch.ones(3, 1, 1)),
    "a bias": lambda m: setattr(m.second, "bias", None),
    "a tie": lambda m: setattr(m.second, "weight", m.first.weight),
    "a shared module": lambda m: setattr(m, "second", m.first),
    "a type": lambda m: setattr(m, "offset", m.offset.double()),
    "the memory format": lambda m: m.to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_model_that_has_changed_is_traced_again(name):
    model, x = Small(), torch.randn(2, *IMAGE)
    with reusing_graphs():
        before = capture(model, x)
        CHANGES[name](model)
        after = capture(model, x)
    assert after.nodes is not before.nodes
    assert described(after) == described(capture(model, x))
    assert_runs_as_its_model(after, x)


def test_other_inputs_are_traced_again_and_another_mode_is_not():
    model, x = Small(), torch.randn(2, *IMAGE)
    others = [x[:1], x[..., :4], x.to(memory_format=torch.channels_last), Batch((x, 1.0)), Batch((x,), {"shift": 1.0})]
    with reusing_graphs():
        graphs = [capture(model, each) for each in (x, *others)]
        graphs.append(capture(model, x, [[0]]))
        with torch.autocast("cpu"):
            graphs.append(capture(model, x))
        assert capture(model.eval(), x).nodes is graphs[0].nodes
    assert len({id(graph.nodes) for graph in graphs}) == len(graphs)
    assert capture(model, x).nodes is not graphs[0].nodes


def test_what_an_export_leaves_in_a_model_does_not_count_as_a_change():
    model, x = Small(), torch.randn(2, *IMAGE)
    model.pretrained_cfg = model.default_cfg = {"input_size": IMAGE}
    with reusing_graphs():
        assert capture(model, x).nodes is capture(model, x).nodes


def test_values_that_a_trace_can_read_are_never_stale():
    x, factors = torch.randn(2, *IMAGE), [1.0]
    with_closure, with_tensor = Small(), Small()
    with_closure.after = lambda y: y * factors[0]
    with_tensor.config.scales = torch.ones(1)
    with reusing_graphs():
        for factor in (2.0, 3.0):
            factors[0], with_tensor.config.scales = factor, torch.tensor([factor])
            assert_runs_as_its_model(capture(with_closure, x), x)
            assert_runs_as_its_model(capture(with_tensor, x), x)


def test_a_trace_cannot_read_a_buffers_value():
    scaling, branching = Net(lambda m, x: x * m.level.item()), Net(lambda m, x: x if m.level > 0 else -x)
    x = torch.randn(2, 3)
    with reusing_graphs():
        for level in (2.0, 3.0):
            scaling.register_buffer("level", torch.tensor(level))
            assert_runs_as_its_model(capture(scaling, x), x)
        branching.register_buffer("level", torch.tensor(1.0))
        with pytest.raises(ExportError, match="depends on a tensor's values"):
            capture(branching, x)


def test_a_stored_trace_does_not_keep_the_weights_alive():
    model = Small()
    weight = weakref.ref(model.first.weight)
    with reusing_graphs():
        capture(model, torch.randn(2, *IMAGE))
        del model
        gc.collect()
        assert weight() is None


class Aliased(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        self.register_buffer("gain", torch.full((3,), gain))
        self.listed = [self.gain]

    def forward(self, x):
        return self.layer(x) * self.listed[0]


def test_a_tensor_that_is_read_through_an_alias_is_each_models_own():
    x = torch.randn(2, 3)
    with reusing_graphs():
        for gain in (1.0, 7.0):
            assert_runs_as_its_model(capture(Aliased(gain), x), x)
