"""`prune` with no budget, and what it and a budget say of a model that has little to spare."""

import shlex
from functools import cache, partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import prunelab
from prunelab import PrunelabError
from prunelab.cli.printing import pruning
from prunelab.methods.search import rounds
from tests import simulated_runtime
from tests.networks import blobs, fitted, tinted, two_convolutions
from tests.simulated_runtime import QUICK, model_time

ROWS, IMAGES = blobs((12,), count=400), tinted(side=12)
prune = partial(prunelab.prune, latency_options=QUICK, options={"samples": 64})


@pytest.fixture(autouse=True)
def by_flops(simulated, monkeypatch):
    """Time follows the FLOPs, and int8 halves it."""
    monkeypatch.setattr(
        simulated_runtime, "layer_time", lambda shape, integer=False: 1e-6 * shape.flops / (1 + integer)
    )


@cache
def mlp():
    torch.manual_seed(0)
    return fitted(nn.Sequential(nn.Linear(12, 256), nn.ReLU(), nn.Linear(256, 4)), ROWS)


def judged_by(monkeypatch, drop):
    monkeypatch.setattr(rounds.Search, "drop_of", lambda search, candidate: (drop(search, candidate), 0.0))


def ruin_cuts(monkeypatch, module):
    """Stand in for a model that needs every channel."""
    best_cut = module.best_cut

    def ruined(*arguments):
        cut = best_cut(*arguments)
        # The head's weight and bias then give each input another class.
        for parameter in [*cut.model.parameters()][-2:] if cut.new_edits else ():
            parameter.data = parameter.data.roll(1, 0)
        return cut

    monkeypatch.setattr(module, "best_cut", ruined)


@pytest.mark.slow
def test_the_result_is_cut_and_int8_and_few_validation_samples_are_no_refusal(capsys):
    result = prune(mlp(), ROWS)
    found = result.details["max_drop"]
    assert (result.precision, found["by"], found["validation_samples"]) == ("int8", "latency", 32)
    assert found["drop_pp"] <= 1 < found["margin_pp"]
    assert result.speedup > 2 * 100 / float(found["trials"][0]["keep"].strip("latency=%")) > 3
    assert result.pruned.accuracy > result.original.accuracy - 0.05
    pruning(result.to_dict())
    assert "On 32 validation samples" in (printed := capsys.readouterr().out)
    assert "cannot rule out" in printed
    assert "little to spare" not in printed


@pytest.mark.slow
def test_a_precision_that_is_named_stays():
    in_floats, in_int8 = (prune(mlp(), ROWS, precision=name) for name in ("float32", "int8"))
    assert {each["precision"] for each in in_floats.details["max_drop"]["trials"]} == {"float32"}
    assert in_floats.speedup == pytest.approx(model_time(mlp(), ROWS[0][:1]) / model_time(in_floats.model, ROWS[0][:1]))
    assert in_floats.speedup > 2
    assert (in_int8.precision, in_int8.flops_reduction_pct, "max_drop" in in_int8.details) == ("int8", 0, False)


@pytest.mark.slow
def test_where_nothing_is_faster_the_original_comes_back(monkeypatch, capsys):
    monkeypatch.setattr(simulated_runtime, "OVERHEAD", 1.0)
    result = prune(mlp(), ROWS)
    torch.testing.assert_close(result.model.state_dict(), mlp().state_dict())
    assert len(result.details["max_drop"]["trials"]) == 2
    assert "No faster model stayed within 1 point, so nothing was changed" in (said := capsys.readouterr().err)
    assert "is not faster" not in said


@pytest.mark.slow
@pytest.mark.parametrize("recovers", [True, False])
def test_a_near_miss_gets_the_long_training_and_a_cut_that_passed_stands_behind_it(recovers, monkeypatch):
    def drop(search, candidate):
        is_mended = recovers and candidate.steps > 50
        return 2.0 if search.size_of(candidate) < 0.4 and not is_mended else 0.0

    judged_by(monkeypatch, drop)
    result = prune(mlp(), ROWS, steps=200, precision="float32")
    assert [each["within"] for each in result.details["max_drop"]["trials"]] == [False, True, False, recovers, True]
    assert (result.steps, result.speedup > 2.5, result.speedup > 1.2) == (200, recovers, True)


@pytest.mark.slow
def test_a_round_is_spent_between_a_cut_that_passed_and_a_far_one_that_training_does_not_mend(monkeypatch):
    judged_by(
        monkeypatch, lambda search, candidate: 0.25 if (size := search.size_of(candidate)) > 0.2 else 0.02 / size**2
    )
    first, far, between, *_ = prune(mlp(), ROWS, steps=60, precision="float32").details["max_drop"]["trials"]
    assert [each["within"] for each in (first, far, between)] == [True, False, True]
    assert far["drop_pp"] < 2.5
    sizes = [float(each["keep"].strip("latency=%")) for each in (far, between, first)]
    assert sizes == sorted(sizes)


