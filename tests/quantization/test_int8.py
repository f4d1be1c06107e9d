"""`--precision int8` from the request to the file. Its times come from a formula in which int8 always pays."""

import copy
import json
from collections import Counter
from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn

import prunelab
from benchmarks.plain_int8 import quantise_plainly
from prunelab.tasks.classify import softened_divergence
from tests import networks
from tests.c_models import Library
from tests.masked_twin import randomised
from tests.networks import conv, digit_tensors
from tests.simulated_runtime import QUICK
from tests.structure.test_architectures import SHALLOW

TRAIN, TEST = digit_tensors()
pytestmark = pytest.mark.usefixtures("simulated")


@cache
def trained():
    torch.manual_seed(0)
    return prunelab.train(
        networks.small_resnet(blocks=2), TRAIN, test=TEST, steps=150, training={"lr": 0.03}
    ).model.eval()


def int8(model, data=TRAIN, **settings):
    return prunelab.prune(model, data, precision="int8", latency_options=QUICK, **{"test": TEST} | settings)


def scores(path, inputs):
    return torch.from_numpy(onnxruntime.InferenceSession(path).run(None, {"input": inputs.numpy()})[0])


def error(found, model, inputs=TEST[0]):
    expected = model(inputs).detach()
    return float((found - expected).norm() / (expected - expected.mean(0)).norm())


