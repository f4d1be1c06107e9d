"""What a classifier returns: one output, with a score for each class or one score for two."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from prunelab.data.batch import Inputs, called
from prunelab.structure.modules.running import evaluating, infer, logits_of, outputs_of
from prunelab.support.errors import PrunelabError, listing

PROBABILITY_OPS = {"sigmoid", "expit", "special_expit", "hardsigmoid", "softmax"}


def require_one_output(model: nn.Module, example: Inputs) -> None:
    """Refuse a model with several outputs in eval mode, unless one of them is named `logits`."""
    names = list(outputs_of(model, example))
    if len(names) > 1 and "logits" not in names:
        raise PrunelabError(
            f"The model has {len(names)} outputs ({listing(names)}), and prunelab does not guess which holds the class "
            "scores. Return those under the key `logits`, or pass a module whose forward returns them alone."
        )


@dataclass(frozen=True)
class OneScore:
    """How to read a binary classifier's single output: as the second class's probability, or as its logit.

    It is also a forward hook, by which such a model has two logits for as long as prunelab works on it.
    """

    is_probability: bool

    @classmethod
    def of(cls, model: nn.Module, example: Inputs) -> "OneScore | None":
        """Return None unless the model gives one number for each input, which is a probability if a sigmoid made it."""
        with evaluating(model), _LastProbabilities() as probabilities:
            scores = logits_of(called(model, example.clone()))
        if scores.shape not in ((len(example),), (len(example), 1)) or not scores.is_floating_point():
            return None
        return cls(bool(torch.isin(scores.float().cpu(), probabilities.last.float().cpu()).all()))

    @property
    def threshold(self) -> float:
        return 0.5 if self.is_probability else 0.0

    def logits(self, score: Tensor) -> Tensor:
        """Turn scores of shape (n,) or (n, 1) into logits of shape (n, 2)."""
        lead = score.reshape(-1, 1)
        if self.is_probability:
            tiny = torch.finfo(lead.dtype).eps
            lead = (lead + tiny).log() - (1 - lead + tiny).log()
        return torch.cat([torch.zeros_like(lead), lead], 1)

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> Tensor:
        return self.logits(logits_of(output))


def attach_class_scores(model: nn.Module, example: Inputs) -> OneScore | None:
    """Give a model with one score two logits, until `detach_class_scores`. Copies of it have them too."""
    reading = OneScore.of(model, example)
    if reading:
        model.register_forward_hook(reading)
    return reading


def attached_score(model: nn.Module) -> OneScore | None:
    return next((hook for hook in model._forward_hooks.values() if isinstance(hook, OneScore)), None)


def detach_class_scores(model: nn.Module) -> None:
    for key in [key for key, hook in model._forward_hooks.items() if isinstance(hook, OneScore)]:
        del model._forward_hooks[key]


class _LastProbabilities(TorchFunctionMode):
    """A mode that keeps the result of the last operation that makes probabilities."""

    last = torch.empty(0)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "").rstrip("_") in PROBABILITY_OPS:
            self.last = result
        return result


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
