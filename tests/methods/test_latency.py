"""Latency budgets, on a runtime whose times come from a formula."""

import pytest
import torch
from torch import nn

import prunelab
from prunelab.cli import printing
from prunelab.methods.budget import Limit
from prunelab.targets.latency import Latency
from tests import networks
from tests.masked_twin import randomised
from tests.simulated_runtime import QUICK, Clock, deployed_time, model_time

DATA = networks.noise_data((1, 8, 8), count=80)
EXAMPLE = DATA[0][:1]


@pytest.fixture
def model():
    return randomised(networks.small_resnet(width=48, blocks=3, classes=4)).eval()


def prune(model, keep=(), **settings):
    return prunelab.prune(model, DATA, keep=keep, latency_options=QUICK, **settings)


@pytest.mark.parametrize(
    ("text", "milliseconds"), [("5ms", 5), ("5 MS", 5), ("0.02s", 20), ("250us", 0.25), ("250µs", 0.25), (".5ms", 0.5)]
)
def test_a_time_is_read_in_any_unit(text, milliseconds):
    assert Limit.parse(f"latency={text}").count == pytest.approx(milliseconds)


@pytest.mark.parametrize(("text", "message"), [("0ms", "above 0"), ("5", "latency=5ms"), ("5min", "latency=5ms")])
def test_a_time_that_cannot_be_meant_is_refused(text, message):
    with pytest.raises(prunelab.PrunelabError, match=message):
        Limit.parse(f"latency={text}")


@pytest.mark.slow
def test_a_share_is_met_on_the_steps_of_the_staircase_and_layers_are_timed_once(simulated, model):
    result = prune(model, "latency=50%")
    share = model_time(result.model, EXAMPLE) / model_time(model, EXAMPLE)
    assert 0.4 < share <= 0.5
    assert (result.budget["achieved"]["latency"], result.speedup) == pytest.approx((share, 1 / share))
    assert result.budget["met"] is True
    assert all(layer.out_channels % 16 == 0 for layer in result.model.modules() if isinstance(layer, nn.Conv2d))
    assert 0 < len(set(simulated.asked)) == len(simulated.asked)
    simulated.asked.clear()
    prune(model, "latency=70%")
    assert simulated.asked == []


@pytest.mark.slow
def test_milliseconds_are_met_or_refused_with_the_least_time(simulated, model, capsys):
    result = prune(model, "latency=2ms")
    assert 1.6 < result.budget["achieved"]["latency_ms"] <= 2
    assert result.budget["achieved"]["latency_ms"] == pytest.approx(1000 * model_time(result.model, EXAMPLE))
    printing.pruning(result.to_dict())
    assert f"({result.pruned.latency_ms:.4g} ms)" in capsys.readouterr().out
    with pytest.raises(prunelab.PrunelabError, match=r"smallest size is latency=\d+%, or 0\.\d+ ms"):
        prune(model, "latency=0.1ms")


@pytest.mark.slow
def test_an_export_that_is_slower_than_the_search_thought_is_tried_again(simulated, model, capsys):
    simulated.surprise = 1e-3
    result = prune(model, "latency=50%")
    assert "A smaller model is tried" in capsys.readouterr().err
    assert result.budget["met"] is True
    assert model_time(result.model, EXAMPLE) + 1e-3 <= 0.5 * (model_time(model, EXAMPLE) + 1e-3)


@pytest.mark.slow
def test_one_unlucky_timing_cuts_no_deeper(simulated, model, monkeypatch):
    expected, confirm, spikes = prune(model, "latency=50%").pruned.flops, Latency.confirm, iter([1.3])
    monkeypatch.setattr(Latency, "confirm", lambda *arguments: confirm(*arguments) * next(spikes, 1))
    assert prune(model, "latency=50%").pruned.flops == expected
    assert next(spikes, None) is None


@pytest.mark.slow
def test_a_slow_spell_of_several_timings_is_partly_taken_back(simulated, model, monkeypatch):
    confirm, spell = Latency.confirm, iter([1.6] * 3)
    monkeypatch.setattr(Latency, "confirm", lambda *arguments: confirm(*arguments) * next(spell, 1))
    share = model_time(prune(model, "latency=70%").model, EXAMPLE) / model_time(model, EXAMPLE)
    assert 0.7 / 1.6 < 0.48 < share <= 0.7


@pytest.mark.slow
def test_a_miss_is_reported_as_one(simulated, model, capsys):
    simulated.surprise = 1.0
    result = prune(model, "latency=50%")
    assert "The budget latency=50% is missed" in capsys.readouterr().err
    assert (result.budget["met"], result.budget["achieved"]["latency"] > 0.99) == (False, True)
    printing.pruning(result.to_dict())
    assert "which is a miss" in capsys.readouterr().out


