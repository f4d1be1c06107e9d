"""`--repair` for the methods other than auto."""

import pytest
import torch
from torch import nn

import prunelab
from prunelab.methods import METHODS
from tests.methods.test_conformance import TEST, TRAIN, prune, same_weights, trained
from tests.networks import Branching, blobs

STRUCTURED = [name for name, method in sorted(METHODS.items()) if method.takes_repair]


def error(result):
    return (result.model.eval()(TEST[0]) - trained()(TEST[0])).square().mean().item()


@pytest.mark.slow
@pytest.mark.parametrize("method", STRUCTURED)
def test_the_same_cut_comes_nearer_to_the_original(method):
    # So low a rate leaves the weights to the cut and the repair.
    settings = {"steps": 2, "training": {"lr": 1e-9}, "train_limit": 256, "recovery": "distill"}
    plain, repaired = (prune(method, repair=repair, **settings) for repair in (False, True))
    assert repaired.artifact.manifest.edits == plain.artifact.manifest.edits
    assert (repaired.steps, repaired.details["repaired"], "repaired" in plain.details) == (2, True, False)
    assert error(repaired) < error(plain)


def test_a_unit_that_has_a_twin_is_made_up_for_exactly():
    model, data = nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 4)).eval(), blobs((6,), count=600)
    for parameter in model[0].parameters():
        parameter.data[3] = parameter.data[0] / 4
    model[2].weight.data[:, 3] = torch.tensor([0.1, -0.1, 0.1, -0.1])
    plain, repaired = (
        prunelab.prune(model, data, method="magnitude", keep="width=75%", repair=repair).model(data[0])
        for repair in (False, True)
    )
    assert (plain - model(data[0])).abs().max() > 0.02
    torch.testing.assert_close(repaired, model(data[0]), atol=1e-3, rtol=0)


def test_blocks_are_all_removed_before_the_steps_and_each_phase_keeps_its_own():
    found = prune("first-blocks", repair=True, steps=3, per_phase=True)
    assert ([each["steps"] for each in found.details["rounds"]], found.steps) == ([0, 0], 6)


@pytest.mark.slow
def test_it_adds_nothing_to_auto_and_is_refused_where_it_cannot_work():
    assert same_weights(*(prune("auto", steps=0, repair=repair).model for repair in (False, True)))
    with pytest.raises(prunelab.PrunelabError, match="han cuts single weights"):
        prune("han", repair=True)
    with pytest.raises(prunelab.PrunelabError, match="export"):
        prunelab.prune(Branching(), TRAIN, method="consensus", keep="flops=80%", repair=True)


@pytest.mark.slow
def test_the_flag(cli, digits_resnet, tmp_path):
    command = "prune", digits_resnet, "--data", "digits", "--method", "random", "--keep", "flops=60%", "--no-latency"
    command += "--train-limit", 256
    plain = cli(*command, "--out", tmp_path / "plain")
    assert plain.exit_code in (0, 3)
    repaired = cli.json(*command, "--repair", "--out", tmp_path / "repaired")
    assert repaired["pruned"]["accuracy"] > prunelab.evaluate(tmp_path / "plain", "digits").accuracy + 0.2
    assert prunelab.load(tmp_path / "repaired").manifest.provenance[-1]["repair"] is True
