"""Plans are tried, and their measured losses correct the estimates."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import prunelab
from prunelab.methods.auto.analysis import Widths
from prunelab.methods.auto.cuts import Cuts
from prunelab.methods.auto.overhead import FLOPS_PER_LAYER, FLOPS_PER_VALUE, Overhead
from prunelab.methods.auto.planning import Planner
from prunelab.methods.auto.trials import Corrections, Proposal, Tried, try_plans
from prunelab.structure.cost import measure_cost
from tests.networks import digit_tensors, fitted, small_resnet

TRAIN, TEST = digit_tensors()
# Eight places from the input to the outputs, of two kinds in turn. A plan removes three.
TRAITS = np.column_stack([np.linspace(1, -1, 8), np.arange(8) % 2, 1 - np.arange(8) % 2])
PLANS = [np.isin(np.arange(8), gone, invert=True).astype(int) for gone in itertools.combinations(range(8), 3)]


def proposer(estimates, slowness=lambda plan: 1.0):
    def propose(factors):
        plan = min(PLANS, key=lambda each: (1 - each) @ (estimates * factors))
        return Proposal(plan, factors, (1 - plan) * estimates, slowness(plan))

    return propose


def test_six_trials_come_near_the_best_of_all_plans_when_the_estimates_are_biased():
    first, kept = [], []
    for seed in range(30):
        random = np.random.default_rng(seed)
        estimates = random.uniform(0.5, 2, 8)
        truth = 7 * estimates * np.exp(TRAITS @ random.normal(size=3))
        tried = try_plans(TRAITS, proposer(estimates), lambda plan, truth=truth: (1 - plan) @ truth, most=6)
        least = np.sort(truth)[:3].sum()
        assert len({each.proposal.plan.tobytes() for each in tried}) == len(tried) <= 6
        first.append(tried[0].loss / least)
        kept.append(min(each.loss for each in tried) / least)
    assert np.mean(kept) < 1.03 < 1.5 < np.mean(first)


def test_the_corrections_find_the_factors_that_the_measurements_were_made_with():
    estimates, factors = np.linspace(1, 2, 8), 3 * np.exp(TRAITS @ [-0.8, 0.5, -0.5])
    tried = [
        Tried(Proposal(plan, factors, (1 - plan) * estimates), (1 - plan) @ (estimates * factors)) for plan in PLANS
    ]
    assert Corrections(TRAITS, tried).factors == pytest.approx(factors, rel=0.02)


def test_nothing_is_tried_if_the_estimates_leave_no_choice():
    estimates = np.array([1, 1, 1, 1e3, 1e3, 1e3, 1e3, 1e3])
    assert try_plans(TRAITS, proposer(estimates), lambda plan: pytest.fail("measured"), most=6) == []


@pytest.mark.parametrize(("loss", "count"), [(1e-6, 1), (np.inf, 4)])
def test_a_plan_without_loss_ends_the_trials_and_one_that_is_ruined_does_not(loss, count):
    assert len(try_plans(TRAITS, proposer(np.linspace(1, 1.2, 8)), lambda plan: loss, most=4)) == count


def test_where_no_plan_loses_much_the_surcharge_decides():
    faster, nearer = (Proposal(PLANS[0], np.ones(8), np.ones(8), surcharge=each) for each in (0.001, 0.002))
    assert Tried(faster, 4e-4).score < Tried(nearer, 1e-4).score
    assert Tried(faster, 4e-2).score > Tried(nearer, 1e-2).score


def divergence(result, model):
    with torch.no_grad():
        after, before = ((each(TEST[0]) / 4).log_softmax(1) for each in (result.model, model))
    return float((before.exp() * (before - after)).sum(1).mean())


@pytest.mark.slow
def test_trials_overrule_wrong_estimates(monkeypatch):
    """The estimates are told that the later a cut is, the less it loses."""
    torch.manual_seed(0)
    model, choices = fitted(small_resnet(), TRAIN, steps=120), Cuts.choices
    monkeypatch.setattr(Cuts, "choices", lambda cuts, *rest: choices(cuts, *rest).weighted(5 ** cuts.traits()[:, 0]))
    request = {"test": TEST, "keep": "flops=50%", "round_to": 1, "latency": False}
    estimated = prunelab.prune(model, TRAIN, options={"samples": 256, "plans": 1}, **request)
    tried = prunelab.prune(model, TRAIN, options={"samples": 256, "plans": 6}, **request)
    assert "plans" not in estimated.details
    plans = tried.details["plans"]
    assert [each["kept"] for each in plans] == [each is min(plans, key=lambda p: p["divergence"]) for each in plans]
    assert tried.pruned.flops <= 0.5 * tried.original.flops
    # The share differs between processors, since the model is trained here.
    assert divergence(tried, model) < 0.9 * divergence(estimated, model)


def test_the_overhead_is_the_flops_of_a_twin_with_padded_widths_and_the_traffic_of_each_split(monkeypatch):
    def chain(first, second):
        layers = nn.Conv2d(1, first, 3), nn.ReLU(), nn.Conv2d(first, second, 3), nn.ReLU(), nn.Conv2d(second, 48, 3)
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 10))

    def flops(*widths):
        return measure_cost(chain(*widths), TRAIN[0][:1]).flops

    planners, plan = [], Planner.within_budget
    monkeypatch.setattr(Planner, "within_budget", lambda self: planners.append(self) or plan(self))
    prunelab.prune(chain(48, 48), TRAIN, test=TEST, limit=8, keep="flops=100%", latency=False)
    cuts = planners[0]._cuts
    overhead, whole = Overhead(cuts, {}), cuts.choices(Widths(), {}).uncut()
    assert overhead.in_flops(whole) == 0
    assert overhead.in_flops(np.array([24, 8, *whole[2:]])) == pytest.approx(flops(32, 16) - flops(24, 8))
    split = whole.copy()
    split[-2] = 16
    (made,) = cuts.cut(split).splits
    positions = {"2": 4 * 4, "4": 2 * 2}[made.layer]
    assert overhead.in_flops(split) == pytest.approx(FLOPS_PER_VALUE * 16 * positions + FLOPS_PER_LAYER)
