import json
import shlex
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import prunelab
from prunelab.methods.search import rounds
from prunelab.report.frontier import describe_changes
from tests import simulated_runtime
from tests.any_models import UNet, smooth_images
from tests.networks import blobs, fitted, tinted, two_convolutions
from tests.simulated_runtime import QUICK, model_time

TRAIN, TEST = tinted(side=12), tinted(200, side=12, seed=1)
ROWS = blobs((12,), count=400)
FLOAT = {"precision": "float32", "latency_options": QUICK, "options": {"samples": 64}}


@pytest.fixture(autouse=True)
def by_flops(simulated, monkeypatch):
    """Time follows the image's size too."""
    monkeypatch.setattr(
        simulated_runtime, "layer_time", lambda shape, integer=False: 1e-6 * shape.flops / (1 + integer)
    )


def mlp(width=64):
    return fitted(nn.Sequential(nn.Linear(12, width), nn.ReLU(), nn.Linear(width, 4)), ROWS)


@pytest.mark.slow
def test_each_point_is_an_artifact_with_the_figures_that_are_listed(tmp_path):
    model, steps = fitted(two_convolutions(24), TRAIN), []
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        found = prunelab.frontier(model, TRAIN, test=TEST, out=tmp_path / "f", points=3, steps=150, **FLOAT).to_dict()
    assert found["steps"] == len(steps) == 150
    assert [each["name"] for each in found["baselines"]] == ["original", "input-9x9", "input-6x6"]
    speedups = [each["speedup"] for each in found["points"]]
    assert 1 < speedups[0] < speedups[1]
    for point in found["points"] + found["baselines"]:
        artifact = prunelab.load(point["path"], base=model)
        images = artifact.preprocessing(TEST[0])
        assert list(images.shape[1:]) == point["input_shape"]
        assert point["accuracy"] == pytest.approx(float((artifact.model(images).argmax(1) == TEST[1]).float().mean()))
        assert point["speedup"] == pytest.approx(
            model_time(model, TEST[0][:1]) / model_time(artifact.model, images[:1])
        )
        # Wilson's interval, from its definition.
        for end in point["accuracy_interval"]:
            assert abs(end - point["accuracy"]) == pytest.approx(1.96 * np.sqrt(end * (1 - end) / 200), abs=1e-4)


@pytest.mark.slow
def test_the_command_writes_a_report_whose_export_commands_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = np.array(["<b>a</b>", "=b", "c", "d"])
    np.savez("rows.npz", x=ROWS[0].numpy(), y=names[ROWS[1]])
    prunelab.train("mlp:64", "rows.npz", steps=100).save("base")
    monkeypatch.setattr("prunelab.targets.timing.TURN_SECONDS", 1e-6)
    monkeypatch.setattr("prunelab.targets.timing.FEWEST_TURNS", 1)
    found = cli.json("frontier", "base", "--data", "rows.npz", "--out", "my front", "--points", 2)
    assert [each["precision"] for each in found["baselines"]] == ["float32", "int8"]
    assert "validation samples cannot tell models apart" in found["cautions"][0]
    assert "it takes 677" in found["cautions"][0]
    fastest = found["points"][-1]
    assert fastest["precision"] == "int8"
    assert cli.json("evaluate", fastest["path"], "--data", "rows.npz")["accuracy"] == fastest["accuracy"]
    page = (tmp_path / "my front/report.html").read_text(encoding="utf-8")
    assert page.index("<img") < page.index("<table")
    assert "<b>" not in page
    command = (tmp_path / "my front/tables/export.csv").read_text().splitlines()[1].split(",")[1]
    assert cli(*shlex.split(command)[1:]).exit_code == 0
    assert (tmp_path / "model.onnx").is_file()
    assert "fewer FLOPs" in cli("report", fastest["path"]).stdout
    assert "--force" in cli.refusal("frontier", "base", "--data", "rows.npz", "--out", "my front")


@pytest.mark.slow
def test_a_new_frontier_takes_away_the_old_points_and_nothing_else(tmp_path):
    result = prunelab.frontier(mlp(512), ROWS, out=tmp_path / "f", points=2, **FLOAT)
    (tmp_path / "f/notes.txt").write_text("mine")
    del result.points[1]
    result.save(tmp_path / "f", force=True)
    assert {each.name for each in (tmp_path / "f").iterdir()} == {"frontier.json", "notes.txt", "original", "point-1"}
    assert json.loads((tmp_path / "f/frontier.json").read_text())["points"][0]["path"] == "point-1"


