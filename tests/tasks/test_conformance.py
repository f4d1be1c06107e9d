"""What holds for every task, over the registry and the toy."""

import copy
import json
from functools import cache

import onnxruntime
import pytest
import torch

import prunelab
from prunelab.methods import METHODS
from prunelab.tasks.registry import TASKS
from tests import toys
from tests.any_models import UNet, smooth_images
from tests.networks import fitted

# Only a language model can generate, and only a detector detect. Those have tests of their own.
OWN_MODELS = "generate", "detect"
every_task = pytest.mark.parametrize("task", [name for name in TASKS | toys.TASKS if name not in OWN_MODELS])


@pytest.fixture(autouse=True)
def with_toys(monkeypatch):
    for name, task in toys.TASKS.items():
        monkeypatch.setitem(TASKS, name, task)


@cache
def trained():
    """A model that sorts pixels into three levels of brightness, with its images."""
    torch.manual_seed(0)
    images = smooth_images(200, 8, 8)
    return fitted(UNet(width=8), (images, (2.999 * images[:, 0]).long())), images


def prune(task, **settings):
    model, images = trained()
    return prunelab.prune(model, images[:160], test=images[160:], task=task, round_to=1, **settings)


@cache
def usual(task):
    return prune(task, keep="flops=50%", metric=lambda model: -model(trained()[1]).abs().mean())


def divergence(task, model):
    original, images = trained()
    with torch.no_grad():
        batch, before = prunelab.Batch((images[160:],)), {"output": original(images[160:])}
        return TASKS[task].prepared(before, batch).divergence({"output": model(images[160:])}, before, batch)


@every_task
def test_auto_is_far_nearer_than_a_cut_by_magnitude_and_says_how_near(task):
    (model, images), result = trained(), usual(task)
    assert result.pruned.flops <= result.original.flops / 2
    assert (
        divergence(task, result.model) < divergence(task, prune(task, keep="flops=50%", method="magnitude").model) / 5
    )
    before, after = model(images[160:]), result.model(images[160:])
    found = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    variances = before.var(0).mean((1, 2))
    by_channel = (after - before).square().mean((0, 2, 3)) / (variances.mean() if task == "embed" else variances)
    assert found["fidelity"] == {"output": pytest.approx(by_channel.mean().sqrt().item(), rel=1e-3)}
    assert (found["task"], found["pruned"]["accuracy"], found["delta_accuracy_pp"]) == (task, None, None)
    metrics = [-each(images).abs().mean().item() for each in (model, result.model)]
    assert [found["original"]["metric"], found["pruned"]["metric"]] == pytest.approx(metrics)


@pytest.mark.slow
@every_task
def test_steps_bring_it_nearer(task):
    cut, tuned = (prune(task, keep="flops=15%", steps=steps, training={"keep_best": False}) for steps in (0, 40))
    assert divergence(task, tuned.model) < 0.9 * divergence(task, cut.model)


@every_task
def test_the_artifact_reopens_evaluates_and_reports(task, tmp_path):
    (model, images), result = trained(), usual(task)
    loaded = prunelab.load(result.save(tmp_path / "a"), base=UNet(width=8))
    assert loaded.model(images).equal(result.model(images))
    comparison = prunelab.evaluate(loaded, images, test=images[160:], against=model)
    assert (comparison.fidelity, comparison.pruned.flops) == (pytest.approx(result.fidelity), result.pruned.flops)
    report = prunelab.write_report(tmp_path / "a")
    assert f"at most {result.fidelity['output']:.1%}" in report.answers[0]
    assert (tmp_path / "a/figures/examples.svg").read_text().count("<image") == 9


def test_a_task_that_is_in_no_registry_prunes_saves_reopens_and_evaluates(tmp_path):
    class Magnitudes(prunelab.Task):
        name = "magnitudes"

        def divergence(self, student, teacher, batch):
            return (student["output"].abs() - teacher["output"].abs()).square().mean() / teacher["output"].var()

    (model, images), result = trained(), prune(Magnitudes(), keep="flops=50%")
    assert result.pruned.flops <= result.original.flops / 2
    loaded = prunelab.load(result.save(tmp_path / "a"), base=UNet(width=8))
    assert (loaded.model(images).equal(result.model(images)), loaded.manifest.task) == (True, "magnitudes")
    comparison = prunelab.evaluate(loaded, images, test=images[160:], against=model)
    assert comparison.fidelity == pytest.approx(result.fidelity)


@pytest.mark.slow
@every_task
def test_int8_is_measured_on_its_file_which_takes_any_size(task, tmp_path, simulated):
    model, images = trained()
    result = prune(task, precision="int8", steps=5, metric=lambda each: each(images).mean())
    prunelab.export(result.artifact, file := tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(file)
    assert result.pruned.metric == pytest.approx(session.run(["output"], {"image": images.numpy()})[0].mean())
    assert 0 < result.fidelity["output"] < 0.05
    wide = smooth_images(3, 12, 20)
    found = torch.from_numpy(session.run(["output"], {"image": wide.numpy()})[0])
    assert (found - model(wide)).norm() < 0.05 * model(wide).norm()


@pytest.mark.slow
@pytest.mark.parametrize("task", ["match", pytest.param("embed", marks=pytest.mark.slow)])
def test_max_drop_decides_by_val_metric_and_never_by_metric(task):
    model, images = trained()
    before, tested = model(images[:50]), []

    def likeness(each):
        return -100 * (each(images[:50]) - before).norm() / before.norm()

    result = prune(task, max_drop=5, val_metric=likeness, metric=lambda each: len(tested.append(each) or tested))
    assert (-5 <= likeness(result.model) < 0, len(tested)) == (True, 2)
    assert result.flops_reduction_pct > 20


@pytest.mark.slow
@every_task
def test_max_drop_without_a_metric_decides_by_likeness(task):
    result = prune(task, max_drop=3)
    trials = result.details["max_drop"]["trials"]
    assert {each["within"] for each in trials} == {True, False}
    assert next(iter((result.likeness or {}).values()), 1 - result.fidelity["output"]) > 0.95


@pytest.mark.parametrize("method", sorted(METHODS))
def test_a_method_runs_without_labels_or_says_at_once_that_it_needs_them(method):
    keep = "weights=60%" if "weights" in METHODS[method].budgets else "flops=60%"
    request = {"method": method, "keep": keep, "steps": 3}
    if not METHODS[method].any_task:
        with pytest.raises(prunelab.PrunelabError, match=f"{method} needs class labels"):
            prune("match", **request)
    elif method != "auto":
        model, images = trained()
        with pytest.raises(prunelab.PrunelabError, match='recovery="labels" needs class labels'):
            prunelab.prune(model, images, **request)
        if "blocks" not in method:
            result = prunelab.prune(copy.deepcopy(model), images, recovery="distill", **request)
            assert (result.steps, result.pruned.nonzero_params < 0.8 * result.original.params) == (3, True)
