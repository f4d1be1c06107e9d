"""A weight that serves several calls is stored once, in int8, and each call computes in integers."""

import copy

import pytest
import torch
from torch import nn

import prunelab
from prunelab.quantization.calls import quantizable_ops
from prunelab.quantization.equalising import equalise
from prunelab.quantization.integer_graph import Assignment, IntegerGraph
from prunelab.quantization.simulation import SimulatedInt8
from prunelab.structure.graph.capturing import capture
from prunelab.targets.registry import TARGETS
from tests.masked_twin import randomised
from tests.networks import Net
from tests.quantization.test_int8 import error, int8, kernels, scores

WIDTH = 96


def conv(inputs=WIDTH, bias=True):
    return nn.Conv2d(inputs, WIDTH, 3, padding=1, bias=bias)


def siamese(norm):
    def forward(m, x):
        # The second input is much larger, so that the two calls cannot share their scales.
        return m.last(torch.cat([m.tower(x), m.tower(30 * x.flip(1)) / 30], 1).mean((2, 3)))

    tower = nn.Sequential(conv(3, bias=not norm), *[nn.BatchNorm2d(WIDTH)] * norm, nn.ReLU())
    tower += nn.Sequential(conv(bias=not norm), *[nn.BatchNorm2d(WIDTH)] * norm, nn.ReLU())
    return Net(forward, tower=tower, last=nn.Linear(2 * WIDTH, 4))


def levels():
    """A head over two feature levels, each with its own BatchNorm, as in EfficientDet."""

    def forward(m, x):
        fine = m.first(x).relu()
        pairs = zip(m.norms, (fine, nn.functional.max_pool2d(fine, 2)), strict=True)
        return m.last(torch.cat([norm(m.head(level)).relu().mean((2, 3)) for norm, level in pairs], 1))

    norms = nn.ModuleList(nn.BatchNorm2d(WIDTH) for _ in range(2))
    return Net(forward, first=conv(3), head=conv(bias=False), norms=norms, last=nn.Linear(2 * WIDTH, 4))


def tied():
    """Two modules with one weight and their own biases, one after the other."""
    first, second = nn.Linear(3 * WIDTH, 3 * WIDTH), nn.Linear(3 * WIDTH, 3 * WIDTH)
    second.weight = first.weight
    ends = nn.Linear(48, 3 * WIDTH), nn.Linear(3 * WIDTH, 4)
    return nn.Sequential(nn.Flatten(), ends[0], nn.ReLU(), first, nn.ReLU(), second, nn.ReLU(), ends[1])


def ranks():
    """One Linear layer, on a sequence and then on a vector."""

    def forward(m, x):
        return m.last(m.shared(m.shared(m.first(x.flatten(2)).relu()).relu().mean(1)).relu())

    width = 3 * WIDTH
    return Net(forward, first=nn.Linear(16, width), shared=nn.Linear(width, width), last=nn.Linear(width, 4))


# Each with its number of layers, and of their calls.
MODELS = {
    "siamese": (lambda: siamese(norm=False), 3, 5),
    "siamese-norm": (lambda: siamese(norm=True), 3, 5),
    "levels": (levels, 3, 4),
    "tied": (tied, 3, 4),
    "ranks": (ranks, 3, 4),
}
INPUTS = torch.randn(160, 3, 4, 4, generator=torch.Generator().manual_seed(0))
INPUTS += 2 * torch.randn(160, 3, 1, 1, generator=torch.Generator().manual_seed(1))
DATA = INPUTS, torch.arange(160) % 4


def made(name, negative_gains=True):
    torch.manual_seed(0)
    model = randomised(MODELS[name][0]()).eval()
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.weight.data *= torch.randn(WIDTH).sign() if negative_gains else 1
    return model


def weights_in(model):
    return sum(each.numel() for each in model.parameters() if each.ndim > 1)


@pytest.fixture
def all_in_integers(monkeypatch):
    monkeypatch.setattr("prunelab.methods.precision.assign_precisions", lambda *_: Assignment(frozenset(), frozenset()))


