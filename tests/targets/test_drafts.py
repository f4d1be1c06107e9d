"""The ONNX drafts that a search times, with another choice of integer layers each."""

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from prunelab import ArrayPreprocessing
from prunelab.quantization.integer_graph import dummy_scales
from prunelab.structure.graph.capturing import capture
from prunelab.targets.deployed import Deployed
from prunelab.targets.onnx_runtime.layered import layered_onnx
from prunelab.targets.onnx_runtime.onnx_file import runner_of
from tests.networks import Net


def kernels(model, path):
    """Return the operations that the runtime is left with, once it has fused what it can."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return sorted(node.op_type for node in onnx.load(path).graph.node)


@pytest.mark.slow
def test_every_choice_shares_one_conversion_and_runs_as_its_own_would(tmp_path):
    def forward(m, x):
        x = m.a(x).relu()
        return m.head((x + m.b(x)).mean((2, 3)))

    model = Net(forward, a=nn.Conv2d(1, 8, 3), b=nn.Conv2d(8, 8, 1), head=nn.Linear(8, 3)).eval()
    inputs, conversions = torch.rand(1, 1, 6, 6), {}
    graph = capture(model, inputs)
    for integer in (["a.weight", "b.weight", "head.weight"], ["b.weight"], []):
        scales = dummy_scales(graph, integer, "onnxruntime")
        deployed = Deployed(model, ArrayPreprocessing(shape=(1, 6, 6))).with_model(model, scales)
        shared, own = layered_onnx(deployed, 1, conversions), layered_onnx(deployed, 1)
        assert runner_of(shared)(inputs).equal(runner_of(own)(inputs))
        assert kernels(shared, tmp_path / "shared.onnx") == kernels(own, tmp_path / "own.onnx")
    assert len(conversions) == 1