@pytest.mark.parametrize(("surprise", "status"), [(0.0, 0), (1.0, 4)])
def test_a_miss_writes_the_artifact_and_exits_with_4(simulated, cli, tmp_path, surprise, status):
    simulated.surprise = surprise
    flags = "--data", "digits", "--keep", "latency=80%", "--train-limit", 64, "--out", tmp_path / "a"
    base = prunelab.train("mlp:64,64", "digits", steps=30).save(tmp_path / "base")
    assert cli("prune", base, *flags).exit_code == status
    assert prunelab.load(tmp_path / "a").manifest.measurements["budget"]["met"] is (status == 0)


@pytest.mark.slow
def test_a_busy_machine_gives_its_spread_and_no_verdict(simulated, model, capsys, monkeypatch):
    class Jumpy(Clock):
        runs = 0

        def once(self):
            self.runs += 1
            return self.seconds * (1 + self.runs % 2)

    monkeypatch.setattr(simulated, "timed", lambda self, deployed: Jumpy(0.2 * deployed_time(deployed) ** 2))
    result = prune(model, "latency=50%")
    assert result.budget["met"] is None
    assert "The machine is busy: the times have a spread of" in capsys.readouterr().err


@pytest.mark.slow
def test_the_gain_from_int8_counts_toward_the_share(simulated, model):
    quantised, cut = prune(model, "latency=60%", precision="int8"), prune(model, "latency=30%", precision="int8")
    assert quantised.pruned.flops == quantised.original.flops
    assert cut.pruned.flops > 1.3 * prune(model, "latency=30%").pruned.flops
    integer = cut.artifact.manifest.quantization.integer_layers
    share = model_time(cut.model, EXAMPLE, integer) / model_time(model, EXAMPLE)
    assert cut.budget["achieved"]["latency"] == pytest.approx(share)
    assert 0.24 < share <= 0.3


@pytest.mark.slow
def test_sensitive_layers_compute_in_integers_where_that_spares_a_worse_cut(simulated, model, monkeypatch):
    def made(keep):
        result = prune(model, keep, precision="int8")
        return result.details["int8"]["weights_only"] + result.details["int8"]["float32"], result.pruned.flops

    # This is less than the model loses with every layer in integers.
    monkeypatch.setattr("prunelab.tasks.Classify.tolerance", 4e-6)
    (careful, _), (floats, flops) = made("latency=100%"), made("latency=45%")
    assert floats < careful
    monkeypatch.setattr("prunelab.methods.precision.LOOSENESS", (1,))
    assert made("latency=45%")[1] < flops


def test_the_command_shows_the_speed_up_unasked_and_the_remedy_if_there_is_none(simulated, cli, tmp_path):
    flags = "prune", "mlp:64", "--data", "digits", "--method", "magnitude", "--out", tmp_path / "a", "--force"
    same, faster = cli(*flags, "--keep", "width=90%"), cli(*flags, "--keep", "width=25%")
    assert "speed-up 1.00x" in same.stdout
    assert "not faster" in same.stderr
    assert "--keep latency=50%" in same.stderr
    assert "speed-up 1.56x" in faster.stdout
    assert "not faster" not in faster.stderr
    assert cli.json(*flags, "--keep", "width=25%", "--no-latency")["speedup"] is None


@pytest.mark.parametrize("asked", [{"keep": "latency=50%"}, {"precision": "int8"}, {"target": "onnxruntime"}])
def test_a_model_that_the_target_cannot_run_is_refused_before_any_work(asked, monkeypatch):
    monkeypatch.setattr("prunelab.api.prune._solved", None)
    model = networks.Net(lambda m, x: m.b(torch.special.i0(m.a(x))), a=nn.Linear(4, 8), b=nn.Linear(8, 4))
    with pytest.raises(prunelab.PrunelabError, match=r"operation \w+\.\w*i0"):
        prunelab.prune(model, networks.noise_data((4,)), **{"keep": "flops=50%"} | asked)


@pytest.mark.slow
def test_a_small_network_is_converted_for_its_drafts_and_its_two_exports_only(converting, monkeypatch):
    conversions, convert = [], torch.onnx.export
    monkeypatch.setattr(torch.onnx, "export", lambda *args, **kw: conversions.append(1) or convert(*args, **kw))
    options = {"samples": 64, "depth": False, "inputs": False, "low_rank": False}
    prunelab.prune("mlp:1024,1024", "digits", keep="latency=60%", options=options, latency_options=QUICK)
    assert len(conversions) == 3
