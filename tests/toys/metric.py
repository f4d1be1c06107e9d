"""A toy metric: the concordance index, which compares every sample with every other, and so is no mean over batches."""

import torch

from prunelab.tasks.metrics import Metric


class Concordance(Metric):
    """Of the pairs of samples whose targets differ, the share that a regression puts in the right order."""

    name = "concordance"
    title = "Concordance index"

    def __init__(self, task):
        super().__init__(task)
        self.predicted, self.true = [], []

    def add(self, outputs, target, batch):
        if isinstance(target, torch.Tensor) and outputs["output"].numel() == target.numel() == len(batch):
            self.predicted.append(outputs["output"].ravel().cpu())
            self.true.append(target.ravel().cpu())

    def value(self):
        if not self.true:
            return None
        predicted, true = torch.cat(self.predicted), torch.cat(self.true)
        # 1 for a pair in the right order, 0 for the wrong one, and a half for a tie.
        credit = ((predicted[:, None] - predicted).sign() + 1) / 2
        return float(credit[true[:, None] > true].double().mean())
