"""Error is relative to how each channel varies, and entries that a mask fixes do not count."""

import onnxruntime
import pytest
import torch
from torch import nn

import prunelab
from prunelab import Batch, PrunelabError
from prunelab.tasks import Classify, Match
from prunelab.tasks.variation import RelativeError
from tests.any_models import ON_ANY_OUTPUTS
from tests.networks import Net, blobs, fitted

SCALES = torch.tensor([300.0, 200.0, 1.0, 0.01, 0.02])
FILLS = [-1e4, -1e9, torch.finfo().min, -torch.inf]
every_fill = pytest.mark.parametrize("fill", FILLS)


def batch_for(output):
    return Batch((torch.ones(len(output), 1),))


def reported(found, expected, size=16):
    error = RelativeError()
    for pair in zip(found.split(size), expected.split(size), strict=True):
        error.add(*pair, torch.ones_like(pair[1], dtype=torch.bool))
    return error.value()


def divergence(found, expected, task=None):
    batch = batch_for(expected)
    task = (task or Match()).prepared({"x": expected}, batch)
    return task.divergence({"x": found}, {"x": expected}, batch)


@pytest.mark.parametrize(
    ("positions", "axis"), [((), 1), ((12,), 1), ((12,), 2), ((3,), 2), ((6, 6), 1), ((6, 6), 3), ((3, 6, 6), 2)]
)
def test_neither_a_channels_unit_nor_a_grid_changes_the_error(positions, axis):
    values, noise = torch.randn(2, 64, *positions, 5)
    noise = noise * torch.tensor([0, 0, 0, 0.3, 0])
    expected = (noise[..., 3].square().mean() / values[..., 3].var(0).mean() / 5).item()
    grid = 100 * SCALES * torch.rand(*positions, 5)
    after, before = ((each * SCALES + grid).movedim(-1, axis) for each in (values + noise, values))
    assert divergence(after, before) == pytest.approx(expected, rel=1e-3)
    assert reported(after, before) == pytest.approx(expected**0.5, rel=1e-3)


@pytest.mark.parametrize(
    "quiet", [lambda x: 0 * x, lambda x: 5 + 0 * x, lambda x: 5 + 1e-7 * x, lambda x: (x - 14).exp()]
)
def test_a_channel_that_hardly_varies_does_not_drown_the_others(quiet):
    before = torch.stack([torch.rand(64, 9), torch.rand(64, 9), quiet(torch.randn(64, 9))], 1)
    after = before + 1e-4 * torch.randn_like(before)
    assert reported(after, before) < 0.005
    # It still counts once it stirs.
    after[:, 2] += 2
    assert reported(after, before) > 0.2


def test_batches_of_any_size_and_length_give_one_error(monkeypatch):
    monkeypatch.setattr("prunelab.tasks.variation.MOST_VALUES", 5000)
    error = RelativeError()
    for number in range(300):
        before = torch.randn(1, 8 + number % 7, 5) * SCALES
        error.add(before + 0.1 * SCALES, before, torch.ones_like(before, dtype=torch.bool))
    assert error.value() == pytest.approx(0.1, rel=0.05)


@every_fill
@pytest.mark.parametrize("task", ON_ANY_OUTPUTS.values(), ids=ON_ANY_OUTPUTS)
def test_masked_classes_count_as_if_they_were_not_there(task, fill):
    student, teacher = torch.randn(2, 32, 6)
    last = torch.arange(6) > 3
    student.requires_grad_()
    found = divergence(student.masked_fill(last, fill), masked := teacher.masked_fill(last, fill), task)
    assert found.item() == pytest.approx(divergence(student[:, :4], teacher[:, :4], task).item(), rel=1e-4)
    assert torch.autograd.grad(found, student)[0].isfinite().all()
    probe = task.probe({"x": masked}, batch_for(masked))["x"]
    assert (probe[:, :4].isfinite().all(), probe[:, 4:].any()) == (True, False)


@every_fill
def test_positions_whose_classes_are_all_masked_do_not_count(fill):
    student, teacher = torch.randn(2, 8, 6, 3)
    last = (torch.arange(6) > 3)[:, None]
    found = divergence(student.masked_fill(last, fill), teacher.masked_fill(last, fill), Classify())
    assert found == pytest.approx(divergence(student[:, :4], teacher[:, :4], Classify()).item())


ROWS = blobs((10,))


def mlp(outputs):
    return nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, outputs))


def masking(body, fill):
    """As a policy rules out moves: by its input."""
    return Net(lambda m, x: m.body(x).masked_fill((x[:, :4] > 1.5) & (torch.arange(4) > 0), fill), body=body)


@pytest.mark.parametrize("fill", [-1e9, -torch.inf])
@pytest.mark.parametrize("task", [name for name in ON_ANY_OUTPUTS if name != "generate"])
def test_a_model_that_masks_its_outputs_is_pruned_and_honestly_measured(task, fill):
    model, inputs = masking(fitted(mlp(4), ROWS), fill), ROWS[0]
    result = prunelab.prune(model, inputs, test=inputs, keep="params=50%", task=task, steps=3)
    after, before = (each(inputs).detach() for each in (result.model, model))
    free = before > -1e8
    variances = torch.stack([before[free[:, c], c].var() for c in range(4)])
    errors = (after - before).square() / (variances.mean() if task == "embed" else variances)
    assert result.fidelity["output"] == pytest.approx(errors[free].mean().sqrt().item(), rel=1e-3)
    assert (result.fidelity["output"] < 0.3, result.collapsed) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize("fill", [-1e9, -torch.inf])
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_masked_output_is_exported(fill, precision, tmp_path, simulated):
    model, inputs = masking(fitted(mlp(4), ROWS), fill), ROWS[0]
    result = prunelab.prune(model, inputs, test=inputs, keep="params=70%", precision=precision)
    prunelab.export(result.artifact, tmp_path / "a.onnx", data=inputs)
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    (found,) = session.run(None, {session.get_inputs()[0].name: inputs.numpy()})
    expected = result.model(inputs).detach()
    torch.testing.assert_close(torch.from_numpy(found), expected, rtol=0, atol=0.03 * expected.max().item())


def test_a_masks_fill_does_not_hide_a_wrong_export(tmp_path):
    body = Net(lambda m, x: m.layers(x) + torch.randn_like(x[:, :4]), layers=mlp(4))
    with pytest.raises(PrunelabError, match="differ from the PyTorch model's"):
        prunelab.export(masking(body, -1e9), tmp_path / "a.pt2", data=ROWS[0])


@pytest.mark.slow
def test_small_outputs_are_kept_as_well_beside_large_ones_as_alone():
    inputs = torch.randn(600, 10)
    plain = fitted(mlp(5), (inputs, inputs[:, :5].abs()), loss=nn.functional.mse_loss)
    scaled = Net(lambda m, x: (m.body(x) + 50) * SCALES, body=plain)
    results = [prunelab.prune(each, inputs, keep="params=50%") for each in (plain, scaled)]
    alone, beside = ((each(inputs) - plain(inputs))[:, 3:].norm() for each in (results[0].model, results[1].model.body))
    assert beside < 1.2 * alone
    assert results[1].fidelity["output"] == pytest.approx(results[0].fidelity["output"], rel=0.2)
