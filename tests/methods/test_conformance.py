"""The seven rules that hold for every method, over the whole registry."""

import copy
import json
import math
import re
from contextlib import suppress
from fractions import Fraction
from functools import cache

import pytest
import torch
from safetensors.torch import save
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.flop_counter import FlopCounterMode

import prunelab
from prunelab.methods import METHODS
from prunelab.methods.budget import KINDS
from prunelab.structure.edits.layers import SelectInputs
from prunelab.training import Journal
from tests.networks import digit_tensors, small_resnet

TRAIN, TEST = digit_tensors()
STEPS = 23
every_method = pytest.mark.parametrize("method", sorted(METHODS))


def untrained(method=None):
    """A model that the method applies to."""
    if method == "fresh":
        return nn.Sequential(
            nn.Flatten(), nn.Linear(64, 80), nn.ReLU(), nn.Linear(80, 48), nn.ReLU(), nn.Linear(48, 10)
        )
    return small_resnet()


def trained(method=None):
    return _trained(method if method == "fresh" else None)


@cache
def _trained(method):
    torch.manual_seed(0)
    return prunelab.train(untrained(method), TRAIN, test=TEST, steps=80, training={"lr": 0.03}).model.eval()


def kind(method):
    return "weights" if "weights" in METHODS[method].budgets else "flops"


def nonzero_weights(model):
    return sum(
        int(layer.weight.count_nonzero()) for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)
    )


def size(result, method):
    return nonzero_weights(result.model) if kind(method) == "weights" else result.pruned.flops


def prune(method, model=None, **settings):
    defaults = {"keep": f"{kind(method)}=60%", "steps": STEPS, "test": TEST, "train_limit": 64}
    if method == "obd":
        defaults["options"] = {"samples": 8}
    return prunelab.prune(
        copy.deepcopy(trained(method)) if model is None else model, TRAIN, method=method, **defaults | settings
    )


@cache
def usual(method):
    """A run, with the model that it was given and the optimiser steps seen from outside."""
    given, steps = copy.deepcopy(trained(method)).train(), []
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        return prune(method, given), given, len(steps)


def same_weights(first, second):
    a, b = first.state_dict(), second.state_dict()
    return a.keys() == b.keys() and all(a[key].equal(b[key]) for key in a)


@every_method
def test_1_the_callers_model_stays_and_the_result_is_ordinary(method, tmp_path):
    result, given, _ = usual(method)
    assert same_weights(given, trained(method))
    assert all(module.training for module in given.modules())
    assert not {p.data_ptr() for p in given.parameters()} & {p.data_ptr() for p in result.model.parameters()}
    known = {type(module) for module in given.modules()} | ({SelectInputs} if method == "fresh" else set())
    for module in [*result.model.modules(), *given.modules()]:
        assert type(module) in known or type(module).__module__.startswith("torch.nn.modules")
        assert not any([module._forward_hooks, module._forward_pre_hooks, module._backward_hooks])
        assert set(module._parameters) <= {"weight", "bias"}
        assert set(module._buffers) <= (
            {"indices"} if type(module) is SelectInputs else {"running_mean", "running_var", "num_batches_tracked"}
        )
    assert all(p.grad is None and p.is_contiguous() for p in result.model.parameters())

    again, inputs = copy.deepcopy(result.model).eval(), TEST[0][:5]
    assert again(inputs).shape == (5, 10)
    torch.testing.assert_close(torch.export.export(again, (inputs,)).module()(inputs), again(inputs))
    assert prunelab.load(result.save(tmp_path / "a"), base=untrained(method)).model(inputs).equal(again(inputs))
    again.train()(inputs).square().sum().backward()
    assert all(parameter.grad is not None for parameter in again.parameters())


@every_method
def test_2_sizes_are_those_of_the_tensors(method):
    result = usual(method)[0]
    with FlopCounterMode(display=False) as counter:
        copy.deepcopy(result.model).eval()(TEST[0][:1])
    parameters = torch.cat([parameter.flatten() for parameter in result.model.parameters()])
    assert result.pruned.flops == counter.get_total_flops() // 2
    assert result.pruned.params == len(parameters)
    shrunk = result.pruned.flops < result.original.flops, result.pruned.params < result.original.params
    assert shrunk == (kind(method) == "flops",) * 2
    assert result.pruned.nonzero_params == (parameters != 0).sum()


def test_2_zeros_are_not_fewer_flops():
    sparse = copy.deepcopy(trained())
    sparse[0].weight.data[:6] = 0
    dense, zeroed = (prunelab.evaluate(model, TEST) for model in (trained(), sparse))
    assert (zeroed.flops, zeroed.params, zeroed.nonzero_params) == (dense.flops, dense.params, dense.params - 54)


@pytest.mark.slow
@every_method
def test_3_a_budget_is_a_ceiling_and_is_shown(method):
    result = usual(method)[0]
    # One channel of one block, or else a whole block.
    step = 0.025 if "width" in METHODS[method].budgets else 0.25
    budget = result.to_dict()["budget"]
    assert (budget["requested"], budget["achieved"][kind(method)]) == ([f"{kind(method)}=60%"], size(result, method))
    if kind(method) == "weights":
        assert size(result, method) == nonzero_weights(trained()) * 6 // 10
        assert size(prune(method, keep=["weights=90%", "weights=5000"]), method) == 5000
    else:
        assert 0.6 - step < result.pruned.flops / result.original.flops <= 0.6
        assert prune(method, keep=["flops=90%", "params=5000"]).pruned.params <= 5000