@pytest.mark.slow
@pytest.mark.parametrize(("task", "metric"), [("classify", "accuracy"), ("match", "fidelity"), ("embed", "cosine")])
def test_every_task_stays_within_a_point_without_labels(task, metric):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 128), nn.ReLU(), nn.Linear(128, 4))
    model[2].weight.data[:, 16:] *= 1e-3
    result = prune(model, ROWS[0], val=ROWS[0], task=task, precision="float32")
    before, after = model(ROWS[0]), result.model(ROWS[0])
    lost = {
        "classify": (before.argmax(1) != after.argmax(1)).float().mean(),
        "match": (after - before).norm() / (before - before.mean(0)).norm(),
        "embed": 1 - torch.cosine_similarity(before, after).mean(),
    }
    assert metric in result.details["max_drop"]["of"]
    assert (lost[task] <= 0.01, result.speedup > 2) == (True, True)


@pytest.mark.slow
def test_a_stopped_run_goes_on_and_ends_the_same(tmp_path):
    run, steps = partial(prune, mlp(), ROWS, steps=60, precision="float32"), []
    whole = run()

    def stop_at_12(*_):
        steps.append(1)
        if len(steps) == 12:
            raise KeyboardInterrupt

    with register_optimizer_step_post_hook(stop_at_12):
        with pytest.raises(KeyboardInterrupt):
            run(checkpoint=tmp_path, checkpoint_every=0)
        resumed = run(checkpoint=tmp_path)
    assert len(steps) == 61
    torch.testing.assert_close(whole.model.state_dict(), resumed.model.state_dict())


@pytest.mark.parametrize(
    ("keywords", "said", "kind"),
    [
        (
            {"method": "class-blind"},
            "class-blind cannot aim at a time, so this finds the model with the fewest weights",
            "weights",
        ),
        ({"target": "c"}, "c does not time this model here, so this finds the model with the fewest FLOPs", "flops"),
    ],
)
def test_where_no_time_can_be_aimed_at_the_smallest_is_found_and_that_is_said(keywords, said, kind, capsys):
    result = prunelab.prune(mlp(), ROWS, latency_options=QUICK, **keywords)
    assert said in capsys.readouterr().err
    assert (result.details["max_drop"]["by"], result.precision) == (kind, "int8" if "target" in keywords else "float32")
    assert result.pruned.nonzero_params < 0.8 * result.original.nonzero_params


def test_a_model_that_the_target_cannot_run_is_searched_by_flops(simulated, monkeypatch, capsys):
    def refuse(*_):
        raise PrunelabError("It has no such operator.")

    monkeypatch.setattr(simulated, "check", refuse)
    result = prune(mlp(), ROWS)
    assert "It has no such operator" in capsys.readouterr().err
    assert (result.details["max_drop"]["by"], result.speedup) == ("flops", None)
    assert result.flops_reduction_pct > 50


def test_a_clock_that_has_run_out_still_allows_one_cut_and_is_named(monkeypatch, capsys):
    monkeypatch.setattr("prunelab.training.allowance.Clock.seconds_left", lambda *_: 0.0)
    result = prune(mlp(), ROWS, time="1h", precision="float32")
    assert (len(result.details["max_drop"]["trials"]), result.speedup > 2) == (1, True)
    assert "The time ended the search after 1 of 3 cuts" in capsys.readouterr().err


def test_no_alternative_is_measured_after_a_span_of_time(monkeypatch):
    monkeypatch.setattr("prunelab.training.allowance.Clock.seconds_left", lambda *_: 0.0)
    ruin_cuts(monkeypatch, prunelab.methods.auto.method)
    result = prune(mlp(), ROWS, keep="flops=70%", time="1h", latency=True)
    assert (result.delta_accuracy_pp < -50, "little_to_spare" in result.details) == (True, False)


def test_no_timing_and_no_budget_do_not_go_together(cli, tmp_path):
    assert "--max-drop 1" in cli.refusal("prune", "mlp:8", "--data", "digits", "--out", tmp_path / "a", "--no-latency")


def test_a_users_metric_has_no_points():
    with pytest.raises(PrunelabError, match=r"units of its own.*max_drop="):
        prune(mlp(), ROWS, val_metric=lambda model: 1.0)


