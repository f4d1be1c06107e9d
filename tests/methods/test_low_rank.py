import json

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import prunelab
from prunelab.methods.auto import cuts
from prunelab.repair.distillation import hints_between
from prunelab.repair.least_squares import LowRank
from prunelab.structure.edits.kinds import SplitLayer
from prunelab.structure.graph.capturing import capture
from prunelab.structure.graph.linear_ops import find_linear_ops
from tests import simulated_runtime
from tests.networks import Net, blobs, candidate_of, fitted, small_resnet, small_vit, tinted, two_convolutions
from tests.simulated_runtime import QUICK, model_time

LOW_RANK = {"low_rank": True, "samples": 256}
ONLY_SPLITS = {"options": LOW_RANK | {"min_width": 1, "depth": False, "inputs": False}, "round_to": 1}
ROWS = blobs((64,), count=400)


def with_rank(layer, rank):
    matrix = torch.randn(len(layer.weight), rank) @ torch.randn(rank, layer.weight[0].numel())
    layer.weight.data = (matrix / matrix.shape[1]).view_as(layer.weight)
    return layer


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(9, 7), (2, 5, 9)),
        (nn.Conv1d(4, 6, 3, bias=False), (2, 4, 9)),
        (nn.Conv2d(4, 6, (3, 2), stride=2, padding=2, dilation=2, padding_mode="reflect"), (2, 4, 9, 9)),
    ],
)
def test_a_layer_of_that_rank_is_split_without_loss(layer, shape):
    model, x = nn.Sequential(with_rank(layer, 3)), torch.randn(shape)
    expected = model(x)
    first, second = SplitLayer(layer="0", rank=3).apply(model)[0]
    torch.testing.assert_close(model(x), expected)
    assert len(first.weight) == second.weight[0].numel() == 3
    torch.testing.assert_close(layer(x), expected)


@pytest.mark.parametrize(
    "layer", [nn.Linear(9, 2), nn.Conv2d(4, 4, 3, groups=4), nn.ConvTranspose2d(4, 4, 3), nn.ReLU()]
)
def test_what_has_no_such_factors_is_refused(layer):
    with pytest.raises(prunelab.PrunelabError, match="not a layer that can be split at rank 3"):
        SplitLayer(layer="0", rank=3).apply(nn.Sequential(layer))


def test_the_lowered_rank_has_the_least_weighted_error_on_the_activations():
    x, scales = torch.randn(500, 12) * torch.logspace(-1, 1, 12) + 3, torch.logspace(-1, 1, 8)
    model = nn.Sequential(nn.Linear(12, 8)).requires_grad_(False)
    expected, (op,) = model(x), find_linear_ops(capture(model, x))
    LowRank(3, scales.square().diag()).impose(op, [x], [(torch.arange(500), torch.ones(500))])
    # Eckart and Young's bound.
    values = np.linalg.svd(((expected - expected.mean(0)) * scales).numpy(), compute_uv=False)
    assert float(((model(x) - expected) * scales).square().sum()) == pytest.approx(
        np.square(values[3:]).sum(), rel=0.01
    )
    assert torch.linalg.matrix_rank(model[0].weight, rtol=1e-5) == 3


def test_the_layer_with_spare_ranks_is_the_one_that_is_split(tmp_path):
    layers = nn.Linear(64, 64), nn.Tanh(), with_rank(nn.Linear(64, 64), 4), nn.Tanh(), nn.Linear(64, 4)
    model = nn.Sequential(*layers).eval()
    result = prunelab.prune(model, ROWS[0], keep="flops=60%", **ONLY_SPLITS)
    assert list(result.details["ranks"]) == ["2"]
    torch.testing.assert_close(result.model(ROWS[0]), model(ROWS[0]), atol=1e-3, rtol=0)
    loaded = prunelab.load(result.save(tmp_path / "a"), base=model)
    assert loaded.model(ROWS[0]).equal(result.model(ROWS[0]))
    assert list(loaded.kept_channels()) == ["0", "4"]

    manifest = json.loads((file := tmp_path / "a/prunelab.json").read_text())
    manifest["edits"][-1]["rank"] = 10**9
    file.write_text(json.dumps(manifest))
    with pytest.raises(prunelab.PrunelabError, match="does not fit"):
        prunelab.load(tmp_path / "a", base=model)


