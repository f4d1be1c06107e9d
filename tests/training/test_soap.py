import pytest
import torch
from torch import nn

from prunelab.training import soap
from prunelab.training.soap import Soap


def descend(optimizer_of, weight, loss, steps):
    weight = nn.Parameter(weight.clone())
    optimizer = optimizer_of([{"params": [weight]}])
    for _ in range(steps):
        optimizer.zero_grad()
        loss(weight).backward()
        optimizer.step()
    return weight.detach()


def test_in_the_standard_basis_it_is_adamw(monkeypatch):
    monkeypatch.setattr(soap, "LONGEST_SIDE", 0)
    start, aim = torch.randn(2, 4, 3, 2, 2)
    start = start.contiguous(memory_format=torch.channels_last)
    ours, theirs = (
        descend(each, start, lambda weight: (weight - aim).pow(4).sum(), 30)
        for each in (lambda p: Soap(p, 0.05, 0.1), lambda p: torch.optim.AdamW(p, 0.05, (0.9, 0.99), weight_decay=0.1))
    )
    torch.testing.assert_close(ours, theirs)


def test_it_solves_correlated_least_squares_where_adam_crawls():
    rotation = torch.linalg.qr(torch.randn(12, 12))[0]
    inputs, (start, aim) = torch.randn(200, 12) * torch.logspace(0, -1.5, 12) @ rotation, torch.randn(2, 5, 12)
    ours, theirs = (
        float((descend(each, start, lambda weight: (inputs @ (weight - aim).T).square().mean(), 300) - aim).norm())
        for each in (lambda p: Soap(p, 0.03, 0), lambda p: torch.optim.Adam(p, 0.03))
    )
    assert ours < theirs / 3


@pytest.mark.parametrize("factor", [0.0, float("nan")])
def test_a_gradient_of_nothing_or_of_nan_raises_nothing(factor):
    start = torch.randn(6, 9)
    ended = descend(lambda p: Soap(p, 0.1, 0), start, lambda weight: (factor * weight).sum(), 11)
    assert ended.isnan().all() if factor else ended.equal(start)


def test_a_later_group_does_not_change_the_first_ones_rate():
    def moved(*others):
        weight = torch.nn.Parameter(torch.ones(3, 3))
        weight.grad = torch.eye(3)
        Soap([{"params": [each]} for each in (weight, *others)], 0.1, 0).step()
        return weight.detach()

    assert moved(torch.nn.Parameter(torch.zeros(30, 30))).equal(moved())


def test_in_bfloat16_it_comes_as_near():
    rotation = torch.linalg.qr(torch.randn(12, 12))[0]
    inputs, (start, aim) = torch.randn(200, 12) * torch.logspace(0, -1, 12) @ rotation, torch.randn(2, 5, 12)
    full, half = (
        float((descend(each, start, lambda weight: (inputs @ (weight - aim).T).square().mean(), 100) - aim).norm())
        for each in (lambda p: Soap(p, 0.03, 0), lambda p: Soap(p, 0.03, 0, mixed_precision=True))
    )
    assert half < 1.2 * full < (start - aim).norm() / 2


def test_a_row_that_weight_decay_emptied_does_not_wreck_the_outputs():
    """BatchNorm multiplies such a row by 316, as in timm's ResNets."""
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(16, 8, bias=False), nn.BatchNorm1d(8)).eval(), torch.randn(64, 16)
    model[0].weight.data[0], model[1].running_var[0] = 1e-15, 0
    before = model(x).detach()
    optimizer = Soap([{"params": [*model.parameters()]}], lr=1e-3, weight_decay=0)
    (model(x) - torch.randn(64, 8)).square().mean().backward()
    optimizer.step()
    moved = (model(x) - before).abs().amax(0)
    assert 0 < moved[0] < 2 * moved[1:].max()
