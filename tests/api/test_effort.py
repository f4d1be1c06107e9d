"""How long `auto` trains: by default, and under `--time`."""

from datetime import timedelta
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import prunelab
from prunelab import PrunelabError
from prunelab.api.options import Options
from prunelab.api.subject import Subject
from prunelab.tasks.classify import softened_divergence
from tests.any_models import batches_for, encoder
from tests.api.test_resuming import same_weights, steps_of, stopped  # noqa: F401
from tests.masked_twin import randomised
from tests.networks import digit_tensors, fitted

TRAIN, TEST = digit_tensors()

pytestmark = pytest.mark.usefixtures("default_steps")


@cache
def trained():
    torch.manual_seed(0)
    return fitted(nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)), TRAIN, 200)


@pytest.fixture(autouse=True)
def few_passes(monkeypatch):
    monkeypatch.setattr("prunelab.training.allowance.MOST_PASSES", 5)
    monkeypatch.setattr("prunelab.training.allowance.ALWAYS_WORTH", 0)


def pruned(model=None, data=TRAIN, **settings):
    settings = {"keep": "flops=20%", "options": {"fresh": False}} | settings
    return prunelab.prune(model or trained(), data, test=TEST, **settings)


def test_auto_distils_by_default_and_comes_nearer_than_without_steps():
    default, (without, taken) = pruned(), steps_of(pruned, steps=0)
    assert (without.steps, taken) == (0, 0)
    assert default.steps > 0
    with torch.no_grad():
        nearer, farther = (softened_divergence(each.model(TEST[0]), trained()(TEST[0])) for each in (default, without))
    assert nearer < 0.9 * farther


def test_a_papers_method_and_a_model_that_lost_nothing_take_no_steps():
    assert pruned(method="magnitude", options=None).steps == 0
    assert pruned(keep="flops=100%").steps == 0


def test_default_steps_go_on_after_a_stop(stopped, tmp_path):  # noqa: F811
    stopped(pruned, 40)
    (resumed, steps), whole = steps_of(pruned, checkpoint=tmp_path), pruned()
    assert same_weights(resumed, whole)
    assert 0 < steps < resumed.steps == whole.steps


@pytest.mark.parametrize("rate", [30.0, 1e30], ids=["harmful", "diverging"])
def test_default_steps_that_go_wrong_are_undone_without_advice(monkeypatch, capsys, rate):
    monkeypatch.setattr("prunelab.training.TrainingSettings.rate", lambda *_: rate)
    result = pruned()
    assert same_weights(result, pruned(steps=0))
    assert not result.collapsed
    assert "lr" not in capsys.readouterr().err


def test_a_model_that_cannot_be_trained_is_pruned_all_the_same(monkeypatch, capsys):
    def refuse(*_, **__):
        raise NotImplementedError("the derivative for 'this' is not implemented")

    without = pruned(steps=0)
    monkeypatch.setattr(torch.Tensor, "backward", refuse)
    assert same_weights(pruned(), without)
    assert "cannot be trained, and stays as it was: the derivative" in capsys.readouterr().err


@pytest.mark.slow
def test_an_encoder_takes_its_steps_on_batches_of_several_lengths(monkeypatch):
    monkeypatch.setattr("prunelab.methods.auto.distilling.NEAR_ENOUGH", 0)
    model = randomised(encoder("RobertaModel", num_hidden_layers=2))
    assert prunelab.prune(model, batches_for(model), keep="flops=50%", options={"samples": 32}).steps > 0


@pytest.mark.parametrize(
    ("span", "seconds"),
    [("90s", 90), ("10m", 600), ("1.5h", 5400), ("1h30m", 5400), ("1m 5s", 65), (2.5, 2.5), (timedelta(hours=2), 7200)],
)
def test_spans_of_time(span, seconds):
    assert Options(time=span).seconds == seconds


@pytest.mark.parametrize("span", ["10", "", "m", "5s10m", "-3m", "0s", "10min", 0, -1, float("nan"), True, [3]])
def test_what_is_no_span_is_refused(span):
    with pytest.raises(PrunelabError, match="takes a span above zero"):
        Options(time=span)


def test_time_goes_neither_with_steps_nor_with_a_papers_method(cli, tmp_path):
    command = "prune", "mlp:8", "--data", "digits", "--keep", "flops=50%", "--out", tmp_path / "out", "--time", "1m"
    assert "Leave out --steps" in cli.refusal(*command, "--steps", 0)
    assert "how long magnitude trains with --steps" in cli.refusal(*command, "--method", "magnitude")


def test_too_short_a_time_is_refused_with_an_estimate_before_any_cut(monkeypatch):
    monkeypatch.delattr("prunelab.methods.auto.method.Auto.__call__")
    with pytest.raises(PrunelabError, match=r"too short: .* take about \d+s here.* Try time=\"\d+s\""):
        pruned(time="1s")


@pytest.fixture
def clock(monkeypatch):
    """Its `now` starts at 1, and passes only by `wait`, and by ten seconds in each measurement on the test split."""
    trained()
    clock, measure = SimpleNamespace(now=1.0), Subject.measure

    def wait(seconds):
        clock.now += seconds

    for module in (
        "training.allowance",
        "training.loop",
        "api.deadline",
        "api.problems",
        "api.session",
        "support.clock",
    ):
        monkeypatch.setattr(f"prunelab.{module}.time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(Subject, "measure", lambda *arguments: wait(10) or measure(*arguments))
    clock.wait = wait
    return clock


def test_steps_stop_in_time_on_a_machine_that_slows_down(clock, capsys):
    with register_optimizer_step_post_hook(lambda *_: clock.wait(0.1 if clock.now < 50 else 0.3)):
        result = pruned(time="1m30s")
    assert 85 < clock.now - 1 <= 90
    assert f"the time is up after step {result.steps} of" in capsys.readouterr().err
    assert result.fidelity["output"] < pruned(steps=0).fidelity["output"]


def test_steps_that_run_out_of_time_still_end_at_a_low_rate(clock, capsys):
    rates = []

    def step(optimizer, *_):
        rates.append(optimizer.param_groups[0]["lr"])
        clock.wait(0.1 if clock.now < 30 else 0.4)

    with register_optimizer_step_post_hook(step):
        pruned(time="1m30s")
    assert "the time is up" in capsys.readouterr().err
    assert rates[-1] < 0.05 * max(rates)


def test_a_run_uses_its_time_and_leaves_enough_to_measure_the_result(clock):
    with register_optimizer_step_post_hook(lambda *_: clock.wait(0.1)):
        result = pruned(time="1m30s")
    assert 85 < clock.now - 1 <= 90
    assert same_weights(result, pruned(steps=result.steps, training={"batch_size": batch_size_of(result)}))


def batch_size_of(result):
    return result.artifact.manifest.provenance[-1]["training"]["batch_size"]