@pytest.mark.parametrize("name", MODELS)
def test_equalising_keeps_the_function(name):
    model = made(name)
    equalised = copy.deepcopy(model)
    with torch.no_grad():
        equalise(capture(equalised, INPUTS), [INPUTS])
    assert error(equalised(INPUTS).detach(), model, INPUTS) < 1e-4
    largest = [max(each.parameters(), key=torch.numel) for each in (model, equalised)]
    # The calls of `ranks` have their channels on different axes, so it is left as it is.
    assert torch.allclose(*largest, rtol=0.01) == (name == "ranks")


@pytest.mark.slow
@pytest.mark.usefixtures("simulated", "all_in_integers")
@pytest.mark.parametrize("name", MODELS)
def test_onnx_runtime_runs_every_call_in_integers_on_one_copy(name, tmp_path):
    model, (_, layers, calls) = made(name), MODELS[name]
    result = int8(model, DATA, test=None)
    assert result.details["int8"] == {"integer": layers, "weights_only": 0, "float32": 0}
    artifact = prunelab.load(result.save(tmp_path / "a"), base=made(name))
    file = tmp_path / "m.onnx"
    assert prunelab.export(artifact, file).bytes < 1.3 * weights_in(model)
    assert error(scores(file, INPUTS), model, INPUTS) < 0.05
    fused = kernels(file)
    assert (
        sum(fused[kind] for kind in ("QLinearConv", "QGemm", "MatMulIntegerToFloat", "DynamicQuantizeMatMul")) == calls
    )
    simulated = SimulatedInt8(capture(result.model, INPUTS), artifact.manifest.quantization)
    assert error(simulated(INPUTS).detach(), model, INPUTS) < 0.05


@pytest.mark.slow
@pytest.mark.usefixtures("simulated")
@pytest.mark.parametrize("pays", [False, True])
def test_timings_choose_one_precision_for_all_calls(pays, tmp_path, monkeypatch):
    if not pays:
        monkeypatch.setattr("tests.simulated_runtime.layer_time", lambda shape, integer: 1e-3 * (1 + integer))
    model = made("siamese-norm")
    result = int8(model, DATA, test=None)
    assert result.artifact.manifest.quantization.weights["tower.3.weight"].integer == pays
    file = tmp_path / "m.onnx"
    assert prunelab.export(result.artifact, file).bytes < 1.3 * weights_in(model)
    assert error(scores(file, INPUTS), model, INPUTS) < 0.05


@pytest.mark.slow
@pytest.mark.usefixtures("all_in_integers")
@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("executorch", "siamese-norm"),
        ("openvino", "levels"),
        ("litert", "levels"),
        ("litert", "tied"),
        ("tflite-micro", "levels"),
        ("tflite-micro", "tied"),
    ],
)
def test_the_other_runtimes_files_hold_one_copy(target, name, tmp_path):
    # TFLite Micro folds each level's norm, so its levels share a weight only if their gains have the same signs.
    model = made(name, negative_gains=(target, name) != ("tflite-micro", "levels"))
    result = prunelab.prune(model, DATA, precision="int8", target=target)
    file = tmp_path / f"m{TARGETS[target].endings[0]}"
    prunelab.export(result.artifact, file)
    weights = file.with_suffix(".bin") if target == "openvino" else file
    assert weights.stat().st_size < 1.3 * weights_in(model)
    assert max(result.fidelity.values()) < 0.1


def test_the_c_holds_one_copy(tmp_path):
    model = made("tied")
    written = prunelab.export(model, tmp_path / "c", format="c", int8=True, data=DATA)
    assert written.checked
    assert written.flash_bytes < 1.2 * weights_in(model)


def test_a_weight_that_an_embedding_reads_too_stays_in_float():
    table, head = nn.Embedding(20, 8), nn.Linear(8, 20)
    head.weight = table.weight
    graph = capture(nn.Sequential(table, nn.Linear(8, 8), head), torch.zeros(2, 5, dtype=torch.long))
    assert [op.name for op in quantizable_ops(graph)] == ["1.weight"]


def test_an_artifact_that_left_a_shared_layer_in_float_rounds_the_tensors_that_it_has_scales_for():
    def forward(m, x):
        y = m.first(x)
        return m.shared(y + m.shared(y))

    graph = capture(Net(forward, first=conv(3), shared=conv()), INPUTS)
    stored = {"first.weight:input", "first.weight:output", "/add.1:input1", "/add.1:output"}
    assert IntegerGraph(graph, ["first.weight"]).tensors().keys() == stored