def test_a_layer_whose_weight_the_model_reads_stays_whole():
    layers = {name: with_rank(nn.Linear(64, 64), 4) for name in "ab"}
    model = Net(lambda self, x: self.b(F.tanh(self.a(x.to(self.a.weight.dtype)))), **layers).eval()
    assert list(prunelab.prune(model, ROWS[0], keep="flops=70%", **ONLY_SPLITS).details["ranks"]) == ["b"]


def test_a_layer_with_two_names_stays_whole():
    layers = {name: with_rank(nn.Linear(64, 64), 4) for name in "ab"}
    model = Net(lambda self, x: self.b(F.tanh(self.a(x))), **layers, alias=layers["a"]).eval()
    assert list(prunelab.prune(model, ROWS[0], keep="params=70%", **ONLY_SPLITS).details["ranks"]) == ["b"]


@pytest.mark.slow
def test_split_layers_meet_a_flash_budget_in_c(tmp_path):
    model = nn.Sequential(with_rank(nn.Linear(64, 64), 4), nn.ReLU(), nn.Linear(64, 4)).eval()
    result = prunelab.prune(model, ROWS[0], keep="flash=50%", **ONLY_SPLITS)
    assert result.details["ranks"]
    whole, split = (
        prunelab.export(each, tmp_path / name, format="c", data=ROWS)
        for name, each in [("a", model), ("b", result.artifact)]
    )
    assert split.flash_bytes <= whole.flash_bytes / 2


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: small_resnet(32, channels=3, classes=4), small_vit])
def test_the_cost_model_is_exact_with_every_kind_of_cut_at_once(make, monkeypatch):
    planned, cut = [], cuts.Cuts.cut

    def seen(self, plan):
        planned.append(self.analysis.costs.sizes(self.remainder(plan)))
        return cut(self, plan)

    monkeypatch.setattr(cuts.Cuts, "cut", seen)
    options = {"low_rank": True, "resize": True, "samples": 32, "min_width": 0.8}
    result = prunelab.prune(make().eval(), tinted(80), keep=["flops=5%", "params=45%"], round_to=1, options=options)
    assert result.details["ranks"]
    assert result.details["input_shape"] < [3, 24, 24]
    assert result.pruned.flops == pytest.approx(planned[-1]["flops"], abs=1)
    assert result.pruned.params <= planned[-1]["params"] + 1


@pytest.mark.slow
def test_split_layers_meet_a_latency_budget_and_ship_in_int8(simulated, monkeypatch, tmp_path):
    monkeypatch.setattr(
        simulated_runtime, "layer_time", lambda shape, integer=False: 1e-8 * shape.flops / (1 + integer)
    )
    images, labels = data = tinted(side=12)
    model, settings = (
        fitted(two_convolutions(64), data),
        {"options": LOW_RANK | {"min_width": 1}, "latency_options": QUICK},
    )
    result = prunelab.prune(model, data, keep="latency=25%", precision="int8", steps=2, **settings)
    integer = result.artifact.manifest.quantization.integer_layers
    assert all(f"{name}.{factor}.weight" in integer for name in result.details["ranks"] for factor in "01")
    assert model_time(result.model, images[:1], integer) <= model_time(model, images[:1]) / 4
    prunelab.export(result.artifact, tmp_path / "a.onnx")
    (scores,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"input": images.numpy()})
    assert (scores.argmax(1) == labels.numpy()).mean() > 0.9


def test_blocks_that_end_in_a_split_layer_still_give_hints():
    model, x = small_resnet().eval(), torch.randn(2, 1, 8, 8)
    whole, split = (candidate_of(model) for _ in range(2))
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv2d):
            split.apply(SplitLayer(layer=name, rank=4))
    with hints_between(model, whole.model, whole.origins, x) as before:
        expected = [hint.teacher for hint in before]
    with hints_between(model, split.model, split.origins, x) as after:
        assert [hint.teacher for hint in after] == expected != []
