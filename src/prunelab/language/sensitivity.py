"""What the outputs lose to a change inside a decoder: to a layer that is skipped, and to an error in a branch."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from prunelab.language.examples import READ, TAUGHT, Tokens
from prunelab.structure.decoder import Decoder, LayerCall
from prunelab.support.console import progress

# The relative squared error of the last hidden state counts so many times as much as the KL divergence.
STATE_WEIGHT = 1.0
# A prompt's token counts at least this share of an answer's, however little a layer's output for it is read.
LEAST_RELEVANCE = 0.02
# A token's squared gradient counts at most so many times the mean. And this share of the mean is added to each channel.
LARGEST_GRADIENT, DAMPING = 10.0, 0.1


@dataclass(frozen=True)
class Step:
    """A batch's pass through one layer: the streams `before` and `after` it, and what each branch `wrote`."""

    before: Tensor
    after: Tensor
    wrote: list[Tensor]

    @classmethod
    def of(cls, decoder: Decoder, layer: nn.Module, call: LayerCall, stream: Tensor) -> "Step":
        wrote: list[Tensor] = []
        with ExitStack() as hooks:
            for branch in decoder.branches:
                writer = layer.get_submodule(branch.writer)
                hooks.enter_context(writer.register_forward_hook(lambda _, __, output: wrote.append(output)))
            return cls(stream, call(layer, stream), wrote)

    def written(self, branch: int) -> Tensor:
        return self.wrote[branch].view(self.before.shape)

    def energy(self, decoder: Decoder, branch: int) -> Tensor:
        """Return, for each token, the squared size against which an error in the branch counts.

        A few tokens have a stream that is hundreds of times the others', and would decide every fit alone.
        """
        sized = (self.before, self.after) if decoder.adds_plainly else (self.written(branch),)
        return torch.stack([each.detach().float().square().sum(-1) for each in sized]).amax(0).clamp(min=1e-20)


@dataclass(frozen=True)
class Sensitivity:
    """A relative error e in a branch's output costs ‖root e‖², times `relevance` if the token is a prompt's."""

    root: Tensor
    relevance: float

    def weights(self, batch: Tokens, energy: Tensor) -> Tensor:
        """Return the weight of each token that is no padding."""
        return (torch.where(batch.roles == READ, self.relevance, 1.0) / energy)[batch.real]


def sensitivities(decoder: Decoder, batches: Sequence[Tokens]) -> list[list[Sensitivity]]:
    """Return each layer's two, from gradients whose covariance is the Hessian of the loss in distillation."""
    depth, hidden, device = len(decoder.layers), decoder.start(batches[0].ids)[0].shape[-1], decoder.weight.device
    covariances = torch.zeros(depth, 2, hidden, hidden, device=device)
    # By role, the sum of the squared gradients and the count of tokens.
    sums, counts = torch.zeros(depth, 2, 3, device=device), torch.zeros(3, device=device)
    for batch in progress(batches, "Weighing layers", len(batches)):
        roles = batch.roles[batch.real]
        counts += roles.bincount(minlength=3)
        for number, branch, gradient in _relative_gradients(decoder, batch):
            squares = gradient.square().sum(1)
            held = squares.clamp(max=LARGEST_GRADIENT * float(squares.mean()))
            gradient *= (held / squares.clamp(min=1e-30)).sqrt()[:, None]
            covariances[number, branch].addmm_(gradient.T, gradient)
            sums[number, branch].index_add_(0, roles, held)

    def summed_up(covariance: Tensor, by_role: Tensor) -> Sensitivity:
        means = by_role / counts.clamp(min=1)
        relevance = min(max(float(means[READ] / means[TAUGHT].clamp(min=1e-30)), LEAST_RELEVANCE), 1.0)
        covariance /= counts[TAUGHT] + relevance * counts[READ]
        covariance.diagonal().add_(DAMPING * float(covariance.diagonal().mean()) + 1e-30)
        return Sensitivity(covariance.copy_(torch.linalg.cholesky(covariance, upper=True)), relevance)

    return [list(map(summed_up, *each)) for each in zip(covariances, sums, strict=True)]


