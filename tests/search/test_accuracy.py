"""The estimate of a drop, on simulated classifiers whose true drop is known."""

from functools import cache

import numpy as np
import pytest
import torch
from scipy import stats

from prunelab.methods.search.accuracy import counted_drop, estimated_drop

FEW, DRAWS = 250, 100


@cache
def population(kind):
    """Return both models' logits and the labels. The original is overconfident, and about nine times in ten right."""
    generator = torch.Generator().manual_seed(0)
    truth, own, other = torch.randn(3, 100_000, 5, generator=generator) * torch.tensor([8.0, 1, 1]).view(3, 1, 1)
    labels = torch.multinomial(truth.softmax(1), 1, generator=generator)[:, 0]
    original = truth + own
    pruned = {
        "noisier": original + other,
        "as good": truth + other,
        "at another scale": (original + other) / 3,
        "blind to a class": original - 3 * (torch.arange(5) == 0),
        # Here the original is wrong where it is surest, which a logistic model cannot follow.
        "better": original,
    }[kind]
    if kind == "better":
        original = torch.where(original.amax(1, keepdim=True) > 22, original.roll(1, 1), original)
    return 2 * original, 2 * pruned, labels


def counted(before, after, labels):
    return counted_drop(before.argmax(1) == labels, after.argmax(1) == labels)


@pytest.mark.parametrize("kind", ["noisier", "as good", "at another scale", "blind to a class"])
def test_the_estimate_is_nearer_the_truth_than_the_count_and_its_margin_holds(kind):
    whole = population(kind)
    truth = counted(*whole)[0]
    draws = list(zip(*(each[: FEW * DRAWS].split(FEW) for each in whole), strict=True))
    (estimates, margins), (counts, _) = (np.array([f(*draw) for draw in draws]).T for f in (estimated_drop, counted))
    assert np.square(estimates - truth).mean() < 0.6 * np.square(counts - truth).mean()
    assert estimates.mean() > truth - 0.2
    # Of a hundred bounds that each hold with 95%, ninety do 99 times in a hundred.
    assert (estimates + margins >= truth).mean() >= 0.9


@pytest.mark.parametrize("kind", ["noisier", "as good", "better"])
def test_with_many_samples_the_labels_have_the_last_word(kind):
    assert estimated_drop(*population(kind))[0] == pytest.approx(counted(*population(kind))[0], abs=0.1)


def test_answers_are_counted_where_the_probabilities_cannot_be_checked():
    before, after, labels = (each[:FEW] for each in population("noisier"))
    own = before.argmax(1)
    assert estimated_drop(before, after, own) == counted(before, after, own)
    assert estimated_drop(before, after * torch.nan, labels)[0] == 100 * int((own == labels).sum()) / FEW


def test_a_masked_class_and_one_that_the_model_lacks_change_nothing_but_the_share():
    before, after, labels = (each[:FEW] for each in population("noisier"))
    drop = estimated_drop(before, after, labels)[0]
    masked = (torch.cat([each, torch.full((FEW, 1), -torch.inf)], 1) for each in (before, after))
    assert estimated_drop(*masked, labels)[0] == pytest.approx(drop, rel=0.02)
    doubled = before.repeat(2, 1), after.repeat(2, 1), torch.cat([labels, labels + 5])
    assert estimated_drop(*doubled)[0] == pytest.approx(drop / 2)


def test_the_counts_margin_is_near_a_paired_tests_and_never_zero():
    before, after = torch.rand(2, 4000) < 0.9
    drop, margin = counted_drop(before, after)
    bound = stats.ttest_rel(before.double(), after.double(), alternative="less").confidence_interval().high
    assert drop + margin == pytest.approx(100 * bound, abs=0.005)
    assert counted_drop(before[:100], before[:100]) == (0, pytest.approx(1.645))
