"""A metric over a whole data set is reported, and decides `max_drop`. The toy is checked against SciPy."""

from functools import cache

import pytest
import torch
from scipy.stats import somersd
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import prunelab
from prunelab.cli import printing
from prunelab.evaluation.figures import title_of
from prunelab.tasks import Match
from prunelab.tasks.registry import TASKS
from tests import toys
from tests.toys.metric import Concordance

TRAIN, VAL, TEST = slice(200), slice(200, 300), slice(300, 400)


@pytest.fixture(autouse=True)
def with_toys(monkeypatch):
    monkeypatch.setattr(Match, "metrics", (*toys.METRICS, *Match.metrics))


@cache
def regression():
    """A model, and targets that are its own outputs with some noise."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1)).eval()
    inputs = torch.randn(400, 8)
    with torch.no_grad():
        return model, inputs, model(inputs) + 0.03 * torch.randn(400, 1)


def loader(rows):
    _, inputs, targets = regression()
    return DataLoader(TensorDataset(inputs[rows], targets[rows]), batch_size=16)


def prune(**settings):
    return prunelab.prune(regression()[0], loader(TRAIN), val=loader(VAL), test=loader(TEST), round_to=1, **settings)


def concordance(model, rows):
    _, inputs, targets = regression()
    with torch.no_grad():
        return (somersd(targets[rows, 0].numpy(), model(inputs[rows])[:, 0].numpy()).statistic + 1) / 2


@pytest.mark.slow
def test_prune_evaluate_and_the_report_give_the_figure_of_the_whole_test_set(tmp_path, capsys):
    model, result = regression()[0], prune(keep="params=25%")
    expected = [concordance(each, TEST) for each in (model, result.model)]
    assert expected[0] > expected[1] > 0.5
    for found in (result, prunelab.evaluate(result.artifact, loader(TRAIN), test=loader(TEST), against=model)):
        assert [each.figures["concordance"] for each in (found.original, found.pruned)] == pytest.approx(expected)
    printing.comparison(result.to_dict())
    assert "Concordance index" in capsys.readouterr().out
    report = prunelab.write_report(result.save(tmp_path / "a"))
    assert f"Concordance index goes from {expected[0]:.4g} to {expected[1]:.4g}" in report.answers[0]


@pytest.mark.parametrize("margin", [0.0, 2.0])
def test_it_decides_max_drop_with_its_margin(margin, monkeypatch):
    monkeypatch.setattr(Concordance, "margin", lambda self, original: margin)
    result = prune(max_drop=3, options={"depth": False})
    found = result.details["max_drop"]
    passed = [each for each in found["trials"] if each["within"]]
    drop = 100 * (concordance(regression()[0], VAL) - concordance(result.model, VAL))
    assert (found["of"], result.pruned.params < result.original.params) == ("concordance", True)
    assert 0 < len(passed) < len(found["trials"])
    assert passed == [each for each in found["trials"] if each["drop_pp"] + margin <= 3]
    assert (passed[-1]["drop_pp"], passed[-1]["margin_pp"]) == (pytest.approx(drop), margin)


def test_a_tasks_own_figures_are_means_over_items_and_not_over_batches():
    class Absolute(prunelab.Task):
        def divergence(self, student, teacher, batch):
            return (student["output"] - teacher["output"]).square().mean()

        def figures(self, outputs, batch):
            return {"absolute_error": (outputs["output"] - batch.labels).abs().ravel()}

        def likeness(self, student, teacher, batch):
            return {"same_sign": (student["output"] * teacher["output"] > 0).ravel()}

    model, inputs, targets = regression()
    result = prune(keep="params=25%", task=Absolute())
    before, after = model(inputs[TEST]), result.model(inputs[TEST])
    assert result.pruned.figures == {"absolute_error": pytest.approx((after - targets[TEST]).abs().mean().item())}
    assert result.likeness == {"same_sign": pytest.approx((before * after > 0).double().mean().item())}


def test_a_name_has_one_title_in_all_tasks():
    assert all(title_of(metric.name) == metric.title for task in TASKS.values() for metric in task.metrics)
    assert title_of("absolute_error") == "Absolute error"
