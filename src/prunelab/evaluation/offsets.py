"""One offset for each class's score, which raises macro-F1.

The likeliest class gives the best accuracy. Macro-F1 counts a rare class as much as a common one, and is best at
other borders, which no loss for training aims at.

They are tuned on the training and validation rows together. Validation rows alone have too few of a rare class: on
three sets of traffic, that gave from 0.01 to 0.02 less on other rows, and on two of them less than no offsets.
"""

import numpy as np
from scipy.ndimage import uniform_filter1d

# The changes that are tried for one class, in logits. Of two that do equally well, the smaller is taken.
CHANGES = np.linspace(-4, 4, 33)
# A change is judged with its neighbours, since a lone peak is a few lucky samples.
SMOOTHED = 5
ROUNDS = 3
# The time grows with the square of the classes.
MOST_CLASSES = 128


def macro_f1(labels: np.ndarray, predicted: np.ndarray) -> float:
    """Return the mean F1 of the classes that are among the labels.

    >>> macro_f1(np.array([0, 0, 0, 1]), np.array([0, 2, 2, 1]))
    0.75
    """
    true = np.bincount(labels)
    right = np.bincount(labels[labels == predicted], minlength=len(true))
    # A model whose scores are not finite predicts −1.
    given = np.bincount(predicted + 1, minlength=len(true) + 1)[1 : len(true) + 1]
    return float(np.mean(2 * right[true > 0] / (true + given)[true > 0]))


def class_offsets(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return what to add to each column of the logits, which are (samples, classes), by coordinate ascent."""
    offsets = np.zeros(logits.shape[1])
    if not 1 < len(offsets) <= MOST_CLASSES:
        return offsets
    for own in np.tile(np.unique(labels[labels < len(offsets)]), ROUNDS):
        others = logits + offsets
        score = others[:, own].copy()
        others[:, own] = -np.inf
        rival, lead = others.argmax(1), score - others.max(1)
        found = np.array([macro_f1(labels, np.where(lead + change > 0, own, rival)) for change in CHANGES])
        smooth = uniform_filter1d(found, SMOOTHED, mode="nearest")
        best = (smooth - 1e-9 * np.abs(CHANGES)).argmax()
        if found[best] > found[len(CHANGES) // 2]:
            offsets[own] += CHANGES[best]
    return offsets
