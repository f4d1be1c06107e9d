"""Novelty detection: flagging rows that are unlike any that training showed for their predicted class."""

import numpy as np
import torch
from torch import nn

from prunelab.artifact.detector import BIN_BITS, Familiar, bins_of, exponents_of, float_bits
from prunelab.data import Feed
from prunelab.data.feed import feature_places, raw_features
from prunelab.evaluation.measurement import predictions
from prunelab.structure.modules.running import evaluating, logits_of

# Twice as many inputs tell no more.
MOST_WATCHED = 12
# Under a budget of flash, the values that were seen take at most this share of it, unless that leaves too few inputs.
FLASH_SHARE, FEWEST_WATCHED = 1 / 8, 4
SALIENCY_ROWS, MOST_ROWS = 2048, 200_000
# A column's values are rounded until training has at most so many. Those of a byte or of a packet stay as they are.
MOST_KEYS, BYTE = 24, 255


def fit_familiar(
    model: nn.Module, shipped: nn.Module, train: Feed, val: Feed, largest: Familiar, allowed: int
) -> Familiar:
    """Record the training values of the most salient inputs, so that at most `allowed` of `val` are unfamiliar."""
    saliency = _saliency(model, train.over(train.samples.balanced(SALIENCY_ROWS, seed=0)))
    count = min(max((saliency > 0).sum(), 1), len(largest.places))
    watched = np.sort(np.argsort(-saliency, kind="stable")[:count])
    places = feature_places(train)[watched]
    train = train.over(train.samples.balanced(MOST_ROWS, seed=0))
    values = raw_features(train, places)  # (rows, places)
    shifts = tuple(0 if train.preprocessing.kind == "packets" else _shift_for(each) for each in values.T)
    reach = tuple(exponents_of(values).max(0).tolist())
    masks = np.zeros((len(largest.seen), len(places)), np.uint64)
    np.bitwise_or.at(masks, predictions(shipped, train).numpy(), np.uint64(1) << bins_of(values, shifts))
    seen = tuple(tuple(f"{mask:x}" for mask in row) for row in masks.tolist())
    familiar = Familiar(
        rate=largest.rate, places=tuple(places.tolist()), shifts=shifts, reach=reach, seen=seen, most_new=0
    )
    counts = familiar.new_values_in(val, predictions(shipped, val).numpy())
    return familiar.model_copy(update={"most_new": int(np.sort(counts)[-1 - allowed])})


def largest_familiar(feed: Feed, classes: int, rate: float, flash: float) -> Familiar:
    """Return a made-up `Familiar` that takes as much flash as the real one will."""
    afforded = FLASH_SHARE * flash / (classes * 2**BIN_BITS / 8)
    count = int(min(max(afforded, FEWEST_WATCHED), MOST_WATCHED))
    places = feature_places(feed)[-count:].tolist()
    numbers = tuple(range(len(places)))
    seen = (tuple(f"{place + 1:x}" for place in places),) * classes
    return Familiar(rate=rate, places=tuple(places), shifts=numbers, reach=numbers[::-1], seen=seen, most_new=1)


def _saliency(model: nn.Module, feed: Feed) -> np.ndarray:
    """Return each input's mean |gradient x deviation|, for the score that leads."""
    inputs = feed.take(torch.arange(len(feed)))[0].requires_grad_()
    with evaluating(model), torch.enable_grad():
        scores = logits_of(model(inputs.clone())).reshape(len(inputs), -1)
        (gradient,) = torch.autograd.grad((scores.amax(1) - scores.mean(1)).sum(), inputs)
    saliency: np.ndarray = (gradient * (inputs - inputs.mean(0))).abs().mean(0).nan_to_num().detach().cpu().numpy()
    # What was constant in training is scaled to all but nothing.
    return np.where(saliency > 1e-12, saliency, 0)


def _shift_for(values: np.ndarray) -> int:
    """Return how many low bits a column's floats must lose to leave at most MOST_KEYS distinct values."""
    if np.isin(values, np.arange(BYTE + 1)).all():
        return 0
    bits = np.unique(float_bits(values))
    return next(shift for shift in range(32) if len(np.unique(bits >> np.uint32(shift))) <= MOST_KEYS)
