import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import f1_score

from prunelab.evaluation.offsets import class_offsets, macro_f1


@pytest.mark.parametrize("seed", range(5))
def test_macro_f1_is_scikit_learns(seed):
    draw = np.random.RandomState(seed)
    labels, predicted = draw.choice([0, 1, 3], 30), draw.randint(-1, 6, 30)
    expected = f1_score(labels, predicted, labels=np.unique(labels), average="macro")
    assert macro_f1(labels, predicted) == pytest.approx(expected)


def test_offsets_find_the_best_border_between_two_gaussians():
    """The logits are Bayes's, for a class of 2% whose mean is two deviations off."""
    draw, share = np.random.RandomState(0), 0.02
    labels = (draw.rand(100_000) < share).astype(int)
    x = draw.randn(len(labels)) + 2 * labels
    lead = 2 * x - 2 + np.log(share / (1 - share))
    offsets = class_offsets(np.stack([0 * lead, lead], 1), labels)

    borders = np.linspace(0, 4, 401)
    hit, false = share * norm.sf(borders - 2), (1 - share) * norm.sf(borders)
    missed, passed = share - hit, 1 - share - false
    best = borders[(hit / (2 * hit + false + missed) + passed / (2 * passed + false + missed)).argmax()]
    found = (2 - np.log(share / (1 - share)) - np.diff(offsets)[0]) / 2
    assert found == pytest.approx(best, abs=0.15)
    assert np.diff(offsets)[0] > 0.5


def test_scores_that_are_all_right_stay():
    assert not class_offsets(np.eye(3), np.arange(3)).any()
