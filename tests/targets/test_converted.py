"""ExecuTorch, OpenVINO and LiteRT, each opened as a user's program would."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import prunelab
from prunelab.quantization.integer_graph import Assignment
from prunelab.structure.cost import LayerShape
from prunelab.structure.graph.capturing import capture
from prunelab.structure.graph.linear_ops import find_linear_ops
from prunelab.targets.openvino.on_device import core
from prunelab.targets.registry import TARGETS
from prunelab.targets.timing import LatencyOptions
from tests.any_models import review_model, reviews
from tests.networks import Net

pytestmark = pytest.mark.slow
NAMES = ("executorch", "openvino", "litert")


def opened(name, path):
    """A function from arrays to arrays, and one that reads the metadata."""
    if name == "executorch":
        from executorch.runtime import Runtime

        program = Runtime.get().load_program(path)
        return (
            lambda *inputs: [
                y.numpy() for y in program.load_method("forward").execute(list(map(torch.tensor, inputs)))
            ],
            lambda key: program.load_method(key).execute([])[0],
        )
    if name == "openvino":
        # A second Core could leave this process a freed signal stack.
        model = core().read_model(path)
        compiled = core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return lambda *inputs: compiled(list(inputs)).to_tuple(), lambda key: model.get_rt_info(
            ["prunelab", key]
        ).astype(str)
    from ai_edge_litert import interpreter, schema_py_generated

    runner, model = (
        interpreter.Interpreter(str(path)).get_signature_runner(),
        schema_py_generated.ModelT.InitFromPackedBuf(path.read_bytes()),
    )
    entries = {each.name.decode(): model.buffers[each.buffer].data.tobytes() for each in model.metadata}
    return lambda x: [runner(input=x)["scores"]], entries.get


def all_in_integers(monkeypatch):
    """Which layers are faster in integers depends on the machine."""
    monkeypatch.setattr("prunelab.methods.precision.assign_precisions", lambda *_: Assignment(frozenset(), frozenset()))


@pytest.fixture(scope="module")
def small_resnet():
    """With a shortcut that slices and pads."""
    trained = prunelab.train("resnet20", "digits", epochs=4).artifact
    return prunelab.prune(trained, "digits", method="first-blocks", keep="flops=30%", epochs=2).artifact


@pytest.mark.parametrize("name", NAMES)
def test_the_file_takes_pixels_and_carries_its_classes_and_in_int8_matches_its_onnx_twin(
    name, small_resnet, tmp_path, monkeypatch
):
    all_in_integers(monkeypatch)
    test = prunelab.load_data("digits").test
    pixels = (test.store.inputs[test.rows] / 255).numpy()
    quantised = prunelab.prune(small_resnet, "digits", precision="int8")
    sizes, scores = [], []
    for artifact in (small_resnet, quantised.artifact):
        path = tmp_path / f"{artifact.precision}{TARGETS[name].endings[0]}"
        sizes.append(prunelab.export(artifact, path).bytes)
        run, metadata = opened(name, path)
        scores.append(np.concatenate([run(each[None])[0].copy() for each in pixels]))
        assert json.loads(metadata("classes")) == small_resnet.classes
    expected = small_resnet.model(small_resnet.preprocessing(test.store.inputs[test.rows])).detach()
    np.testing.assert_allclose(scores[0], expected, atol=1e-3)
    assert (scores[1].argmax(1) == test.labels.numpy()).mean() == pytest.approx(quantised.pruned.accuracy, abs=0.01)
    assert 1e-3 < np.abs(scores[1] - scores[0]).max() < 1
    assert sizes[1] < 0.75 * sizes[0]


@pytest.mark.parametrize("name", NAMES)
def test_a_text_model_runs_on_batches_of_any_length(name, tmp_path, monkeypatch):
    all_in_integers(monkeypatch)
    (table := tmp_path / "reviews.jsonl").write_text(
        "\n".join(json.dumps({"text": text, "label": label}) for text, label in zip(*reviews(), strict=True))
    )
    data = prunelab.load_data(table, text="text")
    model = prunelab.load_model(f"hf:{review_model(tmp_path / 'model', layers=1)}", data)
    ending = TARGETS[name].endings[0]
    assert prunelab.export(model, tmp_path / f"a{ending}", data=data).max_difference < 1e-3
    result = prunelab.prune(model, data, precision="int8", target=name)
    assert result.pruned.accuracy == pytest.approx(result.original.accuracy, abs=0.03)
    assert 0 < max(result.fidelity.values()) < 0.1
    assert prunelab.export(result.artifact, tmp_path / f"b{ending}", data=data).int8


@pytest.mark.parametrize("name", NAMES)
def test_an_operation_off_the_fast_path_is_named(name, tmp_path):
    ending = TARGETS[name].endings[0]
    plain = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3))
    odd = Net(lambda m, x: m.b(m.a(x).cumsum(1)), a=nn.Linear(8, 8), b=nn.Linear(8, 3))
    assert prunelab.export(plain, tmp_path / f"a{ending}", input_shape=[8]).slow_operations == []
    assert [
        each.lower() for each in prunelab.export(odd, tmp_path / f"b{ending}", input_shape=[8]).slow_operations
    ] == ["cumsum"]


@pytest.mark.parametrize("integer", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_each_kind_of_layer_has_a_time(name, integer):
    layers = [nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 8, 1, groups=2)]
    layers += [
        nn.ConvTranspose2d(8, 8, 2, 2),
        nn.Flatten(2),
        nn.Conv1d(8, 8, 5),
        nn.Linear(140, 32),
        nn.Flatten(),
        nn.Linear(256, 9),
    ]
    shapes = [LayerShape.of(op) for op in find_linear_ops(capture(nn.Sequential(*layers), torch.zeros(2, 3, 16, 16)))]
    seconds = TARGETS[name](LatencyOptions()).time_layers(shapes, integer)
    assert len(seconds) == len(shapes) == 7
    assert min(seconds) >= 0
    assert seconds[0] > 0


class InvertedResidual(nn.Sequential):
    def __init__(self):
        wide = nn.Conv2d(8, 16, 1), nn.ReLU6(), nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.ReLU6()
        super().__init__(*wide, nn.Conv2d(16, 8, 1))

    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize("name", NAMES)
def test_sums_without_a_rectifier_convert_in_int8(name, monkeypatch):
    all_in_integers(monkeypatch)
    model = nn.Sequential(nn.Conv2d(1, 8, 3), InvertedResidual(), InvertedResidual(), nn.Flatten(), nn.Linear(288, 10))
    trained = prunelab.train(model, "digits", preprocessing="fit", epochs=4).artifact
    twin = prunelab.prune(trained, "digits", precision="int8")
    assert twin.pruned.accuracy > 0.8
    assert prunelab.evaluate(twin.artifact, "digits", target=name).accuracy == pytest.approx(
        twin.pruned.accuracy, abs=0.01
    )


def test_a_signal_is_handled_after_openvino_has_run_two_models(tmp_path):
    prunelab.export(prunelab.train("mlp:8", "digits", steps=1).artifact, tmp_path / "a.xml")
    script = """if True:
        import pathlib, signal
        from prunelab.targets.openvino.on_device import ENDINGS, Session
        files = {ending: pathlib.Path("a" + ending).read_bytes() for ending in ENDINGS}
        first, second = Session(files, 1), Session(files, 1)
        del first, second
        signal.signal(signal.SIGINT, lambda *_: print("handled"))
        signal.raise_signal(signal.SIGINT)
    """
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "handled\n"
