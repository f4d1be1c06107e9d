"""The training loop, which also keeps the count of gradient steps."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from statistics import fmean, median
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.data import Feed
from prunelab.structure.modules.running import channels_last, modes_kept
from prunelab.structure.modules.tensors import named_tensors
from prunelab.support import distributed
from prunelab.support.console import note, progress, quietly
from prunelab.support.memory import reusing_freed_memory
from prunelab.training.allowance import Allowance, Nominal, Price
from prunelab.training.batchnorm import running_statistics
from prunelab.training.journal import Journal, Stage, State
from prunelab.training.keep_best import KeepBest, Validation
from prunelab.training.losses import Hook, KeepZeros, Loss, label_loss
from prunelab.training.settings import TrainingSettings

# Reading the loss makes a GPU wait, so it is looked at only this often.
STEPS_BETWEEN_CHECKS = 20
# SOAP finds new bases far more often in a trial's few steps than later, so their mean is held to this.
MOST_OVER_MEDIAN = 1.25
HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Turn:
    """One optimiser with its own data. It moves the model's `weights`, a method's `aux`, or both.

    Aids, such as gates or auxiliary heads, have no weight decay, and learn at `aux_rate` times the weights' rate.
    """

    feed: Feed
    settings: TrainingSettings
    weights: bool = True
    aux: Sequence[nn.Parameter] = ()
    aux_rate: float = 1.0
    hooks: Sequence[Hook] = ()
    # These of the model's weights stay as they are.
    frozen: Sequence[Tensor] = ()

    def moved(self, weights: Iterable[nn.Parameter]) -> list[nn.Parameter]:
        """Return those of the model's weights that the turn moves."""
        return [each for each in weights if self.weights and all(each is not other for other in self.frozen)]


