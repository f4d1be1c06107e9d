from itertools import permutations

import numpy as np
import pytest
import torch
from scipy import linalg, optimize, stats

from prunelab.methods.depth.consensus.distances import DISTANCES, GAUSSIAN, Reference


def pair(samples=60, width=4, classes=3):
    generator = np.random.RandomState(0)
    labels = np.arange(samples) % classes
    x = generator.randn(samples, width) * generator.uniform(0.5, 2, width) + 2 * generator.randn(classes, width)[labels]
    return x, x + 0.5 * generator.randn(samples, width), labels


def distance(name, x, y, labels):
    return Reference(torch.tensor(x), torch.tensor(labels)).distances(torch.tensor(y), [name])[name]


def centred(a):
    return a - a.mean(0)


@pytest.mark.parametrize("width", [4, 90])
def test_cka_is_one_minus_normalised_hsic(width):
    x, y, labels = pair(width=width)
    h = np.eye(60) - 1 / 60
    k, m = h @ x @ x.T @ h, h @ y @ y.T @ h
    assert distance("cka", x, y, labels) == pytest.approx(1 - (k * m).sum() / np.sqrt((k * k).sum() * (m * m).sum()))


@pytest.mark.parametrize("width", [4, 90])
def test_angular_against_scipys_procrustes(width):
    x, y, labels = pair(width=width)
    a, b = (centred(m) / linalg.norm(centred(m)) for m in (x, y))
    rotated = b @ linalg.orthogonal_procrustes(b, a)[0]
    assert distance("angular", x, y, labels) == pytest.approx(np.arccos((a * rotated).sum()))


def test_cca_against_scipys_subspace_angles():
    x, y, labels = pair()
    expected = np.arccos(np.cos(linalg.subspace_angles(centred(x), centred(y))).mean())
    assert distance("cca", x, y, labels) == pytest.approx(expected)


def test_cca_does_not_vanish_with_more_features_than_samples():
    assert distance("cca", *pair(width=90)) > 0.1


def test_permutation_against_brute_force():
    x, y, labels = pair()
    a, b = centred(x), centred(y[:, [2, 0, 3, 1]])
    best = max((a * b[:, order]).sum() for order in permutations(range(4))) / linalg.norm(a) / linalg.norm(b)
    assert distance("permutation", x, b, labels) == pytest.approx(np.arccos(best))


def test_wasserstein_against_scipy():
    x, y, labels = pair()
    assert distance("wasserstein", x, y, labels) == pytest.approx(stats.wasserstein_distance(x.ravel(), y.ravel()))


@pytest.mark.parametrize("name", GAUSSIAN)
def test_gaussian_against_a_direct_search_over_rotations(name):
    x, y, labels = pair(width=2)
    alpha = GAUSSIAN[name]

    def objective(angle):
        turned = y @ np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        terms = []
        for label in range(3):
            a, c = (np.cov(m[labels == label].T) for m in (x, turned))
            root = linalg.sqrtm(a)
            bures = np.trace(a + c - 2 * linalg.sqrtm(root @ c @ root))
            terms.append(alpha * np.sum((x - turned)[labels == label].mean(0) ** 2) + (2 - alpha) * bures)
        return np.mean(terms)

    expected = np.sqrt(optimize.minimize_scalar(objective, bounds=(-0.7, 0.7)).fun)
    assert distance(name, x, y, labels) == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("name", ["cka", "angular", "cca", *GAUSSIAN])
@pytest.mark.parametrize("width", [6, 90])
def test_a_rotation_changes_nothing(name, width):
    x, y, labels = pair(width=width)
    rotation = stats.ortho_group.rvs(width, random_state=0)
    assert distance(name, x, x @ rotation, labels) == pytest.approx(0, abs=1e-4)
    assert distance(name, x, y @ rotation, labels) == pytest.approx(distance(name, x, y, labels), rel=1e-3)


def test_a_thousand_classes_of_one_sample_are_pooled():
    x = torch.randn(64, 2048)
    reference = Reference(x, torch.randperm(1000)[:64])
    near, far = (reference.distances(x + noise * torch.randn_like(x), list(GAUSSIAN)) for noise in (0.1, 1))
    assert reference.pooled == 64
    assert all(0 < near[name] < far[name] for name in GAUSSIAN)


@pytest.mark.parametrize("value", [0.0, float("nan")])
def test_dead_or_broken_features_are_farthest(value):
    x, y, labels = pair()
    for name in DISTANCES:
        assert distance(name, x, np.full_like(x, value), labels) > distance(name, x, y, labels)