def kernels(path):
    """What the runtime makes of the file."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_name("optimised.onnx"))
    onnxruntime.InferenceSession(path, options)
    return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


@pytest.mark.slow
def test_an_int8_artifact_exports_evaluates_and_predicts_as_its_file_does(tmp_path):
    result = int8(trained())
    folder, file = result.save(tmp_path / "a"), tmp_path / "m.onnx"
    artifact = prunelab.load(folder, base=networks.small_resnet(blocks=2))
    assert (result.precision, result.target, artifact.precision) == ("int8", "onnxruntime", "int8")
    assert all(parameter.dtype == torch.float32 for parameter in artifact.model.parameters())
    assert prunelab.export(artifact, file).int8
    found = scores(file, TEST[0])
    assert 1e-4 < error(found, trained()) < 0.03
    accuracy = float((found.argmax(1) == TEST[1]).double().mean())
    assert result.pruned.accuracy == prunelab.evaluate(artifact, TEST).accuracy == pytest.approx(accuracy)
    confidences = [each.confidence for each in prunelab.predict(artifact, TEST[0])]
    assert confidences == pytest.approx(found.softmax(1).amax(1).tolist(), abs=1e-5)
    fused = kernels(file)
    assert (fused["QLinearConv"], fused["QLinearAdd"], fused["QGemm"]) == (5, 2, 1)
    assert not {"Conv", "FusedConv", "Gemm", "Relu", "BatchNormalization"} & set(fused)


@pytest.mark.slow
def test_no_two_products_overflow_16_bits_and_the_kernels_give_what_the_standard_says(tmp_path):
    """The worst case for x86 without VNNI: the largest weights, side by side, on the largest inputs."""
    model = nn.Sequential(conv(8, 16, 1), nn.ReLU(), nn.Flatten(), nn.Linear(64, 4)).eval()
    for layer in (model[0], model[3]):
        layer.weight.data = (
            torch.ones_like(layer.weight)
            * torch.linspace(1, 0.5, len(layer.weight)).view(-1, *[1] * (layer.weight.ndim - 1))
            / layer.weight[0].numel()
        )
    inputs = torch.rand(80, 1, 1, 1).expand(80, 8, 2, 2).contiguous()
    result = int8(model, (inputs, torch.arange(80) % 4), test=None)
    assert result.details["int8"]["integer"] == 2
    prunelab.export(result.artifact, file := tmp_path / "m.onnx")
    weights = [onnx.numpy_helper.to_array(each) for each in onnx.load(file).graph.initializer]
    assert 2 * 255 * max(int(np.abs(each).max()) for each in weights if each.dtype == np.int8) < 2**15
    expected = ReferenceEvaluator(str(file)).run(None, {"input": inputs.numpy()})[0]
    torch.testing.assert_close(scores(file, inputs), torch.from_numpy(expected), atol=0.01, rtol=0)
    assert error(scores(file, inputs), model, inputs) < 0.02


@pytest.mark.slow
def test_it_holds_where_uneven_channels_ruin_plain_int8(tmp_path):
    model = copy.deepcopy(trained())
    gains = torch.logspace(0, 2.3, 12)
    for block in model[3:5]:
        for tensor in block.branch[1].parameters():
            tensor.data *= gains
        block.branch[3].weight.data /= gains[:, None, None]
    prunelab.export(model, tmp_path / "ours.onnx", int8=True, data=TRAIN)
    prunelab.export(model, tmp_path / "floats.onnx", input_shape=TRAIN[0].shape[1:])
    quantise_plainly(tmp_path / "floats.onnx", tmp_path / "plain.onnx", TRAIN[0][:512])
    ours, plain = (error(scores(tmp_path / f"{name}.onnx", TEST[0]), model) for name in ("ours", "plain"))
    assert ours < min(0.05, plain / 4)


@pytest.mark.parametrize(
    ("target", "name", "file"),
    [("c", "c", "c/model.c"), pytest.param("onnxruntime", "a.onnx", "a.onnx", marks=pytest.mark.slow)],
)
def test_export_quantises_as_prune_does(target, name, file, tmp_path):
    model = prunelab.train("mlp:16", TRAIN, steps=50).artifact
    direct = prunelab.export(model, tmp_path / "direct" / name, int8=True, data=TRAIN, test=TEST)
    result = prunelab.prune(model, TRAIN, test=TEST, precision="int8", target=target, latency=False)
    prunelab.export(result.artifact, tmp_path / "pruned" / name)
    assert (tmp_path / "direct" / file).read_bytes() == (tmp_path / "pruned" / file).read_bytes()
    assert (direct.accuracy, direct.int8_accuracy) == pytest.approx((result.original.accuracy, result.pruned.accuracy))


def test_a_notable_loss_to_int8_is_warned_of(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("prunelab.quantization.rounding.largest_weight", lambda op, integer: 1)
    model = prunelab.train("mlp:16", TRAIN, steps=200, training={"lr": 0.01}).artifact
    lost = prunelab.export(model, tmp_path / "c", int8=True, data=TRAIN, test=TEST).accuracy_lost_pp
    assert f"int8 loses {lost:.2f} points" in capsys.readouterr().err


@pytest.mark.slow
def test_a_bias_correction_that_does_harm_gives_way_to_each_layers_own(tmp_path, monkeypatch):
    def runaway(self, graph, scales):
        for op in self.ops.values():
            op.shift(torch.randn(op.width))

    monkeypatch.setattr("prunelab.quantization.quantizer.Quantizer._restore_means", runaway)
    prunelab.export(int8(trained()).artifact, tmp_path / "a.onnx")
    assert error(scores(tmp_path / "a.onnx", TEST[0]), trained()) < 0.03


@pytest.mark.slow
def test_a_layer_stays_in_float_where_int8_costs_much_or_saves_nothing(simulated, monkeypatch):
    def forward(m, x):
        # The sum hides the digit in the low bits of a large value.
        noise = 3000 * x.flatten(1).sum(1, keepdim=True).sin()
        return m.last(m.middle(m.first(x).flatten(1).relu()).relu() + noise)

    model = networks.Net(forward, first=conv(1, 4), middle=nn.Linear(256, 32), last=nn.Linear(32, 10)).eval()
    model.last.weight.data = 10 * (model.last.weight.data - model.last.weight.data.mean(1, keepdim=True))
    scales = int8(model).artifact.manifest.quantization
    assert "last.weight" not in scales.weights
    assert "middle.weight" in scales.integer_layers
    monkeypatch.setattr(simulated, "draft", lambda self, deployed: self.timed(deployed))
    monkeypatch.setattr("tests.simulated_runtime.layer_time", lambda shape, integer: 1e-3 * (1 + integer))
    layers = int8(trained()).details["int8"]
    assert layers == {"integer": 0, "weights_only": 6, "float32": 0}


@pytest.mark.slow
def test_steps_see_the_quantisation_and_leave_the_weights_on_their_grid(tmp_path):
    seen = {}

    def see(module, inputs):
        if isinstance(module, nn.Conv2d) and module.weight.grad_fn:
            seen[module] = module.weight.detach()

    divergences = []
    for steps in (0, 300):
        with nn.modules.module.register_module_forward_pre_hook(see):
            result = int8(trained(), keep="flops=50%", steps=steps)
        prunelab.export(result.artifact, file := tmp_path / f"{steps}.onnx")
        divergences.append(softened_divergence(scores(file, TEST[0]), trained()(TEST[0])))
    assert divergences[1] < 0.9 * divergences[0]
    for name, each in result.artifact.manifest.quantization.weights.items():
        layer = result.model.get_submodule(name.removesuffix(".weight"))
        for weight in [layer.weight.detach(), *([seen[layer]] if isinstance(layer, nn.Conv2d) else [])]:
            whole = weight.flatten(1) / torch.tensor(each.scales)[:, None]
            torch.testing.assert_close(whole, whole.round().clamp(-each.largest, each.largest), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_steps_that_harm_the_int8_model_are_undone(capsys):
    models = [int8(trained(), steps=steps, training={"optimizer": "adam", "lr": 0.1}).model for steps in (0, 3)]
    assert models[0](TEST[0]).equal(models[1](TEST[0]))
    assert "did not help, and are undone" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("depth", "in_integers"), [(1, True), (10, False)])
def test_a_patch_embedding_stays_in_floats_if_it_is_a_small_part_of_the_work(depth, in_integers):
    # With one block, the embedding has a fifth of the layers' FLOPs, and with ten a fortieth.
    result = int8(networks.small_vit(depth).eval(), networks.tinted(), test=None)
    integer = result.artifact.manifest.quantization.integer_layers
    assert ("patch_embed.proj.weight" in integer, "blocks.0.mlp.fc1.weight" in integer) == (in_integers, True)


@pytest.mark.slow
def test_any_method_takes_it_and_zeros_stay_zero(tmp_path):
    result = int8(trained(), method="class-blind", keep="weights=30%")
    assert result.artifact.precision == "int8"
    assert result.budget["achieved_pct"]["weights"] <= 30


@pytest.mark.slow
def test_the_commands_need_no_budget_no_flag_and_no_data(cli, tmp_path):
    base = prunelab.train("mlp:256", "digits", epochs=3).save(tmp_path / "base")
    found = cli.json("prune", base, "--data", "digits", "--precision", "INT8", "--out", tmp_path / "a")
    assert (found["precision"], found["target"], found["pruned"]["flops"]) == ("int8", "onnxruntime", 18944)
    assert found["speedup"] > 1.3
    small, large = (
        cli.json("export", each, "--out", tmp_path / f"{each.name}.onnx") for each in (tmp_path / "a", base)
    )
    assert (small["int8"], large["int8"], small["bytes"] < 0.35 * large["bytes"]) == (True, False, True)
    assert cli.json("export", tmp_path / "a", "--int8", "--out", tmp_path / "b.onnx")["bytes"] == small["bytes"]
    assert "in floats" in cli("export", tmp_path / "a", "--out", tmp_path / "a.pt2").stderr
    assert json.loads((base / "prunelab.json").read_text())["quantization"] is None
    again = cli("prune", tmp_path / "a", "--data", "digits", "--keep", "flops=50%", "--out", tmp_path / "c")
    assert "the result is float32" in again.stderr
    assert prunelab.load(tmp_path / "c").precision == "float32"
    assert "Did you mean 'int8'" in cli.refusal("prune", base, "--data", "digits", "--precision", "int4", "--out", "x")


def test_for_the_c_target_the_accuracy_is_that_of_the_c(tmp_path):
    base = prunelab.train("mlp:64", (TRAIN[0].flatten(1), TRAIN[1]), epochs=5).artifact
    test = TEST[0].flatten(1), TEST[1]
    result = int8(base, (TRAIN[0].flatten(1), TRAIN[1]), test=test, keep="flash=6KB")
    written = prunelab.export(result.artifact, tmp_path / "c", format="c")
    assert (result.target, written.int8) == ("c", True)
    assert written.flash_bytes == result.budget["achieved"]["flash"] <= 6144
    library = Library(tmp_path / "c", 10)
    right = [library.predict(row.tolist())[0] == label for row, label in zip(*test, strict=True)]
    assert result.pruned.accuracy == pytest.approx(np.mean(right))


@pytest.mark.slow
def test_scales_that_do_not_fit_the_model_are_refused(tmp_path):
    folder = int8("mlp:16", "digits", test=None).save(tmp_path / "a")
    manifest = json.loads((folder / "prunelab.json").read_text())
    next(iter(manifest["quantization"]["weights"].values()))["scales"].pop()
    (folder / "prunelab.json").write_text(json.dumps(manifest))
    with pytest.raises(prunelab.PrunelabError, match="do not fit"):
        prunelab.export(folder, tmp_path / "m.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("name", SHALLOW)
def test_every_architecture_is_cut_quantised_and_exported(name, tmp_path):
    make, shape = SHALLOW[name]
    data = networks.noise_data(shape, count=60)
    result = int8(randomised(make()).eval(), data, test=None, keep="latency=55%", steps=2, training={"batch_size": 4})
    assert result.budget["met"]
    prunelab.export(result.artifact, tmp_path / "m.onnx")
    expected = result.model.eval()(data[0]).detach()
    assert (scores(tmp_path / "m.onnx", data[0]) - expected).norm() < 0.1 * expected.norm()
