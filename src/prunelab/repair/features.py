"""The features that a model's head receives, and a loss that makes a student's predict its teacher's.

A few class scores say little about an image. The features behind them say much more, whatever the two models' widths
and input sizes are.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from prunelab.data import Feed
from prunelab.data.batch import Inputs
from prunelab.structure.modules.running import channels_last, outputs_of, record_calls

# As a share of the mean of the diagonal.
RIDGE = 0.5


def linear_head(model: nn.Module, example: Inputs) -> nn.Linear | None:
    """Return the last Linear layer, if it takes one vector for each input and gives an output of the model."""
    last = next((call for call in reversed(record_calls(model, example)) if isinstance(call.module, nn.Linear)), None)
    if last is None or last.output is None or last.output.ndim != 2 or not isinstance(last.module, nn.Linear):
        return None
    return last.module if any(map(last.output.equal, outputs_of(model, example).values())) else None


@contextmanager
def head_inputs(head: nn.Module | None) -> Iterator[list[Tensor]]:
    """Yield a list that holds what the head received last. Without a head it stays empty."""
    seen: list[Tensor] = []

    def keep(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen[:] = inputs[:1]

    with ExitStack() as stack:
        if head:
            stack.enter_context(head.register_forward_pre_hook(keep))
        yield seen


def features_of(model: nn.Module, head: nn.Module, feed: Feed) -> Tensor:
    found = []
    with channels_last(model, feed.example()), head_inputs(head) as seen:
        for inputs, _ in feed.batches():
            outputs_of(model, inputs)
            found.append(seen[0].to(torch.float32, copy=True))
    return torch.cat(found)


class FeatureError:
    """The share of the variance of the teacher's features that a linear map of the student's does not explain.

    The map starts as the ridge regression of `targets` on `features`, and is trained with the student.
    """

    def __init__(self, features: Tensor, targets: Tensor) -> None:
        self._centre, self._target_centre = features.mean(0), targets.mean(0)
        self._target_variance = targets.var(0, correction=0).mean().clamp(min=1e-12)
        x, y = (features - self._centre).cpu(), (targets - self._target_centre).cpu()
        gram = x.T @ x
        gram.diagonal().add_(RIDGE * gram.diagonal().mean() + 1e-12)
        self.map = nn.Parameter(torch.linalg.solve(gram, x.T @ y).contiguous().to(features.device))

    def __call__(self, features: Tensor, targets: Tensor) -> Tensor:
        residual = (features.float() - self._centre) @ self.map - (targets - self._target_centre)
        return residual.square().mean() / self._target_variance
