"""What holds for every kind of cut. Each is the only one that `auto` has, on the first model that it can shrink."""

from contextlib import suppress
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

import prunelab
from prunelab.methods.auto import cuts, cutting
from prunelab.methods.auto.analysis import Widths
from prunelab.methods.auto.decisions import DECISIONS, RemoveBlocks
from prunelab.methods.auto.decisions.positions import _own_flops
from prunelab.methods.auto.planning import Planner
from prunelab.structure.cost import measure_cost
from prunelab.structure.edits.layers import MergingBlocks
from prunelab.support.errors import OutOfReachError
from tests import toys
from tests.networks import blobs, conv, fitted, pooled_head, small_resnet, small_vit, tinted


def separable(width=16):
    first, second = (conv(width, width, kernel, groups=width) for kernel in (5, 3))
    layers = conv(3, width, 1), first, conv(width, width, 1), second
    stages = (nn.Sequential(layer, nn.BatchNorm2d(width), nn.ReLU()) for layer in layers)
    return nn.Sequential(*stages, pooled_head(width))


pytestmark = pytest.mark.slow
MODELS = [
    (lambda: nn.Sequential(nn.Linear(24, 32), nn.ReLU(), nn.Linear(32, 4)), blobs((24,))),
    (lambda: small_resnet(8, 3, channels=3, classes=4), tinted(side=12, noise=0.1)),
    (lambda: small_vit(4), tinted(noise=0.1)),
    (separable, tinted(side=8, noise=0.1)),
]
OPTIONS = {"resize": True, "low_rank": True, "merge_tokens": True, "samples": 64}
# Removing blocks renumbers modules, so the toys' edits come before.
AT = DECISIONS.index(RemoveBlocks)
KINDS = [*DECISIONS[:AT], *toys.DECISIONS, *DECISIONS[AT:]]
every_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)


@pytest.fixture(autouse=True)
def with_toys_and_without_rivals(monkeypatch):
    """A shallower MLP, or the whole model at a smaller input, would be tested in the cut's place if it did better."""
    monkeypatch.setattr(cuts, "DECISIONS", KINDS)
    monkeypatch.setattr(cutting, "shallower", lambda *_: ())
    monkeypatch.setattr(cutting, "nearer_of_cut_and_resized", lambda problem, cut, *_: cut)


@cache
def trained(number):
    torch.manual_seed(0)
    build, data = MODELS[number]
    return fitted(build(), data, steps=30), data


@cache
def pruned(kind):
    """The result, its original and its data, and the planner that made it."""
    planners, plan = [], Planner.within_budget
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuts, "DECISIONS", [kind])
        patch.setattr(Planner, "within_budget", lambda self: planners.append(self) or plan(self))
        for number in range(len(MODELS)):
            model, data = trained(number)
            with suppress(OutOfReachError):
                result = prunelab.prune(model, data, keep="flops=85%", options=OPTIONS, round_to=1, quiet=True)
                return result, model, data, planners[-1]
    pytest.fail(f"{kind.__name__} shrinks none of the models. Add one that it suits.")


def assert_priced_as_made(priced, made):
    """Merging tokens takes products that the original has no term for. The planner counts those once it has a plan."""
    cost, own = measure_cost(made.model, made.data.example), _own_flops(made.model, made.data.example)
    merging = sum(own[name] for name, module in made.model.named_modules() if isinstance(module, MergingBlocks))
    assert (cost.flops - merging, cost.params) == pytest.approx((priced["flops"], priced["params"]), rel=0.02)


@every_kind
def test_levels_fall_and_losses_rise_from_zero(kind):
    choices = pruned(kind)[-1]._cuts.choices(Widths(), {})
    assert choices.levels
    for levels, losses in zip(choices.levels, choices.losses, strict=True):
        assert (np.diff(levels) < 0).all()
        assert (len(losses), losses[levels[0]]) == (levels[0] + 1, 0)
        assert (np.diff(losses[levels]) >= 0).all()


@every_kind
def test_the_size_that_a_plan_is_priced_at_is_that_of_the_model_that_it_makes(kind):
    planner = pruned(kind)[-1]
    choices = planner._cuts.choices(Widths(), {})
    whole = np.array([levels[0] for levels in choices.levels])
    assert not planner._cuts.cut(whole)
    for place, levels in enumerate(choices.levels):
        plan = np.where(np.arange(len(whole)) == place, levels[len(levels) // 2], whole)
        assert_priced_as_made(choices.sizes(plan), planner._shaped(planner._cuts.cut(plan)))


@every_kind
def test_the_result_meets_its_budget_stays_accurate_and_reopens(kind, tmp_path):
    result, model, (inputs, _), _ = pruned(kind)
    assert result.pruned.flops <= 0.85 * result.original.flops
    assert result.pruned.accuracy > 0.8 * result.original.accuracy > 0.6
    loaded = prunelab.load(result.save(tmp_path / "a"), base=model)
    inputs = loaded.preprocessing(inputs[:4])
    assert loaded.model(inputs).equal(result.model(inputs))


@every_kind
def test_it_can_be_made_together_with_the_other_kinds(kind):
    planner = pruned(kind)[-1]
    together = cuts.Cuts(planner._cuts.analysis, planner._cuts.calibration)
    choices = together.choices(Widths(), {})
    whole, halved = np.array([(levels[0], levels[len(levels) // 2]) for levels in choices.levels]).T
    # All its own places are cut, and every second of the others.
    is_cut = np.arange(len(whole)) % 2 == 0
    is_cut[together._parts[KINDS.index(kind)]] = True
    plan = np.where(is_cut, halved, whole)
    assert_priced_as_made(choices.sizes(plan), planner._shaped(together.cut(plan)))
