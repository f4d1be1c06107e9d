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
FLOP, VALUE, CALL = 6e-12, 4e-10, 2e-5
# A pass with gradients takes so many times as long as one without.
WITH_GRADIENTS = 3.5
# Simulating int8 makes a pass so many times as long.
WITH_ROUNDING = 1.5
# The seconds of a step's own work, and of the optimiser's for each tensor, each weight, and each of SOAP's FLOPs.
STEP, TENSOR, WEIGHT, SOAP_FLOP = 5e-4, 2e-5, 2e-9, 1.5e-11
# SOAP makes so many times as many calls for each tensor as the other optimisers.
SOAP_CALLS = 5
# A modest GPU does the arithmetic so many times as fast. Its calls are no cheaper.
ACCELERATION = 25
# So many batches show how long a feed's sequences are.
MEASURED_BATCHES = 8


@dataclass(frozen=True)
class Pass:
    """The nominal seconds of a pass without gradients: for each `sample`, and for each batch's `calls`."""

    sample: float
    calls: float

    @classmethod
    def of(cls, model: nn.Module, feed: Feed, batch_size: int) -> "Pass":
        example = feed.example()
        layers = [call for call in record_calls(model, example) if next(call.module.children(), None) is None]
        values = sum(call.output.numel() for call in layers if call.output is not None) / len(example)
        seconds = FLOP * measure_cost(model, example).flops + VALUE * values
        return cls(seconds * _size_beside_example(feed, batch_size) / _speed(feed.device), CALL * len(layers))

    def over(self, samples: float) -> float:
        return samples * self.sample + self.calls


def price_of_steps(model: nn.Module, turn: Turn, teacher: nn.Module | None = None, rounds: bool = False) -> Price:
    """Price a turn's steps, with a `teacher` that runs in each of them. `rounds` is for simulated int8."""
    feed, size = turn.feed, turn.settings.batch_size
    steps_per_epoch = feed.steps_per_epoch(size)
    samples = len(feed) / steps_per_epoch
    passes = WITH_GRADIENTS * Pass.of(model, feed, size).over(samples) * (WITH_ROUNDING if rounds else 1)
    if teacher:
        passes += Pass.of(teacher, feed, size).over(samples)
    weights = [*model.parameters(), *turn.aux]
    calls, arithmetic = TENSOR * len(weights), WEIGHT * sum(weight.numel() for weight in weights)
    if turn.settings.optimizer == "soap":
        calls *= SOAP_CALLS
        arithmetic += SOAP_FLOP * sum(map(step_flops, weights))
    return Price(STEP + passes + calls + arithmetic / _speed(feed.device), steps_per_epoch)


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
