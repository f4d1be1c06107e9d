import json

import pytest
import torch
from torch import nn

from prunelab.data import ArrayPreprocessing
from prunelab.structure.cost import LayerShape
from prunelab.structure.graph.capturing import capture
from prunelab.structure.graph.linear_ops import find_linear_ops
from prunelab.targets import timing
from prunelab.targets.deployed import Deployed
from prunelab.targets.onnx_runtime.layered import layered_onnx
from prunelab.targets.onnx_runtime.onnx_file import runner_of
from prunelab.targets.onnx_runtime.target import OnnxRuntime
from prunelab.targets.timing import LatencyOptions, Timing, TimingCache, interleaved
from tests import networks
from tests.masked_twin import randomised


def test_models_are_timed_in_turns():
    calls = []

    class Fake:
        def __init__(self, times):
            self.times = times

        def once(self):
            calls.append(self)
            return self.times[calls.count(self) % len(self.times)]

    slow, fast = interleaved([Fake([0.004] * 4 + [0.02]), Fake([0.001])], seconds=1e-9)
    assert (slow.median, slow.p95, fast.median) == pytest.approx((4, 20, 1))
    assert sum(first is not second for first, second in zip(calls, calls[1:], strict=False)) >= 3  # noqa: RUF007


def test_a_machine_is_busy_if_its_times_spread_or_the_process_lacks_a_core(monkeypatch):
    # The suite's fixture `idle` has set the share to 0.
    monkeypatch.undo()
    assert not Timing(1, 1, 9, spread=0.05, cpu_share=0.99).busy
    assert Timing(1, 1, 9, spread=0.3, cpu_share=0.99).busy
    assert Timing(1, 1, 9, spread=0.05, cpu_share=0.5).busy


@pytest.fixture
def cache(tmp_path, monkeypatch, idle):
    monkeypatch.setenv("PRUNELAB_CACHE", str(tmp_path))
    (cache := TimingCache("runtime 1", 1, 1)).fill(["a"], lambda: [2.0])
    return cache


def test_a_cache_is_for_one_processor_runtime_batch_and_thread_count(cache, monkeypatch):
    assert TimingCache("runtime 1", 1, 1).seconds == {"a": 2.0}
    assert [TimingCache(*each).seconds for each in [("runtime 2", 1, 1), ("runtime 1", 2, 1), ("runtime 1", 1, 2)]] == [
        {}
    ] * 3
    monkeypatch.setattr(timing, "processor", lambda: "another")
    assert TimingCache("runtime 1", 1, 1).seconds == {}


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:20],
        lambda text: "",
        lambda text: "[1]",
        lambda text: "\udcff\x00",
        lambda text: text.replace("2.0", "-2.0"),
        lambda text: text.replace("2.0", "NaN"),
        lambda text: text.replace("runtime 1", "runtime 0"),
    ],
)
def test_a_damaged_or_foreign_cache_is_ignored_and_rebuilt(cache, damage):
    cache.file.write_text(damage(cache.file.read_text()), errors="surrogateescape")
    TimingCache("runtime 1", 1, 1).fill(["a"], lambda: [3.0])
    assert json.loads(cache.file.read_text())["seconds"] == {"a": 3.0}


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch, idle):
    (tmp_path / "file").write_text("mine")
    monkeypatch.setenv("PRUNELAB_CACHE", str(tmp_path / "file"))
    (cache := TimingCache("runtime 1", 1, 1)).fill(["a"], lambda: [2.0])
    assert (cache.seconds, (tmp_path / "file").read_text()) == ({"a": 2.0}, "mine")


def test_what_a_busy_machine_measured_is_not_kept(cache, monkeypatch):
    monkeypatch.setattr(timing, "LEAST_CPU_SHARE", 1e9)
    cache.fill(["b"], lambda: [float(sum(range(10**5)))])
    assert (set(cache.seconds), set(TimingCache("runtime 1", 1, 1).seconds)) == ({"a", "b"}, {"a"})


@pytest.mark.parametrize("integer", [False, True])
def test_the_runtimes_profile_has_every_kind_of_layer(integer):
    layers = [nn.Conv2d(32, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 5, groups=64), nn.SiLU(), nn.Conv2d(64, 64, 1)]
    layers += [nn.Hardswish(), nn.ConvTranspose2d(64, 8, 2, stride=2), nn.Flatten(2), nn.Conv1d(8, 64, 9, stride=4)]
    layers += [nn.Linear(674, 128), nn.GELU(), nn.Flatten(), nn.Linear(8192, 64)]
    ops = find_linear_ops(capture(nn.Sequential(*layers), torch.zeros(2, 32, 32, 32)))
    seconds = OnnxRuntime(LatencyOptions()).time_layers([LayerShape.of(op) for op in ops], integer)
    assert len(seconds) == 7
    assert min(seconds) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "shape"), [(networks.small_resnet, (1, 8, 8)), (networks.conv1d_network, (3, 32))], ids=["2d", "1d"]
)
def test_the_draft_that_a_search_times_computes_what_the_model_does(make, shape):
    deployed, inputs = Deployed(randomised(make()), ArrayPreprocessing(shape=shape)), torch.rand(3, *shape)
    torch.testing.assert_close(runner_of(layered_onnx(deployed, 3))(inputs), deployed(inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_drafts_share_a_conversion_only_where_it_holds_no_width():
    outlines, inputs = {}, torch.rand(1, 1, 8, 8)
    for inner, last in [(16, 16), (8, 16), (8, 8)]:
        layers = nn.Conv2d(1, inner, 3), nn.ReLU(), nn.Conv2d(inner, last, 3), nn.ReLU()
        model = nn.Sequential(*layers, *networks.pooled_head(last)).eval()
        deployed = Deployed(model, ArrayPreprocessing(shape=(1, 8, 8)))
        torch.testing.assert_close(runner_of(layered_onnx(deployed, 1, outlines))(inputs), model(inputs))
    assert len(outlines) == 2