@dataclass
class Trainer:
    """Spends `allowed` steps over any number of phases, and refuses to spend more.

    The steps are a count that the user gave, or else come out of an `allowance` of seconds, through `steps_for`.
    A phase whose loss stops being finite is undone, sets `diverged`, and ends all training.
    """

    feed: Feed
    settings: TrainingSettings
    allowed: int
    spent: int = 0
    diverged: bool = False
    journal: Journal = field(default_factory=Journal)
    # The names of the `settings` that the user chose.
    chosen: frozenset[str] = frozenset()
    allowance: Allowance | None = None
    # The trainer of which this is a `part`.
    whole: "Trainer | None" = None

    def another(self, allowed: int) -> "Trainer":
        """Return a trainer like this one, with its own count of steps."""
        return replace(self, allowed=allowed, spent=0, diverged=False, allowance=None, whole=None)

    def part(self, share: float) -> "Trainer":
        """Return a trainer with this share of what is left. The steps that it spends count here too."""
        if self.allowance is None:
            return replace(self.another(int(share * self.remaining + 1e-9)), whole=self)
        return replace(self.another(0), allowance=self.allowance.part(share, self.journal), whole=self)

    def stretch(self, times: float) -> None:
        """Make the default allowance so many times as long. A count or a clock is the user's, and stays."""
        if isinstance(self.allowance, Nominal):
            self.allowance.seconds *= times

    @property
    def trains(self) -> bool:
        """Whether any more steps may be spent. Under a clock, there may yet be no time for them."""
        return self.remaining > 0 if self.allowance is None else not self.allowance.is_empty

    @property
    def share_left(self) -> float:
        """The share of all its training that is left. Under a clock, reading it is a stage of the journal."""
        if self.allowance is None:
            return self.remaining / max(self.allowed, 1)
        return self.allowance.share_left(self.journal)

    def steps_for(self, model: nn.Module, loss: Loss, turn: Turn, price: Price) -> int:
        """Return the steps of a phase that takes all that is left, and allow them."""
        if self.allowance is not None:
            pace = partial(self._pace, model, loss, turn)
            self.allowed = self.spent + self.allowance.spend(price, pace, self.journal)
        return self.remaining

    def try_out(self, model: nn.Module, loss: Loss, turn: Turn, steps: int) -> None:
        """Take steps for the turn's hooks to watch. The weights and the random generators end as they were."""
        tensors = [*named_tensors(model).values(), *turn.aux]
        before = [tensor.detach().clone() for tensor in tensors]
        generators = distributed.generator_states()
        try:
            with quietly():
                Trainer(self.feed, self.settings, steps).take_turns(model, steps, loss, [turn], label="Trying")
        finally:
            distributed.set_generator_states(generators)
            for tensor, values in zip(tensors, before, strict=True):
                tensor.detach().copy_(values)

    def _pace(self, model: nn.Module, loss: Loss, turn: Turn, steps: int) -> float:
        """Return the seconds of a step."""
        watch = _Stopwatch(model)
        self.try_out(model, loss, replace(turn, hooks=[*turn.hooks, watch]), steps)
        return watch.seconds_per_step

    def settings_with(self, defaults: Mapping[str, Any]) -> TrainingSettings:
        """Return the settings with a method's own defaults for those that the user did not choose."""
        return replace(self.settings, **{name: value for name, value in defaults.items() if name not in self.chosen})

    @property
    def remaining(self) -> int:
        return self.allowed - self.spent

    def expect(self, phases: int) -> None:
        """Allow this many more phases, if steps were given for each phase and not in total."""
        if self.settings.period:
            self.allowed = self.spent + phases * self.settings.period

    def before_last_phase(self, share: float, phases: int = 1) -> int:
        """Return the steps for `phases` that a last one follows: `share` of what is left, or each phase's own."""
        self.expect(phases + 1)
        return phases * self.settings.period if self.settings.period else math.ceil(share * self.remaining)

    def fit(
        self,
        model: nn.Module,
        steps: int,
        loss: Loss = label_loss,
        *,
        hooks: Sequence[Hook] = (),
        keep_zeros: bool = True,
        label: str = "Training",
        validation: Validation | None = None,
    ) -> None:
        """Train for one phase, with its own optimiser and schedule."""
        turn = Turn(self.feed, self.settings, hooks=hooks)
        self.take_turns(model, steps, loss, [turn], keep_zeros=keep_zeros, label=label, validation=validation)

    def take_turns(
        self,
        model: nn.Module,
        steps: int,
        loss: Loss,
        turns: Sequence[Turn],
        *,
        keep_zeros: bool = True,
        label: str,
        validation: Validation | None = None,
    ) -> None:
        """Train for one phase in which the turns alternate, a step each.

        If none moves the weights, the model is in eval mode. With `validation`, the phase ends with the best weights
        that it passed through, unless the settings want the last. Only such a phase stops when the run's time is up,
        since any other may have a schedule of cuts to complete.
        """
        if steps > self.remaining:
            raise RuntimeError(f"A phase asks for {steps} steps, and {self.remaining} are left.")
        if steps == 0 or self.diverged:
            return
        distributed.broadcast([*named_tensors(model).values(), *(aid for turn in turns for aid in turn.aux)])
        distributed.broadcast_generators()
        before = {key: value.clone() for key, value in model.state_dict().items()}
        keeper = None
        if validation and len(validation.feed):
            judge = validation.sized_for(steps * self.settings.batch_size)
            keeper = KeepBest(model, judge, steps, self.settings.keep_best, validation.spacing)
        with (
            modes_kept(model),
            reusing_freed_memory(),
            _in_float32(model),
            channels_last(model, self.feed.example()),
            _trainable(model) as weights,
        ):
            model.train(any(turn.weights for turn in turns))
            last: list[Hook] = [KeepZeros(model)] if keep_zeros else []
            if keeper:
                last.append(keeper)
            descents = [Descent(model, weights, loss, turn, [*turn.hooks, *last], steps) for turn in turns]
            phase = _Phase(model, descents, self.feed.device)
            stage = self.journal.stage(f"{label}, {steps} steps", model)
            phase.run(stage, steps, label, self._seconds_to_deadline if keeper else lambda: math.inf)
        self._count(phase.done)
        if not phase.total.isfinite() or not all(weight.isfinite().all() for weight in weights):
            self.diverged = True
            model.load_state_dict(before)
        elif keeper and validation:
            # Who asked for no steps and no rate has no use for advice on them.
            keeper.finish(advises=self.allowance is None or "lr" in self.chosen, margin=validation.margin)

    def _seconds_to_deadline(self) -> float:
        if self.whole:
            return self.whole._seconds_to_deadline()
        return math.inf if self.allowance is None else self.allowance.seconds_to_deadline(self.journal)

    def _count(self, steps: int) -> None:
        self.spent += steps
        # An allowance allows steps only as they are needed.
        self.allowed = max(self.allowed, self.spent)
        if self.whole:
            self.whole._count(steps)


