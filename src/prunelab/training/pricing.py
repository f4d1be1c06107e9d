"""What passes through a model cost, in nominal seconds: a fixed formula, fitted to two cores with bfloat16."""

from dataclasses import dataclass

import torch
from torch import nn

from prunelab.data import Feed
from prunelab.data.batch import first_tensor
from prunelab.structure.cost import measure_cost
from prunelab.structure.modules.running import record_calls
from prunelab.training.allowance import Price
from prunelab.training.loop import Turn
from prunelab.training.soap import step_flops

# The seconds of one multiply-accumulate, of one value that a layer writes, and of one layer's call.
FLOP, VALUE, CALL = 4.5e-12, 4.5e-10, 5e-5
# A pass with gradients takes so many times as long as one without.
WITH_GRADIENTS = 3.6
# Simulating int8, and computing in float32, each make a pass so many times as long.
WITH_ROUNDING, IN_FLOAT32 = 1.25, 2.0
# The seconds of a step's own work, and of the optimiser's for each tensor, each weight, and each of SOAP's FLOPs.
STEP, TENSOR, WEIGHT, SOAP_FLOP = 5e-4, 1.5e-5, 2e-9, 1e-11
# SOAP makes so many times as many calls for each tensor as the other optimisers.
SOAP_CALLS = 8
# A modest GPU does the arithmetic so many times as fast. Its calls are no cheaper.
ACCELERATION = 25
# So many batches show how long a feed's sequences are.
MEASURED_BATCHES = 8
# An economical batch has at least so many samples, which take at least so many times its overhead.
SMALLEST_BATCH, OVER_OVERHEAD = 8, 1.25


@dataclass(frozen=True)
class Work:
    """The nominal seconds that a batch takes: for each `sample`, and the `overhead` whatever its size."""

    sample: float
    overhead: float

    def __add__(self, other: "Work") -> "Work":
        return Work(self.sample + other.sample, self.overhead + other.overhead)

    def __mul__(self, times: float) -> "Work":
        return Work(times * self.sample, times * self.overhead)

    def over(self, samples: float) -> float:
        return samples * self.sample + self.overhead

    def economical_batch(self, largest: int) -> int:
        """Halve a batch while its samples take most of the time, since more steps teach more than larger ones.

        >>> [Work(sample, overhead=0.02).economical_batch(64) for sample in (0.0001, 0.001, 1.0)]
        [64, 32, 8]
        """
        size = largest
        while size // 2 >= SMALLEST_BATCH and size // 2 * self.sample >= OVER_OVERHEAD * self.overhead:
            size //= 2
        return size

    def price(self, turn: Turn) -> Price:
        """Return the price of steps that are each this work, on the turn's batches."""
        steps_per_epoch = turn.feed.steps_per_epoch(turn.settings.batch_size)
        return Price(self.over(len(turn.feed) / steps_per_epoch), steps_per_epoch)


def pass_work(model: nn.Module, feed: Feed, batch_size: int) -> Work:
    """Return the work of a pass without gradients."""
    example = feed.example()
    layers = [call for call in record_calls(model, example) if next(call.module.children(), None) is None]
    values = sum(call.output.numel() for call in layers if call.output is not None) / len(example)
    seconds = FLOP * measure_cost(model, example).flops + VALUE * values
    return Work(seconds * _size_beside_example(feed, batch_size) / _speed(feed.device), CALL * len(layers))


def step_work(model: nn.Module, turn: Turn, forward: Work) -> Work:
    """Return the work of a step, whose pass would be `forward` without gradients."""
    weights = [*turn.moved(model.parameters()), *turn.aux]
    calls, arithmetic = TENSOR * len(weights), WEIGHT * sum(weight.numel() for weight in weights)
    if turn.settings.optimizer == "soap":
        calls *= SOAP_CALLS
        arithmetic += SOAP_FLOP * sum(map(step_flops, weights))
    return forward * WITH_GRADIENTS + Work(0.0, STEP + calls + arithmetic / _speed(turn.feed.device))


def price_of_steps(model: nn.Module, turn: Turn, teacher: nn.Module | None = None) -> Price:
    """Price a turn's steps, with any `teacher` that runs in each of them."""
    batches = turn.feed, turn.settings.batch_size
    work = step_work(model, turn, pass_work(model, *batches))
    return (work + pass_work(teacher, *batches) if teacher else work).price(turn)


def _speed(device: torch.device) -> float:
    return 1.0 if device.type == "cpu" else ACCELERATION


def _size_beside_example(feed: Feed, batch_size: int) -> float:
    """Return the mean size of an input in a batch, as a share of the example's. Texts are often far shorter."""
    parts = feed.training_parts(batch_size)
    if not parts:
        return 1.0
    places = ((torch.arange(MEASURED_BATCHES) + 0.5) * len(parts) / MEASURED_BATCHES).long().unique()
    # A Dataset's random transforms must leave training's random numbers alone.
    with torch.random.fork_rng([]):
        sizes = [first_tensor(inputs)[0].numel() for inputs, _ in feed.stream([parts[n] for n in places])]
        return sum(sizes) / len(sizes) / max(first_tensor(feed.example())[0].numel(), 1)