@pytest.mark.slow
def test_each_round_of_a_plain_mlp_aims_at_a_share_of_the_last_ones_time():
    """Its shallower version joins a split layer again, and is the larger."""
    found = prunelab.frontier(mlp(512), ROWS, points=2, **FLOAT)
    assert found.points[1].speedup > 1.2 * found.points[0].speedup > 1.2**2


@pytest.mark.slow
def test_a_split_layer_counts_as_one():
    model = mlp(512)
    options = {"samples": 64, "min_width": 1, "inputs": False, "depth": False}
    (point,) = prunelab.frontier(model, ROWS, points=1, **FLOAT | {"options": options}).to_dict()["points"]
    assert point["kept"]["layers"] == [2, 2]
    assert point["kept"]["channels"] == [516, 516]
    assert describe_changes(point, point) in ("1 split in two", "2 split in two")


@pytest.mark.slow
def test_a_small_given_model_gets_as_many_steps_in_its_first_round_as_in_its_last(monkeypatch):
    steps, distil = [], rounds.distil
    monkeypatch.setattr(
        rounds, "distil", lambda problem, cut: steps.append(problem.trainer.allowed) or distil(problem, cut)
    )
    prunelab.frontier([mlp(512), mlp(32)], ROWS, points=2, steps=30, **FLOAT)
    assert steps == [15, 15]
    prunelab.frontier(mlp(512), ROWS, points=3, steps=70, **FLOAT)
    assert steps[2:] == [10, 20, 40]


def test_the_steps_go_to_the_model_that_leads(monkeypatch):
    widths, best_cut = [], rounds.best_cut
    monkeypatch.setattr(
        rounds, "best_cut", lambda *a: widths.append(len(next(a[0].original.parameters()))) or best_cut(*a)
    )
    found = prunelab.frontier([mlp(512), mlp(32)], ROWS, points=2, steps=30, **FLOAT)
    assert max(widths) == 32
    assert {each.source for each in found.points} == {"Sequential (2)"}
    assert found.points[-1].speedup > 15


@pytest.mark.slow
def test_a_point_that_collapses_is_dropped_and_the_others_stand(monkeypatch, capsys):
    after, calls = rounds.Cutter.cut, []

    def second_collapses(*arguments):
        calls.append(cut := after(*arguments))
        if len(calls) == 2:
            next(cut.model.parameters()).data.zero_()
        return cut

    monkeypatch.setattr(rounds.Cutter, "cut", second_collapses)
    found = prunelab.frontier(mlp(), ROWS, points=3, **FLOAT)
    assert "Round 2 of 3: the model collapsed, and is dropped. About" in capsys.readouterr().err
    assert len(calls) == 3
    assert min(each.measurement.accuracy for each in found.points) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(("edge", "first_share", "points"), [(5, 0.1, 4), (1.4, 0.67, 2)])
def test_rounds_go_to_the_step_in_which_the_first_and_third_point_are_lost(edge, first_share, points, monkeypatch):
    def cliff(search, candidate):
        size = search.size_of(candidate)
        return (0.0 if size > 1 / edge else 8.0) + 1 - size, 0.0

    monkeypatch.setattr(rounds.Search, "drop_of", cliff)
    monkeypatch.setattr("prunelab.methods.search.frontier.UNTRAINED_SHARE", first_share)
    found = prunelab.frontier(mlp(512), ROWS, points=points, **FLOAT)
    within = max(each.speedup for each in found.points if each.validation_drop <= 1)
    beyond = min(each.speedup for each in found.points if each.validation_drop > 3)
    assert within < edge < beyond < 1.4 * within


@pytest.mark.slow
def test_an_int8_points_last_steps_see_the_rounding(monkeypatch):
    phases, distil = [], rounds.distil

    def recorded(problem, cut):
        phases.append((cut.number_format.value, problem.trainer.allowed))
        return distil(problem, cut)

    monkeypatch.setattr(rounds, "distil", recorded)
    found = prunelab.frontier(mlp(512), ROWS, points=1, steps=50, **FLOAT | {"precision": "int8"})
    assert phases == [("float32", 40), ("int8", 10)]
    assert (found.points[-1].artifact.precision, found.points[-1].result.steps) == ("int8", 50)


