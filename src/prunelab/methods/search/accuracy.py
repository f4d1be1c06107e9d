"""Estimating how much accuracy a model has lost beside its original, from few labelled samples.

Counting the answers that turned wrong and right is noisy: where the two models differ, which one the label agrees
with is mostly chance. So each such label is replaced by its probability, given both models' scores, which takes that
chance out (Rao-Blackwellisation). The probabilities come from a logistic model with two parameters, which is fitted
to all the labels. It may be wrong, so the estimate moves back to the count as far as the samples can show that.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from torch import Tensor

ONE_SIDED_95 = 1.645
# Before any label is seen, a pruned model's scores are taken to add nothing to its original's, give or take this
# weight. At a half, the two would be equally good.
WEIGHT_DEVIATION = 0.25
# The logistic model may be off by about this share of the answers that differ.
MISFIT = 0.1
# The prior of the factor on scores of unit deviation. It only keeps the fit finite.
SCALE_DEVIATION = 10.0
# A masked class has a score of minus infinity.
LOWEST_LOG_PROBABILITY = -100.0


def counted_drop(before: Tensor, after: Tensor) -> tuple[float, float]:
    """Return the drop in points and its margin, given which samples each model gets right.

    The margin is for a paired difference. Only the samples on which the two differ add to it, and one more is
    assumed, so that a small set on which they happen to agree does not pass for certainty.
    """
    count = len(before)
    lost = int((before & ~after).sum())
    gained = int((after & ~before).sum())
    deviation = math.sqrt(lost + gained + 1 - (lost - gained) ** 2 / count)
    return 100 * (lost - gained) / count, 100 * ONE_SIDED_95 * deviation / count


def estimated_drop(before: Tensor, after: Tensor, labels: Tensor) -> tuple[float, float]:
    """Return the drop in points and its margin, given both models' logits as (samples, classes)."""
    is_right = [(each.argmax(1) == labels) & each.amax(1).isfinite() for each in (before, after)]
    counted, margin = counted_drop(*is_right)
    # Both models get a class wrong that they do not have.
    known = (labels >= 0) & (labels < before.shape[1])
    is_finite = all(each.amax(1).isfinite().all() for each in (before, after))
    # Without a mistake, nothing shows what the original's confidence is worth. Its own answers as labels have none.
    if not is_finite or is_right[0][known].all():
        return counted, margin

    original, pruned = (_log_probabilities(each[known]) for each in (before, after))
    fit = _combined(original, pruned, labels[known].numpy())
    rows, count = np.arange(len(original)), len(labels)
    old, new = original.argmax(1), pruned.argmax(1)
    expected = fit.probabilities[rows, old] - fit.probabilities[rows, new]
    modelled = expected.sum() / count
    # By the delta method, the fit's own uncertainty adds to that of the samples.
    slope = (fit.slopes(old) - fit.slopes(new)).sum(0) / count
    variance = (len(expected) * expected.var() + 1) / count**2 + slope @ fit.covariance @ slope

    # The count differs from this by the labels' chance and by the misfit. Their variances say how much is the latter.
    observed = (is_right[0].double() - is_right[1].double())[known].numpy()
    chance = max(np.square(observed - expected).sum(), 1) / count**2
    misfit = (MISFIT * (old != new).sum() / count) ** 2
    trust = misfit / (misfit + chance)
    drop = (1 - trust) * 100 * modelled + trust * counted
    return float(drop), 100 * ONE_SIDED_95 * math.sqrt(variance + trust * chance)


@dataclass(frozen=True)
class _Logistic:
    """Class probabilities softmax(features @ parameters), for features of the shape (samples, classes, parameters)."""

    parameters: np.ndarray
    probabilities: np.ndarray
    # The features, less their mean under the probabilities.
    centred: np.ndarray
    covariance: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray, labels: np.ndarray, mean: list[float], deviation: list[float]) -> "_Logistic":
        """Find the most probable parameters under a normal prior, and their covariance by Laplace's approximation."""
        rows, precision = np.arange(len(labels)), 1 / np.square(deviation)

        def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            logs, offset = log_softmax(features @ parameters, 1), parameters - mean
            loss = precision @ offset**2 / 2 - logs[rows, labels].sum()
            return loss, precision * offset + np.tensordot(np.exp(logs), features) - features[rows, labels].sum(0)

        parameters = minimize(loss_and_gradient, mean, jac=True, method="L-BFGS-B").x
        probabilities = softmax(features @ parameters, 1)
        centred = features - probabilities[:, None] @ features
        information = np.tensordot(probabilities[..., None] * centred, centred, ((0, 1), (0, 1)))
        return cls(parameters, probabilities, centred, np.linalg.inv(information + np.diag(precision)))

    def slopes(self, classes: np.ndarray) -> np.ndarray:
        """Return the gradient of one class's probability for each sample, as (samples, parameters)."""
        rows = np.arange(len(classes))
        slopes: np.ndarray = self.probabilities[rows, classes, None] * self.centred[rows, classes]
        return slopes


def _combined(original: np.ndarray, pruned: np.ndarray, labels: np.ndarray) -> _Logistic:
    """Fit the original's temperature, and then how far the labels pull its scores towards the pruned model's."""
    unit = max(original.std(1).mean(), 1e-12)
    (scale,) = _Logistic.fit(original[..., None] / unit, labels, [1.0], [SCALE_DEVIATION]).parameters / unit
    features = scale * np.stack([original, pruned - original], -1)
    return _Logistic.fit(features, labels, [1.0, 0.0], [1.0, WEIGHT_DEVIATION])


def _log_probabilities(logits: Tensor) -> np.ndarray:
    return logits.double().log_softmax(1).clamp(min=LOWEST_LOG_PROBABILITY).numpy()