@pytest.mark.slow
def test_with_little_to_spare_int8_alone_is_the_result_and_a_smaller_input_is_named(monkeypatch, tmp_path):
    ruin_cuts(monkeypatch, rounds)
    result = prune(fitted(two_convolutions(16), IMAGES), IMAGES)
    assert (result.precision, result.flops_reduction_pct) == ("int8", 0)
    int8, smaller = result.to_dict()["details"]["little_to_spare"]["better"]
    assert int8["speedup"] == pytest.approx(result.speedup)
    assert smaller["speedup"] > int8["speedup"]
    answer = prunelab.write_report(result.save(tmp_path / "a")).answers[-1]
    assert "little to spare" in answer
    assert "--set resize=true --precision int8" in answer


@pytest.mark.slow
def test_where_no_cut_passes_the_smallest_input_that_does_is_the_result(monkeypatch):
    def drop(search, candidate):
        return 10.0 if candidate.new_edits or candidate.data.example.shape[-1] < 8 else 0.0

    judged_by(monkeypatch, drop)
    result = prune(fitted(two_convolutions(16), IMAGES), IMAGES, options={"samples": 64, "resize": True})
    assert (result.precision, result.details["input_shape"]) == ("int8", [*IMAGES[0].shape[1:2], 8, 8])
    assert result.pruned.params == result.original.params


@pytest.mark.slow
@pytest.mark.parametrize(("drop", "tried", "named"), [(1.0, [8, 7], ["an input of 7 x 7"]), (9.0, [8], [])])
def test_a_smaller_input_that_is_too_slow_leads_to_the_next_unless_it_loses_much(drop, tried, named, monkeypatch):
    """The cut takes half the time. So should 8 of 12 pixels a side, but only 7 do."""
    sides = []

    def side(candidate):
        return candidate.data.example.shape[-1]

    def size_of(search, candidate):
        sides.append(side(candidate))
        return 0.5 if candidate.new_edits else {12: 1.0, 8: 0.6, 7: 0.5}[side(candidate)]

    monkeypatch.setattr(rounds.Search, "size_of", size_of)
    judged_by(monkeypatch, lambda search, candidate: 10.0 if candidate.new_edits else drop)
    result = prune(fitted(two_convolutions(16), IMAGES), IMAGES, keep="flops=50%", steps=0, latency=True)
    assert [each for each in sides if each < 12] == tried
    assert [each["name"] for each in result.details.get("little_to_spare", {"better": []})["better"]] == named


@pytest.mark.slow
def test_a_budget_that_loses_much_names_flags_that_do_better(cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("prunelab.targets.timing.TURN_SECONDS", 1.0)
    np.savez("images.npz", x=IMAGES[0].numpy(), y=IMAGES[1].numpy())
    prunelab.train(fitted(two_convolutions(16), IMAGES), "images.npz", steps=20, preprocessing="fit").save("base")
    (tmp_path / "own.py").write_text(
        "from tests.networks import two_convolutions\ndef net(): return two_convolutions(16)"
    )
    command = "prune", "base", "--base", "own.py:net", "--data", "images.npz", "--out", "out", "--force"
    assert "little_to_spare" not in cli.json(*command, "--keep", "flops=70%")["details"]
    with monkeypatch.context() as patch:
        ruin_cuts(patch, prunelab.methods.auto.method)
        ruined = cli.json(*command, "--keep", "flops=70%")
    found = ruined["details"]["little_to_spare"]
    assert found["cut"]["speedup"] == pytest.approx(ruined["speedup"])
    assert len(found["better"]) == 2
    for each in found["better"]:
        followed = cli.json(*command, *shlex.split(each["flags"]))
        assert followed["speedup"] > 0.9 * each["speedup"] > 0.9 * ruined["speedup"]
        assert followed["pruned"]["accuracy"] > ruined["pruned"]["accuracy"] + 0.3


def test_a_round_is_not_far_faster_than_it_aims_where_layer_times_mislead(simulated, monkeypatch):
    def with_fixed_part(self, shapes, integer):
        return [5e-4 + simulated_runtime.layer_time(shape, integer) for shape in shapes]

    monkeypatch.setattr(simulated, "time_layers", with_fixed_part)
    monkeypatch.setattr(simulated_runtime, "OVERHEAD", 0)
    monkeypatch.setattr("prunelab.methods.search.max_drop.FIRST_SHARE", 0.5)
    judged_by(monkeypatch, lambda *_: 0.0)
    first, *_ = prune(mlp(), ROWS, precision="float32", latency=True).details["max_drop"]["trials"]
    assert 42 < float(first["keep"].removeprefix("latency=").removesuffix("%")) <= 55
