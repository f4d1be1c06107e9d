"""Patterns that other pruners get wrong. Each is cut to half its width and compared with a masked twin."""

import pytest
import torch
from timm.layers import Attention, LayerNorm2d
from torch import nn
from torch.nn import functional as F

import prunelab
from prunelab.structure.channels import dependencies
from prunelab.structure.channels.engine import ChannelEngine
from prunelab.structure.cost import measure_cost
from tests.masked_twin import randomised, twin_error
from tests.networks import Branching, LeNet, Net, conv, noise_data, pooled_head

IMAGE = (3, 6, 6)


def between(middle, width=16, after=None, **layers):
    """conv `a`, then `middle`, then conv `b` and a head."""
    return Net(
        lambda m, x: m.head(m.b(middle(m, m.a(x).relu())).relu()),
        a=conv(3, width),
        b=conv(after or width, 8),
        head=pooled_head(8),
        **layers,
    )


def through(layer, width=16, after=None):
    return between(lambda m, x: m.layer(x), width, after, layer=layer)


def shuffle(m, x):
    n, c, h, w = x.shape
    return x.view(n, 2, c // 2, h, w).transpose(1, 2).contiguous().view(n, c, h, w)


def tied():
    first, second = conv(16, 16), conv(16, 16)
    second.weight = first.weight
    return between(lambda m, x: m.second(m.first(x).relu()), first=first, second=second)


def under_no_grad(m, x):
    with torch.no_grad():
        return m.c(x)


class ChannelNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width, 1, 1))

    def forward(self, x):
        centred = x - x.mean(1, keepdim=True)
        return self.weight * centred / (centred.pow(2).mean(1, keepdim=True) + 1e-6).sqrt()


class HandWrittenAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.n_heads, self.d_k, self.hidden_dim = 4, 6, 24
        self.q, self.k, self.v, self.out = (nn.Linear(*size) for size in [(16, 24)] * 3 + [(24, 16)])

    def forward(self, x):
        n, length, _ = x.shape
        q, k, v = (f(x).view(n, length, self.n_heads, self.d_k).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = (q @ k.transpose(-2, -1) / self.d_k**0.5).softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).reshape(n, length, self.hidden_dim))


def on_tokens(layer):
    return between(lambda m, x: m.layer(x.flatten(2).mT).mT.unflatten(2, (6, 6)), layer=layer)


def squeeze_excite(m, x):
    gate = m.up(m.down(x.mean((2, 3))).relu()).sigmoid()
    return x * gate.view(*x.shape[:2], 1, 1).expand_as(x)