@torch.enable_grad()
def _relative_gradients(decoder: Decoder, batch: Tokens) -> list[tuple[int, int, Tensor]]:
    """Return each branch's gradients, (tokens, hidden), for an error that is relative to the token's energy."""
    stream, calls = decoder.start(batch.ids)
    stream, steps = stream.detach().requires_grad_(), []
    for layer, call in zip(decoder.layers, calls, strict=True):
        steps.append(Step.of(decoder, layer, call, stream))
        stream = steps[-1].after
    states = decoder.finish(batch.ids, stream)[batch.taught]
    probe = torch.cat([_probe(decoder, states[chunk].detach()) for chunk in decoder.chunks(len(states))])
    gradients = iter(torch.autograd.grad(states, [each for step in steps for each in step.wrote], probe))
    found = []
    for number, step in enumerate(steps):
        for branch in range(2):
            gradient = next(gradients).view(stream.shape).float() * step.energy(decoder, branch).sqrt()[..., None]
            found.append((number, branch, gradient[batch.real]))
    return found


def _probe(decoder: Decoder, states: Tensor) -> Tensor:
    """Draw a gradient for each last hidden state. For the logits, its covariance is diag(p) − p pᵀ."""
    logits = decoder.logits(states.requires_grad_())
    probabilities = logits.detach().softmax(1)
    vector = probabilities.sqrt() * (2 * torch.randint_like(probabilities, 2) - 1)
    (gradient,) = torch.autograd.grad(logits, states, vector - probabilities * vector.sum(1, keepdim=True))
    size = states.detach().float().norm(dim=1, keepdim=True)
    noise: Tensor = (2 * STATE_WEIGHT) ** 0.5 * torch.randn_like(gradient) / size
    return gradient + noise.to(gradient)


def without_each(
    decoder: Decoder, batches: Sequence[Tokens], layers: Sequence[int], skipped: Sequence[int], most: int
) -> tuple[Tensor, dict[int, Tensor], Tensor]:
    """Return the last hidden states through these `layers`, the same without each of `skipped`, and the next tokens.

    They are of at most so many taught positions. Each pass branches off from the skipped layer's own input.
    """
    found: dict[int | None, list[Tensor]] = {number: [] for number in (None, *skipped)}
    for batch in progress(batches, "Scoring layers", len(batches)):
        for number, stream in _branching(decoder, batch, layers, skipped):
            found[number].append(decoder.finish(batch.ids, stream)[batch.taught])
    targets = torch.cat([batch.targets[batch.taught] for batch in batches])
    chosen = torch.linspace(0, len(targets) - 1, min(most, len(targets))).long()
    return torch.cat(found[None])[chosen], {n: torch.cat(found[n])[chosen] for n in skipped}, targets[chosen]


def _branching(
    decoder: Decoder, batch: Tokens, layers: Sequence[int], skipped: Sequence[int]
) -> Iterator[tuple[int | None, Tensor]]:
    stream, calls = decoder.start(batch.ids)
    for place, number in enumerate(layers):
        if number in skipped:
            branch = stream
            for later in layers[place + 1 :]:
                branch = calls[later](decoder.layers[later], branch)
            yield number, branch
        stream = calls[number](decoder.layers[number], stream)
    yield None, stream


def divergences(decoder: Decoder, original: Tensor, others: Sequence[Tensor]) -> list[float]:
    """Return the mean KL divergence that each of some last hidden states gives, from that of the `original` ones."""
    totals = torch.zeros(len(others), dtype=torch.float64)
    for chunk in decoder.chunks(len(original)):
        expected = decoder.logits(original[chunk]).log_softmax(1)
        weights = expected.exp()
        for place, states in enumerate(others):
            totals[place] += float((weights * (expected - decoder.logits(states[chunk]).log_softmax(1))).sum())
    found: list[float] = (totals / len(original)).nan_to_num(1e9).clamp(min=0).tolist()
    return found