@pytest.mark.slow
@every_method
def test_3_a_budget_out_of_reach_is_refused_before_training_with_the_smallest_size(method):
    model, steps = copy.deepcopy(trained(method)), []
    with (
        register_optimizer_step_post_hook(lambda *_: steps.append(1)),
        pytest.raises(prunelab.PrunelabError) as refusal,
    ):
        prune(method, model, keep=f"{kind(method)}=0.001%")
    assert not steps
    count, keep = re.search(r"smallest size is ([\d,]+) \w+ \((.*?)\)", str(refusal.value)).groups()
    least = int(count.replace(",", ""))
    smallest = prune(method, keep=keep)
    if size(smallest, method) != least:
        # The share is rounded up, which can leave room for a finer cut.
        assert smallest.budget["met"]
        assert size(prune(method, keep=f"{kind(method)}={least}"), method) == least
    assert all(layer.out_channels >= 2 for layer in smallest.model.modules() if isinstance(layer, nn.Conv2d))


@every_method
def test_3_only_the_declared_kinds_of_budget_are_taken(method):
    others = set(KINDS) - set(METHODS[method].budgets)
    assert others
    for other in others:
        with pytest.raises(prunelab.PrunelabError, match=f"not in {other}"):
            prune(method, keep=f"{other}=50%")


@pytest.mark.parametrize("method", [name for name in sorted(METHODS) if "width" in METHODS[name].budgets])
def test_3_width_is_exact(method):
    assert math.ceil(0.28 * 25) != math.ceil(Fraction("0.28") * 25) == 7
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 25), nn.ReLU(), nn.Linear(25, 40), nn.ReLU(), nn.Linear(40, 10))
    pruned = prune(method, model, keep="width=28%,4%").model
    assert [layer.out_features for layer in pruned if isinstance(layer, nn.Linear)] == [7, 2, 10]


@every_method
def test_4_steps_are_a_total(method):
    result, _, seen = usual(method)
    assert result.to_dict()["steps"] == seen == STEPS
    if METHODS[method].must_train:
        with pytest.raises(prunelab.PrunelabError, match="steps="):
            prune(method, steps=None)
    else:
        assert prune(method, steps=None).steps == 0


@pytest.mark.slow
@every_method
def test_5_and_6_the_seed_decides_and_the_test_split_does_not(method):
    torch.manual_seed(99)
    state = torch.get_rng_state()
    other_test = (TEST[0].flip(2), TEST[1].roll(1))
    assert same_weights(prune(method, test=other_test).model, usual(method)[0].model)
    assert torch.get_rng_state().equal(state)
    assert not same_weights(prune(method, seed=1).model, usual(method)[0].model)


@pytest.mark.slow
@every_method
def test_7_a_collapse_is_reported(method):
    assert not usual(method)[0].collapsed
    result = prune(method, training={"lr": 1e30})
    assert result.to_dict()["collapsed"] is True
    assert all(tensor.isfinite().all() for tensor in result.model.state_dict().values())


def test_fresh_refuses_what_it_cannot_honour():
    for settings in ({"protect": ["1"]}, {"recovery": "distill"}, {"repair": True}):
        with pytest.raises(prunelab.PrunelabError, match=r"keeps no"):
            prune("fresh", **settings)
    with pytest.raises(prunelab.PrunelabError, match="only Linear layers"):
        prune("fresh", trained())


@pytest.mark.slow
def test_fresh_meets_a_budget_of_flash_and_refuses_one_under_its_floor(tmp_path):
    result = prune("fresh", keep="flash=6KB")
    written = prunelab.export(result.artifact, tmp_path / "c", format="c")
    assert 5 * 1024 < written.flash_bytes == result.budget["achieved"]["flash"] <= 6 * 1024
    with pytest.raises(prunelab.PrunelabError, match=r"smallest size is [\d,]+ bytes"):
        prune("fresh", keep="flash=50")


@pytest.mark.slow
@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"fresh"}))
def test_protected_layers_keep_their_shape(method):
    result = prune(method, keep=f"{kind(method)}=80%", protect=["4"])
    assert [p.shape for p in result.model[4].parameters()] == [p.shape for p in trained()[4].parameters()]
    assert nonzero_weights(result.model[4]) == nonzero_weights(trained()[4])
    assert result.budget["achieved_pct"][kind(method)] <= 80


@pytest.mark.slow
@every_method
def test_a_run_that_is_stopped_again_and_again_ends_the_same_and_repeats_no_step(method, tmp_path, monkeypatch):
    write, steps, stops = Journal.write, [], []

    def write_and_stop(*arguments):
        write(*arguments)
        if len(steps) in (6, 13, 22) and len(steps) not in stops:
            stops.append(len(steps))
            raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "write", write_and_stop)
    # Three batches make an epoch, so most stops fall within one.
    settings = {"train_limit": 48, "training": {"batch_size": 16}}
    whole, result = prune(method, **settings), None
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        while result is None:
            with suppress(KeyboardInterrupt):
                result = prune(method, checkpoint=tmp_path, checkpoint_every=0, **settings)
    assert (len(stops), len(steps), result.steps) == (3, STEPS, STEPS)
    assert save(result.model.state_dict()) == save(whole.model.state_dict())
    # A distance in percentile's events is summed in another order.
    rounded = [
        json.loads(json.dumps(each.details), parse_float=lambda x: f"{float(x):.4g}") for each in (result, whole)
    ]
    assert rounded[0] == rounded[1]
