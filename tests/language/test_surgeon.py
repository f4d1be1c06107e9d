"""Optimal Brain Surgeon, against least squares solved afresh for every choice."""

import pytest
import torch

from prunelab.language import surgeon
from prunelab.language.surgeon import Regression


@pytest.fixture
def problem(monkeypatch):
    monkeypatch.setattr(surgeon, "RIDGE", 0)
    monkeypatch.setattr(surgeon, "LEAST_RIDGE", 1e-6)
    inputs = torch.randn(300, 12) @ (torch.eye(12) + 0.3 * torch.randn(12, 12)) * torch.logspace(-1, 1, 12)
    wanted, weights, root = inputs @ torch.randn(12, 5) + torch.randn(300, 5), torch.rand(300), torch.randn(5, 5)

    def solved(columns):
        """The best matrix for these inputs, and its loss."""
        x, y = ((each * weights.sqrt()[:, None]).double() for each in (inputs[:, columns], wanted))
        matrix = torch.linalg.lstsq(x, y).solution
        return matrix.T.float(), float(((x @ matrix - y) @ root.T.double()).square().sum())

    batches = [(inputs[rows], wanted[rows], weights[rows]) for rows in torch.arange(300).split(128)]
    return Regression(torch.randn(5, 12), batches), root, solved


def test_units_go_as_an_exhaustive_search_drops_them(problem):
    regression, root, solved = problem
    left, costs = list(range(12)), []
    for _ in range(9):
        fewer = min(([each for each in left if each != gone] for gone in left), key=lambda each: solved(each)[1])
        costs.append(solved(fewer)[1] - solved(left)[1])
        left = fewer
    found = regression.surgeon(root)
    assert found.drop_units(9) == pytest.approx(costs, rel=0.02)
    assert found.columns.tolist() == left
    torch.testing.assert_close(regression.fit(found.columns)[:, left], solved(left)[0], rtol=1e-2, atol=1e-3)


def test_a_set_costs_what_the_fit_without_it_loses(problem):
    regression, root, solved = problem
    losses = [solved([each for each in range(12) if each // 4 != gone])[1] for gone in range(3)]
    ((number, cost),) = regression.surgeon(root).drop_sets(list(torch.arange(12).split(4)), 1)
    assert (number, cost) == (
        losses.index(min(losses)),
        pytest.approx(min(losses) - solved(list(range(12)))[1], rel=0.02),
    )
