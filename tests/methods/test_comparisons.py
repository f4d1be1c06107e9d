"""The fresh network for packets, which compares their fields with thresholds."""

import copy

import numpy as np
import onnxruntime
import pytest
import torch

import prunelab
from prunelab.structure.edits.kinds import ReplaceModel, Selection
from prunelab.structure.edits.layers import CompareInputs
from tests.c_models import Library
from tests.packets import ethernet, udp, write_capture

# Neighbouring ports, among others that are far apart: a scaled port hardly tells them from each other.
PORTS = {"benign": (1, 40000, 40002, 65535), "scan": (40001, 40003)}


def frame(port, number):
    return ethernet(udp(number.to_bytes(2), port))


@pytest.fixture(scope="module")
def captures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captures")
    for label, ports in PORTS.items():
        write_capture(folder / label / "all.pcap", [frame(port, number) for port in ports for number in range(100)])
    return folder


@pytest.fixture(scope="module")
def base(captures):
    return prunelab.train("mlp:32", captures, steps=5, unfamiliar="10%").artifact


def pruned(base, captures, **request):
    return prunelab.prune(base, captures, **{"keep": "flash=6KB", "method": "fresh", "steps": 200} | request)


@pytest.fixture(scope="module", params=["int8", pytest.param("float32", marks=pytest.mark.slow)])
def result(request, base, captures):
    return pruned(base, captures, precision=request.param)


def compares(model):
    return any(isinstance(each, CompareInputs) for each in model.modules())


def test_the_c_tells_neighbouring_ports_apart(result, tmp_path):
    result.save(tmp_path / "small")
    prunelab.export(prunelab.load(tmp_path / "small"), tmp_path / "c", format="c")
    library = Library(tmp_path / "c", 2)
    assert (result.pruned.accuracy, result.budget["achieved"]["flash"] <= 6 * 1024) == (1, True)
    for number, ports in enumerate(PORTS.values()):
        for port in ports:
            features = np.zeros(1515, np.float32)
            features[0] = port
            assert library.predict_packet(frame(port, 7))[0] == library.predict(features)[0] == number


@pytest.mark.slow
def test_onnx_tells_them_apart(result, tmp_path):
    prunelab.export(result.artifact, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    features = np.zeros((4, 1515), np.float32)
    features[:, 0] = range(40000, 40004)
    assert session.run(None, {session.get_inputs()[0].name: features})[0].argmax(1).tolist() == [0, 1, 0, 1]


def test_the_port_is_watched_for_unfamiliar_values(result):
    assert 0 in result.artifact.manifest.familiar.places


@pytest.mark.slow
def test_it_can_be_pruned_again(result, captures):
    again = prunelab.prune(result.artifact, captures, keep="params=70%", steps=0)
    assert compares(again.model)
    assert again.pruned.params <= 0.7 * result.pruned.params


def test_a_budget_that_would_not_count_them_gets_none(base, captures):
    assert not compares(pruned(base, captures, keep="params=500", steps=2).model)


def test_an_attack_gets_a_gradient():
    layer = CompareInputs(torch.tensor([0, 0, 2]), torch.tensor([0.0, 2.0, 0.0]))
    x = torch.ones(1, 3, requires_grad=True)
    assert layer(x).tolist() == [[1, 0, 1]]
    assert torch.autograd.grad(layer(x).sum(), x)[0].tolist() == [[2, 0, 1]]


def test_a_stored_comparison_of_an_input_that_is_not_read_is_refused(base):
    edit = ReplaceModel(inputs=Selection(size=4, keep="0-1"), widths=(2,), comparisons=((2, 0.5),))
    with pytest.raises(prunelab.PrunelabError, match="cannot compare"):
        edit.apply(copy.deepcopy(base.model))
