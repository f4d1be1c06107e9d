"""What other devices need, as far as a CPU can show it."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import prunelab
from prunelab.structure.channels.engine import ChannelEngine
from prunelab.structure.modules.running import setting
from tests.networks import Net, blobs, fitted, small_resnet

DATA = blobs((1, 8, 8), classes=10, count=100)


@pytest.fixture
def model():
    return fitted(small_resnet(blocks=3), DATA, steps=20)


class DoublesAsked(TorchFunctionMode):
    """Counts the float64 tensors that are made from a tensor which `.cpu()` did not give."""

    def __init__(self):
        super().__init__()
        self.count, self._moved = 0, None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.Tensor.cpu:
            self._moved = result
        elif isinstance(result, torch.Tensor) and result.dtype == torch.float64 and args[0] is not self._moved:
            self.count += 1
        return result


def test_the_twin_check_asks_for_no_float64_which_mps_lacks(model):
    engine = ChannelEngine(model, DATA[0][:2])
    cut = engine.map.everything()
    cut[engine.map.groups[0].units[0]] = False
    with DoublesAsked() as asked:
        assert engine.checked(lambda: cut)[1].selections
        assert asked.count == 0
        DATA[0].double()
    assert asked.count == 1


def test_clipping_works_where_there_is_no_foreach(model, monkeypatch):
    for name in ("_device_has_foreach_support", "_has_foreach_support"):
        monkeypatch.setattr(f"torch.nn.utils.clip_grad.{name}", lambda *_: False)
    assert prunelab.train(model, DATA, steps=2, training={"clip": 1.0}).steps == 2


def test_the_twin_check_runs_without_tf32_and_puts_it_back():
    seen = []

    def forward(m, x):
        seen.append(torch.backends.cudnn.conv.fp32_precision)
        return m.last(m.first(x))

    engine = ChannelEngine(Net(forward, first=nn.Linear(3, 8), last=nn.Linear(8, 2)), torch.randn(2, 3))
    assert (len(engine.map.groups), seen[0], seen[-1]) == (1, "tf32", "ieee")
    assert (torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.allow_tf32) == ("tf32", True)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [torch.backends, torch.backends.cudnn, torch.backends.cudnn.conv])
def test_a_users_fp32_precision_breaks_nothing_and_stays(backend, model, tmp_path):
    with setting(backend, "fp32_precision", "ieee"):
        result = prunelab.prune(model, DATA, test=DATA, keep="flops=80%", robustness="fgsm")
        for name in ("a.pt2", "a.onnx"):
            prunelab.export(result.artifact, tmp_path / name)
        assert backend.fp32_precision == "ieee"
    assert result.pruned.robustness == prunelab.evaluate(result.model, DATA, test=DATA, robustness="fgsm").robustness