class _Stopwatch(Hook):
    """A hook that times a phase's steps."""

    def __init__(self, model: nn.Module) -> None:
        self._weight = next(model.parameters())
        self._ends: list[float] = []

    def after_step(self, step: int) -> None:
        # Reading a value waits for a GPU.
        self._weight.detach().flatten()[0].item()
        self._ends.append(time.monotonic())

    @property
    def seconds_per_step(self) -> float:
        # In the first steps, kernels are chosen and memory is taken.
        seconds = [end - start for start, end in pairwise(self._ends[len(self._ends) // 4 :])]
        return min(fmean(seconds), MOST_OVER_MEDIAN * median(seconds)) if seconds else math.inf


class _Phase:
    """The resumable loop of one phase. `total` is the sum of the losses of the steps that are `done`."""

    def __init__(self, model: nn.Module, descents: Sequence["Descent"], device: torch.device) -> None:
        self._model, self._descents = model, descents
        self.done, self.total = 0, torch.zeros((), device=device)

    def run(self, stage: Stage, steps: int, label: str, seconds_left: Callable[[], float]) -> None:
        """Take the steps. Where they fall behind the clock, the rate follows the clock, and so still ends low."""
        state = stage.resume()
        if state:
            self._restore(state)
            if state["finished"]:
                return
            note(f"{label}: going on after step {self.done:,} of {steps:,}")
        first, at_first = self.done, seconds_left()
        left = at_first
        for step in progress(range(first, steps), label, steps - first):
            due = first + int((steps - first) * (1 - left / at_first)) if left < at_first else first
            self.total += self._descents[step % len(self._descents)].take(step, max(step, due))
            self.done += 1
            if step % STEPS_BETWEEN_CHECKS == 0 and not self.total.isfinite():
                break
            if self.done < steps and not (left := seconds_left()):
                note(f"{label}: the time is up after step {self.done:,} of {steps:,}")
                break
            stage.save_if_due(partial(self._state, finished=False))
        stage.save(partial(self._state, finished=True))

    def _state(self, finished: bool) -> State:
        state = {"finished": finished, "done": self.done, "total": self.total, "model": self._model.state_dict()}
        return state | {"descents": [descent.state(finished) for descent in self._descents]}

    def _restore(self, state: State) -> None:
        self.done, self.total = state["done"], state["total"].to(self.total)
        self._model.load_state_dict(state["model"])
        for descent, its_state in zip(self._descents, state["descents"], strict=True):
            descent.restore(its_state)


class Descent:
    """The running state of one `Turn`: its optimiser, its gradient scaler and its place in the data."""

    def __init__(
        self, model: nn.Module, weights: list[nn.Parameter], loss: Loss, turn: Turn, hooks: list[Hook], steps: int
    ) -> None:
        self._model, self._loss, self._settings, self._hooks, self._steps = model, loss, turn.settings, hooks, steps
        self._aids = list(turn.aux)
        groups = [
            {"params": turn.moved(weights), "factor": 1.0},
            {"params": self._aids, "factor": turn.aux_rate, "weight_decay": 0.0},
        ]
        self._optimizer = turn.settings.make_optimizer([group for group in groups if group["params"]])
        self._moved = [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
        self._batches = turn.feed.shuffled(turn.settings.batch_size, turn.settings.augment)
        self._epoch_length = turn.feed.steps_per_epoch(turn.settings.batch_size)
        self._taken = 0
        self._device = turn.feed.device.type
        old_gpu = self._device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
        self._half = torch.float16 if old_gpu else torch.bfloat16
        self._scaler = torch.GradScaler(self._device, enabled=turn.settings.mixed_precision and old_gpu)

    def take(self, step: int, scheduled: int) -> Tensor:
        """Take one optimiser step, at the rate of the step `scheduled`, and return its loss."""
        for group in self._optimizer.param_groups:
            group["lr"] = group["factor"] * self._settings.rate(scheduled, self._steps)
        for hook in self._hooks:
            hook.before_step(step)
        with torch.autocast(self._device, self._half, enabled=self._settings.mixed_precision):
            inputs, labels = next(self._batches)
            value = self._loss(self._model, inputs, labels)
        for hook in self._hooks:
            value = value + hook.penalty()
        self._scaler.scale(value).backward(inputs=self._moved)
        if distributed.world_size() > 1:
            self._average_over_ranks(value, len(labels))
        self._scaler.unscale_(self._optimizer)
        if self._settings.clip:
            nn.utils.clip_grad_norm_(self._moved, self._settings.clip)
        for hook in self._hooks:
            hook.after_backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        self._taken += 1
        for hook in self._hooks:
            hook.after_step(step)
            if self._taken % self._epoch_length == 0:
                hook.after_epoch(self._taken // self._epoch_length - 1)
        return value.detach()

    def _average_over_ranks(self, loss: Tensor, samples: int) -> None:
        """Make the loss and the gradients those of the whole batch, and BatchNorm's statistics the ranks' mean."""
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in self._moved]
        # A branch of the model may have run on some ranks only.
        reached = torch.tensor([float(each.grad is not None) for each in self._moved])
        distributed.average([loss, *gradients, *running_statistics(self._model)], samples)
        for parameter, gradient, ranks in zip(self._moved, gradients, distributed.all_reduce(reached), strict=True):
            parameter.grad = gradient if ranks else None
        distributed.broadcast_generators()

    def state(self, finished: bool) -> State:
        """Return the state for a checkpoint; once the phase is `finished`, only what the method may still look at."""
        state = {"aids": [aid.detach() for aid in self._aids], "hooks": [hook.state_dict() for hook in self._hooks]}
        if finished:
            return state
        return state | {"taken": self._taken} | {name: part.state_dict() for name, part in self._parts()}

    def restore(self, state: State) -> None:
        for aid, values in zip(self._aids, state["aids"], strict=True):
            aid.detach().copy_(values)
        for hook, remembered in zip(self._hooks, state["hooks"], strict=True):
            hook.load_state_dict(remembered)
        if "taken" in state:
            self._taken = state["taken"]
            for name, part in self._parts():
                part.load_state_dict(state[name])

    def _parts(self) -> list[tuple[str, Any]]:
        return [("optimizer", self._optimizer), ("scaler", self._scaler), ("batches", self._batches)]


@contextmanager
def _trainable(model: nn.Module) -> Iterator[list[nn.Parameter]]:
    """Yield the parameters to train. Frozen ones stay frozen, unless all are, as in a model set up for inference."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    thawed = [] if parameters else [p for p in model.parameters() if p.is_floating_point()]
    for parameter in thawed:
        parameter.requires_grad_()
    try:
        with torch.enable_grad():
            yield parameters or thawed
    finally:
        for parameter in thawed:
            parameter.requires_grad_(False)


@contextmanager
def _in_float32(model: nn.Module) -> Iterator[None]:
    """Widen 16-bit tensors for a while: in 16 bits, small updates round to nothing and Adam's squares to zero."""
    halves = {name: each.dtype for name, each in named_tensors(model).items() if each.dtype in HALVES}

    def cast(types: Mapping[str, torch.dtype]) -> None:
        for name, tensor in named_tensors(model).items():
            tensor.data = tensor.data.to(types.get(name, tensor.dtype))

    def widened(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(x.float() if x.dtype in HALVES else x for x in inputs)

    with ExitStack() as stack:
        if halves:
            cast(dict.fromkeys(halves, torch.float32))
            stack.callback(cast, halves)
            stack.enter_context(model.register_forward_pre_hook(widened))
        yield
