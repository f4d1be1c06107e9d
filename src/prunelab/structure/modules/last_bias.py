"""Raising some classes' scores, through the bias of the layer that makes them."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from prunelab.data.batch import Inputs
from prunelab.errors import PrunelabError
from prunelab.structure.modules.running import infer


def as_logits(scores: Tensor) -> Tensor:
    """Return the scores as rows of logits, taking the logarithm if they are a softmax's."""
    scores = scores.reshape(len(scores), -1).float()
    is_softmax = bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 0.05).all())
    return scores.clamp(min=torch.finfo().tiny).log() if is_softmax else scores


class LastBias:
    """The bias that raises the scores of `classes`. The constructor refuses a model whose scores do not follow one."""

    def __init__(self, model: nn.Module, example: Inputs, classes: Sequence[int]) -> None:
        biases: list[Tensor] = []
        with ExitStack() as stack:
            for module in (each for each in model.modules() if isinstance(getattr(each, "bias", None), Tensor)):
                stack.enter_context(module.register_forward_hook(lambda own, *_: biases.append(own.bias)))
            before = infer(model, example).reshape(len(example), -1).float()
        chosen = before.new_zeros(before.shape[1]).index_fill_(0, before.new_tensor(classes).long(), 1)
        # A lone score is the second class's lead over the first.
        self._step = chosen.diff() if biases and len(biases[-1]) == 1 and len(chosen) == 2 else chosen
        if biases and biases[-1].shape == self._step.shape:
            self._bias, kept = biases[-1], biases[-1].detach().clone()
            self.add(1.0)
            after = infer(model, example).reshape(before.shape).float()
            with torch.no_grad():
                self._bias.copy_(kept)
            if _follows(before, after, chosen) or _follows(as_logits(before), as_logits(after), chosen):
                return
        raise PrunelabError(
            "A threshold is stored in the bias of the last layer, and this model's scores do not follow one. "
            "End the model with a Linear layer that has a bias."
        )

    def add(self, logits: float) -> None:
        with torch.no_grad():
            self._bias += logits * self._step.to(self._bias)


def _follows(before: Tensor, after: Tensor, raised: Tensor) -> bool:
    """Tell whether each row of logits rose by `raised`, up to a constant."""

    def spread(rows: Tensor) -> Tensor:
        return rows.amax(1) - rows.amin(1)

    # A probability that is all but 0 or 1 no longer moves.
    return not ((spread(after - before - raised) > 0.1) & (spread(before) < 10)).any()
