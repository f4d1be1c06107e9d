"""Initialising a new head by a linear probe, since a small data set gives too few steps to train a random one."""

import warnings

import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from prunelab.console import progress
from prunelab.data import Feed
from prunelab.structure.modules.running import find_head, infer

SAMPLES = 2048
# scikit-learn's C, for features whose mean squared distance from their centre is 1.
STRENGTH = 30.0


def fit_head(model: nn.Module, feed: Feed, seed: int) -> None:
    """Fit the head to its inputs by logistic regression, if it is a Linear layer with a bias, on one vector."""
    head, sample = find_head(model, feed.example()), feed.over(feed.samples.balanced(SAMPLES, seed))
    labels = sample.samples.labels
    if not isinstance(head, nn.Linear) or head.bias is None or len(labels.unique()) < head.out_features:
        return
    seen: list[Tensor] = []
    size = sample.inference_batch()
    with head.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].cpu())):
        for inputs, _ in progress(sample.batches(size), "Fitting the new head", sample.steps_per_epoch(size)):
            infer(model, inputs)
    features = torch.cat(seen).double()
    centre, spread = features.mean(0), features.var(0).sum().sqrt()
    if features.shape != (len(labels), head.in_features) or not 0 < spread < torch.inf:
        return
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fit = LogisticRegression(C=STRENGTH).fit(((features - centre) / spread).numpy(), labels.numpy())
    weight, bias = torch.from_numpy(fit.coef_) / spread, torch.from_numpy(fit.intercept_)
    if head.out_features == 2:
        # scikit-learn gives one score for two classes: the second's lead.
        weight, bias = torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2
    head.load_state_dict({"weight": weight, "bias": bias - weight @ centre})