# Each pattern, with the attributes that it must have afterwards.
CUT = {
    "cat with the input": (
        lambda: Net(
            lambda m, x: m.head(m.b(torch.cat([x, m.a(x)], 1))), a=conv(3, 16), b=conv(19, 8), head=pooled_head(8)
        ),
        {"a.out_channels": 8, "b.in_channels": 11},
    ),
    "cat with itself": (lambda: between(lambda m, x: torch.cat([x, x], 1), after=32), {"b.in_channels": 16}),
    "cat added to one layer": (
        lambda: between(lambda m, x: torch.cat([m.p(x), m.q(x)], 1) + x, p=conv(16, 6), q=conv(16, 10)),
        {"p.out_channels": 3, "q.out_channels": 5, "a.out_channels": 8},
    ),
    "channel shuffle": (lambda: between(shuffle), {"a.out_channels": 8}),
    "shuffle module": (lambda: through(nn.ChannelShuffle(4)), {"a.out_channels": 8}),
    "chunk then multiply": (lambda: between(lambda m, x: torch.mul(*x.chunk(2, 1)), after=8), {"b.in_channels": 4}),
    "chunk then cat": (lambda: between(lambda m, x: torch.cat(x.chunk(2, 1)[::-1], 1)), {"b.in_channels": 8}),
    "computed split": (
        lambda: between(lambda m, x: torch.sub(*x.split(x.shape[1] // 2, 1)), after=8),
        {"b.in_channels": 4},
    ),
    "computed slice": (lambda: between(lambda m, x: x[:, : x.shape[1] // 2], after=8), {"b.in_channels": 4}),
    "literal slice": (lambda: between(lambda m, x: x[:, 4:], after=12), {"a.out_channels": 10, "b.in_channels": 6}),
    "literal slice at the middle": (
        lambda: between(lambda m, x: torch.cat([x[:, 8:], x[:, :8]], 1)),
        {"a.out_channels": 12},
    ),
    "glu": (lambda: through(nn.GLU(1), after=8), {"b.in_channels": 4}),
    "few wide groups": (
        lambda: through(conv(16, 24, groups=2), after=24),
        {"layer.groups": 2, "layer.in_channels": 8, "layer.out_channels": 12},
    ),
    "many narrow groups": (lambda: through(conv(16, 24, groups=8), after=24), {"layer.groups": 4, "b.in_channels": 12}),
    "depthwise with a multiplier": (
        lambda: through(conv(16, 48, groups=16), after=48),
        {"layer.groups": 8, "layer.out_channels": 24},
    ),
    "one output channel": (
        lambda: between(lambda m, x: x * m.c(x).sigmoid(), c=conv(16, 1)),
        {"c.in_channels": 8, "c.out_channels": 1, "c.groups": 1},
    ),
    "transposed": (lambda: through(nn.ConvTranspose2d(16, 12, 2, 2), after=12), {"layer.out_channels": 6}),
    "transposed in groups": (
        lambda: through(nn.ConvTranspose2d(16, 12, 2, 2, groups=2), after=12),
        {"layer.in_channels": 8, "layer.out_channels": 6},
    ),
    "transposed depthwise": (lambda: through(nn.ConvTranspose2d(16, 16, 2, 2, groups=16)), {"layer.groups": 8}),
    "called twice": (lambda: between(lambda m, x: m.c(m.c(x).relu()), c=conv(16, 16)), {"c.in_channels": 8}),
    "tied weights": (tied, {"first.out_channels": 8, "second.out_channels": 8}),
    "under no_grad": (lambda: between(under_no_grad, c=conv(16, 16)), {"c.out_channels": 8}),
    "frozen parameters": (lambda: through(conv(16, 16)).requires_grad_(False), {"layer.out_channels": 8}),
    "unused output": (lambda: between(lambda m, x: (m.c(x), x)[1], c=conv(16, 6)), {"c.in_channels": 8}),
    "batch norm": (lambda: through(nn.BatchNorm2d(16)), {"layer.num_features": 8}),
    "instance norm": (lambda: through(nn.InstanceNorm2d(16, affine=True)), {"layer.num_features": 8}),
    "group norm, few groups": (lambda: through(nn.GroupNorm(2, 16)), {"layer.num_groups": 2, "layer.num_channels": 8}),
    "group norm, many groups": (lambda: through(nn.GroupNorm(8, 16)), {"layer.num_groups": 4}),
    "layer norm": (lambda: through(LayerNorm2d(16)), {"layer.normalized_shape": (8,)}),
    "layer norm over a whole map": (lambda: through(nn.LayerNorm((6, 6))), {"layer.normalized_shape": (6, 6)}),
    "hand-written norm": (lambda: through(ChannelNorm(16)), {"b.in_channels": 8}),
    "prelu": (lambda: through(nn.PReLU(16)), {"layer.num_parameters": 8}),
    "squeeze-excite": (
        lambda: between(squeeze_excite, down=nn.Linear(16, 6), up=nn.Linear(6, 16)),
        {"down.in_features": 8, "down.out_features": 3, "up.out_features": 8},
    ),
    "layer scale": (
        lambda: between(lambda m, x: x + m.gamma * m.c(x), c=conv(16, 16), gamma=nn.Parameter(torch.zeros(16, 1, 1))),
        {"c.out_channels": 8},
    ),
    "literal padding": (
        lambda: between(lambda m, x: F.pad(x, (0, 0, 0, 0, 2, 2)) + m.c(x), after=20, c=conv(16, 20)),
        {"c.out_channels": 12},
    ),
    "padding module": (
        lambda: between(lambda m, x: m.p(x) + m.c(x), after=24, c=conv(16, 24), p=nn.ZeroPad3d((0, 0, 0, 0, 4, 4))),
        {"c.out_channels": 12},
    ),
    "pixel shuffle": (lambda: through(nn.PixelShuffle(2), after=4), {"b.in_channels": 2}),
    "upsampling": (lambda: through(nn.Upsample(scale_factor=2, mode="bilinear")), {"b.in_channels": 8}),
    "unflatten module": (
        lambda: between(lambda m, x: m.u(x.flatten(1)), u=nn.Unflatten(1, (16, 6, 6))),
        {"u.unflattened_size": (8, 6, 6)},
    ),
    "timm's heads": (
        lambda: on_tokens(Attention(16, num_heads=4)),
        {"layer.num_heads": 2, "layer.head_dim": 4, "layer.attn_dim": 8, "layer.qkv.out_features": 24},
    ),
    "hand-written heads": (
        lambda: on_tokens(HandWrittenAttention()),
        {"layer.n_heads": 2, "layer.d_k": 6, "layer.hidden_dim": 12},
    ),
    "torch's heads": (
        lambda: on_tokens(nn.TransformerEncoderLayer(16, 4, 40, batch_first=True)),
        {"layer.self_attn.num_heads": 2, "layer.self_attn.embed_dim": 8, "layer.linear1.out_features": 20},
    ),
}

# Each pattern, with the operation that must be named for leaving `a` whole.
HELD = {
    "literal view": (lambda: between(lambda m, x: x.view(-1, 16, 36).view(-1, 16, 6, 6)), "view"),
    "literal split": (lambda: between(lambda m, x: torch.cat(x.split([6, 10], 1)[::-1], 1)), "split_with_sizes"),
    "literal slices": (lambda: between(lambda m, x: x[:, 0:8] * x[:, 8:16], after=8), "slice"),
    "softmax over channels": (lambda: through(nn.Softmax(1)), "softmax"),
    "mean over channels": (lambda: between(lambda m, x: x.mean(1, keepdim=True), after=1), "mean"),
    "no rule": (lambda: between(lambda m, x: x.sort(1).values), "sort"),
    "assignment": (lambda: between(lambda m, x: (x[:, :2].copy_(x[:, -2:]), x)[1]), "copy"),
    "plain tensor": (lambda: between(lambda m, x: x * m.scale, scale=torch.rand(16, 1, 1)), "mul"),
    "width read in Python": (lambda: between(lambda m, x: x / x.shape[1]), "forward"),
    "an LSTM with projections": (
        lambda: between(
            lambda m, x: m.rnn(x.flatten(2).mT)[0].mT[..., None], rnn=nn.LSTM(16, 20, batch_first=True, proj_size=16)
        ),
        "lstm",
    ),
    "a head for training only": (
        lambda: between(lambda m, x: x + m.aux(x).mean() if m.training else x, aux=conv(16, 4)),
        "forward",
    ),
}


def halved(model, shape=IMAGE):
    data = noise_data(shape)
    result = prunelab.prune(model, data, method="random", keep="width=50%")
    (edit,) = result.artifact.manifest.edits
    assert twin_error(model, result.model, edit, data[0][:5]) < 1e-4
    return result


def attribute(model, path):
    module, _, name = path.rpartition(".")
    return getattr(model.get_submodule(module), name)


@pytest.mark.parametrize("name", CUT)
def test_pattern_is_cut_as_its_twin_is_masked(name, tmp_path):
    make, expected = CUT[name]
    model = randomised(make())
    result = halved(model)
    assert {path: attribute(result.model, path) for path in expected} == expected
    assert result.model.head[2].out_features == 4
    inputs = torch.randn(3, *IMAGE)
    assert prunelab.load(result.save(tmp_path / "a"), base=model).model(inputs).equal(result.model(inputs))


@pytest.mark.parametrize("name", CUT)
def test_analytic_cost_is_the_measured_one(name):
    model, example = CUT[name][0]().eval(), torch.randn(2, *IMAGE)
    engine = ChannelEngine(model, example)
    counts = [len(group) - 1 for group in engine.map.groups]
    cut = engine.map.everything()
    cut[[group.units[0] for group in engine.map.groups]] = False
    _, edit = engine.checked(lambda: cut)
    assert engine.map.cost(counts) == measure_cost(edit.apply(model), example)


@pytest.mark.parametrize("name", HELD)
def test_pattern_keeps_its_channels_and_names_the_operation(name):
    make, operation = HELD[name]
    result = halved(randomised(make()))
    assert (result.model.a.out_channels, result.model.b.out_channels) == (16, 4)
    assert operation in {held["operation"] for held in result.details["held"] if "a" in held["layers"]}


def test_tied_weights_stay_tied_and_frozen_ones_frozen(tmp_path):
    model = tied().train()
    model.a.requires_grad_(False).eval()
    result = prunelab.prune(model, noise_data(IMAGE), method="magnitude", keep="width=50%", steps=2)
    for pruned in (result.model, prunelab.load(result.save(tmp_path / "a"), base=model).model):
        assert pruned.first.weight is pruned.second.weight
        assert (pruned.a.weight.requires_grad, pruned.b.weight.requires_grad) == (False, True)
    assert (model.training, result.model.training, result.model.a.training) == (True, True, False)


@pytest.mark.parametrize("pack", [lambda y, f: (y, f), lambda y, f: {"features": f, "logits": y}])
def test_the_channels_of_every_output_are_held(pack):
    def forward(m, x):
        features = m.b(m.a(x))
        return pack(m.head(features), features)

    found = prunelab.inspect(Net(forward, a=conv(3, 16), b=conv(16, 8), head=pooled_head(8)), noise_data(IMAGE))
    assert [group["name"] for group in found["groups"]] == ["a"]


def test_inspect_gives_the_line_and_the_flops_that_a_literal_holds():
    (held,) = prunelab.inspect(LeNet(), noise_data((1, 32, 32)))["held"]
    assert (held["operation"], held["layers"]) == ("view", ["conv2"])
    assert held["flops"] == 16 * 6 * 25 * 100 + 400 * 120
    assert "x = x.view(-1, 400)" in held["reason"]


def test_a_wrong_rule_is_caught_by_the_twin(monkeypatch):
    monkeypatch.setitem(dependencies.RULES, "flip", lambda deps, node: deps.of(node.all_input_nodes[0]))
    model = between(lambda m, x: x.flip(1))
    # With these weights a wrong wiring would not show in the outputs.
    nn.init.zeros_(model.b.weight)
    result = prunelab.prune(model, noise_data(IMAGE), method="random", keep="flops=90%")
    assert result.model.a.out_channels == 16
    assert result.pruned.flops <= 0.9 * result.original.flops
    assert "differs from the masked twin" in result.details["held"][0]["reason"]


@pytest.mark.parametrize(
    ("make", "shape", "message"),
    [
        (Branching, (1, 8, 8), r"networks.py, line \d+ \(if x.sum\(\) > 1e9:\).*control flow"),
        (lambda: nn.Linear(5, 4), (5,), "No channel of this model can be cut. It has no layer between"),
        (
            lambda: nn.Sequential(nn.Linear(5, 9), nn.Softmax(1), nn.Linear(9, 4)),
            (5,),
            "`softmax` in 1 holds those of 0",
        ),
        (lambda: between(lambda m, x: F.dropout(x, 0.5)), IMAGE, "does not follow its own graph"),
    ],
)
def test_a_model_that_cannot_be_cut_is_refused_with_the_cause(make, shape, message):
    with pytest.raises(prunelab.PrunelabError, match=message):
        prunelab.prune(make(), noise_data(shape), method="magnitude", keep="flops=90%")