@pytest.mark.slow
def test_the_test_split_decides_nothing():
    run = partial(prunelab.frontier, mlp(), ROWS, points=2, steps=20, **FLOAT)
    first, second = (run(test=(ROWS[0][:50], labels)).points for labels in (ROWS[1][:50], ROWS[1][1:51]))
    assert first[0].measurement.accuracy > 0.9 > second[0].measurement.accuracy
    for a, b in zip(first, second, strict=True):
        torch.testing.assert_close(a.artifact.model.state_dict(), b.artifact.model.state_dict())


@pytest.mark.slow
def test_a_stopped_run_goes_on_and_ends_the_same(tmp_path):
    run, steps = partial(prunelab.frontier, mlp(), ROWS, points=2, steps=60, **FLOAT), []
    whole = run()

    def stop_at_40(*_):
        steps.append(1)
        if len(steps) == 40:
            raise KeyboardInterrupt

    with register_optimizer_step_post_hook(stop_at_40):
        with pytest.raises(KeyboardInterrupt):
            run(checkpoint=tmp_path, checkpoint_every=0)
        resumed = run(checkpoint=tmp_path)
    assert len(steps) == 61
    for a, b in zip(whole.points, resumed.points, strict=True):
        torch.testing.assert_close(a.artifact.model.state_dict(), b.artifact.model.state_dict())


@pytest.mark.slow
def test_a_model_with_images_for_outputs_gets_a_frontier_and_a_report(tmp_path, capsys):
    found = prunelab.frontier(UNet(1).eval(), smooth_images(60), task="match", points=1, steps=4, **FLOAT)
    assert "not resized: only an image classifier's" in capsys.readouterr().err
    assert found.points[0].result.fidelity["output"] < 1 / 3
    assert "Accuracy" not in prunelab.write_report(found.save(tmp_path / "f")).path.read_text(encoding="utf-8")


def test_models_that_do_not_go_together_are_refused():
    with pytest.raises(prunelab.PrunelabError, match="Model 2 has another task"):
        prunelab.frontier([mlp(), nn.Linear(12, 5)], ROWS)
    first, second = (prunelab.train(mlp(), ROWS, steps=1, seed=seed).artifact for seed in (0, 1))
    with pytest.raises(prunelab.PrunelabError, match="Model 2 split this data otherwise"):
        prunelab.frontier([first, second], ROWS)
    with pytest.raises(prunelab.PrunelabError, match="at least one model"):
        prunelab.frontier([], ROWS)


@pytest.mark.slow
def test_max_drop_gives_its_result_most_of_the_steps(monkeypatch):
    made, trained = [], rounds.Search.trained
    monkeypatch.setattr(rounds.Search, "trained", lambda *a: made.append(trained(*a)) or made[-1])
    result = prunelab.prune(mlp(), ROWS, val=ROWS, max_drop=3, steps=180, options={"samples": 64})
    assert result.model is made[-1].model
    assert made[-1].steps > result.steps / 2 == 90
    assert result.flops_reduction_pct > 75


@pytest.mark.slow
@pytest.mark.parametrize("steps", [0, 36])
def test_max_drop_with_a_target_is_by_its_time(steps):
    model, settings = mlp(), {"latency_options": QUICK, "options": {"samples": 64}}
    result = prunelab.prune(model, ROWS, val=ROWS, max_drop=2, target="onnxruntime", steps=steps, **settings)
    share = model_time(result.model, ROWS[0][:1]) / model_time(model, ROWS[0][:1])
    (asked,) = result.budget["requested"]
    assert 1 / result.speedup == pytest.approx(share)
    assert share <= float(asked.removeprefix("latency=").removesuffix("%")) / 100 < 0.6


def test_a_stored_frontier_still_gets_its_report(tmp_path):
    report = prunelab.write_report(Path(__file__).with_name("stored-frontier"), tmp_path)
    assert "the fastest is point-" in report.answers[0]
    assert tmp_path / "tables/classes.csv" in report.files
