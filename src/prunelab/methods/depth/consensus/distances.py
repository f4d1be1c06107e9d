"""Eight distances between two representations, (samples, features), of the same samples.

CKA is from Kornblith et al. 2019, the angular, CCA and permutation metrics from Williams et al. 2021, and the
Gaussian ones from Duong et al. 2023. All work is in float64.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TypeVar

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.linalg import matrix_norm, svd

# Each one's α, the weight of the class means against the covariances.
GAUSSIAN = {"bures": 0.0, "interpolated": 1.0, "procrustes": 2.0}
DISTANCES = ("cka", *GAUSSIAN, "angular", "cca", "permutation", "wasserstein")

MOST_ALTERNATIONS = 30
TOLERANCE = 1e-3

Item = TypeVar("Item")
Value = TypeVar("Value")


class Reference:
    """The representation X that others are measured from. `pooled` counts the classes with a single sample."""

    def __init__(self, features: Tensor, labels: Tensor) -> None:
        _, inverse, sizes = labels.unique(return_inverse=True, return_counts=True)
        self.pooled = int((sizes < 2).sum())
        groups = inverse.where(sizes[inverse] >= 2, -1)
        self._classes = [(groups == group).nonzero()[:, 0] for group in groups.unique()]
        self._x = _Representation(features, self._classes)

    def distances_of_all(self, others: Sequence[Tensor], metrics: Sequence[str]) -> list[dict[str, float]]:
        return list(in_parallel(lambda features: self.distances(features, metrics), others))

    def distances(self, features: Tensor, metrics: Sequence[str]) -> dict[str, float]:
        if not features.isfinite().all():
            return dict.fromkeys(metrics, sys.float_info.max)
        x, y = self._x, _Representation(features, self._classes)
        return {name: _gaussian(x, y, GAUSSIAN[name]) if name in GAUSSIAN else _OTHERS[name](x, y) for name in metrics}


def in_parallel(work: Callable[[Item], Value], items: Sequence[Item]) -> Iterator[Value]:
    """Map `work` over the items in threads, in order. Cores that take whole items never wait within an operation."""
    threads = torch.get_num_threads()
    workers = max(1, min(threads, len(items)))
    pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(threads // workers,))
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


class _Representation:
    """Features of shape (samples, features), with the forms of them that several distances share."""

    def __init__(self, features: Tensor, classes: list[Tensor]) -> None:
        self.values = features.double()
        self._classes = classes

    @cached_property
    def compact(self) -> Tensor:
        """The values, rotated into at most as many columns as there are samples."""
        samples, width = self.values.shape
        compact: Tensor = torch.linalg.qr(self.values.T, mode="r").R.T if width > samples else self.values
        return compact

    @cached_property
    def centred(self) -> Tensor:
        return self.compact - self.compact.mean(0)

    @cached_property
    def whitened(self) -> Tensor:
        """The values, whitened on at most n/4 principal components. On n, any two representations would coincide."""
        components, scales, _ = svd(self.centred, full_matrices=False)
        count = min(int((scales > 1e-6 * scales[0]).sum()), max(1, len(self.values) // 4))
        return components[:, :count]  # type: ignore[no-any-return]

    @cached_property
    def means(self) -> Tensor:
        return torch.stack([self.compact[members].mean(0) for members in self._classes])

    @cached_property
    def factors(self) -> list[Tensor]:
        """For each class, A with AᵀA its covariance; classes of one size are stacked (classes, rows, features)."""
        by_size: dict[int, list[Tensor]] = {}
        for members, mean in zip(self._classes, self.means, strict=True):
            factor = (self.compact[members] - mean) / math.sqrt(max(len(members) - 1, 1))
            if len(factor) > factor.shape[1]:
                factor = torch.linalg.qr(factor, mode="r").R
            by_size.setdefault(len(factor), []).append(factor)
        return [torch.stack(same) for same in by_size.values()]


def _angle(overlap: Tensor, norms: Tensor) -> float:
    return math.acos(min(1.0, float(overlap / norms))) if norms > 0 else math.pi / 2


def _cka(x: _Representation, y: _Representation) -> float:
    a, b = x.centred, y.centred
    norms = matrix_norm(a.T @ a) * matrix_norm(b.T @ b)
    return max(0.0, 1 - float((a.T @ b).square().sum() / norms)) if norms > 0 else 1.0


def _rotation_angle(a: Tensor, b: Tensor) -> float:
    return _angle(torch.linalg.svdvals(a.T @ b).sum(), a.norm() * b.norm())


def _permutation(x: _Representation, y: _Representation) -> float:
    a, b = x.values - x.values.mean(0), y.values - y.values.mean(0)
    overlaps = a.T @ b
    return _angle(overlaps[linear_sum_assignment(overlaps.numpy(), maximize=True)].sum(), a.norm() * b.norm())


def _wasserstein(x: _Representation, y: _Representation) -> float:
    return float((x.values.flatten().sort().values - y.values.flatten().sort().values).abs().mean())


_OTHERS: dict[str, Callable[[_Representation, _Representation], float]] = {
    "cka": _cka,
    "angular": lambda x, y: _rotation_angle(x.centred, y.centred),
    "cca": lambda x, y: _rotation_angle(x.whitened, y.whitened),
    "permutation": _permutation,
    "wasserstein": _wasserstein,
}


def _polar(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the orthogonal Q that maximises tr(Qᵀ matrix), and that maximum."""
    u, scales, vh = svd(matrix, full_matrices=False)
    return u @ vh, scales.sum()


def _gaussian(x: _Representation, y: _Representation, alpha: float) -> float:
    """Return the distance d between the Gaussians of the classes k, where B is the Bures distance.

    d² = min over orthogonal T of mean_k [α ‖μk(X) − μk(Y) T‖² + (2 − α) B²(Σk(X), Tᵀ Σk(Y) T)].
    With Σk(X) = AᵀA and Σk(Y) = CᵀC, B² is the least ‖A − Q C T‖² over orthogonal Q. So Q for each class
    and T are Procrustes fits in turn, and no covariance is ever formed.
    """
    means = y.means.T @ x.means
    size = alpha * (x.means.square().sum() + y.means.square().sum())
    if alpha == 2:
        overlap = alpha * torch.linalg.svdvals(means).sum()
    else:
        size += (2 - alpha) * sum(factor.square().sum() for factor in (*x.factors, *y.factors))
        # The means fix T only on their own span. Among the fits that tie, take the one that best lines up
        # the samples, which makes the start, and so the distance, independent of the features' basis.
        paired = y.centred.T @ x.centred
        rotation, _ = _polar(means + 1e-6 * means.norm() / paired.norm().clamp(min=1e-300) * paired)
        overlap = -size
        for _ in range(MOST_ALTERNATIONS):
            target = alpha * means
            for a, c in zip(x.factors, y.factors, strict=True):
                matched = _polar(a @ (c @ rotation).mT)[0] @ c
                target += (2 - alpha) * matched.flatten(0, 1).T @ a.flatten(0, 1)
            previous, (rotation, overlap) = overlap, _polar(target)
            if overlap - previous <= TOLERANCE * (size - 2 * overlap).abs():
                break
    return math.sqrt(max(0.0, float(size - 2 * overlap)) / len(x.means))
