"""A transformer's ONNX file: the forms that it is written in, its int8, and weights beside it."""

from collections import Counter

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import prunelab
from prunelab import PrunelabError
from prunelab.quantization.rounding import ValueSample
from prunelab.structure.cost import LayerShape
from prunelab.targets.onnx_runtime.layer_timing import layer_models
from prunelab.targets.onnx_runtime.on_device import node_seconds
from tests.any_models import batches_for, encoder


def run(path, *tensors):
    session = onnxruntime.InferenceSession(path)
    feed = {port.name: each.numpy() for port, each in zip(session.get_inputs(), tensors, strict=True)}
    return torch.from_numpy(session.run(None, feed)[0])


def executed(path):
    """How often the runtime runs each kind of operation, after its own rewriting."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = f"{path}.optimised", 3
    onnxruntime.InferenceSession(path, options)
    return Counter(node.op_type for node in onnx.load(f"{path}.optimised").graph.node)


class Attends(nn.Module):
    def __init__(self, additive):
        super().__init__()
        self.additive, self.layer = additive, nn.Linear(8, 24)

    def forward(self, x):
        query, key, value = self.layer(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        # The first token has no key at all.
        mask = torch.ones(5, 5, dtype=torch.bool).tril(-1)
        mask = torch.zeros(5, 5).masked_fill(~mask, -torch.inf) if self.additive else mask
        return scaled_dot_product_attention(query, key, value, mask, scale=0.3)


@pytest.mark.parametrize("additive", [False, True])
def test_a_query_without_keys_gives_zeros_with_no_search_for_nan(additive, tmp_path):
    model, x = Attends(additive).eval(), torch.randn(6, 5, 8)
    prunelab.export(model, tmp_path / "a.onnx", data=x)
    torch.testing.assert_close(run(tmp_path / "a.onnx", x), model(x))
    assert not run(tmp_path / "a.onnx", x)[:, :, 0].any()
    assert "IsNaN" not in executed(tmp_path / "a.onnx")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tokens"), [("DistilBertForSequenceClassification", 1), ("RobertaModel", "length")])
def test_the_last_layer_computes_the_tokens_that_are_read_and_no_norm_is_fused(name, tokens, tmp_path):
    model = encoder(name, initializer_range=0.2)
    batch, *_ = batches = batches_for(model)
    prunelab.export(model, tmp_path / "a.onnx", data=batches)
    torch.testing.assert_close(run(tmp_path / "a.onnx", *batch.values()), model(**batch)[0], atol=1e-4, rtol=1e-4)
    graph = onnx.load(tmp_path / "a.onnx").graph
    last = [node.output[0] for node in graph.node if node.op_type == "Gelu"][-1]
    axis = next(each for each in graph.value_info if each.name == last).type.tensor_type.shape.dim[1]
    assert (axis.dim_value or axis.dim_param) == tokens
    assert not {"SkipLayerNormalization", "IsNaN"} & executed(tmp_path / "a.onnx").keys()


@pytest.mark.slow
def test_a_latency_budget_times_the_last_layers_mlp_on_one_token(simulated, monkeypatch):
    monkeypatch.setattr(simulated, "drops_unread_tokens", True)
    timed, time_layers = [], simulated.time_layers
    monkeypatch.setattr(simulated, "time_layers", lambda *given: timed.extend(given[1]) or time_layers(*given))
    model = encoder("BertForSequenceClassification", intermediate_size=80)
    prunelab.prune(model, batches_for(model), keep="latency=90%", options={"low_rank": False})
    assert len({each.size for each in timed if (each.inputs, each.outputs) == (32, 80)} - {(1,)}) == 1
    assert LayerShape(inputs=32, outputs=80, size=(1,), activation="gelu") in timed


def test_a_linear_layer_on_tokens_of_a_known_count_is_timed_in_integers():
    (model,) = layer_models([LayerShape(inputs=32, outputs=32, size=(8,))], integer=True, batch=1)
    assert "MatMulIntegerToFloat" in {kind for _, kind in node_seconds(model, 1)[0]}


@pytest.mark.slow
@pytest.mark.parametrize("share", [0, 1e9])
def test_unequal_layers_run_in_integers_at_fixed_or_dynamic_scales_with_their_table(share, monkeypatch, tmp_path):
    monkeypatch.setattr("prunelab.quantization.rounding.DYNAMIC_SHARE", share)
    model = encoder("RobertaModel", vocab_size=4000, initializer_range=0.05)
    batch, *_ = batches = batches_for(model)
    result = prunelab.prune(
        model,
        batches,
        keep="flops=70%",
        precision="int8",
        options={"depth": False},
        steps=5,
        training={"keep_best": False},
    )
    table = result.model.embeddings.word_embeddings.weight[5:]
    steps = table / table.abs().amax(1, keepdim=True) * 127
    torch.testing.assert_close(steps, steps.round(), atol=1e-3, rtol=0)
    small = prunelab.load(result.save(tmp_path / "small"))
    assert any(each.dynamic for each in small.quantization.activations.values()) == bool(share)
    written = prunelab.export(small, tmp_path / "a.onnx")
    kinds = executed(tmp_path / "a.onnx")
    integer = kinds["MatMulIntegerToFloat"] + kinds["DynamicQuantizeMatMul"] + kinds["QGemm"]
    assert integer == len(small.quantization.integer_layers) >= 12
    assert ("DynamicQuantizeMatMul" in kinds) == bool(share)
    assert written.bytes < 0.45 * 4 * result.pruned.params
    found, expected = run(tmp_path / "a.onnx", *batch.values()), small.model(**batch)[0]
    assert torch.cosine_similarity(found, expected, -1)[batch["attention_mask"] > 0].min() > 0.995


@pytest.mark.parametrize(("decades", "padding", "dynamic"), [(2, 0, True), (0, 0, False), (2, 1000, False)])
def test_a_scale_is_dynamic_where_inputs_differ_in_size_and_their_padding_is_quiet(decades, padding, dynamic):
    sizes = torch.logspace(-decades, decades, 16)[:, None, None]
    x, real = (2 * torch.rand(16, 8, 512) - 1) * sizes, torch.ones(16, 8, 512)
    x[:, -1], real[:, -1] = padding, 0
    sample, gradient = ValueSample(), torch.ones_like(x) / sizes
    sample.observe(x[:, :-1], gradient[:, :-1], 1)
    sample.observe_ranges(x, gradient, real)
    assert sample.best_scale()[0].dynamic == dynamic


@pytest.mark.parametrize("int8", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_weights_beyond_one_files_limit_go_beside_it(int8, monkeypatch, tmp_path):
    monkeypatch.setattr("prunelab.targets.onnx_runtime.onnx_file.MOST_BYTES", 1000)
    model, x, path = (
        nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 8)),
        torch.randn(64, 64),
        tmp_path / "big.onnx",
    )
    result = prunelab.export(model, path, data=x, int8=int8)
    assert result.files == [str(path), f"{path}.data"]
    assert path.stat().st_size < result.bytes / 3
    torch.testing.assert_close(run(path, x), model(x), atol=0.05 if int8 else 1e-5, rtol=0)
    path.unlink()
    with pytest.raises(PrunelabError, match=r"big\.onnx\.data already exists"):
        prunelab.export(model, path, data=x)
